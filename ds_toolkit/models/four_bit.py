"""Store frozen weights in bitsandbytes' 4-bit formats, and provide the layers that compute with them.

A weight's packed values and all its scales are stored in a single parameter, so that they are always sharded, offloaded
and moved together. The parameter is labelled with the run's dtype, such as bf16, although its bytes are not numbers of
that type. Otherwise DeepSpeed would cast the parameter, and destroy the data.

bitsandbytes' `Linear4bit` is not used, because it would undo ZeRO-3's savings: it keeps all scales on every rank, and
keeps a gathered weight until the backward pass.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ds_toolkit.compat.patching import all_entered
from ds_toolkit.compat.torch.private import builtin_linear, parameter_slots

SUFFIX = "_4bit"
# bitsandbytes' kernels count elements in int32, which a large layer's fused experts overflow. So a larger weight is
# quantised in pieces of this size.
PIECE_ELEMENTS = 2**30
_ALIGNMENT, _NESTED_BLOCK, _NESTED_LEVELS = 16, 256, 256


class Format(NamedTuple):
    """The 4-bit format of one weight. For a linear layer, `shape` is (outputs, inputs)."""

    shape: tuple[int, ...]
    kind: str = "nf4"
    block: int = 64
    # Double quantisation: the blocks' scales are themselves in 8 bits.
    is_nested: bool = True

    @property
    def pieces(self) -> list[int]:
        elements = math.prod(self.shape)
        return [min(PIECE_ELEMENTS, elements - start) for start in range(0, elements, PIECE_ELEMENTS)]

    def field_bytes(self, elements: int) -> list[int]:
        """Return the bytes that `elements` numbers take once they are quantised.

        The list starts with the size of the packed 4-bit values, followed by the size of each tensor of scales.
        """
        blocks = -(-elements // self.block)
        scales = [blocks, 4 * -(-blocks // _NESTED_BLOCK), 4 * _NESTED_LEVELS, 4] if self.is_nested else [4 * blocks]
        return [-(-elements // 2), *scales]

    @property
    def nbytes(self) -> int:
        return sum(size + -size % _ALIGNMENT for piece in self.pieces for size in self.field_bytes(piece))


def _fields(packed: Tensor, state: Any) -> list[Tensor]:
    return [packed, state.absmax, *([state.state2.absmax, state.state2.code, state.offset] if state.nested else [])]


def joined(pieces: list[tuple[Tensor, Any]], dtype: torch.dtype) -> Tensor:
    """Concatenate the bytes of bitsandbytes' packed values and quantisation states into one tensor of `dtype`."""
    fields = (field.reshape(-1).view(torch.uint8) for piece in pieces for field in _fields(*piece))
    return torch.cat([part for field in fields for part in (field, field.new_zeros(-len(field) % _ALIGNMENT))]).view(
        dtype
    )


def quantise(weight: Tensor, form: Format, dtype: torch.dtype) -> Tensor:
    from bitsandbytes.functional import quantize_4bit

    options: dict[str, Any] = {"blocksize": form.block, "compress_statistics": form.is_nested, "quant_type": form.kind}
    return joined([quantize_4bit(piece, **options) for piece in weight.reshape(-1).split(form.pieces)], dtype)


def _pieces(stored: Tensor, form: Format, dtype: torch.dtype) -> Iterator[tuple[Tensor, Any]]:
    """Split a stored 4-bit weight into bitsandbytes' pairs of (packed values, quantisation state).

    This is the inverse of `joined`, and returns views of `stored`. There are several pairs only if the weight is too
    large for bitsandbytes to quantise at once.
    """
    from bitsandbytes.functional import QuantState

    if stored.nbytes != form.nbytes:
        raise RuntimeError("A 4-bit weight was cast to another type, which destroys it.")
    # Copy the data if it is unaligned, because ZeRO-3 may gather a parameter to any offset in a larger buffer.
    rest = (stored.clone() if stored.data_ptr() % _ALIGNMENT else stored).view(torch.uint8)
    for elements in form.pieces:
        fields = []
        for size in form.field_bytes(elements):
            fields.append(rest[:size])
            rest = rest[size + -size % _ALIGNMENT :]
        shape = form.shape if len(form.shape) == 2 and len(form.pieces) == 1 else (1, elements)
        state = partial(QuantState, shape=torch.Size(shape), blocksize=form.block, quant_type=form.kind, dtype=dtype)
        if form.is_nested:
            scales, levels, offset = (field.view(torch.float32) for field in fields[2:])
            outer = QuantState(scales, code=levels, blocksize=_NESTED_BLOCK, dtype=torch.float32)
            yield fields[0][:, None], state(fields[1], offset=offset[0], state2=outer)
        else:
            yield fields[0][:, None], state(fields[1].view(torch.float32))


def part_of(stored: Tensor, form: Format, index: int, parts: int) -> tuple[Tensor, Format]:
    """Cut a 4-bit weight into equal parts along its first dimension. Return one part, with unchanged values.

    The part has its scales in fp32. Scales in 8 bits depend on their neighbours, so they could not be cut exactly.
    """
    from bitsandbytes.functional import dequantize_blockwise

    own = form._replace(shape=(form.shape[0] // parts, *form.shape[1:]), is_nested=False)
    if stored.is_meta:
        return stored.new_empty(own.nbytes // stored.itemsize), own
    pieces = list(_pieces(stored, form, stored.dtype))
    packed = torch.cat([values for values, _ in pieces]).chunk(parts)[index]
    states = (state for _, state in pieces)
    scales = [dequantize_blockwise(s.absmax, s.state2) + s.offset if s.nested else s.absmax for s in states]
    split_scales = torch.cat(scales).chunk(parts)[index].split([size // form.block for size in own.pieces])
    split_values = packed.split([size // 2 for size in own.pieces])
    plain = [SimpleNamespace(absmax=part, nested=False) for part in split_scales]
    return joined(list(zip(split_values, plain, strict=True)), stored.dtype), own


@torch.library.custom_op("ds_toolkit::dequantise", mutates_args=())
def dequantise(
    stored: Tensor, shape: list[int], kind: str, block: int, is_nested: bool, dtype: torch.dtype, after: Tensor | None
) -> Tensor:
    """Return the dequantised weight. This is a custom operator so that it can be compiled and traced.

    `after` is not read. A backward pass gives its gradient there, because `torch.compile` would otherwise merge the
    call with the forward pass's, and keep the dequantised weight in between.
    """
    from bitsandbytes.functional import dequantize_4bit

    form = Format(tuple(shape), kind, block, is_nested)
    parts = [dequantize_4bit(*piece).reshape(-1) for piece in _pieces(stored, form, dtype)]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).view(shape)


@dequantise.register_fake
def _empty_weight(
    stored: Tensor, shape: list[int], _kind: str, _block: int, _nested: bool, dtype: torch.dtype, _after: Any
) -> Tensor:
    return stored.new_empty(shape, dtype=dtype)


def values_of(stored: Tensor, form: Format, dtype: torch.dtype | None = None, after: Tensor | None = None) -> Tensor:
    return dequantise(stored, list(form.shape), *form[1:], dtype or stored.dtype, after)  # type: ignore[no-any-return]


def _placeholder(stored: Tensor, form: Format) -> Tensor:
    """Return a placeholder for a 4-bit weight: a tensor with the weight's shape, dtype and device that takes no memory.

    The placeholder is all NaN, so that computing with it by mistake shows in the result.
    """
    return stored.new_full((), torch.nan).expand(form.shape)


class _Product(torch.autograd.Function):
    """A frozen linear layer that dequantises its weight once in the forward pass and again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, stored: Tensor, bias: Tensor | None, form: Format) -> Tensor:
        ctx.form = form
        ctx.save_for_backward(stored)
        return builtin_linear(states.to(stored.dtype), values_of(stored, form), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient @ values_of(ctx.saved_tensors[0], ctx.form, gradient.dtype, after=gradient), None, None, None


class QuantisedLayer(nn.Module):
    """The base class of quantised linear layers. Reading `weight` returns the dequantised weight."""

    formats_4bit: dict[str, Format]
    weight_4bit: Tensor
    bias: Tensor | None

    @property
    def _is_here(self) -> bool:
        """Whether this rank has the layer's full weight now.

        The answer is False while ZeRO-3 shards the weight, and also if the layer is on another pipeline stage.
        """
        return isinstance(self.weight_4bit, nn.Parameter) and self.weight_4bit.numel() > 0

    @property
    def weight(self) -> Tensor:
        placeholder: Tensor | None = parameter_slots(self).get("weight")
        if placeholder is not None:
            return placeholder
        make = values_of if self._is_here else _placeholder
        return _oriented(self, make(self.weight_4bit, self.formats_4bit["weight"]))

    def forward(self, states: Tensor) -> Tensor:
        stored, form = self.weight_4bit, self.formats_4bit["weight"]
        if not self._is_here:
            return states.new_full((*states.shape[:-1], form.shape[0]), torch.nan)
        if torch.is_grad_enabled() or states.dim() != 3 or states.shape[1] != 1:
            return _Product.apply(states, stored, self.bias, form)  # type: ignore[no-untyped-call,no-any-return]
        from bitsandbytes import matmul_4bit

        # Generation is limited by memory bandwidth, and this kernel never writes the dequantised weight to memory.
        ((packed, state),) = _pieces(stored, form, stored.dtype)
        return matmul_4bit(states.to(stored.dtype), packed, state, bias=self.bias)  # type: ignore[no-any-return]


class QuantisedLinear(QuantisedLayer, nn.Linear):  # type: ignore[misc,override]
    """`nn.Linear` with a 4-bit weight."""


class QuantisedConv1D(QuantisedLayer, Conv1D):  # type: ignore[misc]
    """GPT-2's transposed linear layer with a 4-bit weight."""


_QUANTISED: dict[type, type] = {nn.Linear: QuantisedLinear, Conv1D: QuantisedConv1D}


def _oriented(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.T if isinstance(module, Conv1D) else weight


def formats_of(module: nn.Module) -> dict[str, Format]:
    """Return the 4-bit format of each quantised weight that belongs directly to this module.

    The keys are the names that the weights had before they were quantised, such as "weight".
    """
    return cast(dict[str, Format], vars(module).get("formats_4bit", {}))


def stored_weights(model: nn.Module) -> dict[Tensor, Format]:
    """Map each parameter that stores a 4-bit weight to that weight's format."""
    return {
        getattr(module, slot + SUFFIX): form for module in model.modules() for slot, form in formats_of(module).items()
    }


def install(module: nn.Module, slot: str, form: Format) -> None:
    """Make a module treat its parameter named `slot`, which already contains packed 4-bit data, as a quantised weight.

    A linear layer then dequantises the weight by itself. A module of fused experts does not, so it must be called
    inside `dequantised`.
    """
    module.register_parameter(slot + SUFFIX, parameter_slots(module).pop(slot))
    vars(module)["formats_4bit"] = formats_of(module) | {slot: form}
    module.__class__ = _QUANTISED.get(type(module), type(module))


@contextmanager
def dequantised(module: nn.Module, make: Callable[[Tensor, Format], Tensor] = values_of) -> Iterator[None]:
    """Temporarily expose a module's quantised weights as plain frozen parameters, under their original names."""
    formats = formats_of(module)
    for slot, form in formats.items():
        parameter_slots(module)[slot] = nn.Parameter(
            _oriented(module, make(getattr(module, slot + SUFFIX), form)), False
        )
    try:
        yield
    finally:
        for slot in formats:
            parameter_slots(module).pop(slot, None)


def with_placeholders(model: nn.Module, linear_layers: bool) -> AbstractContextManager[None]:
    """Inside a `with` block, give each 4-bit weight a dummy parameter with the weight's original name and shape.

    peft needs these parameters to add an adapter. If `linear_layers` is false, linear layers get no dummies. Only the
    weights of a mixture's experts, which are stacked in 3D tensors, get them then.
    """
    modules = (module for module in model.modules() if linear_layers or not isinstance(module, QuantisedLayer))
    return all_entered(dequantised(module, _placeholder) for module in modules)


def restore_lazily(model: nn.Module) -> Callable[[nn.Module], None]:
    """Turn a model's 4-bit layers back into ordinary layers, without dequantising their weights yet.

    Each weight is at first a placeholder that takes no memory. Return a function that takes one module, and replaces
    that module's placeholders with the dequantised fp32 weights.
    """
    pending: dict[nn.Module, list[tuple[nn.Parameter, Tensor, Format]]] = {}
    for module in model.modules():
        for slot, form in vars(module).pop("formats_4bit", {}).items():
            stored: Any = parameter_slots(module).pop(slot + SUFFIX)
            parameter_slots(module)[slot] = blank = nn.Parameter(_oriented(module, _placeholder(stored, form)), False)
            pending.setdefault(module, []).append((blank, stored, form))
        module.__class__ = next(
            (plain for plain, quantised in _QUANTISED.items() if type(module) is quantised), type(module)
        )

    def fill(module: nn.Module) -> None:
        for blank, stored, form in pending.pop(module, []):
            blank.data = _oriented(module, values_of(stored, form, torch.float32))

    return fill
