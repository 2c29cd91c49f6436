"""Causal attention over packed rows, as one custom operator that takes the rows' boundaries as tensors.

A row may share a prefix with other rows, and the packed sequence stores that prefix only once. A row's queries are its
tokens after the prefix. A row's keys are all its tokens, including the prefix. The indices of those keys are called the
row's "path".

`torch.compile` does not look inside the operator, so one compiled graph works for any arrangement of rows. On a GPU,
the operator calls flash attention's variable-length kernel. On a CPU, it calls the fused attention kernel for each row,
or multiplies matrices itself where that is faster. No fused kernel has a soft cap, so `by_tiles.py` computes that.
"""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ds_toolkit.compat.torch.private import (
    cpu_flash_attention,
    cpu_flash_attention_backward,
    gpu_flash_attention,
    gpu_flash_attention_backward,
)
from ds_toolkit.ops.attention import by_tiles
from ds_toolkit.ops.attention.by_products import TILE, ProductCall
from ds_toolkit.ops.attention.pack import Tree
from ds_toolkit.utils.hardware import cpu_has_bf16

# A GPU's compute capability, or None for a CPU.
Capability = tuple[int, int] | None
_WIDEST_HEAD = 256
# GPUs with less shared memory (8.6, 8.9, 12.x) have no backward kernel for head sizes between these two.
_LARGE_SHARED_MEMORY, _AWKWARD_WIDTHS = ((8, 0), (9, 0), (10, 0)), (193, 224)
# The most keys that one GPU call gathers, as a multiple of all keys, and the most queries in one masked CPU call.
_GATHERED_PACKS, _MASKED_QUERIES = 4, 256
# For up to this many queries, the CPU's backward kernel is faster in fp32 than in half precision, by up to four times.
_FEW_QUERIES = 256


def capability_of(device: torch.device) -> Capability:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def kernel_disabled_reason(capability: Capability, dtype: torch.dtype, width: int, value_width: int) -> str | None:
    """Return why the operator has no kernel for this head size, dtype and device, or None if it has one."""
    if width != value_width:
        return "the model's values and keys differ in width"
    if capability is None:
        return None
    if capability < (8, 0):
        return "the kernel needs an Ampere GPU or a later one"
    if dtype not in (torch.bfloat16, torch.float16):
        return "the kernel needs bf16 or fp16"
    # Under `torch.compile`, the width may be a symbol, which can be compared but not looked up in a range.
    is_awkward = capability not in _LARGE_SHARED_MEMORY and _AWKWARD_WIDTHS[0] <= width <= _AWKWARD_WIDTHS[1]
    if width > _WIDEST_HEAD or width % 8 or is_awkward:
        return f"this GPU has no kernel for heads of {width}"
    return None


@torch.library.custom_op("ds_toolkit::packed_attention", mutates_args=())
def packed_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    device_bounds: Tensor,
    paths: Tensor,
    window: int,
    scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    uses_tiles: bool,
) -> tuple[Tensor, Tensor]:
    """Compute causal attention separately for each row of a packed sequence.

    `query`, `key` and `value` are (token, head, width). `key` and `value` may have fewer heads, and have more tokens if
    some are from the prefix cache. `paths` has the indices of the first row's keys, then those of the second row's
    keys, and so on. `bounds` is an int32 CPU tensor of offsets: `bounds[0]` says where each row starts and ends in
    `query`, and `bounds[1]` does the same for `paths`. `device_bounds` is a copy of `bounds` on the query's device.
    `window` is the length of a sliding window, which counts the query token itself, or 0 for no window.

    A `softcap` other than 0 turns each score s into softcap x tanh(s / softcap), as in Gemma 2. That needs
    `uses_tiles`, which replaces the fused kernels with matrix products. `sinks` has one more score for each head, whose
    value is zero, as in gpt-oss.

    Return the attention output, and the softmax's log-sum-exp as (head, token).
    """
    tree = Tree(bounds, device_bounds, paths, window, scale, softcap)
    # Autocast would round the operands of the products that must run in fp32.
    with torch.autocast(query.device.type, enabled=False):
        output, log_sums = (by_tiles.attend if uses_tiles else attend)(query, key, value, tree)
    if sinks is None:
        return output, log_sums
    # A sink only enlarges the softmax's denominator. Given the new output and log-sum-exp, a fused kernel's backward
    # pass computes the right gradients without knowing of the sink.
    with_sinks = torch.logaddexp(log_sums, sinks.float()[:, None])
    return output.mul_((log_sums - with_sinks).exp().T[..., None]), with_sinks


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
    paths: Tensor,
    window: int,
    scale: float | None,
    softcap: float,
    has_sinks: bool,
    uses_tiles: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    tensors = (gradient, query, key, value, output, log_sums)
    tree = Tree(bounds, device_bounds, paths, window, scale, softcap)
    with torch.autocast(query.device.type, enabled=False):
        return by_tiles.attend_backward(*tensors, tree) if uses_tiles else attend_backward(*tensors, tree, has_sinks)


class _FlashCall(NamedTuple):
    """One call of the GPU's variable-length flash attention kernel, on consecutive rows of a packed sequence.

    If a row has more keys than queries, the queries are the row's last tokens. The kernel is called directly, because
    the arguments of torch's wrapper `varlen_attn` differ between torch 2.11 and 2.13.
    """

    queries: slice
    keys: Tensor | slice
    # Positional arguments: the cumulative lengths and the longest length of queries and keys, dropout, and is_causal.
    rows: tuple[Any, ...]
    options: dict[str, Any]

    def forward(self, *states: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums, *_ = gpu_flash_attention(
            *(tensor.contiguous() for tensor in states), *self.rows, False, **self.options
        )
        return output, log_sums

    def backward(self, *states: Tensor) -> tuple[Tensor, ...]:
        # The kernel reads these two arguments only for dropout.
        random_state, unused = states[-1].new_empty(2, dtype=torch.uint64), states[-1].new_empty(0)
        return gpu_flash_attention_backward(  # type: ignore[no-any-return]
            *(tensor.contiguous() for tensor in states), *self.rows, random_state, unused, **self.options
        )


class _CpuCall(NamedTuple):
    """One call of the CPU's fused attention kernel, on queries of one row."""

    queries: slice
    keys: Tensor | slice
    options: dict[str, Any]

    def forward(self, *states: Tensor) -> tuple[Tensor, Tensor]:
        output, log_sums = cpu_flash_attention(*map(_by_head, states), **self.options)
        return output[0].transpose(0, 1), log_sums[0]

    def backward(self, *states: Tensor) -> tuple[Tensor, ...]:
        options = self.options
        if len(states[0]) <= _FEW_QUERIES:
            states = tuple(tensor.float() for tensor in states)
            options = {name: value.float() if name == "attn_mask" else value for name, value in options.items()}
        gradients = cpu_flash_attention_backward(*map(_by_head, states[:-1]), states[-1][None], **options)
        return tuple(tensor[0].transpose(0, 1) for tensor in gradients)


def _by_head(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _flash_calls(tree: Tree, key: Tensor) -> Iterator[_FlashCall]:
    queries, keys = tree.bounds.tolist()
    # Under a device map, a later block may be on another device than the first block.
    starts, paths = tree.device_bounds.to(key.device), tree.paths.to(key.device)
    # The kernel's window counts only the tokens before the query, and -1 means no limit.
    options = {"scale": tree.scale, "window_size_left": tree.window - 1, "window_size_right": 0}
    first = 0
    while first < len(keys) - 1:
        last = bisect_right(keys, keys[first] + _GATHERED_PACKS * len(key)) - 1
        cumulative = starts[:, first : last + 1] - starts[:, first, None] if first else starts[:, : last + 1]
        longest = tree.bounds[:, first : last + 1].diff().amax(dim=1).tolist()
        gathered = slice(None) if keys == queries else paths[keys[first] : keys[last]]
        yield _FlashCall(slice(queries[first], queries[last]), gathered, (*cumulative, *longest, 0.0, True), options)
        first = last


def _cpu_calls(tree: Tree, key: Tensor, has_sinks: bool) -> Iterator[_CpuCall | ProductCall]:
    scale, window = key.shape[-1] ** -0.5 if tree.scale is None else tree.scale, tree.window or len(key)
    options = {"dropout_p": 0.0, "scale": scale}
    # The backward pass of `ProductCall` normalises the scores again, which would lose the sinks.
    has_fast_products = key.dtype == torch.bfloat16 and cpu_has_bf16() and not has_sinks
    for (start, stop), (path, end) in zip(*map(pairwise, tree.bounds.tolist()), strict=True):
        shared = (end - path) - (stop - start)
        by_products = has_fast_products and (stop - start) * min(end - path, window) > TILE**2
        if not (by_products or shared) and stop - start <= window:
            yield _CpuCall(slice(start, stop), slice(start, stop), options | {"is_causal": True})
            continue
        tile = TILE if by_products else _MASKED_QUERIES
        for first_query in range(start, stop, tile):
            count, position = min(tile, stop - first_query), shared + first_query - start
            queries, before = slice(first_query, first_query + count), min(position, window - 1)
            on_path = slice(path + position - before, path + position + count)
            keys = tree.paths[on_path] if shared else slice(first_query - before, queries.stop)
            # The fused kernel aligns its causal mask with the first key, not the last, so it needs this mask too.
            blocked = key.new_full((count, before + count), -torch.inf)
            mask = blocked.triu(before + 1)
            if before + count > window:
                mask += blocked.tril(before - window)
            if by_products:
                yield ProductCall(queries, keys, mask, scale)
            else:
                yield _CpuCall(queries, keys, options | {"is_causal": False, "attn_mask": mask})


_Call = _FlashCall | _CpuCall | ProductCall


def _calls(tree: Tree, key: Tensor, has_sinks: bool = False) -> Iterator[_Call]:
    return _cpu_calls(tree, key, has_sinks) if key.is_cpu else _flash_calls(tree, key)


def _is_whole(call: _Call) -> bool:
    """Whether `call` is a flash attention call that covers the whole packed sequence.

    That is the case when no rows share a prefix. The call's results can then be returned without a copy.
    """
    return isinstance(call, _FlashCall) and isinstance(call.keys, slice)


def _gather(states: Tensor, keys: Tensor | slice) -> Tensor:
    return states[keys] if isinstance(keys, slice) else states.index_select(0, keys)


def attend(query: Tensor, key: Tensor, value: Tensor, tree: Tree) -> tuple[Tensor, Tensor]:
    output, log_sums = _empty_outputs(query)
    for call in _calls(tree, key):
        found = call.forward(query[call.queries], _gather(key, call.keys), _gather(value, call.keys))
        if _is_whole(call):
            return found
        output[call.queries], log_sums[:, call.queries] = found
    return output, log_sums


def attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sums: Tensor,
    tree: Tree,
    has_sinks: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    sums: list[Tensor] = []
    for call in _calls(tree, key, has_sinks):
        queries, states = call.queries, (_gather(key, call.keys), _gather(value, call.keys))
        query_grad, key_grad, value_grad = call.backward(
            gradient[queries], query[queries], *states, output[queries], log_sums[:, queries]
        )
        if _is_whole(call):
            return query_grad, key_grad, value_grad
        # A shared key's gradient is a sum over many rows, so add it up in fp32.
        sums = sums or [
            query.new_empty(query.shape),
            *(key.new_zeros(key.shape, dtype=torch.float32) for _ in range(2)),
        ]
        sums[0][queries] = query_grad
        for whole, part in zip(sums[1:], (key_grad, value_grad), strict=True):
            if isinstance(call.keys, slice):
                whole[call.keys] += part
            else:
                whole.index_add_(0, call.keys, part.float())
    return sums[0], sums[1].to(key.dtype), sums[2].to(value.dtype)


@packed_attention.register_fake
def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)


@packed_attention_backward.register_fake
def _empty_gradients(
    _gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *options, sinks, uses_tiles = inputs[6:]
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6], sinks)
    ctx.options = *options, sinks is not None, uses_tiles
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor, _log_sums_grad: None) -> tuple[Tensor | None, ...]:
    *saved, sinks = ctx.saved_tensors
    sinks_grad = None
    if sinks is not None and sinks.requires_grad:
        output, log_sums = saved[3:5]
        means = (gradient.float() * output).sum(dim=2).T
        sinks_grad = -((sinks[:, None] - log_sums).exp() * means).sum(dim=1).to(sinks.dtype)
    return *packed_attention_backward(gradient, *saved, *ctx.options), *[None] * 6, sinks_grad, None


packed_attention.register_autograd(_backward, setup_context=_save)


@register_flop_formula(torch.ops.ds_toolkit.packed_attention)
def _forward_flops(query: torch.Size, _key: Any, _value: Any, bounds: torch.Size, *_: Any, **__: Any) -> int:
    """Return the FLOPs of `packed_attention`: two matrix products over the causal half of each row's attention matrix.

    All rows are assumed to have the same length, because torch gives a FLOP formula only the tensors' shapes.
    """
    return 2 * query.numel() * query[0] // (bounds[1] - 1)


@register_flop_formula(torch.ops.ds_toolkit.packed_attention_backward)
def _backward_flops(_gradient: Any, query: torch.Size, *shapes: Any, **_: Any) -> int:
    """Return the FLOPs of `packed_attention`'s backward pass, which has five matrix products instead of two."""
    return 5 * query.numel() * query[0] // int(shapes[4][1] - 1)
