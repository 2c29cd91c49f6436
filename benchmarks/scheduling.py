"""The time that a rank takes to plan a step, beside the step's predicted time on H100s. Prints a Markdown table."""

import json
import subprocess
import sys
import timeit
from functools import partial
from pathlib import Path

import datasets
import numpy as np

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.data.rows import Rows

MODELS = Path(__file__).parent / "suites" / "models"
ROWS_A_RANK, LONGEST, MICRO_BATCH, PREFIX = 8, 2048, 4, 400
# By the count of ranks, the models whose steps the planning is held against.
JOBS = {8: ("llama-1b", "llama-8b"), 1024: ("llama-8b", "llama-70b")}
# How many rows have each prefix, or None for a model whose rows cannot be packed.
CASES = {"nothing shared": 1, "a system prompt": sys.maxsize, "four questions a document": 4, "padded": None}


def rows_with(count: int, rows_a_prefix: int) -> Rows:
    draw = partial(np.random.default_rng(0).integers, dtype=np.int32)
    starts = draw(50_000, size=(-(-count // rows_a_prefix), PREFIX))
    rests = (draw(50_000, size=size) for size in draw(20, LONGEST - PREFIX, count))
    tokens = [np.concatenate([starts[row // rows_a_prefix], rest]) for row, rest in enumerate(rests)]
    sizes = {"source_size": [*map(len, tokens)], "target_size": [0] * count, "items": [1] * count}
    return Rows(None, None, "", datasets.Dataset.from_dict({"input_ids": tokens} | sizes))


def predicted_speed(model: str, ranks: int) -> float:
    """Tokens a second, for full rows that make as many tokens a step."""
    flags = {"config_name": MODELS / f"{model}.json", "gpus": "8xH100", "nodes": ranks // 8, "strategy": "zero3"}
    flags |= {"max_length": LONGEST, "global_batch_size": MICRO_BATCH * ranks}
    command = [sys.executable, "-m", "ds_toolkit", "plan", "--json", *(f"--{k}={v}" for k, v in flags.items())]
    return json.loads(subprocess.check_output(command))["candidates"][0]["tokens_per_second"]


def main() -> None:
    print("| Ranks | Rows | Computed tokens | Planning | Of a predicted step |\n|--:|---|--:|--:|---|")
    for ranks, models in JOBS.items():
        speeds = {model: predicted_speed(model, ranks) for model in models}
        for name, rows_a_prefix in CASES.items():
            rows, packs = rows_with(ROWS_A_RANK * ranks, rows_a_prefix or 1), bool(rows_a_prefix)
            # As under ZeRO-3, where each further micro-batch costs an exchange.
            layout = Layout(ranks, MICRO_BATCH * LONGEST, packed=packs, shares=packs)
            plan = partial(StepBuilder(rows, dict, lambda: layout, 0).plan, np.arange(len(rows)))  # noqa: B023
            computed, seconds = plan()[1]["computed_tokens"], min(timeit.repeat(plan, number=1, repeat=9))
            shares = ", ".join(f"{seconds * speed / computed:.2%} for {model}" for model, speed in speeds.items())
            print(f"| {ranks:,} | {name} | {computed:,} | {1000 * seconds:.1f} ms | {shares} |", flush=True)


if __name__ == "__main__":
    main()
