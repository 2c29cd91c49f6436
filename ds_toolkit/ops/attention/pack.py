"""Concatenate rows into one sequence (a pack), and describe where each row's tokens are in it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.ops.attention.prefix_cache import CacheUse
from ds_toolkit.ops.attention.ulysses import ELSEWHERE


# Not a tuple, or the dataloader would turn `paths` into a tensor, and move it to the device.
@dataclass(frozen=True, eq=False)
class Pack:
    """Where each row's tokens lie in a packed sequence.

    A row may share a prefix with the previous row, and then adds only its remaining tokens to the sequence. A row that
    adds no tokens at all is not listed.
    """

    # For each row: the number of tokens that it adds, and its full length including any shared prefix.
    own_lengths: list[int]
    lengths: list[int]
    # The index in the pack of every token of every row, concatenated. Tokens in the prefix cache follow the pack's.
    paths: NDArray[np.int64]
    cache_use: CacheUse | None = None
    # In a pack of the prefix cache's prefixes: the index of each prefix's last token.
    prefix_ends: tuple[int, ...] = ()


class Tree(NamedTuple):
    """The arguments of `packed_attention` that say which keys each query attends to, and how they are scored."""

    bounds: Tensor
    device_bounds: Tensor
    paths: Tensor
    window: int
    scale: float | None
    softcap: float = 0.0


def lay_out(
    rows: list[list[int]], shared: list[int], cached: Sequence[NDArray[np.int64] | None] = ()
) -> tuple[dict[str, Tensor], Pack, NDArray[np.int64]]:
    """Concatenate rows of token ids into one sequence.

    Row i omits its first `shared[i]` tokens, which it shares with the previous row. If `cached[i]` is given, those
    tokens are in the prefix cache instead, at the places that it lists.

    Return three values: the model's inputs, a `Pack` that describes the rows, and an array that says where each row's
    tokens are in the sequence. For example, the rows [a, b, c] and [a, b, d] with `shared` [0, 2] give the sequence
    [a, b, c, d] and the array [0, 1, 2, 0, 1, 3]. The array has `ELSEWHERE` for a cached token.
    """
    own = [row[count:] for row, count in zip(rows, shared, strict=True)]
    paths, starts = [np.arange(0)], accumulate(map(len, own), initial=0)
    total = sum(map(len, own))
    for tokens, count, start, places in zip(own, shared, starts, cached or [None] * len(rows), strict=False):
        prefix = paths[-1][:count] if places is None else total + places
        paths.append(np.concatenate([prefix, np.arange(start, start + len(tokens))]))
    inputs = {
        "input_ids": torch.tensor([[token for tokens in own for token in tokens]]),
        "position_ids": torch.cat([torch.arange(count, len(row)) for row, count in zip(rows, shared, strict=True)])[
            None
        ],
    }
    adding = [path for path, tokens in zip(paths[1:], own, strict=True) if tokens]
    pack = Pack([len(tokens) for tokens in own if tokens], [*map(len, adding)], np.concatenate(adding))
    if any(places is not None for places in cached):
        pack = replace(pack, cache_use="read")
    joined = np.concatenate(paths)
    return inputs, pack, np.where(joined < total, joined, ELSEWHERE)
