"""Divides the rows of one step among ranks and micro-batches. The division affects the step's cost, never its result.

A "group" is the rows of one micro-batch. A "round" is one micro-batch on every rank: the ranks run these at the same
time, so a round takes as long as its largest micro-batch. `data/prefixes.py` explains "tree order" and "links".
"""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.prefixes import MIN_SHARED, Links, links_within

# Shape (rows, 2): each row's source tokens and target tokens. Only an encoder-decoder has target tokens.
Sizes = NDArray[np.int64]
# The rows of one micro-batch, as indices into the step's rows.
Group = list[int]
# Returns a number for each of the given groups, such as its work in tokens.
Measure = Callable[[list[Group]], NDArray[Any]]

_ROUNDS_AHEAD, _SWAPS_TRIED = 3, 8
# If the work of two micro-batches differs by less than this fraction, it is not worth searching for rows to swap.
_EVEN_ENOUGH = 0.002


@dataclass(frozen=True)
class Layout:
    """The scheduler's settings: the number of ranks, and the limits on what one micro-batch may hold."""

    ranks: int
    # The most tokens that a micro-batch of several rows may compute, padding included. A longer row runs alone.
    token_budget: int
    # Whether the rows of a micro-batch are concatenated, so that there is no padding.
    packed: bool = False
    # The number of padding tokens that an extra micro-batch must save to be worthwhile. None: use as few micro-batches
    # as the token budget allows.
    micro_batch_cost: int | None = None
    # The minimum number of micro-batches for each rank, provided that there are enough rows.
    least_micro_batches: int = 1
    # The number of pipeline stages. Filling and draining the pipeline adds time to every step.
    stages: int = 1
    # Whether a prefix that packed rows have in common is computed only once.
    shares: bool = False
    # A row whose source or target has more tokens than this gets a micro-batch of its own.
    isolation_length: int | None = None
    # The number of sequences in every row, if the loss needs all of a row's sequences in the same micro-batch.
    sequences_per_row: int = 1
    # The vision tower's work for one pixel value, expressed in language-model tokens.
    tokens_per_value: float = 0.0
    # Whether a rank may compute a shared prefix once for all its micro-batches, by keeping its keys and values.
    caches_prefixes: bool = False


class Groups:
    """Counts the tokens that each of several micro-batches computes. Each of `groups` lists one micro-batch's rows.

    The rows' indices are stored in flat NumPy arrays, because a large step has thousands of micro-batches.

    Pass `links` to count shared prefixes only once. `links[i]` is the number of leading tokens that row i shares with
    row i - 1. The rows must then be sorted by their tokens, and each group must list its rows in ascending order.
    """

    def __init__(self, groups: Sequence[Group], links: Links | None = None) -> None:
        self.rows = np.fromiter(chain.from_iterable(groups), np.int64)
        self.counts = np.fromiter(map(len, groups), np.int64)
        self._starts = (self.counts.cumsum() - self.counts)[self.counts > 0]
        # For each row, the number of leading tokens that it shares with the previous row of its group.
        self.shared = links_within(self.rows, links)
        self.shared[self._starts] = 0

    def computed_tokens(self, sizes: Sizes, packed: bool) -> NDArray[np.int64]:
        """Return the number of tokens that each micro-batch computes.

        If the rows are `packed`, a prefix that they share counts only once. Otherwise the rows are padded, and the
        padding counts too.
        """
        tokens, has_rows = np.zeros_like(self.counts), self.counts > 0
        if packed:
            tokens[has_rows] = np.add.reduceat(np.add(*sizes[self.rows].T) - self.shared, self._starts)
        else:
            tokens[has_rows] = self.counts[has_rows] * np.add(*np.maximum.reduceat(sizes[self.rows], self._starts).T)
        return tokens

    def spans(self, per_row: int = 1) -> list[slice]:
        """Return the slice of `self.rows` that holds each micro-batch's rows.

        With `per_row=2`, for example, the slices are for an array that has two entries for each row.
        """
        return [slice(*ends) for ends in pairwise([0, *(per_row * self.counts.cumsum()).tolist()])]


def schedule(
    sizes: Sizes, layout: Layout, links: Links | None = None, tower: Measure | None = None
) -> list[list[Group]]:
    """Divide a step's rows among ranks and micro-batches. `result[rank][i]` lists the rows of one micro-batch.

    All ranks get the same number of micro-batches, because they must call the same collectives. Some micro-batches may
    therefore be empty.

    Pass `links` if shared prefixes are computed only once. `links[i]` is the number of leading tokens that row i shares
    with row i - 1. The rows must then be sorted by their tokens, and each micro-batch keeps that order.

    `tower` is a function that estimates the vision tower's cost for each micro-batch, in language-model tokens.
    """
    groups = _with_long_rows_alone(sizes, layout, links)
    groups += [[] for _ in range(-len(groups) % layout.ranks)]

    def tokens(groups: list[Group]) -> NDArray[np.int64]:
        return Groups(groups, links).computed_tokens(sizes, layout.packed)

    def work(groups: list[Group]) -> NDArray[Any]:
        return tokens(groups) + (tower(groups) if tower else 0)

    if tower and layout.ranks > 1 and layout.isolation_length is None:
        _even_out_work(groups, work, lambda groups: tokens(groups).max() <= layout.token_budget)
    # Put micro-batches of similar cost into the same round. Reversing every second round balances the ranks' totals.
    rounds = (-work(groups)).argsort(kind="stable").reshape(-1, layout.ranks)
    rounds[1::2] = rounds[1::2, ::-1]
    return [[*map(groups.__getitem__, share)] for share in rounds.T.tolist()]


def _with_long_rows_alone(sizes: Sizes, layout: Layout, links: Links | None) -> list[Group]:
    """Divide the rows into micro-batches, and put each long row into a micro-batch by itself.

    A row is long if it exceeds `layout.token_budget` or `layout.isolation_length`.
    """
    is_long = np.add(*sizes.T) > layout.token_budget
    if layout.isolation_length is not None:
        is_long |= sizes.max(axis=1) > layout.isolation_length
    if not is_long.any():
        return [group if links is None else sorted(group) for group in _grouped(sizes, layout, links) if group]
    alone, rest = [[row] for row in np.flatnonzero(is_long).tolist()], np.flatnonzero(~is_long).tolist()
    if not rest:
        return alone
    links_of_rest = None if links is None else Groups([rest], links).shared

    def beside_long_rows(layout: Layout) -> list[Group]:
        groups = _with_long_rows_alone(sizes[rest], layout, links_of_rest)
        return alone + [[rest[row] for row in group] for group in groups]

    options = [beside_long_rows(layout)]
    # If the last round leaves some ranks idle, putting the short rows into fewer groups may save that whole round.
    surplus = len(options[0]) % layout.ranks
    if surplus and (slots := len(options[0]) - surplus - len(alone)) > 0:
        options.append(beside_long_rows(replace(layout, ranks=slots, least_micro_batches=1)))
    return min(options, key=lambda groups: _duration(groups, sizes, layout, links))


def _grouped(sizes: Sizes, layout: Layout, links: Links | None) -> list[Group]:
    """Divide rows, none of which exceeds the token budget, into micro-batches."""
    if not layout.packed:
        return _sort_and_cut(sizes, layout)
    lengths = np.add(*sizes.T)
    if links is None or not links.any():
        return _pack(lengths, layout)
    candidates = cuts_of_tree(lengths, links, layout) + _packs_of_subtrees(lengths, links, layout)
    return min(candidates, key=lambda groups: _duration(groups, sizes, layout, links))


def _duration(groups: list[Group], sizes: Sizes, layout: Layout, links: Links | None = None) -> int:
    """Estimate how long a step with these micro-batches takes, in units of the time for one token.

    The ranks run one micro-batch each at a time, and each such round takes as long as its largest micro-batch.
    """
    costs = Groups([*filter(None, groups)], links).computed_tokens(sizes, layout.packed)
    rounds = np.sort(costs)[:: -layout.ranks]
    return int(rounds.sum() + len(rounds) * (layout.micro_batch_cost or 0) + (layout.stages - 1) * rounds[0])


def _least_rounds(rows: int, layout: Layout) -> int:
    return min(layout.least_micro_batches, -(-rows // layout.ranks))


def cuts_of_tree(lengths: NDArray[np.int64], links: Links, layout: Layout) -> list[list[Group]]:
    """Cut the list of rows into micro-batches of about equal cost. Return one or more candidate ways of doing so.

    Each micro-batch takes consecutive rows, because the rows are sorted so that neighbours share the longest prefixes.
    Pipeline parallelism gets several candidates, with different numbers of micro-batches. More micro-batches keep
    the pipeline's stages busier, but each extra micro-batch must compute a shared prefix again.
    """
    rows, computed = [*range(len(lengths))], (lengths - links).cumsum()

    def cut(limit: int) -> list[int]:
        ends, reach = [0], computed.searchsorted(computed - lengths + limit, side="right").data
        while (start := ends[-1]) < len(rows):
            ends.append(reach[start])
        return ends

    fewest = -(-(len(cut(layout.token_budget)) - 1) // layout.ranks)
    round_counts = {max(fewest, layout.least_micro_batches >> halved) for halved in range(layout.least_micro_batches)}
    return [_tightest_cut(rows, cut, rounds, lengths.max(), computed[-1], layout) for rounds in sorted(round_counts)]


def _tightest_cut(
    rows: list[int], cut: Callable[[int], list[int]], rounds: int, longest: int, total: int, layout: Layout
) -> list[Group]:
    """Cut `rows` into at most `rounds` micro-batches per rank, using the lowest token limit that achieves this.

    `cut` takes a token limit, and returns the boundaries of the micro-batches. `longest` is the length of the longest
    row, and `total` is the number of tokens to compute for all rows.
    """
    slots = rounds * layout.ranks
    limits = range(max(longest, total // slots), layout.token_budget + 1)
    index = bisect_left(limits, True, key=lambda limit: len(cut(limit)) - 1 <= slots)
    return [rows[start:end] for start, end in pairwise(cut(limits[index]))]


def _packs_of_subtrees(lengths: NDArray[np.int64], links: Links, layout: Layout) -> list[list[Group]]:
    """Divide rows into micro-batches without splitting any subtree of the rows' prefix tree.

    For example, if all rows share a system prompt, a subtree is a set of rows that also share a question. Subtrees can
    be packed in any combination, which balances the micro-batches better than cutting the sorted rows does.

    Return a list of candidate divisions. It has one member, or none if a subtree exceeds the token budget.
    """
    root = int(links[1:].min())
    starts = np.flatnonzero(links < root + MIN_SHARED)
    weights = np.add.reduceat(lengths - links, starts) + links[starts] - root
    room = layout.token_budget - root
    if not 0 < weights.max() <= room:
        return []
    ends = [*starts.tolist(), len(lengths)]
    packs = _pack(weights, replace(layout, token_budget=room))
    if len(starts) == len(lengths):
        # Every subtree is a single row.
        return [[*map(sorted, packs)]]
    return [[[row for subtree in sorted(pack) for row in range(ends[subtree], ends[subtree + 1])] for pack in packs]]


def _pack(weights: NDArray[np.int64], layout: Layout) -> list[Group]:
    """Pack items into as few micro-batches per rank as the token budget allows. Return each micro-batch's items.

    An item is a row or a set of rows, and `weights` gives each item's number of tokens. The items are taken heaviest
    first, and each joins the micro-batch that is lightest so far.
    """
    lengths, longest_first = weights.tolist(), (-weights).argsort(kind="stable").tolist()
    fewest = -(-sum(lengths) // (layout.token_budget * layout.ranks))
    # The loop ends at the latest when every row has a group of its own.
    for rounds in count(max(_least_rounds(len(lengths), layout), fewest)):
        slots = rounds * layout.ranks
        groups: list[Group] = [[] for _ in range(slots)]
        # Each entry encodes a group's load and its index in one integer, which the heap compares faster than a tuple.
        lightest = [*range(slots)]
        for row in longest_first:
            groups[lightest[0] % slots].append(row)
            heapq.heapreplace(lightest, lightest[0] + slots * lengths[row])
        if _even_out(groups, lengths, layout.token_budget) <= layout.token_budget:
            break
    return groups


def _even_out(groups: list[Group], lengths: list[int], budget: int) -> int:
    """Swap rows between the largest and the smallest micro-batch while that narrows the gap between them.

    Return the number of tokens in the largest micro-batch afterwards.
    """
    loads = [sum(map(lengths.__getitem__, group)) for group in groups]
    for _ in range(4 * len(groups)):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        if (gap := loads[heavy] - loads[light]) <= 1 or (gap < _EVEN_ENOUGH * loads[heavy] and loads[heavy] <= budget):
            break
        # Consider only one row of each length, which keeps this cheap for groups of many short rows.
        heavy_rows, light_rows = ({lengths[row]: row for row in groups[index]} for index in (heavy, light))
        light_lengths = sorted(light_rows)
        # The best swap moves half of the gap, so each row tries only the two partners that come closest to that.
        nearest = ((given, bisect_left(light_lengths, given - gap / 2)) for given in heavy_rows)
        pairs = (
            (given, taken)
            for given, index_in_light in nearest
            for taken in light_lengths[max(0, index_in_light - 1) : index_in_light + 1]
        )
        swaps = [(abs(gap - 2 * (given - taken)), given, taken) for given, taken in pairs if 0 < given - taken < gap]
        if not swaps:
            break
        _, given, taken = min(swaps)
        groups[heavy][groups[heavy].index(heavy_rows[given])] = light_rows[taken]
        groups[light][groups[light].index(light_rows[taken])] = heavy_rows[given]
        loads[heavy] -= given - taken
        loads[light] += given - taken
    return max(loads)


def _even_out_work(groups: list[Group], work: Measure, fit: Callable[[list[Group]], bool]) -> None:
    """Balance the micro-batches in `groups` in place, by moving or swapping rows between the heaviest and the lightest.

    `work` returns the cost of each given micro-batch. `fit` returns whether the given micro-batches are within the
    token budget. A change is made only if it fits and lowers the cost of the heavier micro-batch. Balancing stops when
    no such change is found.
    """
    loads, row_work = work(groups).tolist(), work([[row] for row in range(sum(map(len, groups)))]).tolist()
    for _ in row_work:
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        if heavy == light:
            return
        # Consider only one row of each weight, and try first the swaps that move closest to half of the gap.
        heavy_rows, light_rows = ({row_work[row]: [row] for row in groups[index]} for index in (heavy, light))
        swaps = sorted(
            product(heavy_rows, light_rows := light_rows | {0: []}),
            key=lambda swap: abs(swap[0] - swap[1] - (loads[heavy] - loads[light]) / 2),
        )
        for given, taken in swaps[:_SWAPS_TRIED]:
            pair = [sorted({*groups[index]} ^ {*heavy_rows[given], *light_rows[taken]}) for index in (heavy, light)]
            if fit(pair) and max(new := work(pair).tolist()) < loads[heavy]:
                (groups[heavy], groups[light]), (loads[heavy], loads[light]) = pair, new
                break
        else:
            return


def _sort_and_cut(sizes: Sizes, layout: Layout) -> list[Group]:
    """Group rows that will be padded: sort them by length, and cut the sorted list into micro-batches."""
    order = np.lexsort(-sizes.T[::-1])
    longest_first, (sources, targets), lengths = order.tolist(), sizes[order].T.tolist(), np.add(*sizes[order].T)
    longest_target = max(targets)
    min_groups = layout.least_micro_batches * layout.ranks if layout.least_micro_batches > 1 else 0

    def padded(start: int, end: int) -> int:
        return int((end - start) * (sources[start] + max(targets[start:end])))

    def cut(limit: int) -> list[int]:
        """Return the boundaries of the micro-batches, if each is filled with as many rows as fit in `limit` tokens."""
        ends, reach = [0], np.minimum(len(sizes), np.arange(len(sizes)) + limit // np.maximum(1, lengths)).data
        while (start := ends[-1]) < len(sizes):
            end = reach[start]
            # The rows are sorted by source length, so only the target of a later row can be longer than this row's.
            if targets[start] < longest_target and padded(start, end) > limit:
                end = start + bisect_right(range(start + 1, end), limit, key=partial(padded, start))
            ends.append(end)
        return ends

    def cut_evenly(rounds: int) -> list[Group]:
        """Cut the rows into `rounds` micro-batches per rank, so that the largest one is as small as possible."""
        groups = _tightest_cut(longest_first, cut, rounds, lengths.max(), lengths.sum(), layout)
        while len(groups) < min(min_groups, len(sizes)):
            # One long row can raise the limit so far that the short rows fill fewer groups than a pipeline needs. Halve
            # the group with the most rows.
            longest = max(groups, key=len)
            groups.append([longest.pop() for _ in range(len(longest) // 2)])
        return groups + [[] for _ in range(-len(groups) % layout.ranks)]

    def duration(groups: list[Group]) -> int:
        return _duration(groups, sizes, replace(layout, stages=1))

    fewest = max(_least_rounds(len(sizes), layout), -(-(len(cut(layout.token_budget)) - 1) // layout.ranks))
    best = cut_evenly(fewest)
    if layout.micro_batch_cost is not None:
        # One extra round may save nothing although two save a lot, so look several rounds ahead.
        for rounds in count(fewest + 1):
            finer = cut_evenly(rounds)
            if duration(finer) < duration(best):
                best = finer
            elif rounds >= len(best) // layout.ranks + _ROUNDS_AHEAD:
                break
    return best
