"""Which rows make each optimizer step. That depends on the data, the seed and the global batch size alone."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, count
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ds_toolkit.batching.groups import Group, Groups
from ds_toolkit.batching.schedule import Layout, schedule
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.data.shuffle import drawn_order

Batch = dict[str, Any]


class Step(TypedDict):
    """One rank's share of a step, with the whole step's counts."""

    micro_batches: list[Batch]
    own_computed_tokens: int
    rows: int
    indices: list[int]
    items: int
    tokens: int
    # The tokens less those that were shared, and with any padding.
    computed_tokens: int
    shared_tokens: int


class Position(NamedTuple):
    """The next row to train on, by its place in an epoch's order."""

    epoch: int = 0
    row: int = 0
    # The steps already taken on the rows from here, where each set of rows serves several.
    repeat: int = 0


# The planner, the checks at start-up and the loader all begin at the same epoch.
@lru_cache(maxsize=1)
def _epoch_order(mixture: tuple[tuple[int, int], ...], seed: int | None, epoch: int) -> NDArray[np.int64]:
    """An epoch's rows: the whole passes over each source, and for a part of a pass its next rows in one fixed order.

    So half a pass meets every row within two epochs.
    """
    chosen, offset = [], 0
    for number, (size, taken) in enumerate(mixture):
        passes, rest = divmod(taken, size)
        chosen.append(offset + np.tile(np.arange(size), passes))
        if rest:
            turn = np.arange(size) if seed is None else drawn_order(size, seed, "mixture", number)
            chosen.append(offset + turn[(epoch * rest + np.arange(rest)) % size])
        offset += size
    order = np.concatenate(chosen)
    if seed is not None:
        # RandomState, because numpy promises never to change its streams.
        np.random.RandomState([seed, epoch]).shuffle(order)
    return order


@dataclass
class StepOrder:
    """A sampler whose every element is the row indices of one step."""

    row_count: int
    global_batch_size: int
    # None keeps the file's order.
    seed: int | None
    drop_last: bool = False
    epoch: int = 0
    start: Position = field(default_factory=Position)
    # Where sources have weights: each one's rows, and how many of them an epoch takes. These add up to `row_count`.
    mixture: tuple[tuple[int, int], ...] = ()
    # The steps in a row that take the same rows.
    repeats: int = 1

    @classmethod
    def over(cls, rows: Rows, global_batch_size: int, seed: int | None, drop_last: bool) -> "StepOrder":
        mixture = tuple((len(part), max(1, round(len(part) * part.passes))) for part in rows.each_source)
        return cls(sum(taken for _, taken in mixture), global_batch_size, seed, drop_last, mixture=mixture)

    def __len__(self) -> int:
        return self.steps_from(Position())

    def steps_from(self, position: Position) -> int:
        """The count of steps from here to the end of the epoch."""
        full, rest = divmod(self.row_count - position.row, self.global_batch_size)
        return (full + bool(rest and not self.drop_last)) * self.repeats - position.repeat

    def settled(self, position: Position) -> Position:
        """The position itself, or the next epoch's start if no step is left at it."""
        return position if self.steps_from(position) > 0 else Position(position.epoch + 1)

    def after(self, position: Position, rows: int) -> Position:
        if position.repeat + 1 < self.repeats:
            return position._replace(repeat=position.repeat + 1)
        return self.settled(Position(position.epoch, position.row + rows))

    def endless(self) -> Iterator[NDArray[np.int64]]:
        """The steps from `start` on, through any number of epochs."""
        return chain.from_iterable(replace(self, epoch=epoch) for epoch in count(self.start.epoch))

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        order = _epoch_order(self.mixture or ((self.row_count, self.row_count),), self.seed, self.epoch)
        first = self.start if self.epoch == self.start.epoch else Position()
        for step in range(first.repeat, first.repeat + self.steps_from(first)):
            yield order[first.row + step // self.repeats * self.global_batch_size :][: self.global_batch_size].copy()


class MicroBatch(NamedTuple):
    """A micro-batch as planned: its sequences, and the tokens that each shares with the one before it."""

    sequences: NDArray[np.int64]
    shared: list[int]
    computed_tokens: int


def plan_step(rows: Rows, indices: NDArray[np.int64], layout: Layout) -> list[list[MicroBatch]]:
    """Each rank's micro-batches for the step that these rows make."""
    count = layout.sequences_per_row
    if count > 1:
        # The scheduler takes such a row for one sequence, of all the tokens that the row computes.
        numbers, stems, links = rows.sequences.of_whole_rows(indices, count, layout.shares)
        lengths = rows.sequences.sizes[numbers, 0]
        tokens = lengths.sum(axis=1) - (count - 1) * stems if layout.packed else count * lengths.max(axis=1)
        sizes = np.column_stack([tokens, np.zeros_like(tokens)])
    else:
        numbers, links = rows.sequences.of_step(indices, layout.shares)
        sizes, stems = rows.sequences.sizes[numbers], np.zeros_like(numbers)

    def planned(groups: list[Group]) -> list[MicroBatch]:
        laid = Groups(groups, links)
        sequences, spans = numbers[laid.rows].ravel(), laid.spans(count)
        shared = np.column_stack([laid.shared, *[stems[laid.rows]] * (count - 1)]).ravel().tolist()
        computed = laid.computed_tokens(sizes, layout.packed).tolist()
        return [MicroBatch(sequences[span], shared[span], each) for span, each in zip(spans, computed, strict=True)]

    def tower(groups: list[Group]) -> NDArray[np.float64]:
        values = [rows.sequences.images.computed_values(each.sequences, each.shared) for each in planned(groups)]
        return np.array([layout.tokens_per_value * each for each in values])

    shares = schedule(sizes, layout, links, tower if layout.tokens_per_value else None)
    plan, rounds = planned([*chain.from_iterable(shares)]), len(shares[0])
    return [plan[start : start + rounds] for start in range(0, len(plan), rounds)]


class StepBuilder(Dataset[Step]):
    """Maps a step's row indices to this rank's micro-batches. Every rank derives the same schedule by itself."""

    def __init__(self, rows: Rows, collate: Callable[[list[Row]], Batch], layout: Callable[[], Layout], rank: int):
        self.rows, self.collate, self.layout, self.rank = rows, collate, layout, rank
        self.items = rows.column("items")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: NDArray[np.int64]) -> Step:
        own, step = self.plan(indices)
        return step | {"micro_batches": [self.collate(self._taken(each)) for each in own]}

    def plan(self, indices: NDArray[np.int64]) -> tuple[list[MicroBatch], Step]:
        """This rank's micro-batches as planned, and the step without them."""
        plan = plan_step(self.rows, indices, self.layout())
        computed = [sum(each.computed_tokens for each in share) for share in plan]
        return plan[self.rank], Step(
            micro_batches=[],
            own_computed_tokens=computed[self.rank],
            rows=len(indices),
            indices=indices.tolist(),
            items=int(self.items[indices].sum()),
            tokens=int(self.rows.sequences.sizes[self.rows.sequences.of_step(indices, shares=False)[0]].sum()),
            computed_tokens=sum(computed),
            shared_tokens=sum(sum(each.shared) for share in plan for each in share),
        )

    def _taken(self, planned: MicroBatch) -> list[Row]:
        index, numbers = self.rows.sequences, planned.sequences
        rows = zip(self.rows.take(index.rows[numbers].tolist()), index.branches[numbers], planned.shared, strict=True)
        return [
            branches_of(row)[at] | {"shared": shared} if shared else branches_of(row)[at] for row, at, shared in rows
        ]
