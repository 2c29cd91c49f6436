"""Flags that run a tiny model under each strategy, and the comparison of a run with one plain PyTorch process."""

import json

import pytest

from tests.support import reference
from tests.support.ranks import ROOT, read_json, toolkit, write_lines

# fp16 keeps 11 bits, eight times as fine as bf16, which is held to 5%.
FP16_TOLERANCE = 5e-2 / 8


def check(values, rows, **options):
    return reference.assert_same_training(
        values["output_dir"], values["model_name_or_path"], rows, values.get("lora_rank") or 0, **options
    )


def skip_without_libaio(result):
    if "libaio" in result.err:
        pytest.skip("NVMe offload needs libaio-dev")
    return result


def shipped_config(strategy, tmp_path):
    """The shipped file, with even the smallest parameters sharded and buckets that a tiny model overflows."""
    config = read_json(ROOT / "ds_configs" / f"{strategy}.json")
    config["zero_optimization"]["reduce_bucket_size"] = 5000
    if strategy.startswith("zero3"):
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    path = tmp_path / f"{strategy}.json"
    path.write_text(json.dumps(config))
    return path


def strategy_flags(strategy, tmp_path):
    if "zero" in strategy:
        return {"ranks": 2, "deepspeed": shipped_config(strategy, tmp_path)}
    return {"ranks": 1 if strategy == "single" else 2, "strategy": strategy}


def peak_over_shard(values, tmp_path):
    """A rank's peak, in shards of the weights, on rows of two tokens and under a ZeRO-3 that keeps nothing gathered."""
    limits = ("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_prefetch_bucket_size")
    zero = {"stage": 3, "reduce_bucket_size": 1000} | dict.fromkeys(limits, 0)
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    write_lines(values["train_file"], [{"input_ids": [3, 4], "labels": [3, 4]}] * 2)
    toolkit("train", ranks=2, deepspeed=tmp_path / "ds.json", max_steps=2, **values).succeeded()
    rank = read_json(values["output_dir"] / "run.json")["ranks"][0]
    return rank["peak_bytes"] / rank["parameter_bytes"]
