"""Nothing in an output folder is overwritten, and its disk has room for what the run will write."""

import json
import re
from functools import partial

import pytest
from transformers import TrainingArguments

from ds_toolkit.checkpoints import output_folder
from ds_toolkit.train.saving.disk import DiskPlan, count_saves
from tests.support import lost_work
from tests.support.ranks import exhaustive, read_json, toolkit

slow = pytest.mark.slow


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@slow
def test_a_finished_runs_command_changes_nothing_and_a_longer_one_keeps_the_results(job):
    values = job()[0] | {"strategy": "single", "max_steps": 2, "save_strategy": "steps", "max_eval_samples": 2}
    values |= {"validation_file": values["train_file"], "resume_from_checkpoint": "latest"}
    folder = values["output_dir"]
    first = toolkit("train", "--json", **values).succeeded()
    (folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    before = contents(folder)
    again = toolkit("train", "--json", **values).succeeded()
    assert contents(folder) == before and "is complete" in again.err
    assert json.loads(again.out) == json.loads(first.out) != {}

    toolkit("train", **values | {"max_steps": 3}).succeeded()
    kept = contents(folder / "replaced-1")
    assert {"run.json", "model.safetensors", "generation_config.json", "eval_results.json"} < kept.keys()
    assert kept.items() <= before.items() and read_json(folder / "run.json")["saved_step"] == 3


@slow
def test_two_evaluations_cannot_write_to_one_folder(job):
    values = job()[0]
    folder = values["output_dir"]
    flags = {"model_name_or_path": values["model_name_or_path"], "test_file": values["train_file"], "do_predict": True}
    flags |= {"output_dir": folder, "generation_max_length": 1, "max_predict_samples": 2}
    with output_folder.held(folder):
        toolkit("evaluate", **flags).refused("Another run is writing")
    toolkit("evaluate", **flags).succeeded()
    before = contents(folder)
    toolkit("evaluate", **flags).refused("already holds")
    assert contents(folder) == before and before.keys() == {"predictions.jsonl", "eval_results.json"}


@slow
@pytest.mark.exhaustive
def test_an_evaluation_is_not_left_where_a_resumed_run_would_overwrite_it(job):
    values = job()[0] | {"strategy": "single"}
    assert toolkit("train", inject=partial(lost_work.fail_after_step_2, "loader", 0), **values).status == 2
    flags = {"model_name_or_path": values["output_dir"] / "checkpoint-2", "validation_file": values["train_file"]}
    toolkit("evaluate", output_dir=values["output_dir"], **flags).refused("holds an unfinished run")


@pytest.mark.parametrize(
    ("flags", "done", "saves"),
    [
        ({}, 0, 20),
        ({}, 9_400, 2),
        ({}, 10_000, 0),
        ({"save_steps": 3_000}, 0, 4),
        ({"save_steps": 0.25}, 0, 4),
        ({"save_steps": 0}, 0, 1),
        ({"save_strategy": "no"}, 0, 0),
        ({"save_strategy": "epoch"}, 0, 3),
        ({"save_strategy": "best", "eval_strategy": "steps", "eval_steps": 1_000}, 0, 10),
        ({"save_steps": 2_000, "eval_strategy": "steps", "eval_steps": 1_000, "load_best_model_at_end": True}, 0, 10),
    ],
)
def test_the_checkpoints_of_ten_thousand_steps_are_counted(flags, done, saves, tmp_path):
    arguments = TrainingArguments(str(tmp_path), use_cpu=True, **flags)
    assert count_saves(arguments, range(done + 1, 10_001), epoch_steps=4_000) == saves


@pytest.mark.parametrize(
    ("saves", "existing", "limit", "needed"),
    [(20, 0, None, 2_010), (20, 0, 2, 300), (2, 0, 5, 210), (20, 2, 2, 100), (20, 7, 2, 100), (0, 3, 1, 10)],
)
def test_the_disk_holds_the_kept_checkpoints_and_the_one_being_written(saves, existing, limit, needed):
    assert DiskPlan(saves, existing, limit, checkpoint_bytes=100, model_bytes=10).needed_bytes == needed


@slow
@pytest.mark.parametrize(
    "options", [{}, exhaustive({"lora_rank": 64}), exhaustive({"freeze_embeddings": True})], ids=str
)
def test_a_run_whose_checkpoints_cannot_fit_is_refused_with_the_limit_that_would(options, job):
    values = job("llama", hidden_size=64, intermediate_size=1024)[0] | options
    values |= {"strategy": "single", "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    folder, small = values["output_dir"], partial(lost_work.with_free_disk, 30 * 2**20)
    result = toolkit("train", inject=small, **values | {"max_steps": 100})
    result.refused("for 100 checkpoints of", "30 MiB free", "--save_total_limit 2")
    assert not folder.exists()
    out = toolkit("train", inject=small, save_total_limit=1, **values).succeeded().out
    found = re.search(r"disk +up to (\S+) MiB for 1 checkpoint of (\S+) MiB and the model; 30 MiB free", out)
    written = sum(map(len, contents(folder / "checkpoint-2").values())) / 2**20
    assert [*map(float, found.groups())] == pytest.approx([2 * written, written], rel=0.05)
