"""Register an attention function that keeps apart the rows of a pack, in which they are concatenated.

transformers can keep packed rows apart by itself, with an attention mask over the whole pack. That mask is not used,
because SDPA's time and memory would then grow with the square of the pack's length. It would also prevent prefix
sharing, in which the tokens that several rows start with are stored in the pack only once.

Instead, this module's attention function passes each row's token indices to the custom operator `packed_attention`.
Where that operator is not supported, the function calls the model's usual attention on one row at a time.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa
from transformers.masking_utils import eager_mask, sdpa_mask

from ds_toolkit.compat.transformers.attention import (
    attention_implementation,
    can_switch_attention,
    eager_attention,
    switch_attention,
    with_key_value_groups,
    without_search_for_rows,
)
from ds_toolkit.compat.transformers.mixers import mixers_of
from ds_toolkit.ops import lookups
from ds_toolkit.ops.attention.encoder_packing import EncoderPack, encoder_rows, keeping_first_tokens
from ds_toolkit.ops.attention.pack import Pack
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
from ds_toolkit.ops.attention.recurrent.mixers import enable_mixers, mixers_disabled_reason, rows_of_mixers
from ds_toolkit.ops.attention.ulysses import SequenceShard, splitting_error
from ds_toolkit.ops.attention.varlen import Capability, capability_of, kernel_disabled_reason, packed_attention
from ds_toolkit.ops.loss.head_loss import product_dtype

# The name of the attention function that takes packs, for each function of transformers that it can stand in for.
_BY_ROW = {"sdpa": "sdpa_by_row", "eager": "eager_by_row"}
# Such a model is not packed, because a bias for every pair of tokens in the pack costs more than padding would.
_PAIRWISE_BIAS = "the model's attention has a bias for each pair of tokens"


_Attention = Callable[..., tuple[Tensor, Tensor | None]]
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
    if reason := mixers_disabled_reason(model):
        return reason
    implementation = attention_implementation(model)
    # Flash and flex attention find the rows from the positions by themselves.
    finds_rows = ("flash" in implementation or "flex" in implementation) and not model.config.is_encoder_decoder
    if not (_takes_bounds(model) or finds_rows or _is_purely_recurrent(model)):
        is_supported = implementation == "sdpa" or (implementation == "eager" and has_cap_or_sinks(model))
        if not (is_supported and can_switch_attention(model)):
            return f"its {implementation} attention cannot be run row by row"
        for name, usual_attention, usual_mask in (
            (_BY_ROW["sdpa"], sdpa_attention_forward, sdpa_mask),
            (_BY_ROW["eager"], eager_attention, eager_mask),
        ):
            AttentionInterface.register(name, partial(_attend, usual_attention))
            AttentionMaskInterface.register(name, partial(_mask, usual_mask))
        switch_attention(model, implementation, _BY_ROW[implementation])
        bound_relative_biases(model)
    enable_mixers(model)
    return None


def _is_purely_recurrent(model: Any) -> bool:
    return not any("Attention" in type(layer).__name__ for layer in model.modules()) and bool(mixers_of(model))


def has_cap_or_sinks(model: Any) -> bool:
    """Whether the model is a decoder that has eager attention because SDPA supports neither a soft cap nor sinks."""
    has_either = any({"attn_logit_softcapping", "sinks"} & set(dir(layer)) for layer in model.modules())
    return has_either and not model.config.is_encoder_decoder


def sharing_disabled_reason(model: Any) -> str | None:
    """Return why this model cannot compute a prefix just once for several packed rows, or None if it can.

    Call this only for a model on which `enable_packing` has succeeded.
    """
    implementation = attention_implementation(model)
    # A packed model that is still called eager has no attention at all.
    return None if _takes_bounds(model) or implementation == "eager" else f"{implementation} finds the rows by itself"


def disable_packing(model: Any) -> None:
    for usual, by_row in _BY_ROW.items():
        if attention_implementation(model) == by_row:
            switch_attention(model, by_row, usual)


def _takes_bounds(model: Any) -> bool:
    return attention_implementation(model) in _BY_ROW.values()


@contextmanager
def rows_of(
    model: Any,
    pack: Pack | PairedPack | EncoderPack | None,
    fallback_reasons: set[str],
    shard: SequenceShard | None = None,
) -> Iterator[None]:
    """Tell the model's layers where the rows of `pack` start and end, for forward passes inside the `with` block.

    If a pass cannot use the fast operator `packed_attention`, the reason is added to `fallback_reasons`. Under sequence
    parallelism, `shard` says which part of the pack this rank's model gets as its input.
    """
    if pack is None:
        yield
        return
    masks: Callable[[dict[str, Any]], Any]
    hooks: AbstractContextManager[None]
    if isinstance(pack, PairedPack):
        reason, masks = "an encoder-decoder attends band by band", PairedMasks(pack)
        hooks = restarting_positions(model, pack)
    elif isinstance(pack, EncoderPack):
        reason, masks = "an encoder attends band by band", partial(encoder_rows, pack)
        hooks = keeping_first_tokens(model, pack)
    else:
        reason, masks = "", partial(_row_bounds, pack, fallback_reasons, shard)
        hooks = rows_of_mixers(pack)
    if reason := sharing_disabled_reason(model) or reason:
        fallback_reasons.add(reason)
    if _takes_bounds(model):
        # A vision tower's input is not packed, so the tower gets ordinary masks.
        tower = type(getattr(model.config, "vision_config", None))
        with masks_from(lambda request: None if type(request["config"]) is tower else masks(request)), hooks:
            yield
    else:
        with hooks if isinstance(pack, Pack) else nullcontext():
            yield


@contextmanager
def masks_from(build: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """Inside the `with` block, `build` gets transformers' arguments for each attention mask, and returns the mask.

    If it returns None, the usual mask is built.
    """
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


def _mask(usual: Callable[..., Any], **request: Any) -> Any:
    masks = _masks.get()
    own = masks(request) if masks else None
    return usual(**request) if own is None else own


def _row_bounds(
    pack: Pack, fallback_reasons: set[str], shard: SequenceShard | None, request: dict[str, Any]
) -> RowBounds:
    device, reach = torch.device(request["device"]), request.get("local_size") or 0
    ends = [[*accumulate(lengths, initial=0)] for lengths in (pack.own_lengths, pack.lengths)]
    # From pinned memory, the copy does not wait for the device.
    bounds = torch.tensor(ends, dtype=torch.int32, pin_memory=device.type == "cuda")
    paths = torch.from_numpy(pack.paths).pin_memory() if device.type == "cuda" else torch.tensor(pack.paths)
    is_chunked = reach == getattr(request["config"], "attention_chunk_size", None)
    # `use_vmap` marks a pattern that the model has added to the causal one.
    has_other_pattern = bool(request.get("use_vmap")) or (is_chunked and max(pack.lengths) > reach)
    on_device, paths = (tensor.to(device, non_blocking=True) for tensor in (bounds, paths))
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
    usual: _Attention, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    if isinstance(attention_mask, PairedRows):
        if (bias := options.get("position_bias")) is not None and bias.shape[-2:][0] > attention_mask.longest_query:
            raise UnpackableError(_PAIRWISE_BIAS)
        return attend_by_band(module, (query, key, value), attention_mask, options), None
    if not isinstance(attention_mask, RowBounds | OwnAttention):
        return usual(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise UnpackableError(_PAIRWISE_BIAS)
    rows, dtype = attention_mask, product_dtype(query)
    states = [tensor.to(dtype) for tensor in (query, key, value)]
    if isinstance(rows, OwnAttention):
        return rows.attend(module, states, options), None
    if rows.cache_use:
        states[1:] = through_cache(module, rows.cache_use, states[1], states[2])
    if rows.shard:
        return rows.shard.attend(partial(_attend_in_pack, usual, module, rows, options), *states), None
    return _attend_in_pack(usual, module, rows, options, *states), None


def _attend_in_pack(
    usual: _Attention, module: nn.Module, rows: RowBounds, options: dict[str, Any], *states: Tensor
) -> Tensor:
    query, key, value = states
    softcap, sinks = options.get("softcap") or 0.0, options.get("s_aux")
    kernel_reason = kernel_disabled_reason(rows.capability, query.dtype, query.shape[-1], value.shape[-1])
    # Eager attention would store every score, so the operator's matrix products are better even without a kernel.
    by_tiles = usual is eager_attention and query.shape[-1] == value.shape[-1] and bool(softcap or kernel_reason)
    if reason := options_disabled_reason(module, options, rows.has_other_pattern) or (not by_tiles and kernel_reason):
        # On a GPU, only flash attention supports grouped-query attention. With fewer key heads than query heads, SDPA
        # would store each row's full attention matrix, so the keys and values are repeated.
        repeats = query.shape[1] // key.shape[1] if kernel_reason and rows.capability else 1
        return _attend_by_row(usual, module, states, rows, options, repeats, reason)  # type: ignore[no-any-return]
    if sinks is not None and rows.shard:
        sinks = sinks.chunk(rows.shard.size)[rows.shard.index]
    by_token = [tensor.squeeze(0).transpose(0, 1) for tensor in states]
    where = (rows.on_host, rows.on_device, rows.paths)
    output, _ = packed_attention(*by_token, *where, rows.window, options.get("scaling"), softcap, sinks, by_tiles)
    return output[None]  # type: ignore[no-any-return]


def options_disabled_reason(module: nn.Module, options: dict[str, Any], has_other_pattern: bool = False) -> str | None:
    """Return why `packed_attention` cannot compute a layer's attention, or None if it can."""
    if options.get("dropout"):
        return "the model has dropout in its attention"
    if has_other_pattern or options.get("is_causal") is False or not getattr(module, "is_causal", True):
        return "the model's mask is neither causal nor a sliding window"
    return "the model's attention takes output_attentions" if options.get("output_attentions") else None


# This loop is not compiled, because every number of rows would need its own graph.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_by_row(
    usual: _Attention,
    module: nn.Module,
    states: tuple[Tensor, ...],
    rows: RowBounds,
    options: dict[str, Any],
    repeats: int,
    reason: str,
) -> Tensor:
    if rows.shard and options.get("s_aux") is not None:
        raise splitting_error(f"its attention has sinks, and {reason}")
    rows.fallback_reasons.add(reason)
    outputs, pack, is_eager = [], rows.pack, usual is eager_attention
    queries, keys, values = states
    if pack.lengths != pack.own_lengths:
        keys, values = (lookups.index_select(tensor, 2, rows.paths.to(tensor.device)) for tensor in (keys, values))
    by_row = (queries.split(pack.own_lengths, dim=2), *(tensor.split(pack.lengths, dim=2) for tensor in (keys, values)))
    for query, key, value in zip(*by_row, strict=True):
        query_length, length, mask = query.shape[2], key.shape[2], None
        if is_eager or rows.has_other_pattern or 0 < rows.window < length or query_length < length:
            alone: dict[str, Any] = {
                "q_length": query_length,
                "kv_length": length,
                "q_offset": length - query_length,
                "allow_is_causal_skip": False,
            }
            mask = (eager_mask if is_eager else sdpa_mask)(**rows.request | alone)
        elif use_gqa_in_sdpa(None, key, value):
            # In all other cases, transformers' function repeats the keys and values itself.
            key, value = repeat_kv(key, repeats), repeat_kv(value, repeats)
        # Under sequence parallelism with more ranks than key heads, the key heads were copied, so recount the groups.
        groups = queries.shape[1] // keys.shape[1]
        with with_key_value_groups(module, groups) if rows.shard else nullcontext():
            outputs.append(usual(module, query, key, value, mask, **options)[0])
    return torch.cat(outputs, dim=1)
