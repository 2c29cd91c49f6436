from functools import partial
from types import SimpleNamespace

import pytest
import torch

from ds_toolkit.train.evaluation.early_stopping import standing
from tests.support import fault_injection, reference, tiny
from tests.support.ranks import read_json, read_lines, toolkit, write_lines


@pytest.mark.parametrize(
    ("values", "threshold", "step", "stale"),
    [
        ([3, 2, 2, 4], 0, 2, 2),
        ([3, 4, 2], 0, 3, 0),
        ([3, 2.9, 2.8], 0.5, 3, 2),
        ([3, float("nan")], 0, 1, 1),
        ([float("nan"), 3], 0, 2, 0),
    ],
)
def test_patience_counts_evaluations_without_a_real_improvement(values, threshold, step, stale):
    for metric, sign in (("loss", 1), ("accuracy", -1)):
        arguments = SimpleNamespace(metric_for_best_model=metric, greater_is_better=sign < 0)
        # The first is from before training.
        history = [{"step": at, f"eval_{metric}": sign * value} for at, value in enumerate([0, *values])]
        best = standing(arguments, history, threshold)
        assert (best.step, best.stale) == (step, stale)


@pytest.mark.slow
def test_a_run_stops_at_the_same_step_on_any_layout_and_after_a_resume(job, tmp_path):
    values, _ = job()
    values |= {"validation_split": 5, "early_stopping_patience": 2, "eval_steps": 3, "save_strategy": None}
    values |= {"num_train_epochs": 30, "learning_rate": 0.02, "logging_steps": 2, "resume_from_checkpoint": "latest"}
    out = toolkit("train", strategy="single", **values).succeeded().out
    run = read_json(values["output_dir"] / "run.json")
    best, last = run["best_step"], read_lines(values["output_dir"] / "metrics.jsonl")[-1]["step"]
    assert run["stopped_early"] and (run["saved_step"], last) == (best, best + 6)
    assert f"early, at step {last} of 60" in out and f"step {best}, with loss" in out and f"(step 3 -> {last})" in out
    scores = read_json(values["output_dir"] / "eval_results.json")
    assert scores["eval_loss"] == pytest.approx(min(each["eval_loss"] for each in run["evaluations"]))

    other = values | {"output_dir": tmp_path / "other", "strategy": "zero3", "ranks": 2}
    stop = partial(fault_injection.in_step, last - 2, 0, fault_injection.send, "TERM")
    assert toolkit("train", inject=stop, **other).status == 143
    # The second finds the run at its end but for its report, and takes no step.
    for steps, layout in ((2, {"strategy": "pipeline"}), (0, {"strategy": "single", "ranks": 1})):
        (tmp_path / "other" / "run.json").unlink(missing_ok=True)
        toolkit("train", **other | layout).succeeded()
        again = read_json(tmp_path / "other" / "run.json")
        assert (again["best_step"], again["stopped_early"], again["training"]["steps"]) == (best, True, steps)
        assert read_json(tmp_path / "other" / "eval_results.json") == pytest.approx(scores, rel=reference.TOLERANCE)
    weights = (reference.weights(tiny.load(folder)) for folder in (tmp_path / "other", values["output_dir"]))
    assert reference.distance(*weights) < reference.TOLERANCE


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_stop_in_the_last_evaluation_is_finished_by_the_same_command(job, tmp_path):
    values, rows = job()
    files = [write_lines(tmp_path / f"{name}.jsonl", part) for name, part in (("few", rows[:3]), ("many", rows[3:]))]
    values |= {"validation_file": files, "predict_with_generate": True, "generation_max_length": 2}
    values |= {"resume_from_checkpoint": "latest", "strategy": "single"}
    stop = partial(fault_injection.in_evaluation, fault_injection.send, "TERM")
    assert toolkit("train", inject=stop, **values).status == 143
    assert "  few:  loss" in toolkit("train", **values).succeeded().out
    model = reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)

    scores = read_json(values["output_dir"] / "eval_results.json")
    for prefix, part in (("eval", rows), ("eval_few", rows[:3]), ("eval_many", rows[3:])):
        with torch.no_grad():
            assert scores[f"{prefix}_loss"] == pytest.approx(float(reference.mean_loss(model, part)), rel=1e-5)
        assert scores[f"{prefix}_rows"] == len(part) and f"{prefix}_exact_match" in scores
