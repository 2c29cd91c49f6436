"""Spreading one step's rows over ranks and micro-batches. The choice changes the step's cost, never its result."""

import heapq
from bisect import bisect_left
from dataclasses import dataclass
from itertools import count

# Tokens of one row in a model's first stack and in its second, which a decoder lacks.
Size = tuple[int, int]
Group = list[int]

_ROUNDS_AHEAD = 3


@dataclass(frozen=True)
class Layout:
    """The ranks and limits for which a step is scheduled."""

    ranks: int
    # No micro-batch computes more tokens than this, padding included. It must hold the largest row.
    token_budget: int
    # Rows lie end to end, so that there is no padding.
    packed: bool = False
    # Padding that one more micro-batch must save to be worth it. None: use as few as the budget allows.
    micro_batch_cost: int | None = None
    # Micro-batches that each rank should have at least, as far as the rows go.
    least_micro_batches: int = 1


def schedule(sizes: list[Size], layout: Layout) -> list[list[Group]]:
    """For each rank, the row indices of each of its micro-batches.

    Every rank gets the same number, because they meet in collectives; some may be empty.
    """
    if max(map(sum, sizes)) > layout.token_budget:
        raise ValueError("The token budget does not hold the largest row.")
    groups = _pack(sizes, layout) if layout.packed else _sort_and_cut(sizes, layout)
    # Ranks run their n-th micro-batches side by side, so those should be alike. Dealing to and fro evens the totals.
    groups.sort(key=lambda group: -computed_tokens(group, sizes, layout.packed))
    rounds = [groups[start : start + layout.ranks] for start in range(0, len(groups), layout.ranks)]
    return [
        [dealt[-1 - rank if number % 2 else rank] for number, dealt in enumerate(rounds)]
        for rank in range(layout.ranks)
    ]


def computed_tokens(group: Group, sizes: list[Size], packed: bool) -> int:
    if packed or not group:
        return sum(sum(sizes[row]) for row in group)
    return len(group) * (max(sizes[row][0] for row in group) + max(sizes[row][1] for row in group))


def _least_rounds(sizes: list[Size], layout: Layout) -> int:
    return min(layout.least_micro_batches, -(-len(sizes) // layout.ranks))


def _pack(sizes: list[Size], layout: Layout) -> list[Group]:
    lengths = [sum(size) for size in sizes]
    longest_first = sorted(range(len(sizes)), key=lambda row: -lengths[row])
    # This ends, at the latest when every row has a group to itself.
    for rounds in count(max(_least_rounds(sizes, layout), -(-sum(lengths) // (layout.token_budget * layout.ranks)))):
        groups: list[Group] = [[] for _ in range(rounds * layout.ranks)]
        lightest = [(0, index) for index in range(len(groups))]
        for row in longest_first:
            load, index = lightest[0]
            groups[index].append(row)
            heapq.heapreplace(lightest, (load + lengths[row], index))
        if _even_out(groups, lengths) <= layout.token_budget:
            break
    return groups


def _even_out(groups: list[Group], lengths: list[int]) -> int:
    """Swap rows between the heaviest group and the lightest while that narrows their gap; return the heaviest load."""
    loads = [sum(lengths[row] for row in group) for group in groups]
    for _ in range(4 * len(groups)):
        heavy, light = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[heavy] - loads[light]
        # One row of each length will do, which keeps this cheap for groups of many short rows.
        give, take = ({lengths[row]: row for row in groups[index]} for index in (heavy, light))
        swaps = [(abs(gap - 2 * (out - back)), out, back) for out in give for back in take if 0 < out - back < gap]
        if not swaps:
            break
        _, out, back = min(swaps)
        groups[heavy][groups[heavy].index(give[out])] = take[back]
        groups[light][groups[light].index(take[back])] = give[out]
        loads[heavy] -= out - back
        loads[light] += out - back
    return max(loads)


def _sort_and_cut(sizes: list[Size], layout: Layout) -> list[Group]:
    longest_first = sorted(range(len(sizes)), key=lambda row: sizes[row], reverse=True)

    def cut(limit: int) -> list[Group]:
        groups: list[Group] = []
        source = target = 0
        for row in longest_first:
            target = max(target, sizes[row][1])
            if not groups or (len(groups[-1]) + 1) * (source + target) > limit:
                groups.append([])
                source, target = sizes[row]
            groups[-1].append(row)
        return groups

    def cut_evenly(rounds: int) -> list[Group]:
        """The cut into this many rounds whose largest micro-batch is smallest."""
        limits = range(max(map(sum, sizes)), layout.token_budget + 1)
        places = rounds * layout.ranks
        groups = cut(limits[bisect_left(limits, True, key=lambda limit: len(cut(limit)) <= places)])
        while len(groups) < min(places, len(sizes)) and rounds <= layout.least_micro_batches > 1:
            # One long row sets the limit, under which the short ones need fewer groups than a pipeline wants.
            longest = max(groups, key=len)
            groups.append([longest.pop() for _ in range(len(longest) // 2)])
        return groups + [[] for _ in range(-len(groups) % layout.ranks)]

    def duration(groups: list[Group], micro_batch_cost: int) -> int:
        costs = sorted((computed_tokens(group, sizes, packed=False) for group in groups), reverse=True)
        return sum(slowest + micro_batch_cost for slowest in costs[:: layout.ranks])

    fewest = max(_least_rounds(sizes, layout), -(-len(cut(layout.token_budget)) // layout.ranks))
    best = cut_evenly(fewest)
    if layout.micro_batch_cost is not None:
        # One more round may save nothing where two save much.
        for rounds in count(fewest + 1):
            finer = cut_evenly(rounds)
            if duration(finer, layout.micro_batch_cost) < duration(best, layout.micro_batch_cost):
                best = finer
            elif rounds >= len(best) // layout.ranks + _ROUNDS_AHEAD:
                break
    return best
