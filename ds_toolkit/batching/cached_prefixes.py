"""Choose which shared prefixes a rank keeps in its prefix cache, and divide the rest of its rows into micro-batches.

Within one micro-batch, rows compute a shared prefix only once. If those rows fill several micro-batches, each of them
would compute the prefix again. Such a prefix goes into the rank's prefix cache (`ops/attention/prefix_cache.py`).

`data/prefixes.py` explains "tree order" and "links".
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.schedule import Group, Groups, Layout, Sizes, cuts_of_tree, schedule
from ds_toolkit.data.prefixes import MIN_SHARED, Links

Lengths = NDArray[np.int64]
# The prefixes run forward to fill the cache, and later forward and backward. A forward pass is a third of those two.
_PREFIX_PASSES = 4 / 3


class CachedSchedule(NamedTuple):
    """A step's division among ranks and micro-batches, if the ranks use their prefix caches."""

    # `groups[rank][i]` lists the rows of one micro-batch.
    groups: list[list[Group]]
    # For each row: the number of its leading tokens that are in the cache, and the number of tokens after those that
    # it shares with the previous row.
    cached: Lengths
    links: Links


def with_prefix_cache(
    sizes: Sizes, layout: Layout, links: Links, plain: list[list[Group]], cacheable: Callable[[], Lengths]
) -> CachedSchedule | None:
    """Schedule a step with prefix caches. Return None unless that is faster than `plain`, the schedule without them.

    The rows must be in tree order. `cacheable()` returns how many leading tokens of each row may come from the cache.
    """
    lengths = np.add(*sizes.T)
    if len(plain[0]) == 1 or (layout.isolation_length or lengths.max()) < lengths.max():
        return None
    limits, cached, rest_links = cacheable(), np.zeros_like(lengths), np.zeros_like(links)
    groups: list[list[Group]] = [[] for _ in range(layout.ranks)]
    prefix_tokens = 0
    unlimited = replace(layout, token_budget=int(lengths.sum()))
    for rank, rows in enumerate(cuts_of_tree(lengths, links, unlimited)[0]):
        own = slice(rows[0], rows[-1] + 1)
        own_links = np.append(0, links[own][1:])
        depths = cached[own] = _cached_lengths(lengths[own], own_links, limits[own], layout.token_budget)
        rest_links[own] = np.where(depths == np.roll(depths, 1), np.maximum(0, own_links - depths), 0)
        rest = np.column_stack([lengths[own] - depths, np.zeros_like(depths)])
        (share,) = schedule(rest, replace(layout, ranks=1), rest_links[own])
        groups[rank] = [[rows[row] for row in group] for group in share]
        prefix_tokens = max(prefix_tokens, _distinct_tokens(depths, own_links))
    rounds = max(map(len, groups))
    groups = [share + [[] for _ in range(rounds - len(share))] for share in groups]
    if not prefix_tokens:
        return None
    # The cost is unknown where each micro-batch exchanges gradients, but high.
    cost = layout.token_budget // 2 if layout.micro_batch_cost is None else layout.micro_batch_cost
    duration = _duration(groups, lengths - cached, rest_links, cost) + _PREFIX_PASSES * (prefix_tokens + cost)
    return CachedSchedule(groups, cached, rest_links) if duration < _duration(plain, lengths, links, cost) else None


def _cached_lengths(lengths: Lengths, links: Links, limits: Lengths, budget: int) -> Lengths:
    """Return how many leading tokens of each of one rank's rows to cache.

    A prefix is cached if the rows that start with it do not fit into one micro-batch. All cached prefixes run as one
    micro-batch. If they exceed the budget, only the prefix that all of the rank's rows share is cached.
    """
    usable = links_of_prefixes(limits, links)
    usable[usable < MIN_SHARED] = 0
    computed, cached = (lengths - links).cumsum(), np.zeros_like(lengths)
    # Each subtree is a range of rows, with the length of the prefix that is already cached for them.
    subtrees = [(0, len(lengths), 0)]
    while subtrees:
        start, stop, above = subtrees.pop()
        if stop - start > 1 and lengths[start] + computed[stop - 1] - computed[start] - above > budget:
            depth = cached[start:stop] = int(usable[start + 1 : stop].min())
            forks = start + 1 + np.flatnonzero(usable[start + 1 : stop] == depth)
            subtrees += [(first, last, depth) for first, last in pairwise([start, *forks.tolist(), stop])]
    if _distinct_tokens(cached, links) > max(budget, cached.max()):
        cached[:] = cached.min()
    return cached


def links_of_prefixes(cached: Lengths, links: Links) -> Links:
    """Return the links between the cached prefixes of consecutive rows, given the links between the whole rows."""
    return np.minimum(links, np.minimum(cached, np.roll(cached, 1)))


def _distinct_tokens(cached: Lengths, links: Links) -> int:
    return int((cached - links_of_prefixes(cached, links)).sum())


def _duration(groups: list[list[Group]], lengths: Lengths, links: Links, micro_batch_cost: int) -> int:
    """Estimate how long the ranks take for their micro-batches, in units of the time for one token."""
    sizes = np.column_stack([lengths, np.zeros_like(lengths)])
    by_rank = [Groups(share, links).computed_tokens(sizes, packed=True) for share in groups]
    return int((np.max(by_rank, axis=0) + micro_batch_cost).sum())
