"""Replace the code that cannot be traced: a GPU's kernels and the expert layer of DeepSpeed's AutoEP.

Each stand-in saves the same tensors for the backward pass as the code that it replaces.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional

from ds_toolkit.ops.attention import packing, paired_packing
from ds_toolkit.ops.loss import fused_loss, head_products


@contextmanager
def gpu_kernels(generation: int) -> Iterator[None]:
    """Stand in for a GPU's kernels.

    They are patched in, since a function mode would be off while a block is recomputed.
    """
    attention = partial(_attention, has_flash=generation >= 8)
    loss: dict[str, Any] = {
        "fusing_obstacle": lambda _device: None,
        "launch": lambda *_, **__: None,
    }
    with (
        patch.multiple(fused_loss, **loss) if generation >= 8 else nullcontext(),
        patch.object(fused_loss, "add_product", _add_product),
        patch.object(head_products, "has_mixed_product", lambda _device: True),
        patch.multiple(functional, scaled_dot_product_attention=attention, dropout=_dropout),
        patch.object(packing, "capability_of", lambda _device: (generation, 0)),
        patch.dict(paired_packing.BAND_FILL, cpu=paired_packing.BAND_FILL["cuda"]),
    ):
        yield


def without_exchange(size: int) -> AbstractContextManager[Any]:
    """Let Ulysses allocate what it would among so many ranks, and send nothing."""
    stand_in = SimpleNamespace(get_world_size=lambda _group: size, all_to_all_single=lambda *_, **__: None)
    return patch("deepspeed.sequence.layer.dist", stand_in)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *, has_flash: bool, **options: Any
) -> Any:
    """Choose a kernel in SDPA's order: flash, memory-efficient (no grouped-query attention), then unfused."""
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cpu")) for tensor in (query, key, value))
    if attn_mask is not None and attn_mask.dtype != query.dtype:
        attn_mask = attn_mask.to(query.dtype)
    takes_flash = has_flash and query.dtype != torch.float32 and attn_mask is None
    with torch.autocast("cpu", enabled=False):
        if options.get("enable_gqa") and key.shape[1] != query.shape[1] and not takes_flash:
            return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]
        return _FusedAttention.apply(query, key, value, attn_mask, bool(options.get("is_causal")))  # type: ignore[no-untyped-call]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    total.view(left.dtype)[:, : right.shape[1]].addmm_(left, right)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Stand in for a GPU's dropout, whose saved mask has a byte per element. On a CPU it has a float."""
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


def divided_experts(experts: Any, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Stand in for AutoEP's layer. With an even load, a rank's own experts get as many tokens as it sends."""
    order, ends = chosen.flatten().argsort(), chosen.new_empty(len(experts.down_proj), dtype=torch.int32)
    gate, up = torch._grouped_mm(states[order // chosen.shape[1]], experts.gate_up_proj.mT, ends).chunk(2, dim=-1)
    returned = states.new_zeros(chosen.numel(), states.shape[1])
    returned[order] = torch._grouped_mm(functional.silu(gate) * up, experts.down_proj.mT, ends)
    return (returned.view(*chosen.shape, -1) * weights[..., None].float()).sum(dim=1).to(states.dtype)


class _FusedAttention(torch.autograd.Function):
    """Stands in for a GPU's fused attention.

    The CPU's fused kernel saves the same tensors, but supports neither dropout nor a trainable bias.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
        ctx.is_causal = is_causal
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal)
        ctx.save_for_backward(query, key, value, output, log_sums, bias)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias = ctx.saved_tensors
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, *saved, 0.0, ctx.is_causal
        )
        query, key = saved[:2]
        return *gradients, bias.new_empty(*query.shape[:3], key.shape[2]) if ctx.needs_input_grad[3] else None, None
