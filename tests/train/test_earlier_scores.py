"""A resumed run compares only like scores."""

import shutil

import pytest
import torch
from torch import nn
from transformers import TrainerCallback

from ds_toolkit import Model
from tests.support.ranks import read_json
from tests.support.resuming import checkpoint_of, training_job

ONES = torch.ones(4, 1)


def fit(folder, epochs, validated_on, **flags):
    """Train one weight, which SGD raises from 0 by 1 in each epoch. Returns it as it is in the end, and the steps."""
    module, steps = nn.Linear(1, 1, bias=False), []
    nn.init.zeros_(module.weight)

    class Counter(TrainerCallback):
        def on_step_end(self, args, state, *_, **__):
            steps.append(state.global_step)

    flags = {"optim": "sgd", "load_best_model_at_end": True, "resume_from_checkpoint": "latest"} | flags
    metrics = {"from_two": lambda outputs, _: 100 + (outputs - 2).abs().mean()}
    options = {"loss": nn.L1Loss(), "metrics": metrics, "callbacks": [Counter()], "verbose": False}
    with Model(module, output_dir=folder, greater_is_better=False, **options, **flags) as model:
        model.fit(ONES, 1000 * ONES, validation_data=(ONES, validated_on * ONES), epochs=epochs, learning_rate=1.0)
    return round(module.weight.item(), 4), steps


def test_another_metric_finds_its_own_best_step(tmp_path):
    """The loss is least at step 1. The other score is least at step 2, and never as low as that loss."""
    assert fit(tmp_path, 3, validated_on=1)[0] == 1
    assert fit(tmp_path, 4, validated_on=1, metric_for_best_model="from_two") == (2, [4])


def test_the_resumed_weights_are_scored_on_other_rows(tmp_path):
    fit(tmp_path, 3, validated_on=1)
    assert fit(tmp_path, 5, validated_on=3.2) == (3, [4, 5])


def test_the_best_of_the_checkpoints_that_are_left_is_taken(tmp_path):
    fit(tmp_path, 3, validated_on=1)
    shutil.rmtree(tmp_path / "checkpoint-1")
    assert fit(tmp_path, 4, validated_on=1) == (2, [4])


def test_scores_on_other_rows_decide_neither_the_best_step_nor_an_early_stop(tmp_path):
    """On the first rows the loss is 0 at step 1. On the second it is least at step 5, with 0.2."""
    assert fit(tmp_path, 9, validated_on=1, early_stopping_patience=2) == (1, [1, 2, 3])
    assert fit(tmp_path, 9, validated_on=5.2, early_stopping_patience=2) == (5, [4, 5, 6, 7])
    log = read_json(tmp_path / "checkpoint-7" / "state.json")["progress"]["log_history"]
    assert [entry["earlier_eval_loss"] for entry in log if "earlier_eval_loss" in entry] == pytest.approx([0, 1, 2])
    assert [entry["step"] for entry in log if "eval_loss" in entry] == [3, 4, 5, 6, 7]


def test_a_schedule_that_follows_a_metric_forgets_unlike_scores(tmp_path):
    """Each loss on the second rows is worse than any on the first, and better than the one before."""
    flags = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    fit(tmp_path, 2, validated_on=2, **flags)
    assert fit(tmp_path, 4, validated_on=50, **flags)[0] == 4
    assert fit(tmp_path, 6, validated_on=50, **flags)[0] == 6


@pytest.mark.parametrize(("rows", "name"), [(23, "eval_loss"), (5, "earlier_eval_loss")])
def test_a_release_that_did_not_record_its_validation_rows_is_held_to_their_count(rows, name, job, tmp_path):
    values = job()[0]
    values |= {"validation_file": values["train_file"]}
    checkpoint = checkpoint_of(training_job(**values), tmp_path)
    checkpoint.state["progress"]["log_history"] = [entry := {"step": 1, "eval_loss": 2.0, "eval_rows": rows}]
    training_job(checkpoint, **values)
    assert entry[name] == 2.0
