"""A mistake gets status 2 and one message, from two ranks as from one, and leaves the disk as it was."""

import os
import subprocess
import sys
from functools import partial

import pytest

from tests.support import fault_injection
from tests.support.ranks import ROOT, read_json, toolkit, write_lines

pytestmark = pytest.mark.slow


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"model_name_or_path": "./nowhere"}, "no such folder"),
        ({"model_name_or_path": "nobody/no-such-model"}, "Cannot load the model nobody/no-such-model"),
        ({"model_name_or_path": "run1"}, "no such folder, and the hub"),
        ({"model_name_or_path": "."}, "Cannot load the model"),
        ({"train_file": "nowhere.jsonl"}, "there is no file nowhere.jsonl"),
        ({"train_file": "empty.jsonl"}, "has no rows"),
        ({"train_file": "long.jsonl", "max_length": 8}, "Raise --max_length"),
        ({"deepspeed": "nowhere.json"}, "there is no file nowhere.json"),
        ({"deepspeed": "misspelt.json"}, "reduce_bucket_sise"),
        ({"lerning_rate": 1}, "Did you mean --learning_rate"),
        ({"strategy": "single"}, "unrelated copies"),
        ({"strategy": "zero4"}, "Choose from"),
        ({"strategy": "zero2", "optim": "adafactor"}, "would depend on the sharding"),
        ({"devices": 3}, "launcher started 2"),
        ({"optim_args": "a=1"}, "takes no --optim_args"),
        ({"source_prefix": "a"}, "no --source_prefix"),
        ({"generation_max_length": 128}, "leaves no prompt"),
        ({"strategy": "zero3", "pipeline_stages": 2}, "must keep them whole"),
        ({"device_map": "{0: [1], 1: [0]}"}, "in the order [1, 0]"),
        ({"strategy": "tp", "lora_rank": 2, "use_dora": True}, "over a whole weight"),
        ({"task": "seq2seq"}, "needs an encoder and a decoder"),
        ({"task": "clasification"}, "Did you mean classification"),
        ({"task": "nowhere.py"}, "there is no file nowhere.py"),
        ({"max_length": 4096}, "128 positions"),
        ({"eval_strategy": "epoch"}, "--validation_file"),
        ({"lr_scheduler_type": "steep"}, "steep"),
        ({"report_to": "nowhere"}, "not installed"),
        ({"lora_rank": 2, "lora_target_modules": "nothing"}, "--lora_target_modules"),
        ({"output_dir": "empty.jsonl/out"}, "Cannot write"),
        ({"resume_from_checkpoint": "nowhere"}, "not a whole checkpoint"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_refused_once(changes, phrase, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.jsonl").write_text("\n")
    (tmp_path / "misspelt.json").write_text('{"zero_optimization": {"stage": 2, "reduce_bucket_sise": 5}}')
    write_lines(tmp_path / "long.jsonl", [{"prompt": "a long question", "completion": "b"}])
    values = job()[0] | changes
    before = snapshot(tmp_path)
    toolkit("train", ranks=2, **values).refused(phrase)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(
    ("module", "extra", "changes"),
    [
        ("sacrebleu", "metrics", {"predict_with_generate": True}),
        ("wandb", "wandb", {"report_to": "wandb", "model_name_or_path": "./never-opened"}),
        ("tensorboard", "tensorboard", {"report_to": "tensorboard"}),
    ],
)
def test_a_missing_extra_is_named_before_training(module, extra, changes, job):
    values = job()[0] | changes
    result = toolkit(
        "train", inject=partial(fault_injection.uninstall, module), validation_file=values["train_file"], **values
    )
    result.refused(f"pip install 'ds_toolkit[{extra}]'")
    assert not values["output_dir"].exists()


def test_a_finished_run_is_never_overwritten(job):
    values, _ = job()
    values["output_dir"].mkdir()
    (values["output_dir"] / "README.md").write_text("my notes")
    toolkit("train", lora_rank=2, **values).succeeded()
    before = snapshot(values["output_dir"])
    assert before[values["output_dir"] / "README.md"] == b"my notes"
    toolkit("train", ranks=2, **values).refused("already holds a run", "--output_dir")
    toolkit("train", resume_from_checkpoint="latest", **values).refused("already holds a run")
    toolkit("train", **values | {"output_dir": values["model_name_or_path"]}).refused("config.json")
    assert snapshot(values["output_dir"]) == before


def test_some_rows_with_nothing_to_learn_are_named_and_left_out(job):
    values, _ = job()
    write_lines(values["train_file"], [{"prompt": p, "completion": "answer"} for p in ("a", "a long question", "b")])
    result = toolkit("train", ranks=2, max_length=6, **values).succeeded()
    assert result.out.count("Leaving out 1 row") == 1 and "(line 2)" in result.out
    data = read_json(values["output_dir"] / "run.json")["data"]["train"]
    assert (data["rows"], data["rows_cut"]) == (2, 2)


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "pipeline"])
def test_a_run_that_diverges_stops_on_every_rank_and_saves_no_model(strategy, job):
    values, _ = job()
    values |= {"learning_rate": 1e30, "logging_steps": 100}
    toolkit("train", ranks=2, strategy=strategy, **values).refused("finite", "--learning_rate", status=1)
    assert not list(values["output_dir"].glob("*.safetensors")) and not (values["output_dir"] / "run.json").exists()


def test_a_reader_that_leaves_early_causes_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-u", "-m", "ds_toolkit", "--help"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT, check=False)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
