"""Provide substitutes for GPU kernels, which cannot run on fake CPU tensors.

Each substitute saves the same tensors for the backward pass as the code that it replaces, so that a traced pass
allocates the same memory as a real pass.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.torch.private import (
    cpu_flash_attention,
    cpu_flash_attention_backward,
    replaced_kernels,
    unfused_attention,
)
from ds_toolkit.ops.attention import packing, paired_packing
from ds_toolkit.ops.attention.recurrent import layout
from ds_toolkit.ops.loss import fused_loss, head_products


@contextmanager
def gpu_kernels(generation: int) -> Iterator[None]:
    """Within the block, make a pass on fake CPU tensors allocate as it would with a GPU's kernels.

    `generation` is the GPU's major compute capability.
    """
    with (
        patched(fused_loss, "fusion_disabled_reason", lambda _device: None) if generation >= 8 else nullcontext(),
        patched(fused_loss, "launch", lambda *_, **__: None) if generation >= 8 else nullcontext(),
        patched(fused_loss, "add_product", _add_product),
        patched(head_products, "has_mixed_product", lambda _device: True),
        replaced_kernels(partial(_attention, has_flash=generation >= 8), _dropout),
        patched(packing, "capability_of", lambda _device: (generation, 0)),
        patched(paired_packing, "BAND_FILL", {"cpu": paired_packing.BAND_FILL["cuda"]}),
    ):
        yield


def repeated_scans(times: int) -> AbstractContextManager[None]:
    """Within the block, make a hybrid's scans process each packed row in one piece, and so many times."""
    pieces_of = layout.pieces_of
    return patched(layout, "pieces_of", lambda paths, total, kept, _: pieces_of(paths, total, kept, total) * times)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *, has_flash: bool, **options: Any
) -> Any:
    """Imitate `scaled_dot_product_attention` on a GPU, choosing the kernel as torch would there.

    torch prefers flash attention, and then the memory-efficient kernel, which lacks grouped-query attention. If neither
    applies, torch runs unfused attention.
    """
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if attn_mask is not None and attn_mask.dtype != query.dtype:
        attn_mask = attn_mask.to(query.dtype)
    takes_flash = has_flash and query.dtype != torch.float32 and attn_mask is None
    with torch.autocast("cpu", enabled=False):
        if options.get("enable_gqa") and key.shape[1] != query.shape[1] and not takes_flash:
            return unfused_attention(query, key, value, attn_mask, **options)[0]
        return _FusedAttention.apply(query, key, value, attn_mask, bool(options.get("is_causal")))  # type: ignore[no-untyped-call]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.view(left.dtype)[:, : right.shape[1]].addmm_(left, right)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Imitate a GPU's dropout, which saves a mask of one byte per element. The CPU's dropout would save floats."""
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


class _FusedAttention(torch.autograd.Function):
    """Imitates the memory use of a GPU's fused attention kernel, on fake CPU tensors.

    The CPU's fused kernel saves the same tensors for the backward pass. That kernel needs this wrapper, because it
    supports neither dropout nor a trainable attention bias.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
        ctx.is_causal = is_causal
        output, log_sums = cpu_flash_attention(query, key, value, 0.0, is_causal)
        ctx.save_for_backward(query, key, value, output, log_sums, bias)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias = ctx.saved_tensors
        gradients = cpu_flash_attention_backward(gradient, *saved, 0.0, ctx.is_causal)
        query, key = saved[:2]
        return *gradients, bias.new_empty(*query.shape[:3], key.shape[2]) if ctx.needs_input_grad[3] else None, None
