"""Spreading one step's rows over ranks and micro-batches. The choice changes the step's cost, never its result."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.groups import Group, Groups, Sizes
from ds_toolkit.data.prefixes import LEAST_SHARED, Links

# Of each of some groups, a number: such as its work, in tokens.
Measure = Callable[[list[Group]], NDArray[Any]]

_ROUNDS_AHEAD, _SWAPS_TRIED = 3, 8
# Loads that differ by less than this share are not worth the search for a swap.
_EVEN_ENOUGH = 0.002


@dataclass(frozen=True)
class Layout:
    """The ranks and limits for which a step is scheduled."""

    ranks: int
    # No micro-batch of several rows computes more tokens than this, padding included. A larger row runs alone.
    token_budget: int
    # Rows lie end to end, so that there is no padding.
    packed: bool = False
    # Padding that one more micro-batch must save to be worth it. None: use as few as the budget allows.
    micro_batch_cost: int | None = None
    # Micro-batches that each rank should have at least, as far as the rows go.
    least_micro_batches: int = 1
    # Of a pipeline, which fills and drains in each step.
    stages: int = 1
    # Whether packed rows compute their common prefixes once.
    shares: bool = False
    # A row with more tokens than this in a stack gets a micro-batch to itself.
    isolation_length: int | None = None
    # Above 1, every row has so many sequences, which its loss needs in one micro-batch.
    sequences_per_row: int = 1
    # A vision tower's work on each number of an image, in tokens.
    tokens_per_value: float = 0.0


def schedule(
    sizes: Sizes, layout: Layout, links: Links | None = None, tower: Measure | None = None
) -> list[list[Group]]:
    """For each rank, the row indices of each of its micro-batches.

    Every rank gets the same number, because they meet in collectives; some may be empty. With `links`, the rows are in
    tree order, and so is each micro-batch. `tower` gives the work on each micro-batch's images, in tokens.
    """
    groups = _with_long_rows_alone(sizes, layout, links)
    groups += [[] for _ in range(-len(groups) % layout.ranks)]

    def tokens(groups: list[Group]) -> NDArray[np.int64]:
        return Groups(groups, links).computed_tokens(sizes, layout.packed)

    def work(groups: list[Group]) -> NDArray[Any]:
        return tokens(groups) + (tower(groups) if tower else 0)

    if tower and layout.ranks > 1 and layout.isolation_length is None:
        _even_out_work(groups, work, lambda groups: tokens(groups).max() <= layout.token_budget)
    # Ranks run their n-th micro-batches side by side, so those should be alike. Dealing to and fro evens the totals.
    rounds = (-work(groups)).argsort(kind="stable").reshape(-1, layout.ranks)
    rounds[1::2] = rounds[1::2, ::-1]
    return [[*map(groups.__getitem__, share)] for share in rounds.T.tolist()]


def _with_long_rows_alone(sizes: Sizes, layout: Layout, links: Links | None) -> list[Group]:
    """Give each row above the budget or the isolation length a group of its own, and group the others."""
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
    # The long rows leave some ranks idle in their last round. Fewer groups of the others may save a whole round.
    surplus = len(options[0]) % layout.ranks
    if surplus and (places := len(options[0]) - surplus - len(alone)) > 0:
        options.append(beside_long_rows(replace(layout, ranks=places, least_micro_batches=1)))
    return min(options, key=lambda groups: _duration(groups, sizes, layout, links))


def _grouped(sizes: Sizes, layout: Layout, links: Links | None) -> list[Group]:
    if not layout.packed:
        return _sort_and_cut(sizes, layout)
    lengths = np.add(*sizes.T)
    if links is None or not links.any():
        return _pack(lengths, layout)
    candidates = _cuts_of_tree(lengths, links, layout) + _packs_of_subtrees(lengths, links, layout)
    return min(candidates, key=lambda groups: _duration(groups, sizes, layout, links))


def _duration(groups: list[Group], sizes: Sizes, layout: Layout, links: Links | None = None) -> int:
    """A step's time, in tokens: each round takes as long as its largest micro-batch."""
    costs = Groups([*filter(None, groups)], links).computed_tokens(sizes, layout.packed)
    rounds = np.sort(costs)[:: -layout.ranks]
    return int(rounds.sum() + len(rounds) * (layout.micro_batch_cost or 0) + (layout.stages - 1) * rounds[0])


def _least_rounds(rows: int, layout: Layout) -> int:
    return min(layout.least_micro_batches, -(-rows // layout.ranks))


def _cuts_of_tree(lengths: NDArray[np.int64], links: Links, layout: Layout) -> list[list[Group]]:
    """Even cuts of the tree order, which repeat the least. A pipeline has a choice, since each cut repeats a path."""
    rows, computed = [*range(len(lengths))], (lengths - links).cumsum()

    def cut(limit: int) -> list[int]:
        ends, reach = [0], computed.searchsorted(computed - lengths + limit, side="right").data
        while (start := ends[-1]) < len(rows):
            ends.append(reach[start])
        return ends

    def cut_evenly(rounds: int) -> list[Group]:
        limits = range(max(lengths.max(), computed[-1] // (rounds * layout.ranks)), layout.token_budget + 1)
        least = bisect_left(limits, True, key=lambda limit: len(cut(limit)) - 1 <= rounds * layout.ranks)
        return [rows[start:end] for start, end in pairwise(cut(limits[least]))]

    fewest = -(-(len(cut(layout.token_budget)) - 1) // layout.ranks)
    wanted = {max(fewest, layout.least_micro_batches >> halved) for halved in range(layout.least_micro_batches)}
    return [cut_evenly(rounds) for rounds in sorted(wanted)]


def _packs_of_subtrees(lengths: NDArray[np.int64], links: Links, layout: Layout) -> list[list[Group]]:
    """Whole subtrees below the prefix that all rows have, if they fit. Free of the order, they balance better."""
    root = int(links[1:].min())
    starts = np.flatnonzero(links < root + LEAST_SHARED)
    weights = np.add.reduceat(lengths - links, starts) + links[starts] - root
    room = layout.token_budget - root
    if not 0 < weights.max() <= room:
        return []
    ends = [*starts.tolist(), len(lengths)]
    packs = _pack(weights, replace(layout, token_budget=room))
    if len(starts) == len(lengths):
        return [[*map(sorted, packs)]]
    return [[[row for subtree in sorted(pack) for row in range(ends[subtree], ends[subtree + 1])] for pack in packs]]


def _pack(weights: NDArray[np.int64], layout: Layout) -> list[Group]:
    lengths, longest_first = weights.tolist(), (-weights).argsort(kind="stable").tolist()
    fewest = -(-sum(lengths) // (layout.token_budget * layout.ranks))
    # This ends, at the latest when every row has a group to itself.
    for rounds in count(max(_least_rounds(len(lengths), layout), fewest)):
        places = rounds * layout.ranks
        groups: list[Group] = [[] for _ in range(places)]
        # A group's load and its index as one number, which a heap compares faster than a pair.
        lightest = [*range(places)]
        for row in longest_first:
            groups[lightest[0] % places].append(row)
            heapq.heapreplace(lightest, lightest[0] + places * lengths[row])
        if _even_out(groups, lengths, layout.token_budget) <= layout.token_budget:
            break
    return groups


def _even_out(groups: list[Group], lengths: list[int], budget: int) -> int:
    """Swap rows between the heaviest group and the lightest while that narrows their gap; return the heaviest load."""
    loads = [sum(map(lengths.__getitem__, group)) for group in groups]
    for _ in range(4 * len(groups)):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        if (gap := loads[heavy] - loads[light]) <= 1 or (gap < _EVEN_ENOUGH * loads[heavy] and loads[heavy] <= budget):
            break
        # One row of each length will do, which keeps this cheap for groups of many short rows.
        give, take = ({lengths[row]: row for row in groups[index]} for index in (heavy, light))
        backs = sorted(take)
        # The best swap moves half of the gap, so each row need only try the two nearest to that.
        nearest = ((out, bisect_left(backs, out - gap / 2)) for out in give)
        pairs = ((out, back) for out, at in nearest for back in backs[max(0, at - 1) : at + 1])
        swaps = [(abs(gap - 2 * (out - back)), out, back) for out, back in pairs if 0 < out - back < gap]
        if not swaps:
            break
        _, out, back = min(swaps)
        groups[heavy][groups[heavy].index(give[out])] = take[back]
        groups[light][groups[light].index(take[back])] = give[out]
        loads[heavy] -= out - back
        loads[light] += out - back
    return max(loads)


def _even_out_work(groups: list[Group], work: Measure, fit: Callable[[list[Group]], bool]) -> None:
    """Move or swap rows between the heaviest group and the lightest, for as long as that helps and both still fit."""
    loads, alone = work(groups).tolist(), work([[row] for row in range(sum(map(len, groups)))]).tolist()
    for _ in alone:
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        if heavy == light:
            return
        # One row of each weight will do. The best swap moves half of the gap.
        gives, takes = ({alone[row]: [row] for row in groups[at]} for at in (heavy, light))
        swaps = sorted(
            product(gives, takes := takes | {0: []}),
            key=lambda swap: abs(swap[0] - swap[1] - (loads[heavy] - loads[light]) / 2),
        )
        for out, back in swaps[:_SWAPS_TRIED]:
            pair = [sorted({*groups[at]} ^ {*gives[out], *takes[back]}) for at in (heavy, light)]
            if fit(pair) and max(new := work(pair).tolist()) < loads[heavy]:
                (groups[heavy], groups[light]), (loads[heavy], loads[light]) = pair, new
                break
        else:
            return


def _sort_and_cut(sizes: Sizes, layout: Layout) -> list[Group]:
    order = np.lexsort(-sizes.T[::-1])
    longest_first, (sources, targets), lengths = order.tolist(), sizes[order].T.tolist(), np.add(*sizes[order].T)
    longest_target = max(targets)
    wanted = layout.least_micro_batches * layout.ranks if layout.least_micro_batches > 1 else 0

    def padded(start: int, end: int) -> int:
        return int((end - start) * (sources[start] + max(targets[start:end])))

    def cut(limit: int) -> list[int]:
        """Where each micro-batch ends, if each takes as many rows as the limit allows."""
        ends, reach = [0], np.minimum(len(sizes), np.arange(len(sizes)) + limit // np.maximum(1, lengths)).data
        while (start := ends[-1]) < len(sizes):
            end = reach[start]
            # Only a second stack can be longer further on.
            if targets[start] < longest_target and padded(start, end) > limit:
                end = start + bisect_right(range(start + 1, end), limit, key=partial(padded, start))
            ends.append(end)
        return ends

    def cut_evenly(rounds: int) -> list[Group]:
        """The cut into this many rounds whose largest micro-batch is smallest."""
        places = rounds * layout.ranks
        limits = range(max(lengths.max(), lengths.sum() // places), layout.token_budget + 1)
        least = bisect_left(limits, True, key=lambda limit: len(cut(limit)) - 1 <= places)
        groups = [longest_first[start:end] for start, end in pairwise(cut(limits[least]))]
        while len(groups) < min(wanted, len(sizes)):
            # One long row sets the limit, under which the short ones need fewer groups than a pipeline wants.
            longest = max(groups, key=len)
            groups.append([longest.pop() for _ in range(len(longest) // 2)])
        return groups + [[] for _ in range(-len(groups) % layout.ranks)]

    def duration(groups: list[Group]) -> int:
        return _duration(groups, sizes, replace(layout, stages=1))

    fewest = max(_least_rounds(len(sizes), layout), -(-(len(cut(layout.token_budget)) - 1) // layout.ranks))
    best = cut_evenly(fewest)
    if layout.micro_batch_cost is not None:
        # One more round may save nothing where two save much.
        for rounds in count(fewest + 1):
            finer = cut_evenly(rounds)
            if duration(finer) < duration(best):
                best = finer
            elif rounds >= len(best) // layout.ranks + _ROUNDS_AHEAD:
                break
    return best
