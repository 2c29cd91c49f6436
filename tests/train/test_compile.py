"""--torch_compile trains the same model, from graphs that are made once."""

import json
from functools import partial
from pathlib import Path

import pytest

from tests.support import probes, reference, tiny
from tests.support.parity import check, shipped_config, skip_without_libaio
from tests.support.ranks import exhaustive, on_ranks, read_json, read_lines, toolkit

slow = pytest.mark.slow


def graphs_by_step(values):
    record = read_json(values["output_dir"] / "run.json")
    assert record["fast_paths"]["torch_compile"]
    return {int(step): count for step, count in record["training"]["graphs_compiled"].items()}


@slow
@pytest.mark.parametrize(
    "case",
    [
        "zero3 2 llama lora recompute",
        exhaustive("ddp 2 llama"),
        *map(exhaustive, ("single 1 llama recompute", "single 1 llama lora", "zero1 2 mistral", "zero2 3 gpt2")),
        *map(exhaustive, ("zero3 3 llama", "zero3 2 gpt2 lora", "zero2-offload 2 llama", "zero3-offload 2 llama")),
        *map(exhaustive, ("zero3-nvme 2 llama", "ddp 2 gpt2 lora recompute", "zero3 2 llama lora dora")),
    ],
)
def test_compiled_packs_equal_one_process_from_one_graph(case, job, tmp_path):
    strategy, ranks, kind, *options = case.split()
    values, rows = job(kind)
    values |= {"deepspeed": shipped_config(strategy, tmp_path)} if "zero" in strategy else {"strategy": strategy}
    values |= {"lora_rank": 4 * ("lora" in options), "activation_checkpointing": "recompute" in options}
    values["use_dora"] = "dora" in options or None
    # Micro-batches of one row to several.
    values["per_device_train_batch_size"] = 2
    result = toolkit("train", ranks=int(ranks), torch_compile=True, **values).succeeded()
    if values["use_dora"]:
        base = partial(tiny.load, values["model_name_or_path"])
        reference.assert_same_adapter(values["output_dir"], reference.with_lora(base(), 4, use_dora=True), base(), rows)
    else:
        check(values, rows)
    assert graphs_by_step(values) == {1: 1}
    assert result.err == ""


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "kind"), [("zero3", "t5"), ("zero2", "bart"), ("zero3", "mixtral"), ("ddp", "gemma2")]
)
def test_other_architectures_compile(strategy, kind, job):
    values, rows = job(kind)
    toolkit("train", ranks=2, strategy=strategy, torch_compile=True, **values).succeeded()
    check(values, rows)
    assert graphs_by_step(values)


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["ddp", "zero3"])
def test_compiled_bf16_follows_fp32(strategy, job):
    values, rows = job()
    toolkit("train", ranks=2, strategy=strategy, torch_compile=True, bf16=True, **values).succeeded()
    check(values, rows, tolerance=5e-2)


@slow
@pytest.mark.exhaustive
def test_dropout_draws_what_it_draws_uncompiled(job, tmp_path):
    values, _ = job("gpt2", resid_pdrop=0.2, attn_pdrop=0.1)
    losses = []
    for is_compiled in (False, True):
        values["output_dir"] = tmp_path / str(is_compiled)
        toolkit("train", torch_compile=is_compiled, **values).succeeded()
        losses.append([line["loss"] for line in read_lines(values["output_dir"] / "metrics.jsonl")])
    assert losses[1] == pytest.approx(losses[0], rel=reference.TOLERANCE)
    assert "dropout" in read_json(values["output_dir"] / "run.json")["fast_paths_off"]["packed_attention"]


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("starts_compiled", [True, False])
def test_a_run_resumes_with_and_without_compiling(starts_compiled, job, tmp_path):
    values, rows = job()
    values |= {"strategy": "ddp", "per_device_train_batch_size": 2}
    first = values | {"output_dir": tmp_path / "first", "save_strategy": "steps", "save_steps": 2}
    toolkit("train", ranks=2, torch_compile=starts_compiled, **first).succeeded()
    values["resume_from_checkpoint"] = first["output_dir"] / "checkpoint-2"
    toolkit("train", ranks=2, torch_compile=not starts_compiled, **values).succeeded()
    model = tiny.load(values["model_name_or_path"])
    reference.train(model, rows)
    found = reference.weights(tiny.load(values["output_dir"]))
    assert reference.distance(found, reference.weights(model)) < reference.TOLERANCE


@slow
@pytest.mark.parametrize(
    ("is_compiled", "lora_rank"), [(False, 0), (False, 4), exhaustive(True, 0), exhaustive(True, 4)]
)
@pytest.mark.alone
def test_zero3_gathers_a_block_at_once_and_frees_it(is_compiled, lora_rank, job, tmp_path):
    """A block has 7,744 parameters, so that prefetching by size alone would cut through each."""
    sizes = {"param_persistence_threshold": 0, "max_reuse_distance": 0, "prefetch_bucket_size": 3000}
    sizes["max_live_parameters"] = 20_000
    zero = {"stage": 3} | {f"stage3_{name}": size for name, size in sizes.items()}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    values = job(num_hidden_layers=4)[0] | {"deepspeed": tmp_path / "ds.json", "max_steps": 3}
    values |= {"torch_compile": is_compiled, "lora_rank": lora_rank}
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    out = on_ranks(probes.block_gathers, [flags], ranks=2, timeout=400).succeeded().out
    shares, kept = json.loads(out.splitlines()[-1])
    assert shares == [1.0] and kept == 0


@slow
def test_blocks_are_gathered_from_nvme_with_fewer_buffers_than_they_have_parameters(job, tmp_path):
    values, rows = job()
    config = read_json(path := shipped_config("zero3-nvme", tmp_path))
    config["zero_optimization"]["offload_param"] |= {"max_in_cpu": 0, "buffer_count": 5}
    path.write_text(json.dumps(config))
    values |= {"deepspeed": path}
    skip_without_libaio(toolkit("train", ranks=2, **values)).succeeded()
    check(values, rows)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"torch_compile": True, "strategy": "pipeline"}, "whole blocks"),
        ({"torch_compile": True, "use_liger_kernel": True}, "--use_liger_kernel"),
        ({"use_liger_kernel": True}, "GPUs only"),
        ({"ddp_backend": "nccl"}, "NCCL needs GPUs"),
        ({"attn_implementation": "flash_attention_2"}, "flash-attn"),
    ],
)
@slow
def test_what_cannot_be_honoured_is_refused(flags, phrase, job):
    toolkit("train", **job()[0], **flags).refused(phrase)


@slow
def test_compiling_without_a_compiler_is_refused(job):
    toolkit("train", environment={"CXX": "no-such-compiler"}, torch_compile=True, **job()[0]).refused("g++")


@slow
def test_a_compile_block_gets_a_notice_that_names_the_flag(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, "compile": {"deepcompile": True}}))
    result = toolkit("config", "--check", tmp_path / "ds.json").succeeded()
    assert "--torch_compile" in result.out + result.err
