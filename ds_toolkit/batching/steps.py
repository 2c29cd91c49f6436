"""Chooses the rows of each optimizer step, and builds one rank's micro-batches from them.

Which rows form a step depends only on the data, the seed and the global batch size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, count
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from ds_toolkit.batching.batches import Batch, TokenBatch
from ds_toolkit.batching.cached_prefixes import CachedSchedule, links_of_prefixes, with_prefix_cache
from ds_toolkit.batching.collate import prefix_batch
from ds_toolkit.batching.schedule import Group, Groups, Layout, schedule
from ds_toolkit.data.prefixes import Links
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.data.shuffle import seeded_permutation


class Step(TypedDict):
    """One rank's micro-batches for a step, with counts that cover the whole step on all ranks."""

    micro_batches: list[Batch]
    # If the step uses the prefix cache: a batch of the prefixes that the micro-batches read from it.
    prefixes: NotRequired[TokenBatch]
    own_computed_tokens: int
    rows: int
    indices: list[int]
    items: int
    tokens: int
    # `tokens`, minus the shared prefix tokens, plus any padding.
    computed_tokens: int
    shared_tokens: int


class Position(NamedTuple):
    """A run's position in its training data: the epoch, and the index of the next row in that epoch's order."""

    epoch: int = 0
    row: int = 0
    # If the same rows serve several consecutive steps, how many of those steps have been taken.
    repeat: int = 0


# Cached, because the planner, the start-up checks and the dataloader all begin with the same epoch.
@lru_cache(maxsize=1)
def _epoch_order(mixture: tuple[tuple[int, int], ...], seed: int | None, epoch: int) -> NDArray[np.int64]:
    """Return the row indices of one epoch, in training order.

    `mixture` has one pair for each data source: its number of rows, and the number of rows that an epoch takes from it.
    For example, (100, 250) takes every row twice, plus 50 extra rows. The extra rows rotate from epoch to epoch through
    a fixed permutation of the source, so the next epoch gets the other 50.
    """
    chosen, offset = [], 0
    for number, (size, taken) in enumerate(mixture):
        passes, rest = divmod(taken, size)
        chosen.append(offset + np.tile(np.arange(size), passes))
        if rest:
            permutation = np.arange(size) if seed is None else seeded_permutation(size, seed, "mixture", number)
            chosen.append(offset + permutation[(epoch * rest + np.arange(rest)) % size])
        offset += size
    order = np.concatenate(chosen)
    if seed is not None:
        # Use RandomState, because NumPy guarantees that its random streams never change between versions.
        np.random.RandomState([seed, epoch]).shuffle(order)
    return order


@dataclass
class StepOrder:
    """A sampler that yields the row indices of one optimizer step at a time."""

    row_count: int
    global_batch_size: int
    # The seed for shuffling. None keeps the rows in file order.
    seed: int | None
    drop_last: bool = False
    epoch: int = 0
    start: Position = field(default_factory=Position)
    # For each source: its number of rows, and the number of rows that one epoch takes from it under its weight. The
    # rows taken add up to `row_count`.
    mixture: tuple[tuple[int, int], ...] = ()
    # The number of consecutive steps that train on the same rows.
    repeats: int = 1

    @classmethod
    def over(cls, rows: Rows, global_batch_size: int, seed: int | None, drop_last: bool) -> "StepOrder":
        mixture = tuple((len(part), max(1, round(len(part) * part.passes))) for part in rows.each_source)
        return cls(sum(taken for _, taken in mixture), global_batch_size, seed, drop_last, mixture=mixture)

    def __len__(self) -> int:
        return self.steps_from(Position())

    def steps_from(self, position: Position) -> int:
        """Return the number of steps from `position` to the end of its epoch."""
        full, rest = divmod(self.row_count - position.row, self.global_batch_size)
        return (full + bool(rest and not self.drop_last)) * self.repeats - position.repeat

    def settled(self, position: Position) -> Position:
        """Return `position`, or the start of the next epoch if no step is left in this epoch."""
        return position if self.steps_from(position) > 0 else Position(position.epoch + 1)

    def after(self, position: Position, rows: int) -> Position:
        """Return the position that follows a step of `rows` rows at `position`."""
        if position.repeat + 1 < self.repeats:
            return position._replace(repeat=position.repeat + 1)
        return self.settled(Position(position.epoch, position.row + rows))

    def endless(self) -> Iterator[NDArray[np.int64]]:
        """Yield the row indices of every step from `start` on, through any number of epochs."""
        return chain.from_iterable(replace(self, epoch=epoch) for epoch in count(self.start.epoch))

    def __iter__(self) -> Iterator[NDArray[np.int64]]:
        order = _epoch_order(self.mixture or ((self.row_count, self.row_count),), self.seed, self.epoch)
        first = self.start if self.epoch == self.start.epoch else Position()
        for step in range(first.repeat, first.repeat + self.steps_from(first)):
            yield order[first.row + step // self.repeats * self.global_batch_size :][: self.global_batch_size].copy()


class MicroBatch(NamedTuple):
    """The plan for one micro-batch, before its rows are loaded.

    `sequences` has the indices of its token sequences, and `shared` has the number of leading tokens that each sequence
    does not compute. It shares those tokens with the previous sequence, or reads them from the prefix cache.
    """

    sequences: NDArray[np.int64]
    shared: list[int]
    computed_tokens: int
    # If the step uses the prefix cache: the number of each sequence's leading tokens that are in the cache.
    cached: Sequence[int] = ()
    # Whether the micro-batch consists of those cached tokens alone. Such a micro-batch is a rank's last.
    is_prefix_pass: bool = False


def plan_step(rows: Rows, indices: NDArray[np.int64], layout: Layout) -> list[list[MicroBatch]]:
    """Return each rank's planned micro-batches for the step that consists of the rows at `indices`."""
    count = layout.sequences_per_row
    if count > 1:
        # A row's sequences must stay together, so the scheduler treats the row as one sequence, whose length is all the
        # tokens that the row computes.
        numbers, stems, links = rows.sequences.of_whole_rows(indices, count, layout.shares)
        lengths = rows.sequences.sizes[numbers, 0]
        tokens = lengths.sum(axis=1) - (count - 1) * stems if layout.packed else count * lengths.max(axis=1)
        sizes = np.column_stack([tokens, np.zeros_like(tokens)])
    else:
        numbers, links = rows.sequences.of_step(indices, layout.shares)
        sizes, stems = rows.sequences.sizes[numbers], np.zeros_like(numbers)

    def planned(groups: list[Group], caching: CachedSchedule | None = None) -> list[MicroBatch]:
        flat = Groups(groups, caching.links if caching else links)
        sequences, spans = numbers[flat.rows].ravel(), flat.spans(count)
        cached = caching.cached[flat.rows] if caching else np.zeros_like(flat.rows)
        shared = np.column_stack([cached + flat.shared, *[stems[flat.rows]] * (count - 1)]).ravel().tolist()
        uncached = sizes - np.outer(caching.cached, [1, 0]) if caching else sizes
        computed = flat.computed_tokens(uncached, layout.packed).tolist()
        by_sequence = cached.repeat(count).tolist() if caching else []
        return [
            MicroBatch(sequences[span], shared[span], total, by_sequence[span])
            for span, total in zip(spans, computed, strict=True)
        ]

    def tower(groups: list[Group]) -> NDArray[np.float64]:
        values = [rows.sequences.images.computed_values(batch.sequences, batch.shared) for batch in planned(groups)]
        return np.array([layout.tokens_per_value * value for value in values])

    def cacheable() -> NDArray[np.int64]:
        return np.asarray(rows.sequences.unlearnt_lengths(numbers.ravel()).reshape(-1, count).min(axis=1))

    by_rank = schedule(sizes, layout, links, tower if layout.tokens_per_value else None)
    may_cache = layout.caches_prefixes
    if may_cache and links is not None and (caching := with_prefix_cache(sizes, layout, links, by_rank, cacheable)):
        by_row = numbers.reshape(-1, count)
        return [
            [*planned(share, caching), _planned_prefixes(by_row, share, caching.cached, links)]
            for share in caching.groups
        ]
    plan, rounds = planned([*chain.from_iterable(by_rank)]), len(by_rank[0])
    return [plan[start : start + rounds] for start in range(0, len(plan), rounds)]


def _planned_prefixes(
    numbers: NDArray[np.int64], share: list[Group], cached: NDArray[np.int64], links: Links
) -> MicroBatch:
    """Plan the micro-batch of one rank's cached prefixes. `share` has the rows of that rank's other micro-batches.

    `numbers` has the indices of each row's sequences, as (row, sequence).
    """
    own = Groups([sorted(row for group in share for row in group if cached[row])], links)
    lengths = cached[own.rows]
    shared = links_of_prefixes(lengths, own.shared)
    # A row's later sequences start with the same prefix as its first.
    shared = np.column_stack([shared, *[lengths] * (numbers.shape[1] - 1)]).ravel()
    lengths = lengths.repeat(numbers.shape[1])
    total = int((lengths - shared).sum())
    return MicroBatch(numbers[own.rows].ravel(), shared.tolist(), total, lengths.tolist(), is_prefix_pass=True)


def saved_tokens(plan: list[list[MicroBatch]]) -> int:
    """Return how many of a planned step's tokens are not computed, because another sequence starts with them too."""
    batches = chain.from_iterable(plan)
    return sum(-batch.computed_tokens if batch.is_prefix_pass else sum(batch.shared) for batch in batches)


class StepBuilder(Dataset[Step]):
    """A dataset that maps an optimizer step's row indices to this rank's collated micro-batches for that step.

    Every rank computes the same division of the rows among ranks, so no communication is needed.
    """

    def __init__(self, rows: Rows, collate: Callable[[list[Row]], Batch], layout: Callable[[], Layout], rank: int):
        self.rows, self.collate, self.layout, self.rank = rows, collate, layout, rank
        self.items = rows.column("items")

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: NDArray[np.int64]) -> Step:
        own, step = self.plan(indices)
        cache_places: dict[int, NDArray[np.int64]] = {}
        # Load each row once, since its sequences may be in many micro-batches, as the windows of a long text are.
        needed = np.unique(self.rows.sequences.rows[np.concatenate([planned.sequences for planned in own])]).tolist()
        branches = dict(zip(needed, map(branches_of, self.rows.take(needed)), strict=True))
        if own[-1].is_prefix_pass:
            *own, last = own
            prefixes = [
                row["input_ids"][:length] for row, length in zip(self._taken(last, branches), last.cached, strict=True)
            ]
            step["prefixes"], places = prefix_batch(prefixes, last.shared)
            cache_places = dict(zip(last.sequences.tolist(), places, strict=True))
        return step | {"micro_batches": [self.collate(self._taken(planned, branches, cache_places)) for planned in own]}

    def plan(self, indices: NDArray[np.int64]) -> tuple[list[MicroBatch], Step]:
        """Schedule the step that consists of the rows at `indices`, without loading or collating the rows.

        Return two values: the plan of each of this rank's micro-batches, and a `Step` with the step's row and token
        counts. The `Step`'s list of `micro_batches` is left empty.
        """
        plan = plan_step(self.rows, indices, self.layout())
        computed = [sum(batch.computed_tokens for batch in share) for share in plan]
        return plan[self.rank], Step(
            micro_batches=[],
            own_computed_tokens=computed[self.rank],
            rows=len(indices),
            indices=indices.tolist(),
            items=int(self.items[indices].sum()),
            tokens=int(self.rows.sequences.sizes[self.rows.sequences.of_step(indices, shares=False)[0]].sum()),
            computed_tokens=sum(computed),
            shared_tokens=saved_tokens(plan),
        )

    def _taken(
        self, planned: MicroBatch, branches: Mapping[int, list[Row]], cache_places: Mapping[int, NDArray[np.int64]] = {}
    ) -> list[Row]:
        """Return a micro-batch's sequences as rows. `branches` has each row's sequences, by the row's index.

        A row's entry "shared" counts the leading tokens that it does not compute. If all of those tokens are in the
        prefix cache, the entry "cached" says where. `cache_places` has those places by the sequence's index.
        """
        index, numbers = self.rows.sequences, planned.sequences
        taken = []
        for number, shared in zip(numbers.tolist(), planned.shared, strict=True):
            taken.append(branches[index.rows[number]][index.branches[number]])
            if shared:
                taken[-1] = taken[-1] | {"shared": shared}
            if 0 < shared <= len(cache_places.get(number, ())):
                taken[-1]["cached"] = cache_places[number][:shared]
        return taken
