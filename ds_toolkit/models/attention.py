"""Causal attention over packed rows, as one operator that takes the rows' bounds as a tensor.

To `torch.compile` the operator is opaque, so one graph serves any number of rows. Inside, a GPU runs flash attention's
variable-length kernel once, and a CPU its fused kernel on each row.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

aten = torch.ops.aten
# A compute capability. None stands for a CPU.
Capability = tuple[int, int] | None
_WIDEST_HEAD = 256
# Cards with less shared memory (8.6, 8.9, 12.x) have no backward kernel for these widths.
_LARGE_SHARED_MEMORY, _AWKWARD_WIDTHS = ((8, 0), (9, 0), (10, 0)), range(193, 225)


def capability_of(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def kernel_obstacle(capability: Capability, dtype: torch.dtype, width: int, value_width: int) -> str | None:
    """Why the operator has no kernel for heads of this width on this device, if it has none."""
    if width != value_width:
        return "the model's values and keys differ in width"
    if capability is None:
        return None
    if capability < (8, 0):
        return "the kernel needs an Ampere GPU or a later one"
    if dtype not in (torch.bfloat16, torch.float16):
        return "the kernel needs bf16 or fp16"
    if width > _WIDEST_HEAD or width % 8 or (width in _AWKWARD_WIDTHS and capability not in _LARGE_SHARED_MEMORY):
        return f"this GPU has no kernel for heads of {width}"
    return None


@torch.library.custom_op("ds_toolkit::packed_attention", mutates_args=())
def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, device_bounds: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the softmax's log-sums as (head, token).

    The states are (token, head, width), perhaps with fewer heads for keys and values. `bounds` holds, in int32 on the
    host, where each row starts and where the last one ends; `device_bounds` is its copy beside the states. A token sees
    the last `window` tokens of its row, itself included, or all of them if that is 0.
    """
    forward = _forward_by_row if query.is_cpu else flash_forward
    return forward(query, key, value, bounds, device_bounds, window, scale)


@torch.library.custom_op("ds_toolkit::packed_attention_backward", mutates_args=())
def packed_attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    bounds: Tensor,
    device_bounds: Tensor,
    window: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    backward = _backward_by_row if query.is_cpu else flash_backward
    return backward((gradient, query, key, value, output), log_sums, bounds, device_bounds, window, scale)


def _flash_rows(bounds: Tensor, device_bounds: Tensor, device: torch.device) -> tuple[Any, ...]:
    """The arguments that describe the rows: bounds and longest row, for queries and keys; no dropout; causal."""
    # Under a device map, later blocks lie on other devices than the first.
    starts, longest = device_bounds.to(device), int(bounds.diff().max())
    return starts, starts, longest, longest, 0.0, True


def _flash_options(window: int, scale: float | None) -> dict[str, Any]:
    # The kernel counts the tokens before the query, and takes -1 for all.
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


def flash_forward(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, device_bounds: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Call the kernel behind torch's `varlen_attn`, whose own arguments differ between 2.11 and 2.13."""
    rows = _flash_rows(bounds, device_bounds, query.device)
    states = (each.contiguous() for each in (query, key, value))
    output, log_sums, *_ = aten._flash_attention_forward(*states, *rows, False, **_flash_options(window, scale))
    return output, log_sums


def flash_backward(
    states: tuple[Tensor, ...],
    log_sums: Tensor,
    bounds: Tensor,
    device_bounds: Tensor,
    window: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Call flash attention's backward kernel.

    `states` are the output's gradient, the queries, keys and values, and the output.
    """
    rows = _flash_rows(bounds, device_bounds, log_sums.device)
    # Only dropout would read these.
    random_state, unused = log_sums.new_empty(2, dtype=torch.uint64), log_sums.new_empty(0)
    gradients: tuple[Tensor, Tensor, Tensor] = aten._flash_attention_backward(
        *(each.contiguous() for each in states), log_sums, *rows, random_state, unused, **_flash_options(window, scale)
    )
    return gradients


def _rows(bounds: Tensor, window: int, scale: float | None, like: Tensor) -> Iterator[tuple[slice, dict[str, Any]]]:
    """Each row's tokens, and the options of the CPU's kernel for it."""
    for start, stop in pairwise(bounds.tolist()):
        length = stop - start
        too_far = like.new_full((length, length), -torch.inf).tril_(-window) if 0 < window < length else None
        yield slice(start, stop), {"dropout_p": 0.0, "is_causal": True, "attn_mask": too_far, "scale": scale}


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _forward_by_row(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, _copy: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor]:
    output, log_sums = _empty_outputs(query)
    for row, options in _rows(bounds, window, scale, query):
        states = (_by_head(each[row]) for each in (query, key, value))
        attended, sums = aten._scaled_dot_product_flash_attention_for_cpu(*states, **options)
        output[row], log_sums[:, row] = attended[0].transpose(0, 1), sums[0]
    return output, log_sums


def _backward_by_row(
    states: tuple[Tensor, ...], log_sums: Tensor, bounds: Tensor, _copy: Tensor, window: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    gradients = _empty_gradients(*states)
    for row, options in _rows(bounds, window, scale, states[0]):
        parts = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(_by_head(each[row]) for each in states), log_sums[None, :, row], **options
        )
        for whole, part in zip(gradients, parts, strict=True):
            whole[row] = part[0].transpose(0, 1)
    return gradients


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


def _empty_gradients(
    _gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, bounds, device_bounds, *ctx.options = inputs
    ctx.save_for_backward(query, key, value, *output, bounds, device_bounds)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor, _of_log_sums: None) -> tuple[Tensor | None, ...]:
    return *packed_attention_backward(gradient, *ctx.saved_tensors, *ctx.options), None, None, None, None


packed_attention.register_fake(_empty_outputs)
packed_attention_backward.register_fake(_empty_gradients)
packed_attention.register_autograd(_backward, setup_context=_save)


@register_flop_formula(torch.ops.ds_toolkit.packed_attention)
def _forward_flops(query: torch.Size, _key: Any, _value: Any, bounds: torch.Size, *_: Any, **__: Any) -> int:
    """Count two products over half of each row's square, for rows of one length: a formula sees shapes only."""
    return 2 * query.numel() * query[0] // (bounds[0] - 1)


@register_flop_formula(torch.ops.ds_toolkit.packed_attention_backward)
def _backward_flops(_gradient: Any, query: torch.Size, *shapes: Any, **_: Any) -> int:
    """Count five products where the forward pass has two."""
    return 5 * query.numel() * query[0] // int(shapes[4][0] - 1)
