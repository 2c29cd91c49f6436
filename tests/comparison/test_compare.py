import json
import shutil

import numpy as np
import pytest
from scipy import stats

from ds_toolkit.comparison import bootstrap, report
from ds_toolkit.metrics.scorer import mean_scorer
from tests.support import browser, encoders, fault_injection
from tests.support.ranks import exhaustive, read_json, toolkit, write_lines

MARKUP = "</script><img src=x onerror=window.broken=1>"
ROWS = [{"prompt": f"say {word}", "completion": word} for word in ("red", "blue", "grey") * 6]


def test_the_interval_equals_scipys_paired_bootstrap():
    draw = np.random.default_rng(1)
    difficulty = 10 * draw.normal(size=400)
    first, second = difficulty + draw.normal(0.3, size=400), difficulty + draw.normal(size=400)
    found = bootstrap.interval(*(bootstrap.replicates(mean_scorer({"x": each}), 400)["x"] for each in (first, second)))
    expected = stats.bootstrap((first - second,), np.mean, method="percentile", rng=0).confidence_interval
    assert found == pytest.approx(tuple(expected), abs=0.02)


def test_no_verdict_rests_on_a_few_rows_or_on_digits_that_are_not_shown():
    assert bootstrap.replicates(mean_scorer({"x": np.ones(4)}), 4) == {}
    cases = [("bleu", [1e-4, 2e-4]), ("bleu", [1, 2]), ("loss", [1, 2]), ("my_score", [1, 2]), ("loss", None)]
    found = [{"model": "b", "baseline": "a", "score": name, "difference": 1, "interval": ends} for name, ends in cases]
    verdicts = [line.verdict for line in report.differences({"differences": found})["b minus a"]]
    assert verdicts == ["unclear", "better", "worse", "higher", ""]


@pytest.fixture(scope="module")
def runs(model_folder, tmp_path_factory):
    """A run that has learnt its rows and one that has not, both with a system prompt and held-out rows."""
    folder = tmp_path_factory.mktemp("runs")
    values = {"model_name_or_path": model_folder("llama"), "train_file": write_lines(folder / "rows.jsonl", ROWS)}
    values |= {"validation_split": 6, "max_steps": 50, "system_prompt": "Hi", "save_strategy": "no"}
    for name, rate in (("slow", 1e-5), ("good", 1e-2)):
        toolkit("train", output_dir=folder / name, learning_rate=rate, **values).succeeded()
    return folder / "slow", folder / "good"


def difference(results, model, baseline, score):
    wanted = {"model": model, "baseline": baseline, "score": score}
    return next(each for each in results["differences"] if wanted.items() <= each.items())


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, exhaustive({"ranks": 2, "strategy": "zero3"})], ids=["single", "zero3"])
def test_runs_and_their_base_are_scored_on_the_held_out_rows(layout, runs, tmp_path):
    out = toolkit("compare", *runs, "--json", output_dir=tmp_path, generation_max_length=6, **layout).succeeded().out
    results = json.loads(out)
    assert results == read_json(tmp_path / "comparison.json") and results["rows"] == 6
    base, slow, good = results["models"]
    for model, run in zip((slow, good), runs, strict=True):
        assert model["scores"]["loss"] == pytest.approx(read_json(run / "eval_results.json")["eval_loss"], rel=1e-4)
    # The base is prompted as the runs were, so the run that has hardly moved scores as the base does.
    assert base["is_base"] and base["scores"]["loss"] == pytest.approx(slow["scores"]["loss"], rel=0.02)
    assert (base["scores"]["no_label"], good["scores"]["accuracy"]) == (1, 1)
    assert difference(results, "good", "base", "loss")["interval"][1] < 0
    assert difference(results, "good", "slow", "accuracy")["interval"] == [1, 1]
    assert results["settings"] == {"learning_rate": {"slow": 1e-5, "good": 1e-2}}


@pytest.mark.slow
def test_the_page_in_a_browser(runs, tmp_path):
    rows = [*ROWS * 4, {"prompt": MARKUP, "completion": "<b>red</b>"}]
    values = {"validation_file": write_lines(tmp_path / "<i>.jsonl", rows), "generation_max_length": 6}
    out = toolkit("compare", *runs, output_dir=tmp_path, per_device_eval_batch_size=80, **values).succeeded().out
    assert "good minus base" in out and "better" in out and "--learning_rate" in out
    with browser.opened(tmp_path / "comparison.html") as page:
        assert page.texts("#count") == ["73 rows"] and len(page.texts("#rows tbody tr")) == 50
        assert page.evaluate("[...document.images].map((image) => image.naturalWidth > 0)") == [True, True]
        page.click("#more")
        assert len(page.texts("#rows tbody tr")) == 73
        page.type("#search", "ONERROR")
        assert page.texts("#rows td > div")[:2] == [MARKUP, "<b>red</b>"] and page.texts("#count") == ["1 row"]
        assert page.evaluate("[window.broken, document.querySelector('#rows img, #rows b, i')]") == [None, None]
        page.click(".model")
        assert page.texts("#rows th") == ["question", "reference", "slow", "good"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_classifiers_are_compared_without_their_headless_base(model_folder, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", encoders.text_rows("text", label=["no", "yes", "yes"]))
    values = {"model_name_or_path": model_folder("bert"), "train_file": file, "validation_file": file}
    for steps in (1, 40):
        toolkit("train", output_dir=tmp_path / str(steps), max_steps=steps, learning_rate=1e-2, **values).succeeded()
    out = toolkit("compare", tmp_path / "1", tmp_path / "40", output_dir=tmp_path / "out").succeeded().out
    results = read_json(tmp_path / "out" / "comparison.json")
    assert "no trained head" in out and [model["name"] for model in results["models"]] == ["1", "40"]
    own = read_json(tmp_path / "40" / "eval_results.json")
    assert results["models"][1]["scores"] == pytest.approx(
        {name: own[f"eval_{name}"] for name in ("loss", "accuracy", "f1", "auc")}
    )
    low, high = (found := difference(results, "40", "1", "accuracy"))["interval"]
    assert low <= found["difference"] <= high


PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in ROWS]
TASKS = {
    "dpo": (PAIRS, {"beta": 0.5}, "rewards/margins"),
    "orpo": (PAIRS, {"task": "orpo"}, "rewards/margins"),
    "kto": ([row | {"label": bool(number % 2)} for number, row in enumerate(ROWS)], {"task": "kto"}, "loss"),
    "grpo": (ROWS, {"reward_funcs": "regex:e", "max_completion_length": 4, "num_generations": 2}, "reward"),
    "documents": ([{"text": f"{number} " * 40} for number in range(12)], {"max_length": 32}, "loss"),
    "embedding": (encoders.text_rows("anchor", "positive"), {}, "loss"),
}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("task", TASKS)
def test_a_run_of_any_task_is_compared_with_its_base(task, model_folder, tmp_path):
    rows, values, score = TASKS[task]
    values = values | {"model_name_or_path": model_folder("bert" if task == "embedding" else "llama"), "max_steps": 3}
    values |= {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "validation_split": 4, "learning_rate": 1e-3}
    toolkit("train", output_dir=tmp_path / "run", **values).succeeded()
    options = {"output_dir": tmp_path / "out", "max_length": values.get("max_length")}
    results = json.loads(toolkit("compare", tmp_path / "run", "--json", **options).succeeded().out)
    base, run = (model["scores"] for model in results["models"])
    assert difference(results, "run", "base", score)["difference"] == run[score] - base[score]
    assert task != "documents" or "bleu" not in run
    # GRPO's own evaluation samples, and KTO's baseline comes from the rows that are evaluated together.
    if task not in ("grpo", "kto"):
        assert run[score] == pytest.approx(read_json(tmp_path / "run" / "eval_results.json")[f"eval_{score}"], rel=1e-3)


@pytest.mark.slow
def test_mistakes_are_refused_before_any_weights_load(runs, model_folder, tmp_path):
    def refused(phrase, *words, **values):
        toolkit("compare", *words, inject=fault_injection.forbid_loading, **values).refused(phrase)

    refused("named twice", runs[0], runs[0])
    other = shutil.copytree(runs[1], tmp_path / "other")
    record = read_json(other / "run.json")
    (other / "run.json").write_text(json.dumps(record | {"settings": record["settings"] | {"seed": 1}}))
    refused("was trained on rows that", runs[0], other)
    record["data"]["validation"]["checksum"] = "of other rows"
    (other / "run.json").write_text(json.dumps(record))
    refused("has changed since", other)
    refused("had no validation rows", model_folder("llama"), runs[0])
    (tmp_path / "comparison.html").touch()
    refused("stays untouched", *runs, output_dir=tmp_path)
