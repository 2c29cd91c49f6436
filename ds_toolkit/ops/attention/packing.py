"""Concatenate rows into one sequence (a pack), and register an attention function that keeps the rows apart.

transformers can keep packed rows apart by itself, with an attention mask over the whole pack. That mask is not used,
because SDPA's time and memory would then grow with the square of the pack's length. It would also prevent prefix
sharing, in which the tokens that several rows start with are stored in the pack only once.

Instead, this module's attention function passes each row's token indices to the custom operator `packed_attention`.
Where that operator is not supported, the function calls transformers' SDPA on one row at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from ds_toolkit.ops.attention.encoder_packing import EncoderPack, encoder_rows, keeping_first_tokens
from ds_toolkit.ops.attention.paired_packing import (
    PairedMasks,
    PairedPack,
    PairedRows,
    UnpackableError,
    attend_by_band,
    bound_relative_biases,
    restarting_positions,
)
from ds_toolkit.ops.attention.prefix_cache import CacheUse, through_cache
from ds_toolkit.ops.attention.ulysses import ELSEWHERE, SequenceShard
from ds_toolkit.ops.attention.varlen import Capability, capability_of, kernel_disabled_reason, packed_attention
from ds_toolkit.ops.loss.head_loss import product_dtype

_IMPLEMENTATION = "sdpa_by_row"
# The options of an attention call that `packed_attention` does not support.
_UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "output_attentions")
# Such a model is not packed, because a bias for every pair of tokens in the pack costs more than padding would.
_PAIRWISE_BIAS = "the model's attention has a bias for each pair of tokens"


class Pack(NamedTuple):
    """Where each row's tokens lie in a packed sequence.

    A row may share a prefix with the previous row, and then adds only its remaining tokens to the sequence. A row that
    adds no tokens at all is not listed.
    """

    # For each row: the number of tokens that it adds, and its full length including any shared prefix.
    own_lengths: list[int]
    lengths: list[int]
    # The index in the pack of every token of every row, concatenated. Tokens in the prefix cache follow the pack's.
    paths: Tensor
    cache_use: CacheUse | None = None


# The function that builds the attention masks of the current forward pass, if its rows are packed.
_masks: ContextVar[Callable[[dict[str, Any]], Any] | None] = ContextVar("masks", default=None)


# Not frozen, because `torch.compile` may read every field of a frozen dataclass.
@dataclass(eq=False)
class RowBounds:
    """Where each row starts and ends in a packed sequence.

    This object is passed to the layers in place of their attention mask, so that a layer also gets it when activation
    checkpointing runs the layer again.
    """

    on_host: Tensor
    on_device: Tensor
    paths: Tensor
    capability: Capability
    # A sliding window's length, or 0.
    window: int
    # Whether rows need a mask that is neither causal nor a sliding window.
    has_other_pattern: bool
    cache_use: CacheUse | None
    # For `_attend_by_row`: the rows, transformers' arguments to the mask function, and a set that collects the reasons
    # for the fallback. Compiled code must not read `pack`, or each number of rows would get a graph of its own.
    pack: Pack
    request: dict[str, Any]
    fallback_reasons: set[str]
    # Set under sequence parallelism, where the hidden states are only this rank's part of the pack.
    shard: SequenceShard | None = None


class OwnAttention(ABC):
    """Passed to the layers in place of their attention mask, and computes their attention itself."""

    @abstractmethod
    def attend(self, module: nn.Module, states: list[Tensor], options: dict[str, Any]) -> Tensor:
        """Take the query, key and value as (1, head, token, width), and return (1, token, head, width)."""


def enable_packing(model: Any) -> str | None:
    """Switch the model to an attention function that supports packed rows.

    Return None on success, and otherwise the reason why the model cannot take packed rows. Forward passes on rows that
    are not packed give the same results as before the switch.
    """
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
    bound_relative_biases(model)
    return None


def sharing_disabled_reason(model: Any) -> str | None:
    """Return why this model cannot compute a prefix just once for several packed rows, or None if it can.

    Call this only for a model on which `enable_packing` has succeeded.
    """
    return None if _takes_bounds(model) else f"{attention_implementation(model)} finds the rows by itself"


def disable_packing(model: Any) -> None:
    if _takes_bounds(model):
        switch_attention(model, _IMPLEMENTATION, "sdpa")


def _takes_bounds(model: Any) -> bool:
    return bool(attention_implementation(model) == _IMPLEMENTATION)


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
    pack = Pack([len(tokens) for tokens in own if tokens], [*map(len, adding)], torch.tensor(np.concatenate(adding)))
    if any(places is not None for places in cached):
        pack = pack._replace(cache_use="read")
    joined = np.concatenate(paths)
    return inputs, pack, np.where(joined < total, joined, ELSEWHERE)


@contextmanager
def rows_of(
    model: Any,
    pack: Pack | PairedPack | EncoderPack | None,
    fallback_reasons: set[str],
    shard: SequenceShard | None = None,
) -> Iterator[None]:
    """Tell the model's attention where the rows of `pack` start and end, for forward passes inside the `with` block.

    If a pass cannot use the fast operator `packed_attention`, the reason is added to `fallback_reasons`. Under sequence
    parallelism, `shard` says which part of the pack this rank's model gets as its input.
    """
    if pack is None or not _takes_bounds(model):
        if pack is not None:
            fallback_reasons.add(str(sharing_disabled_reason(model)))
        yield
        return
    masks: Callable[[dict[str, Any]], Any]
    hooks: AbstractContextManager[None]
    if isinstance(pack, PairedPack):
        fallback_reasons.add("an encoder-decoder attends band by band")
        masks, hooks = PairedMasks(pack), restarting_positions(model, pack)
    elif isinstance(pack, EncoderPack):
        fallback_reasons.add("an encoder attends band by band")
        masks, hooks = partial(encoder_rows, pack), keeping_first_tokens(model, pack)
    else:
        masks, hooks = partial(_row_bounds, pack, fallback_reasons, shard), nullcontext()
    # A vision tower's input is not packed, so the tower gets ordinary masks.
    tower = type(getattr(model.config, "vision_config", None))
    with (
        masks_from(lambda request: sdpa_mask(**request) if type(request["config"]) is tower else masks(request)),
        hooks,
    ):
        yield


@contextmanager
def masks_from(build: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """Inside the `with` block, `build` gets transformers' arguments for each attention mask, and returns the mask."""
    token = _masks.set(build)
    try:
        with without_search_for_rows():
            yield
    finally:
        _masks.reset(token)


def packing_failure_reason(error: Exception) -> str | None:
    """Explain an error from a forward pass on packed rows.

    If the error shows that the model does not support packing, return the reason. For any other error, return None.
    """
    if isinstance(error, UnpackableError):
        return str(error)
    # The model's code computed with its attention mask, and got our row boundaries instead of a tensor.
    if isinstance(error, TypeError | AttributeError) and any(
        kind.__name__ in str(error) for kind in (RowBounds, PairedRows, *OwnAttention.__subclasses__())
    ):
        return "the model's layers compute with the attention mask"
    return None


def _mask(**request: Any) -> Any:
    masks = _masks.get()
    return masks(request) if masks else sdpa_mask(**request)


def _row_bounds(
    pack: Pack, fallback_reasons: set[str], shard: SequenceShard | None, request: dict[str, Any]
) -> RowBounds:
    device, reach = torch.device(request["device"]), request.get("local_size") or 0
    ends = [[*accumulate(lengths, initial=0)] for lengths in (pack.own_lengths, pack.lengths)]
    # From pinned memory, the copy does not wait for the device.
    bounds = torch.tensor(ends, dtype=torch.int32, pin_memory=device.type == "cuda")
    is_chunked = reach == getattr(request["config"], "attention_chunk_size", None)
    # `use_vmap` marks a pattern that the model has added to the causal one.
    has_other_pattern = bool(request.get("use_vmap")) or (is_chunked and max(pack.lengths) > reach)
    on_device, paths = (tensor.to(device, non_blocking=True) for tensor in (bounds, pack.paths))
    return RowBounds(
        bounds,
        on_device,
        paths,
        capability_of(device),
        reach,
        has_other_pattern,
        pack.cache_use,
        pack,
        request,
        fallback_reasons,
        shard,
    )


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if isinstance(attention_mask, PairedRows):
        if (bias := options.get("position_bias")) is not None and bias.shape[-2:][0] > attention_mask.longest_query:
            raise UnpackableError(_PAIRWISE_BIAS)
        return attend_by_band(module, (query, key, value), attention_mask, options), None
    if not isinstance(attention_mask, RowBounds | OwnAttention):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise UnpackableError(_PAIRWISE_BIAS)
    rows, dtype = attention_mask, product_dtype(query)
    states = [tensor.to(dtype) for tensor in (query, key, value)]
    if isinstance(rows, OwnAttention):
        return rows.attend(module, states, options), None
    if rows.cache_use:
        states[1:] = through_cache(module, rows.cache_use, states[1], states[2])
    if rows.shard:
        return rows.shard.attend(partial(_attend_in_pack, module, rows, options), *states), None
    return _attend_in_pack(module, rows, options, *states), None


def _attend_in_pack(
    module: nn.Module, rows: RowBounds, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    kernel_reason = kernel_disabled_reason(rows.capability, query.dtype, query.shape[-1], value.shape[-1])
    if reason := kernel_reason or options_disabled_reason(module, options, rows.has_other_pattern):
        # On a GPU, only flash attention supports grouped-query attention. With fewer key heads than query heads, SDPA
        # would store each row's full attention matrix, so the keys and values are repeated.
        repeats = query.shape[1] // key.shape[1] if kernel_reason and rows.capability else 1
        return _attend_by_row(module, (query, key, value), rows, options, repeats, reason)  # type: ignore[no-any-return]
    by_token = [states.squeeze(0).transpose(0, 1) for states in (query, key, value)]
    output, _ = packed_attention(
        *by_token, rows.on_host, rows.on_device, rows.paths, rows.window, options.get("scaling")
    )
    return output[None]  # type: ignore[no-any-return]


def options_disabled_reason(module: nn.Module, options: dict[str, Any], has_other_pattern: bool = False) -> str | None:
    """Return why a layer's attention is more than causal attention in a window, or None if it is just that."""
    if options.get("dropout"):
        return "the model has dropout in its attention"
    if has_other_pattern or options.get("is_causal") is False or not getattr(module, "is_causal", True):
        return "the model's mask is neither causal nor a sliding window"
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name) is not None and options[name] is not False:
            return f"the model's attention takes {name}"
    return None


# This loop is not compiled, because every number of rows would need its own graph.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_by_row(
    module: nn.Module, states: tuple[Tensor, ...], rows: RowBounds, options: dict[str, Any], repeats: int, reason: str
) -> Tensor:
    rows.fallback_reasons.add(reason)
    outputs, pack = [], rows.pack
    queries, keys, values = states
    if pack.lengths != pack.own_lengths:
        keys, values = (lookups.index_select(tensor, 2, rows.paths.to(tensor.device)) for tensor in (keys, values))
    by_row = (queries.split(pack.own_lengths, dim=2), *(tensor.split(pack.lengths, dim=2) for tensor in (keys, values)))
    for query, key, value in zip(*by_row, strict=True):
        query_length, length, mask = query.shape[2], key.shape[2], None
        if rows.has_other_pattern or 0 < rows.window < length or query_length < length:
            alone: dict[str, Any] = {
                "q_length": query_length,
                "kv_length": length,
                "q_offset": length - query_length,
                "allow_is_causal_skip": False,
            }
            mask = sdpa_mask(**rows.request | alone)
        elif use_gqa_in_sdpa(None, key, value):
            # In all other cases, transformers' function repeats the keys and values itself.
            key, value = repeat_kv(key, repeats), repeat_kv(value, repeats)
        # Under sequence parallelism with more ranks than key heads, the key heads were copied, so recount the groups.
        groups = queries.shape[1] // keys.shape[1]
        with with_key_value_groups(module, groups) if rows.shard else nullcontext():
            outputs.append(sdpa_attention_forward(module, query, key, value, mask, **options)[0])
    return torch.cat(outputs, dim=1)
