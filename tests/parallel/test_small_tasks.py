"""Rerankers, token classifiers and Whisper equal one plain process on two ranks, in training and in their scores."""

import pytest

from tests.pairs.cases import Case
from tests.pairs.combinations import Combination
from tests.support.in_process import Run
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit

FAMILIES = {"reranking": "bert", "token_classification": "bert", "speech_recognition": "whisper"}


@pytest.mark.parametrize(
    ("strategy", "adapter"),
    [("zero3", "full"), exhaustive("ddp", "full"), exhaustive("ddp", "lora"), exhaustive("zero3", "lora")],
)
@pytest.mark.parametrize("task", FAMILIES)
def test_equals_one_process(task, strategy, adapter, model_folder, tmp_path):
    usual = ("unquantised", "eager", "apart", "whole", "several", "kept", "uninterrupted", "disk", "fp32")
    case = Case(Combination(task, strategy, FAMILIES[task], adapter, *usual), model_folder(FAMILIES[task]), tmp_path)
    # The task must be recognised. In batches of one row, the ranks have different numbers of passes to predict with.
    values = case.flags | {
        "task": None,
        "test_file": case.flags["train_file"],
        "do_predict": True,
        "per_device_eval_batch_size": 1,
    }
    result = toolkit("train", plans=True, **values, **case.layout(strategy)).succeeded()
    assert f": {task}, " in result.out and result.err == "" and read_json(case.output / "run.json")["plan"]
    case.check()
    alone, scores = Run(case.output, case.rows, "test"), read_json(case.output / "eval_results.json")
    assert {name: scores[f"test_{name}"] for name in alone.scores()} == pytest.approx(alone.scores(), rel=1e-4)
    for line, shown in zip(read_lines(case.output / "predictions.jsonl"), alone.shown(), strict=True):
        assert line["prediction"] == pytest.approx(shown["prediction"], abs=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "zero2"])
@pytest.mark.parametrize("task", FAMILIES)
def test_an_adapter_in_bf16_is_scored_and_exported(task, strategy, model_folder, tmp_path):
    usual = ("unquantised", "eager", "apart", "whole", "several", "kept", "uninterrupted", "disk", "bf16")
    case = Case(Combination(task, strategy, FAMILIES[task], "lora", *usual), model_folder(FAMILIES[task]), tmp_path)
    values = case.flags | {"validation_file": case.flags["train_file"], "gradient_checkpointing": True}
    toolkit(
        "train", gradient_checkpointing_kwargs='{"use_reentrant": true}', **values, **case.layout(strategy)
    ).succeeded()
    case.check()
    toolkit("export", case.output, output_dir=tmp_path / "merged").succeeded()
    adapter, merged = (Run(folder, case.rows, "validation") for folder in (case.output, tmp_path / "merged"))
    assert merged.task.name == task and merged.loss() == pytest.approx(adapter.loss(), rel=1e-4)
