"""Rows laid end to end in one sequence, and an attention implementation for transformers that keeps them apart.

Given restarting positions, transformers masks a packed sequence correctly, but SDPA then pays for the square of the
whole pack, in time and in mask. The implementation registered here gives the rows' bounds to `packed_attention`. What
that operator cannot do goes to the stock function, a row at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa
from transformers.masking_utils import sdpa_mask

from ds_toolkit.compat.masks import without_search_for_rows
from ds_toolkit.models.attention import Capability, capability_of, kernel_obstacle, packed_attention

_IMPLEMENTATION = "sdpa_by_row"
# Options of an attention call that the operator has no means for.
_BEYOND_THE_OPERATOR = ("softcap", "s_aux", "output_attentions")
_pack: ContextVar[tuple[list[int], set[str]] | None] = ContextVar("pack", default=None)


class _PairwiseBiasError(Exception):
    """The model made a bias of the square of the whole pack, which costs more than padding would."""


@dataclass(frozen=True)
class RowBounds:
    """The rows of a pack. It travels to the layers in place of a mask, and so reaches them when they are recomputed."""

    on_host: Tensor
    on_device: Tensor
    capability: Capability
    # A sliding window's length, or 0.
    window: int
    # Whether rows need a mask that is neither causal nor a sliding window.
    has_other_pattern: bool
    # For `_attend_by_row`: the rows, what transformers asked of the mask function, and where to note why it ran.
    lengths: list[int]
    request: dict[str, Any]
    obstacles: set[str]


def enable_packing(model: Any) -> str | None:
    """Prepare the model for packed rows, or say why it takes none. Other calls behave as before."""
    implementation = model.config._attn_implementation
    # Flash and flex attention find the rows from the positions by themselves.
    if implementation == _IMPLEMENTATION or "flash" in implementation or "flex" in implementation:
        return None
    if implementation != "sdpa" or not model._can_set_attn_implementation():
        return f"its {implementation} attention cannot be run row by row"
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    model.set_attn_implementation(_IMPLEMENTATION)
    return None


def disable_packing(model: Any) -> None:
    if _takes_bounds(model):
        model.set_attn_implementation("sdpa")


def _takes_bounds(model: Any) -> bool:
    return bool(model.config._attn_implementation == _IMPLEMENTATION)


def packed_inputs(rows: list[list[int]]) -> dict[str, Tensor]:
    return {
        "input_ids": torch.tensor([[token for row in rows for token in row]]),
        "position_ids": torch.cat([torch.arange(len(row)) for row in rows])[None],
    }


@contextmanager
def rows_of(model: Any, lengths: list[int] | None, obstacles: set[str]) -> Iterator[None]:
    """Tell the model's forward passes within the block how long the rows of their packed input are.

    `obstacles` gains the reasons for which they do without `packed_attention`.
    """
    if lengths is None or not _takes_bounds(model):
        obstacles.update([f"{model.config._attn_implementation} finds the rows by itself"] if lengths else [])
        yield
        return
    token = _pack.set((lengths, obstacles))
    try:
        with without_search_for_rows():
            yield
    finally:
        _pack.reset(token)


def known_lack(error: Exception) -> str | None:
    """Why the model takes no packed rows, if that is what this error of a packed forward pass means."""
    if isinstance(error, _PairwiseBiasError):
        return "the model's attention has a bias for each pair of tokens"
    # The model's own code took `RowBounds` for a tensor, as one does that builds on its mask.
    if isinstance(error, TypeError | AttributeError) and RowBounds.__name__ in str(error):
        return "the model's layers compute with the attention mask"
    return None


def _mask(**request: Any) -> Any:
    if (pack := _pack.get()) is None:
        return sdpa_mask(**request)
    lengths, obstacles = pack
    device, reach = torch.device(request["device"]), request.get("local_size") or 0
    # From pinned memory, the copy does not wait for the device.
    bounds = torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32, pin_memory=device.type == "cuda")
    is_chunked = reach == getattr(request["config"], "attention_chunk_size", None)
    # `use_vmap` marks a pattern that the model has added to the causal one.
    has_other_pattern = bool(request.get("use_vmap")) or (is_chunked and max(lengths) > reach)
    on_device = bounds.to(device, non_blocking=True)
    return RowBounds(bounds, on_device, capability_of(device), reach, has_other_pattern, lengths, request, obstacles)


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, RowBounds):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    if options.get("position_bias") is not None:
        raise _PairwiseBiasError
    rows, device = attention_mask, query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    lack = kernel_obstacle(rows.capability, dtype, query.shape[-1], value.shape[-1])
    if obstacle := lack or _model_obstacle(module, rows, options):
        # Only flash attention shares keys among heads. Given fewer, a GPU's SDPA would keep each row's whole square.
        repeats = query.shape[1] // key.shape[1] if lack and rows.capability else 1
        return _attend_by_row(module, (query, key, value), rows, options, repeats, obstacle), None
    by_token = [states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value)]
    output, _ = packed_attention(*by_token, rows.on_host, rows.on_device, rows.window, options.get("scaling"))
    return output[None], None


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
    outputs = []
    for query, key, value in zip(*(each.split(rows.lengths, dim=2) for each in states), strict=True):
        length, mask = query.shape[2], None
        if rows.has_other_pattern or 0 < rows.window < length:
            alone: dict[str, Any] = {"q_length": length, "kv_length": length, "allow_is_causal_skip": False}
            mask = sdpa_mask(**rows.request | alone)
        elif use_gqa_in_sdpa(None, key, value):
            # In the other cases the stock function repeats them itself.
            key, value = repeat_kv(key, repeats), repeat_kv(value, repeats)
        outputs.append(sdpa_attention_forward(module, query, key, value, mask, **options)[0])
    return torch.cat(outputs, dim=1)
