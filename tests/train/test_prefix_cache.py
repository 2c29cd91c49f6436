"""Runs that use the prefix cache equal one plain process, and compute a prefix once on each rank."""

import pytest

from tests.pairs.cases import CACHED_PREFIX, Case
from tests.pairs.combinations import Combination
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "words",
    [
        "causal_lm zero3 full selective fp32",
        "dpo ddp lora kept fp32",
        *map(exhaustive, ("causal_lm single full kept fp16", "causal_lm zero2 lora selective bf16")),
        *map(exhaustive, ("causal_lm zero1 dora kept fp32", "causal_lm tp full selective fp32")),
        *map(exhaustive, ("kto zero3-offload lora kept fp32", "simpo zero2-offload full kept fp32")),
        *map(exhaustive, ("grpo zero3 full kept fp32", "grpo ddp lora selective fp32")),
        exhaustive("causal_lm zero3 lora selective fp32 compiled"),
    ],
)
def test_a_cached_prefix_trains_the_same_model(words, model_folder, tmp_path):
    task, strategy, adapter, checkpointing, precision, *compiled = words.split()
    combination = Combination(
        *(task, strategy, "llama", adapter, "unquantised", "compiled" if compiled else "eager", "cached"),
        *("whole", "token_budget", checkpointing, "uninterrupted", "disk", precision),
    )
    case = Case(combination, model_folder("llama"), tmp_path)
    toolkit("train", **case.flags, **case.layout(strategy)).succeeded()
    case.check()
    first = read_lines(case.output / "metrics.jsonl")[0]
    assert read_json(case.output / "run.json")["fast_paths"]["prefix_cache"]
    # Every row exceeds the token budget, so without the cache each of a step's 11 rows would compute the prefix.
    assert first["computed_tokens"] <= first["tokens"] - (11 - 2) * (len(CACHED_PREFIX) - 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"lora_rank": 2, "lora_dropout": 0.1, "strategy": "single"}, "would get other dropout"),
        exhaustive({"strategy": "pipeline", "ranks": 2}, "the pipeline engine"),
    ],
)
def test_the_cache_is_off_where_it_would_be_wrong(options, reason, job):
    values = job()[0] | options | {"share_prefixes": True, "max_steps": 1}
    toolkit("train", **values).succeeded()
    record = read_json(values["output_dir"] / "run.json")
    assert record["fast_paths"]["shared_prefixes"] and reason in record["fast_paths_off"]["prefix_cache"]
