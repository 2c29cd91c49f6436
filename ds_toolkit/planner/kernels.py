"""What a GPU's kernels keep for the backward pass, where that differs from the CPU's on which models are traced."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class GpuKernels(TorchFunctionMode):
    def __init__(self, has_flash_attention: bool) -> None:
        super().__init__()
        self.has_flash_attention = has_flash_attention

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacement = {functional.scaled_dot_product_attention: self._attention, functional.dropout: _dropout}.get(func)
        return (replacement or func)(*args, **(kwargs or {}))  # type: ignore[operator]

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **options: Any) -> Any:
        """SDPA's own order: flash, then memory-efficient, which cannot share keys among heads, then plain products."""
        if torch.is_autocast_enabled("cpu"):
            query, key, value = (each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value))
        if attn_mask is not None and attn_mask.dtype != query.dtype:
            attn_mask = attn_mask.to(query.dtype)
        takes_flash = self.has_flash_attention and query.dtype != torch.float32 and attn_mask is None
        with torch.autocast("cpu", enabled=False):
            if options.get("enable_gqa") and key.shape[1] != query.shape[1] and not takes_flash:
                return torch._scaled_dot_product_attention_math(query, key, value, attn_mask, **options)[0]
            return _FusedAttention.apply(query, key, value, attn_mask)  # type: ignore[no-untyped-call]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A GPU keeps a byte for each element, and a CPU a float."""
    return torch.native_dropout(input, p, True)[0] if training and p > 0 else input


class _FusedAttention(torch.autograd.Function):
    """The CPU's fused kernel keeps the same tensors, but takes neither dropout nor a bias that is learnt."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        output, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
        ctx.save_for_backward(query, key, value, output, log_sums, bias)
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, bias = ctx.saved_tensors
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(gradient, *saved, 0.0, False)
        query, key = saved[:2]
        return *gradients, bias.new_empty(*query.shape[:3], key.shape[2]) if ctx.needs_input_grad[3] else None
