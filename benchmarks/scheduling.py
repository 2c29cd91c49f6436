"""The time that a rank takes to plan a step of 4,096 rows for 8 ranks, with and without common prefixes."""

import timeit

import datasets
import numpy as np

from ds_toolkit.data.rows import Rows
from ds_toolkit.data.schedule import Layout
from ds_toolkit.data.steps import plan_step

ROWS, RANKS, BUDGET = 4096, 8, 16384
# The count of different prefixes, and their length.
CASES = {"nothing shared": (1, 0), "a system prompt": (1, 400), "four questions a document": (ROWS // 4, 400)}


def rows_with(prefixes: int, length: int) -> Rows:
    generator = np.random.default_rng(0)
    starts = generator.integers(50_000, size=(prefixes, length), dtype=np.int32)
    rests = (generator.integers(50_000, size=size, dtype=np.int32) for size in generator.integers(20, 400, ROWS))
    tokens = [np.concatenate([starts[row % prefixes], rest]) for row, rest in enumerate(rests)]
    table = {"input_ids": tokens, "source_size": [*map(len, tokens)], "target_size": [0] * ROWS}
    return Rows(None, None, "", datasets.Dataset.from_dict(table))


def main() -> None:
    layout, step = Layout(RANKS, BUDGET, packed=True, micro_batch_cost=1024, shares=True), np.arange(ROWS)
    print("| Rows | Tokens | Computed | Planning |\n|---|--:|--:|--:|")
    for name, case in CASES.items():
        rows = rows_with(*case)
        computed = sum(each.computed_tokens for share in plan_step(rows, step, layout) for each in share)
        seconds = min(timeit.repeat(lambda: plan_step(rows, step, layout), number=1, repeat=9))  # noqa: B023
        print(f"| {name} | {rows.sizes().sum():,} | {computed:,} | {1000 * seconds:.0f} ms |")


if __name__ == "__main__":
    main()
