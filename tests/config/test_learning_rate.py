"""The learning rate of a run that is given none."""

import pytest

from ds_toolkit.config.defaults import learning_rate
from ds_toolkit.config.settings import Settings
from ds_toolkit.tasks.registry import task_class
from tests.support.ranks import read_json, read_lines, toolkit


def rate_of(task, settings, continues_adapter=False):
    return learning_rate(settings, task_class(task).usual_learning_rate, continues_adapter)


@pytest.mark.parametrize(
    ("task", "whole", "adapter"),
    [
        *((task, 5e-5, 2e-4) for task in ("causal_lm", "seq2seq", "distillation", "classification", "embedding")),
        *((task, 1e-6, 1e-5) for task in ("dpo", "simpo", "orpo", "kto", "grpo")),
        ("reward", 1e-4, 1e-3),
    ],
)
def test_each_task_has_a_rate_for_adapters(task, whole, adapter):
    assert rate_of(task, Settings()) == whole
    assert rate_of(task, Settings.of({"lora_rank": 16})) == rate_of(task, Settings(), continues_adapter=True) == adapter


def test_a_rate_from_a_flag_or_a_checkpoint_stays():
    assert rate_of("dpo", Settings.of({"lora_rank": 16, "learning_rate": 0.0})) == 0
    assert rate_of("causal_lm", Settings.of({"lora_rank": 16}).with_defaults({"learning_rate": 5e-5})) == 5e-5


@pytest.mark.slow
def test_a_new_and_a_continued_adapter_train_at_the_rate_that_is_shown(job, tmp_path):
    values = job()[0] | {"learning_rate": None, "warmup_steps": 0, "max_steps": 1, "strategy": "single"}
    first, second = tmp_path / "first", tmp_path / "second"
    for output, own in ((first, {"lora_rank": 2}), (second, {"model_name_or_path": first})):
        result = toolkit("train", **values | own | {"output_dir": output}).succeeded()
        assert "learning rate 0.0002\n" in result.out
        assert read_lines(output / "metrics.jsonl")[0]["learning_rate"] == 2e-4
        assert read_json(output / "run.json")["settings"]["learning_rate"] == 2e-4
