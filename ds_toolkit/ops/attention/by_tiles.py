"""Attention over packed rows as batched matrix products, for a soft cap, which torch's fused kernels lack.

Each row's queries are cut into tiles. Tiles of about the same size run as one batch, whichever rows they come from, so
the number of calls does not grow with the number of rows. The backward pass computes the scores again, so memory grows
with a row's length, and not with its square.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ds_toolkit.ops.attention.pack import Tree

# The most queries in a tile, the multiples to which its queries and keys are padded, and the most scores in a batch. A
# GPU gets fewer and larger batches, because each call costs it more than the padding does.
_TILE = 128
_MULTIPLE = {"cpu": 32, "cuda": 128}
_MOST_SCORES = {"cpu": 2**20, "cuda": 2**25}


class _Tiles(NamedTuple):
    """A batch of tiles. A tile is padded with copies of its last query and of its last key."""

    # The tokens' indices, as (tile, query) and (tile, key).
    queries: Tensor
    keys: Tensor
    # (tile, query): whether the query is not padding.
    is_real: Tensor
    # (tile, 1, query, 1, key): whether the query must not see the key.
    is_hidden: Tensor


def _batches(tree: Tree, query: Tensor) -> Iterator[_Tiles]:
    device, tiles = query.device, []
    kind, window = "cpu" if query.is_cpu else "cuda", tree.window or len(tree.paths)
    for (start, stop), (path, end) in zip(*map(pairwise, tree.bounds.tolist()), strict=True):
        shared = (end - path) - (stop - start)
        for first in range(start, stop, _TILE):
            position = shared + first - start
            before = min(position, window - 1)
            tiles.append((first, min(_TILE, stop - first), path + position - before, before))

    def size_of(tile: tuple[int, int, int, int]) -> tuple[int, int]:
        _, count, _, before = tile
        # Long rows get a coarser multiple, which pads their keys by at most a quarter.
        key_multiple = max(_MULTIPLE[kind], 1 << max(0, (before + count).bit_length() - 3))
        return count + -count % _MULTIPLE[kind], before + count + -(before + count) % key_multiple

    tiles.sort(key=size_of)
    table = torch.tensor(tiles, pin_memory=not query.is_cpu).to(device, non_blocking=True)
    paths, done = tree.paths.to(device), 0
    for (queries, keys), group in groupby(tiles, size_of):
        members = len(list(group))
        for batch in table[done : done + members].split(
            max(1, _MOST_SCORES[kind] // (queries * keys * query.shape[1]))
        ):
            first_query, count, first_key, earlier = batch.T[..., None]
            query_places, key_places = (torch.arange(size, device=device) for size in (queries, keys))
            offsets = query_places.minimum(count - 1)
            distances = (earlier + offsets)[..., None] - key_places
            yield _Tiles(
                first_query + offsets,
                paths[first_key + key_places.minimum(earlier + count - 1)],
                query_places < count,
                ((distances < 0) | (distances >= window))[:, None, :, None],
            )
        done += members


def _by_key_head(states: Tensor, heads: int) -> Tensor:
    """Turn (tile, token, head, width) into (tile, key head, token and head of the group, width)."""
    return torch.unflatten(states, 2, (heads, -1)).transpose(1, 2).flatten(2, 3)


def _by_token(states: Tensor, tokens: int) -> Tensor:
    """Undo `_by_key_head`."""
    return torch.unflatten(states, 2, (tokens, -1)).transpose(1, 2).flatten(2, 3)


def _scale(tree: Tree, key: Tensor) -> float:
    return key.shape[-1] ** -0.5 if tree.scale is None else tree.scale


def _capped_scores(query: Tensor, key: Tensor, tree: Tree) -> Tensor:
    scores = ((query * _scale(tree, key)) @ key.mT).float()
    return scores.div_(tree.softcap).tanh_().mul_(tree.softcap) if tree.softcap else scores


def _masked(scores: Tensor, tiles: _Tiles) -> Tensor:
    by_query = torch.unflatten(scores, 2, (tiles.queries.shape[1], -1))
    return by_query.masked_fill(tiles.is_hidden, -torch.inf).flatten(2, 3)


def attend(query: Tensor, key: Tensor, value: Tensor, tree: Tree) -> tuple[Tensor, Tensor]:
    """Take and return the tensors of `varlen.packed_attention`."""
    output, log_sums = query.new_empty(query.shape), query.new_empty(*query.shape[:2], 1, dtype=torch.float32)
    for tiles in _batches(tree, query):
        queries, keys, values = (
            _by_key_head(states, key.shape[1]) for states in (query[tiles.queries], key[tiles.keys], value[tiles.keys])
        )
        scores = _masked(_capped_scores(queries, keys, tree), tiles)
        sums, count = scores.logsumexp(dim=-1, keepdim=True), tiles.queries.shape[1]
        output[tiles.queries] = _by_token(scores.sub_(sums).exp_().to(value.dtype) @ values, count)
        log_sums[tiles.queries] = _by_token(sums, count)
    return output, log_sums[..., 0].T.contiguous()


def attend_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor, tree: Tree
) -> tuple[Tensor, Tensor, Tensor]:
    # A shared key's gradient is a sum over many tiles, so add it up in fp32.
    totals = [states.new_zeros(states.shape, dtype=torch.float32) for states in (query, key, value)]
    means = (gradient.float() * output).sum(dim=2, keepdim=True)
    for tiles in _batches(tree, query):
        is_real = tiles.is_real[..., None, None]
        of_queries = (query, gradient, means, log_sums.T[..., None])
        queries, gradients, mean, sums = (states[tiles.queries] for states in of_queries)
        picked = (queries, gradients * is_real, mean * is_real, sums, key[tiles.keys], value[tiles.keys])
        queries, gradients, mean, sums, keys, values = (_by_key_head(states, key.shape[1]) for states in picked)
        scores = _capped_scores(queries, keys, tree)
        weights = _masked(scores, tiles).sub_(sums).exp_()
        value_grad = weights.to(value.dtype).mT @ gradients
        scores_grad = weights.mul_((gradients @ values.mT).float().sub_(mean)).mul_(_scale(tree, key))
        if tree.softcap:
            scores_grad *= 1 - scores.div_(tree.softcap).square_()
        scores_grad = scores_grad.to(query.dtype)
        parts = (scores_grad @ keys, scores_grad.mT @ queries, value_grad)
        for total, indices, part in zip(totals, (tiles.queries, tiles.keys, tiles.keys), parts, strict=True):
            total.index_add_(0, indices.flatten(), _by_token(part, indices.shape[1]).flatten(0, 1).float())
    return totals[0].to(query.dtype), totals[1].to(key.dtype), totals[2].to(value.dtype)
