"""A resumed run is the uninterrupted run, under any strategy on any number of ranks."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from tests.support import fault_injection, reference, tiny
from tests.support.ranks import ROOT, exhaustive, read_json, read_lines, toolkit, write_lines
from tests.support.stopping import stop_after

pytestmark = pytest.mark.slow

TIED = {"tie_word_embeddings": True, "attention_bias": True, "num_hidden_layers": 3}
# Wide enough for NVMe offload, which keeps optimizer state of under a megabyte in memory.
WIDE = {"hidden_size": 256, "intermediate_size": 512}


def outcome(folder):
    log = [
        {key: value for key, value in line.items() if key != "seconds"} for line in read_lines(folder / "metrics.jsonl")
    ]
    return log, {name: weight.tolist() for name, weight in load_file(next(folder.glob("*.safetensors"))).items()}


def names(folder):
    return sorted(path.name for path in folder.glob("checkpoint-*"))


def layout(text):
    """Such as "pipeline 4 pipeline_stages=2"."""
    strategy, ranks, *options = text.split()
    return {"strategy": strategy, "ranks": int(ranks)} | dict(option.split("=") for option in options)


def assert_rejoins(folder, whole):
    for key in ("step", "tokens", "epoch", "learning_rate", "loss", "grad_norm"):
        found, expected = ([line[key] for line in read_lines(each / "metrics.jsonl")] for each in (folder, whole))
        assert found == pytest.approx(expected, rel=1e-5), key
    found, expected = (load_file(next(each.glob("*.safetensors"))) for each in (folder, whole))
    assert found.keys() == expected.keys()
    flat = (torch.cat([weights[name].flatten() for name in expected]) for weights in (found, expected))
    assert reference.distance(*flat) < 1e-5


@pytest.mark.parametrize(
    "case",
    [
        "single 1 optim=adafactor",
        "ddp 3 activation_checkpointing=true",
        "zero1 2 bf16=true",
        exhaustive("zero2 3 optim=adagrad"),
        "zero3 2 freeze_embeddings=true bf16=true",
        exhaustive("zero3 3 lora_rank=2"),
        exhaustive("zero2-offload 2"),
        exhaustive("zero3-offload 2"),
        "zero3-nvme 2",
        exhaustive("mp 2 lora_rank=2"),
        "pipeline 2 lora_rank=2",
        exhaustive("pipeline 4 pipeline_stages=2"),
        exhaustive("tp 2"),
    ],
)
def test_on_the_same_layout_to_the_bit(case, job, tmp_path):
    """With dropout on, from within an epoch and between two log lines."""
    values, _ = job("llama", attention_dropout=0.2, tie_word_embeddings=True, **(WIDE if "nvme" in case else {}))
    values |= layout(case) | {"train_sampling_strategy": "random", "logging_steps": 3}
    toolkit("train", **values | {"save_strategy": "steps", "save_steps": 4}).succeeded()
    whole, again = values["output_dir"], tmp_path / "again"
    toolkit("train", resume_from_checkpoint=whole / "checkpoint-4", **values | {"output_dir": again}).succeeded()
    assert outcome(again) == outcome(whole)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "layouts"),
    [
        ("llama", TIED, {"learning_rate": 3e-4}, "ddp 2, zero3 3, tp 2, pipeline 3, zero2-offload 2, single 1"),
        exhaustive(
            "llama",
            TIED,
            {"learning_rate": 3e-4},
            "ddp 2, zero3 3, tp 2, pipeline 3, zero2-offload 3, mp 2, zero1 2, tp 4 tensor_parallel=2, "
            "single 1, zero3-offload 1, pipeline 4 pipeline_stages=2, zero2 3, ddp 3",
        ),
        ("llama", WIDE, {"learning_rate": 3e-4}, "tp 2, zero3-nvme 2, pipeline 2, zero3-nvme 1, zero2 2"),
        exhaustive("bart", {}, {}, "pipeline 3, zero3 2, single 1, pipeline 2"),
        exhaustive("t5", {}, {"lora_rank": 2, "add_tokens": "<new>"}, "zero3 2, pipeline 2, single 1"),
    ],
    ids=["in memory", "every layout", "nvme", "buffers", "lora"],
)
def test_a_run_that_changes_its_layout_at_every_step(kind, changes, options, layouts, job, tmp_path):
    """With weight decay and warm-up. Only the first part is told the global batch."""
    layouts = [layout(text) for text in layouts.split(", ")]
    values = job(kind, **changes)[0] | options
    values |= {"train_sampling_strategy": "random", "max_steps": len(layouts) + 1, "warmup_steps": 2}
    toolkit("train", **values | {"output_dir": tmp_path / "whole"}).succeeded()
    values |= {"resume_from_checkpoint": "latest", "save_total_limit": 1}
    for step, flags in enumerate(layouts[:-1], 1):
        result = toolkit("train", inject=stop_after(step, flags["ranks"] - 1), **values | flags)
        assert result.status == 143 and names(values["output_dir"]) == [f"checkpoint-{step}"], result.out + result.err
        values["global_batch_size"] = None
    toolkit("train", **values | layouts[-1]).succeeded()
    assert_rejoins(values["output_dir"], tmp_path / "whole")


@pytest.mark.exhaustive
def test_several_devices_in_one_process(job):
    values, rows = job("t5")
    values |= {"resume_from_checkpoint": "latest"}
    assert toolkit("train", inject=stop_after(2), strategy="zero3", ranks=2, **values).status == 143
    result = toolkit("train", inject=partial(fault_injection.cpus_for_gpus, 2, stop_after(4)), strategy="mp", **values)
    assert result.status == 143 and "in one process" in result.out
    toolkit("train", strategy="pipeline", ranks=2, **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


def test_the_first_format_still_opens(tmp_path, monkeypatch):
    """Written under ZeRO-3 on two ranks, part of the way through the reference recipe. Never write it anew."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "fixtures" / "checkpoint-v1", tmp_path / "run"))
    values = reference.RECIPE | {"model_name_or_path": "model", "train_file": "train.jsonl", "output_dir": "out"}
    toolkit("train", resume_from_checkpoint="checkpoint-4", **values).succeeded()
    reference.assert_same_training(tmp_path / "run" / "out", "model", read_lines("train.jsonl"))
    toolkit("export", "checkpoint-4", output_dir="plain").succeeded()
    assert tiny.load("plain").config.model_type == "gpt2"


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


def test_a_schedule_that_follows_a_metric_continues(job, tmp_path):
    values, _ = job()
    values |= {"validation_file": values["train_file"], "eval_strategy": "steps", "eval_steps": 1, "warmup_steps": 0}
    values |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": '{"mode": "max", "patience": 1}'}
    toolkit("train", **values | {"save_strategy": "steps", "save_steps": 4}).succeeded()
    start = values["output_dir"] / "checkpoint-4"
    toolkit("train", resume_from_checkpoint=start, **values | {"output_dir": tmp_path / "again"}).succeeded()
    assert outcome(tmp_path / "again") == outcome(values["output_dir"])
    assert len({line["learning_rate"] for line in read_lines(tmp_path / "again" / "metrics.jsonl")}) == 3


@pytest.mark.exhaustive
def test_a_finished_run_stays_finished_unless_it_is_made_longer(job, tmp_path):
    values = job()[0] | {"max_steps": 4, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    toolkit("train", **values).succeeded()
    before = outcome(values["output_dir"])
    toolkit("train", resume_from_checkpoint="latest", **values).succeeded()
    assert outcome(values["output_dir"]) == before
    values["max_steps"] = 7
    assert "now has 7" in toolkit("train", resume_from_checkpoint="latest", **values).succeeded().out
    toolkit("train", **values | {"output_dir": tmp_path / "whole"}).succeeded()
    assert outcome(values["output_dir"]) == outcome(tmp_path / "whole")


def test_a_change_of_the_run_is_named_and_refused(job, model_folder, tmp_path):
    values, _ = job()
    values |= {"save_strategy": "epoch"}
    toolkit("train", **values).succeeded()
    before = outcome(values["output_dir"])
    latest = values | {"resume_from_checkpoint": "latest"}
    for changes, phrase in (
        ({"max_train_samples": 5}, "training rows"),
        ({"global_batch_size": 4}, "global_batch_size was 11, and is 4"),
        ({"learning_rate": 1}, "learning_rate was 0.003"),
        ({"model_name_or_path": model_folder("llama", initializer_range=0.2)}, "model was"),
    ):
        toolkit("train", **latest | changes).refused(phrase, "--allow_changes")
    toolkit("train", lora_rank=2, allow_changes=True, **latest).refused("lora_rank was 0", "start a new run")
    other = {"model_name_or_path": model_folder("llama", intermediate_size=64), "allow_changes": True}
    toolkit("train", ranks=2, strategy="zero3", **latest | other).refused("is of another model", "gate_proj")
    toolkit("train", resume_from_checkpoint=values["output_dir"] / "checkpoint-3", **values).refused("would overwrite")
    assert outcome(values["output_dir"]) == before

    latest |= {"output_dir": tmp_path / "weights", "save_only_model": True}
    toolkit("train", **latest).succeeded()
    toolkit("train", **latest).refused("weights only")


def test_another_batch_or_other_rows_go_on_from_the_right_row(job):
    values, rows = job()
    values |= {"resume_from_checkpoint": "latest", "allow_changes": True}
    assert toolkit("train", inject=stop_after(1), **values).status == 143
    assert toolkit("train", inject=stop_after(3), **values | {"global_batch_size": 5}).status == 143
    assert toolkit("train", inject=stop_after(5), **values | {"global_batch_size": 20}).status == 143
    write_lines(values["train_file"], rows[:3])
    assert "another run" in toolkit("train", **values | {"global_batch_size": 2}).succeeded().out
    steps = [rows[:11], rows[11:16], rows[16:21], rows[21:], rows[:20], rows[:2], rows[2:3]]
    tokens = [line["tokens"] for line in read_lines(values["output_dir"] / "metrics.jsonl")]
    assert tokens == [sum(len(row["input_ids"]) for row in step) for step in steps]


@pytest.mark.parametrize("strategy", ["ddp", "zero3", exhaustive("pipeline"), exhaustive("tp")])
def test_the_best_checkpoint_is_kept_and_saved(strategy, job):
    values, rows = job()
    values |= {"validation_file": values["train_file"], "eval_strategy": "steps", "eval_steps": 3}
    # The best falls between two of these.
    values |= {"save_strategy": "steps", "save_steps": 6}
    values |= {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
    toolkit("train", ranks=2, strategy=strategy, **values).succeeded()
    folder = values["output_dir"]
    assert names(folder) == ["checkpoint-3", "checkpoint-6"]
    toolkit("export", folder / "checkpoint-3", output_dir=folder / "best").succeeded()
    best = reference.mean_loss(tiny.load(folder / "best"), rows).item()
    assert reference.mean_loss(tiny.load(folder), rows).item() == best
    assert read_json(folder / "eval_results.json")["eval_loss"] == pytest.approx(best, rel=1e-5)
