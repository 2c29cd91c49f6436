import numpy as np
import pytest
import sacrebleu
from sklearn.metrics import accuracy_score, f1_score

from ds_toolkit.metrics.answer_labels import confusions, label_scorer, labels_among
from ds_toolkit.metrics.scorer import mean_scorer, on_some_rows
from ds_toolkit.metrics.text import text_scorer
from tests.support import fault_injection
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

METRICS = """
def starts_with_wanted(prompts, completions, wanted, **_):
    assert all(prompt.startswith("say") for prompt in prompts)
    return [None if letter is None else float(text.startswith(letter)) for text, letter in zip(completions, wanted)]

def needs_a_column(completions, missing, **_): ...

def loss(**_): ...
"""
COLOURS = [{"prompt": f"say {word}", "completion": word, "wanted": "r"} for word in ("red", "blue", "grey") * 4]


def test_label_scores_equal_scikit_learn_on_a_resample():
    draw, labels = np.random.default_rng(0), ["a", "b", "c", "unused"]
    expected, found = draw.choice(labels[:3], 50), draw.choice([*labels[:3], "A ", "free text"], 50)
    indices = np.sort(draw.integers(50, size=50))
    scores = label_scorer(found.tolist(), expected.tolist(), labels)(indices)
    expected, found = expected[indices], np.char.strip(np.char.lower(found[indices]))
    assert scores == pytest.approx(
        {
            "accuracy": accuracy_score(expected, found),
            "f1": f1_score(expected, found, labels=labels[:3], average="macro"),
            "no_label": np.mean(found == "free text"),
        }
    )


def test_confusions_are_between_labels():
    assert confusions(["b", "B", "?", "a", "a"], ["a", "a", "a", "b", "a"], ["a", "b"]) == [
        ("a", "b", 2),
        ("b", "a", 1),
    ]


@pytest.mark.parametrize(
    ("answers", "rows", "labels"),
    [(["Yes", "yes ", "no", None], 10, ["no", "yes"]), (["a", "b"], 3, []), (["a"], 9, []), (["a", "b" * 99], 9, [])],
)
def test_only_a_few_short_repeated_answers_are_labels(answers, rows, labels):
    assert labels_among(answers, rows) == labels


def test_bleu_of_a_resample_equals_sacrebleu():
    found = ["the cat sat on a mat today", "a dog", "it rains on the hills all day"]
    expected = ["the cat sat on the mat today", "a big dog ran", "it rains on the hills"]
    indices = np.array([0, 0, 1, 2])
    wanted = sacrebleu.corpus_bleu([found[i] for i in indices], [[expected[i] for i in indices]]).score
    assert text_scorer(found, expected, None)(indices)["bleu"] == pytest.approx(wanted)


def test_rows_without_a_value_are_passed_over():
    scorer = on_some_rows(mean_scorer({"x": np.array([1.0, np.nan, 4.0])}), np.array([True, False, True, True]))
    assert (scorer(np.array([0, 1, 2, 3, 3])), scorer(np.array([1, 2]))) == ({"x": 3}, {})


@pytest.fixture
def colours(model_folder, tmp_path):
    (tmp_path / "mine.py").write_text(METRICS)
    file = write_lines(tmp_path / "rows.jsonl", COLOURS)
    return {"model_name_or_path": model_folder("llama"), "train_file": file, "output_dir": tmp_path / "out"}


@pytest.mark.slow
def test_metrics_choose_the_best_model_and_labels_stay_with_it(colours, tmp_path):
    values = {"validation_file": colours["train_file"], "max_steps": 60, "learning_rate": 1e-2}
    values |= {"eval_strategy": "steps", "eval_steps": 30, "save_steps": 30, "load_best_model_at_end": True}
    values |= {
        "metrics": [f"{tmp_path}/mine.py:starts_with_wanted", "regex:e$", "exact_match"],
        "generation_max_length": 6,
    }
    toolkit("train", metric_for_best_model="starts_with_wanted", **colours, **values).succeeded()
    output = colours["output_dir"]
    last = read_lines(output / "evaluations.jsonl")[1]
    assert last == read_json(output / "run.json")["evaluations"][1] | {"max_steps": 60}
    assert (last["eval_starts_with_wanted"], last["eval_regex"]) == pytest.approx((1 / 3, 1 / 3))
    assert (last["eval_accuracy"], last["eval_f1"], last["eval_no_label"], last["eval_exact_match"]) == (1, 1, 0, 100)

    # One row shows no set of labels, and "grey" is not among its answers.
    wrong = write_lines(tmp_path / "one.jsonl", [{"prompt": "say grey", "completion": "red"}])
    model = {"model_name_or_path": output / "checkpoint-60", "predict_with_generate": True}
    out = toolkit("evaluate", validation_file=wrong, **model).succeeded().out
    assert "red taken for grey (1)" in out and "no_label 0.0000" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "phrase"),
    [
        ("{}/mine.py:needs_a_column", "The metric needs_a_column raised TypeError"),
        ("{}/mine.py:loss", "Rename it"),
        ("final_number", "has no number"),
        ("final_numbr", "--metrics has 'final_numbr'. Did you mean final_number?"),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_any_weights_load(metric, phrase, colours, tmp_path):
    values = colours | {"validation_split": 3, "metrics": metric.format(tmp_path)}
    toolkit("train", inject=fault_injection.forbid_loading, **values).refused(phrase)
