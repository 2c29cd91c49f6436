"""Rows laid end to end in one sequence, with attention computed row by row.

Given restarting positions, transformers masks a packed sequence correctly, but SDPA then pays for the square of the
whole pack, in time and in mask. The attention registered here calls the stock function once per row instead, or
torch's variable-length kernel once for all rows, where a GPU has it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_IMPLEMENTATION = "sdpa_by_row"
_ALWAYS_BUILD: dict[str, Any] = {"allow_is_causal_skip": False}
# Options of an attention call that the variable-length kernel has no means for.
_BEYOND_THE_KERNEL = ("softcap", "position_bias", "s_aux", "output_attentions")
_row_lengths: ContextVar[list[int] | None] = ContextVar("row_lengths", default=None)


class _RowMasks(NamedTuple):
    """Travels to the layers in place of a mask, and so reaches them again when they are recomputed."""

    lengths: list[int]
    # None where a row is plainly causal.
    masks: list[Tensor | None]


def enable_packing(model: Any) -> str | None:
    """Prepare the model for packed rows, or say why it takes none. Other calls behave as before."""
    implementation = model.config._attn_implementation
    if "flash" in implementation or "flex" in implementation:
        # These find the rows from the positions by themselves.
        return None
    if implementation != "sdpa" or not model._can_set_attn_implementation():
        return f"its {implementation} attention cannot be run row by row"
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
    model.set_attn_implementation(_IMPLEMENTATION)
    return None


def disable_packing(model: Any) -> None:
    if model.config._attn_implementation == _IMPLEMENTATION:
        model.set_attn_implementation("sdpa")


def packed_inputs(rows: list[list[int]]) -> dict[str, Tensor]:
    return {
        "input_ids": torch.tensor([[token for row in rows for token in row]]),
        "position_ids": torch.cat([torch.arange(len(row)) for row in rows])[None],
    }


@contextmanager
def rows_of(lengths: list[int] | None) -> Iterator[None]:
    """Tell forward passes within the block where the rows of their packed input end."""
    token = _row_lengths.set(lengths)
    try:
        yield
    finally:
        _row_lengths.reset(token)


def _mask(**request: Any) -> Any:
    lengths = _row_lengths.get()
    if lengths is None:
        return sdpa_mask(**request)
    window = request.get("local_size")

    def row_mask(start: int, length: int) -> Tensor | None:
        # `use_vmap` marks a pattern that the model has added to the causal one.
        if (window is None or length < window) and not request.get("use_vmap"):
            return None
        span: dict[str, Any] = {"q_length": length, "kv_length": length, "q_offset": start, "kv_offset": start}
        return sdpa_mask(**request | span | _ALWAYS_BUILD)

    starts = accumulate(lengths, initial=0)
    return _RowMasks(lengths, [row_mask(start, length) for start, length in zip(starts, lengths, strict=False)])


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _RowMasks):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
    is_plain = is_causal and all(mask is None for mask in attention_mask.masks) and not options.get("dropout")
    has_extras = any(options.get(name) is not None and options[name] is not False for name in _BEYOND_THE_KERNEL)
    if is_plain and not has_extras and _has_kernel(query, value, dtype):
        starts, longest = _starts(tuple(attention_mask.lengths), query.device), max(attention_mask.lengths)
        by_token = [states[0].transpose(0, 1).to(dtype) for states in (query, key, value)]
        causal: dict[str, Any] = {"window_size": (-1, 0), "scale": options.get("scaling"), "enable_gqa": True}
        output: Any = varlen_attn(by_token[0], by_token[1], by_token[2], starts, starts, longest, longest, **causal)
        return output[None], None
    pieces = (states.split(attention_mask.lengths, dim=2) for states in (query, key, value))
    rows = zip(*pieces, attention_mask.masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *row, **options)[0] for row in rows], dim=1), None


def _has_kernel(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Flash attention's, in the sizes that it can run backward on every GPU from Ampere on."""
    width = query.shape[-1]
    return (
        query.is_cuda
        and dtype in (torch.bfloat16, torch.float16)
        and width == value.shape[-1] <= 128
        and width % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


@lru_cache(maxsize=16)
def _starts(lengths: tuple[int, ...], device: torch.device) -> Tensor:
    """Cached, so that a micro-batch's layers share one copy to the device."""
    return torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32).to(device, non_blocking=True)
