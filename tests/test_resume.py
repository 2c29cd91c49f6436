import json
import shutil

import pytest
from safetensors.torch import load_file

from tests import reference, tiny
from tests.ranks import read_json, read_lines, toolkit

pytestmark = pytest.mark.slow


def outcome(folder):
    log = [
        {key: value for key, value in line.items() if key != "seconds"} for line in read_lines(folder / "metrics.jsonl")
    ]
    return log, {name: weight.tolist() for name, weight in load_file(next(folder.glob("*.safetensors"))).items()}


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("strategy", "ranks", "lora_rank"),
    [("single", 1, 0), ("ddp", 2, 2), ("zero2", 2, 0), ("zero3", 2, 0), ("zero3", 2, 2), ("pipeline", 2, 2)],
)
def test_a_resumed_run_is_the_same_run(strategy, ranks, lora_rank, job, tmp_path):
    """To the bit, with dropout on and the newest checkpoint damaged."""
    values, _ = job("gpt2", resid_pdrop=0.1)
    values |= {"strategy": strategy, "ranks": ranks, "lora_rank": lora_rank, "train_sampling_strategy": "random"}
    values |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2, "resume_from_checkpoint": "latest"}
    assert "starts afresh" in toolkit("train", **values).succeeded().out
    whole, crashed = values["output_dir"], tmp_path / "crashed"
    assert names(whole) == ["checkpoint-4", "checkpoint-6"]
    for name in names(whole):
        shutil.copytree(whole / name, crashed / name)
    shutil.copy(whole / "metrics.jsonl", crashed)
    next((crashed / "checkpoint-6").glob("*.safetensors")).write_bytes(b"cut short")

    assert "Passing over" in toolkit("train", **values | {"output_dir": crashed}).succeeded().out
    assert outcome(crashed) == outcome(whole)
    assert next((crashed / "set-aside-1-checkpoint-6").glob("*.safetensors")).read_bytes() == b"cut short"


def test_an_offloaded_optimizer_resumes(job, tmp_path):
    """Not to the bit: DeepSpeed's CPU Adam keeps its bias correction as a running product, and resumes with a power."""
    values, rows = job("gpt2")
    values |= {"strategy": "zero3-offload", "ranks": 2, "save_strategy": "steps", "save_steps": 2}
    toolkit("train", **values).succeeded()
    start = values["output_dir"] / "checkpoint-2"
    toolkit("train", resume_from_checkpoint=start, **values | {"output_dir": tmp_path / "again"}).succeeded()
    reference.assert_same_training(tmp_path / "again", values["model_name_or_path"], rows)


def test_a_scheduler_in_the_file_continues(job, tmp_path):
    values, _ = job()
    params = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = {"zero_optimization": {"stage": 1}, "scheduler": {"type": "WarmupDecayLR", "params": params}}
    (tmp_path / "ds.json").write_text(json.dumps(config))
    values |= {"deepspeed": tmp_path / "ds.json", "save_strategy": "epoch", "warmup_steps": 2}
    toolkit("train", **values).succeeded()
    start = values["output_dir"] / "checkpoint-3"
    toolkit("train", resume_from_checkpoint=start, **values | {"output_dir": tmp_path / "again"}).succeeded()
    assert outcome(tmp_path / "again") == outcome(values["output_dir"])
    rates = [line["learning_rate"] / 3e-3 for line in read_lines(tmp_path / "again" / "metrics.jsonl")]
    assert rates == pytest.approx([0, 0, 1, 1, 0.75, 0.5])


def test_a_run_that_ended_within_an_epoch_stays_ended(job):
    values = job()[0] | {"max_steps": 4, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    toolkit("train", **values).succeeded()
    before = outcome(values["output_dir"])
    toolkit("train", resume_from_checkpoint="latest", **values).succeeded()
    assert outcome(values["output_dir"]) == before


def test_what_cannot_continue_is_refused(job, tmp_path):
    values, _ = job()
    values |= {"save_strategy": "epoch", "strategy": "zero2"}
    toolkit("train", **values).succeeded()
    before = outcome(values["output_dir"])
    latest = values | {"resume_from_checkpoint": "latest"}
    toolkit("train", ranks=2, **latest).refused("world_size was 1, and is 2")
    toolkit("train", max_train_samples=5, **latest).refused("training rows")
    toolkit("train", resume_from_checkpoint=values["output_dir"] / "checkpoint-3", **values).refused("would overwrite")
    toolkit("train", **latest).succeeded()
    assert outcome(values["output_dir"]) == before, "a finished run has nothing left to train"

    latest |= {"output_dir": tmp_path / "weights", "save_only_model": True}
    toolkit("train", **latest).succeeded()
    toolkit("train", **latest).refused("weights only")


@pytest.mark.parametrize("strategy", ["ddp", "zero3", "pipeline", "tp"])
def test_the_best_checkpoint_is_kept_and_saved(strategy, job):
    values, rows = job()
    values |= {"validation_file": values["train_file"], "eval_strategy": "epoch", "save_strategy": "epoch"}
    values |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    toolkit("train", ranks=2, strategy=strategy, **values).succeeded()
    folder = values["output_dir"]
    assert names(folder) == ["checkpoint-3", "checkpoint-6"]
    best = reference.mean_loss(tiny.load(folder / "checkpoint-3"), rows).item()
    assert reference.mean_loss(tiny.load(folder), rows).item() == best
    assert read_json(folder / "eval_results.json")["eval_loss"] == pytest.approx(best, rel=1e-5)
