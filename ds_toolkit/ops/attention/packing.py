"""Rows as one sequence, with common prefixes once, and an attention for transformers that follows each row's path.

Given restarting positions, transformers masks a packed sequence correctly, but SDPA then pays for the square of the
whole pack, in time and in mask, and nothing can be shared. The implementation registered here gives the paths to
`packed_attention`. What that operator cannot do goes to the stock function, a row at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa
from transformers.masking_utils import sdpa_mask

from ds_toolkit.compat.transformers.attention import (
    attention_implementation,
    can_switch_attention,
    switch_attention,
    with_key_value_groups,
    without_search_for_rows,
)
from ds_toolkit.ops import lookups
from ds_toolkit.ops.attention import paired_packing
from ds_toolkit.ops.attention.paired_packing import OtherMaskError, PairedMasks, PairedPack, PairedRows
from ds_toolkit.ops.attention.ulysses import SequenceShard
from ds_toolkit.ops.attention.varlen import Capability, capability_of, kernel_obstacle, packed_attention
from ds_toolkit.ops.loss.head_loss import product_dtype

_IMPLEMENTATION = "sdpa_by_row"
# Options of an attention call that the operator has no means for.
_BEYOND_THE_OPERATOR = ("softcap", "s_aux", "output_attentions")


class Pack(NamedTuple):
    """Where rows lie in a packed sequence. A row that adds no token to it is left out."""

    # Of each row: the tokens that it adds, and all its tokens.
    own_lengths: list[int]
    lengths: list[int]
    # The places of all tokens of all rows.
    paths: Tensor


# What answers the current forward pass's requests for masks, if its rows are packed.
_masks: ContextVar[Callable[[dict[str, Any]], Any] | None] = ContextVar("masks", default=None)


class _PairwiseBiasError(Exception):
    """The model made a bias of the square of the whole pack, which costs more than padding would."""


@dataclass(frozen=True)
class RowBounds:
    """The rows of a pack. It travels to the layers in place of a mask, and so reaches them when they are recomputed."""

    on_host: Tensor
    on_device: Tensor
    paths: Tensor
    capability: Capability
    # A sliding window's length, or 0.
    window: int
    # Whether rows need a mask that is neither causal nor a sliding window.
    has_other_pattern: bool
    # For `_attend_by_row`: the rows, what transformers asked of the mask function, and where to note why it ran.
    pack: Pack
    request: dict[str, Any]
    obstacles: set[str]
    # Where the states are this rank's part of the pack.
    shard: SequenceShard | None = None


def enable_packing(model: Any) -> str | None:
    """Prepare the model for packed rows, or say why it takes none. Other calls behave as before."""
    implementation = attention_implementation(model)
    # Flash and flex attention find the rows from the positions by themselves.
    finds_rows = ("flash" in implementation or "flex" in implementation) and not model.config.is_encoder_decoder
    if implementation == _IMPLEMENTATION or finds_rows:
        return None
    if implementation != "sdpa" or not can_switch_attention(model):
        return f"its {implementation} attention cannot be run row by row"
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    switch_attention(model, "sdpa", _IMPLEMENTATION)
    paired_packing.bound_relative_biases(model)
    return None


def sharing_obstacle(model: Any) -> str | None:
    """Why a model that takes packed rows cannot be told of their paths, if it cannot."""
    return None if _takes_bounds(model) else f"{attention_implementation(model)} finds the rows by itself"


def disable_packing(model: Any) -> None:
    if _takes_bounds(model):
        switch_attention(model, _IMPLEMENTATION, "sdpa")


def _takes_bounds(model: Any) -> bool:
    return bool(attention_implementation(model) == _IMPLEMENTATION)


def lay_out(rows: list[list[int]], shared: list[int]) -> tuple[dict[str, Tensor], Pack, NDArray[np.int64]]:
    """Pack rows, each without the first tokens that it shares with the one before it.

    Returns the model's inputs, the pack, and the place in it of each token of each row.
    """
    own = [row[count:] for row, count in zip(rows, shared, strict=True)]
    paths, starts = [np.arange(0)], accumulate(map(len, own), initial=0)
    for tokens, count, start in zip(own, shared, starts, strict=False):
        paths.append(np.concatenate([paths[-1][:count], np.arange(start, start + len(tokens))]))
    inputs = {
        "input_ids": torch.tensor([[token for tokens in own for token in tokens]]),
        "position_ids": torch.cat([torch.arange(count, len(row)) for row, count in zip(rows, shared, strict=True)])[
            None
        ],
    }
    adding = [path for path, tokens in zip(paths[1:], own, strict=True) if tokens]
    pack = Pack([len(tokens) for tokens in own if tokens], [*map(len, adding)], torch.tensor(np.concatenate(adding)))
    return inputs, pack, np.concatenate(paths)


@contextmanager
def rows_of(
    model: Any, pack: Pack | PairedPack | None, obstacles: set[str], shard: SequenceShard | None = None
) -> Iterator[None]:
    """Tell the model's forward passes within the block where the rows of their packed input lie.

    `obstacles` gains the reasons for which they do without `packed_attention`. With a `shard`, the input is its part.
    """
    if pack is None or not _takes_bounds(model):
        obstacles.update([str(sharing_obstacle(model))] if pack else [])
        yield
        return
    if isinstance(pack, PairedPack):
        obstacles.add("an encoder-decoder attends band by band")
    masks = PairedMasks(pack) if isinstance(pack, PairedPack) else partial(_row_bounds, pack, obstacles, shard)
    # A vision tower asks for masks of its own.
    tower = type(getattr(model.config, "vision_config", None))
    token = _masks.set(lambda request: sdpa_mask(**request) if type(request["config"]) is tower else masks(request))
    positions = paired_packing.restarting_positions(model, pack) if isinstance(pack, PairedPack) else nullcontext()
    try:
        with without_search_for_rows(), positions:
            yield
    finally:
        _masks.reset(token)


def known_lack(error: Exception) -> str | None:
    """Why the model takes no packed rows, if that is what this error of a packed forward pass means."""
    if isinstance(error, _PairwiseBiasError):
        return "the model's attention has a bias for each pair of tokens"
    if isinstance(error, OtherMaskError):
        return "the model's masks are neither full nor causal"
    # The model's own code took the rows for a tensor, as one does that builds on its mask.
    if isinstance(error, TypeError | AttributeError) and any(k.__name__ in str(error) for k in (RowBounds, PairedRows)):
        return "the model's layers compute with the attention mask"
    return None


def _mask(**request: Any) -> Any:
    masks = _masks.get()
    return masks(request) if masks else sdpa_mask(**request)


def _row_bounds(pack: Pack, obstacles: set[str], shard: SequenceShard | None, request: dict[str, Any]) -> RowBounds:
    device, reach = torch.device(request["device"]), request.get("local_size") or 0
    ends = [[*accumulate(lengths, initial=0)] for lengths in (pack.own_lengths, pack.lengths)]
    # From pinned memory, the copy does not wait for the device.
    bounds = torch.tensor(ends, dtype=torch.int32, pin_memory=device.type == "cuda")
    is_chunked = reach == getattr(request["config"], "attention_chunk_size", None)
    # `use_vmap` marks a pattern that the model has added to the causal one.
    has_other_pattern = bool(request.get("use_vmap")) or (is_chunked and max(pack.lengths) > reach)
    on_device, paths = (each.to(device, non_blocking=True) for each in (bounds, pack.paths))
    return RowBounds(
        bounds, on_device, paths, capability_of(device), reach, has_other_pattern, pack, request, obstacles, shard
    )


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, PairedRows):
        if (bias := options.get("position_bias")) is not None and bias.shape[-2:][0] > attention_mask.longest_query:
            raise _PairwiseBiasError
        return paired_packing.attend_by_band(module, (query, key, value), attention_mask, options), None
    if not isinstance(attention_mask, RowBounds):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise _PairwiseBiasError
    rows, dtype = attention_mask, product_dtype(query)
    states = [each.to(dtype) for each in (query, key, value)]
    if rows.shard:
        return rows.shard.attend(partial(_attend_in_pack, module, rows, options), *states), None
    return _attend_in_pack(module, rows, options, *states), None


def _attend_in_pack(
    module: nn.Module, rows: RowBounds, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    lack = kernel_obstacle(rows.capability, query.dtype, query.shape[-1], value.shape[-1])
    if obstacle := lack or _model_obstacle(module, rows, options):
        # Only flash attention shares keys among heads. Given fewer, a GPU's SDPA would keep each row's whole square.
        repeats = query.shape[1] // key.shape[1] if lack and rows.capability else 1
        return _attend_by_row(module, (query, key, value), rows, options, repeats, obstacle)  # type: ignore[no-any-return]
    by_token = [states.squeeze(0).transpose(0, 1) for states in (query, key, value)]
    output, _ = packed_attention(
        *by_token, rows.on_host, rows.on_device, rows.paths, rows.window, options.get("scaling")
    )
    return output[None]  # type: ignore[no-any-return]


def _model_obstacle(module: nn.Module, rows: RowBounds, options: dict[str, Any]) -> str | None:
    if options.get("dropout"):
        return "the model has dropout in its attention"
    if rows.has_other_pattern or options.get("is_causal") is False or not getattr(module, "is_causal", True):
        return "the model's mask is neither causal nor a sliding window"
    for name in _BEYOND_THE_OPERATOR:
        if options.get(name) is not None and options[name] is not False:
            return f"the model's attention takes {name}"
    return None


# Compiled, the loop would make a graph for each count of rows.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_by_row(
    module: nn.Module, states: tuple[Tensor, ...], rows: RowBounds, options: dict[str, Any], repeats: int, reason: str
) -> Tensor:
    rows.obstacles.add(reason)
    outputs, pack = [], rows.pack
    queries, keys, values = states
    if pack.lengths != pack.own_lengths:
        keys, values = (lookups.index_select(each, 2, rows.paths.to(each.device)) for each in (keys, values))
    by_row = (queries.split(pack.own_lengths, dim=2), *(each.split(pack.lengths, dim=2) for each in (keys, values)))
    for query, key, value in zip(*by_row, strict=True):
        own, length, mask = query.shape[2], key.shape[2], None
        if rows.has_other_pattern or 0 < rows.window < length or own < length:
            alone: dict[str, Any] = {"q_length": own, "kv_length": length, "q_offset": length - own}
            alone["allow_is_causal_skip"] = False
            mask = sdpa_mask(**rows.request | alone)
        elif use_gqa_in_sdpa(None, key, value):
            # In the other cases the stock function repeats them itself.
            key, value = repeat_kv(key, repeats), repeat_kv(value, repeats)
        # A group of more ranks than the model has keys' heads has copied those.
        groups = queries.shape[1] // keys.shape[1]
        with with_key_value_groups(module, groups) if rows.shard else nullcontext():
            outputs.append(sdpa_attention_forward(module, query, key, value, mask, **options)[0])
    return torch.cat(outputs, dim=1)
