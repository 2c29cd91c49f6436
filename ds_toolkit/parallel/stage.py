"""Run one pipeline stage of an unmodified model.

Every stage runs the model's whole `forward` method, but skips the blocks of earlier stages. The stage's first block
gets its inputs from the tensors that the previous stage has sent. The pass ends when it reaches the next stage's first
block, and that block's inputs are sent on to the next stage.

The weights of other stages and the outputs of skipped blocks are filled with NaN. If the model uses any of them by
mistake, the loss becomes NaN.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.compat.torch.private import buffer_slots, child_slots, non_persistent_buffer_names
from ds_toolkit.models.inspect.anatomy import Block, Slot, by_slot, owning_part
from ds_toolkit.models.inspect.meta_model import separate_aliases
from ds_toolkit.models.load.build import base_model
from ds_toolkit.parallel.device_map import Placement

# What a stage sends. The first tensor is all the values concatenated, because DeepSpeed's engine runs one backward pass
# per tensor. The second has a row with the dtype and the shape of each value.
Parcel = tuple[Tensor, Tensor]
BlockCall = Callable[[int, nn.Module, tuple[Any, ...], dict[str, Any]], Any]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_DIMENSIONS = 6


class Stage(nn.Module):
    """One pipeline stage of a model.

    The other stages' parameters are removed from the model, so that `parameters()` yields only this stage's.
    """

    def __init__(self, model: nn.Module, placement: Placement, index: int, device: torch.device) -> None:
        super().__init__()
        self.model, self.anatomy, self.index = model, placement.anatomy, index
        self.spans = [span for _, span in placement.runs()]
        self.span = self.spans[index]
        self.parts_by_stage = [self.anatomy.parts_of(span) for span in self.spans]
        base = base_model(model)
        separate_aliases(base)
        # Each trained weight that several stages hold, with those stages, whose gradients must be summed. The weight is
        # None if this stage does not hold it.
        self.shared: list[tuple[nn.Parameter | None, list[int]]] = []
        self._absent: list[tuple[nn.Module, str, nn.Parameter, Tensor]] = []
        for parameter, names in _names_by_parameter(base).items():
            parts = [owning_part(name, self.anatomy.parts) for name in names]
            holders = [stage for stage, held in enumerate(self.parts_by_stage) if held.intersection(parts)]
            if len(holders) > 1 and parameter.requires_grad:
                self.shared.append((parameter if index in holders else None, holders))
            placeholder = (
                parameter if index in holders else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            )
            for name, part in zip(names, parts, strict=True):
                if part not in self.parts_by_stage[index]:
                    path, _, slot = name.rpartition(".")
                    nans = torch.full((), torch.nan, dtype=parameter.dtype, device=device).expand(parameter.shape)
                    self._absent.append((base.get_submodule(path), slot, placeholder, nans))
        self._remove_absent()
        for number, block in enumerate(self.anatomy.blocks):
            if number not in self.span:
                # Exclude this block's buffers from saving. They were never loaded, because another stage holds the
                # block, and they must not overwrite that stage's values.
                for module in base.get_submodule(block.path).modules():
                    non_persistent_buffer_names(module).update(buffer_slots(module))
        # One function per micro-batch, which runs the model on it. The engine's calls of `forward` take them in order.
        self.pending: Iterator[Callable[[], Tensor]] = iter(())

    def _remove_absent(self) -> None:
        for module, slot, _, nans in self._absent:
            delattr(module, slot)
            setattr(module, slot, nans)

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Within the `with` block, put the other stages' parameters back into the model, as meta tensors.

        This is for code that counts or names all of the model's parameters.
        """
        for module, slot, placeholder, _ in self._absent:
            setattr(module, slot, placeholder)
        try:
            yield
        finally:
            self._remove_absent()

    @contextmanager
    def intercepting(self, call: BlockCall) -> Iterator[None]:
        """Within the `with` block, make the model run `call(index, block, arguments, options)` in place of each block.

        `arguments` and `options` are the block's positional and keyword arguments.

        This replaces the blocks by wrappers instead of adding hooks. Activation checkpointing would run a hook again in
        the backward pass, and by then the pipeline may have moved on to another micro-batch.
        """
        base = base_model(self.model)
        with ExitStack() as undo:
            for index, info in enumerate(self.anatomy.blocks):
                stack, _, name = info.path.rpartition(".")
                members: Any = child_slots(base.get_submodule(stack))
                undo.callback(members.update, {name: members[name]})
                members[name] = _StandIn(members[name], partial(call, index, members[name]))
            yield

    def forward(self, received: Any) -> Tensor | Parcel:
        """Run this stage on one micro-batch, given the tensors that were `received` from the previous stage.

        The last stage returns the loss. Any other stage returns the tensors to send to the next stage.
        """
        replacements: list[tuple[Any, Tensor]] = []

        def call(index: int, block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            info = self.anatomy.blocks[index]
            slots = by_slot(arguments, options)
            if index < self.span.start:
                return skipped(info, slots)
            # Substitute the received tensors in later blocks too, because those blocks get some of the same arguments
            # again, such as the encoder's output.
            slots = {
                slot: next((new for old, new in replacements if old is value), value) for slot, value in slots.items()
            }
            if index == self.span.start and index > 0:
                for slot, tensor in zip(info.crossing, _unpack(received), strict=True):
                    if slots[slot] is not None:
                        replacements.append((slots[slot], tensor))
                    slots[slot] = tensor
            if index == self.span.stop:
                raise _StageEnd([slots[slot] for slot in info.crossing])
            return block(
                *(slots[position] for position in range(len(arguments))), **{name: slots[name] for name in options}
            )

        try:
            with self.intercepting(call):
                return next(self.pending)()
        except _StageEnd as end:
            return _pack(end.args[0])


def skipped(block: Block, slots: dict[Slot, Any]) -> Any:
    """Return a NaN output for a block that this stage does not run."""
    hidden = torch.full_like(next(iter(slots.values())), torch.nan)
    return (hidden, *[None] * (block.arity - 1)) if block.arity else hidden


class _StageEnd(Exception):  # noqa: N818 (control flow, not an error)
    """Raised to end a forward pass at the next stage's first block. `args[0]` lists the tensors to send on."""


class _StandIn(nn.Module):
    """Takes a transformer block's position in the model, and runs `call` instead of the block's forward pass.

    Attribute and submodule lookups go to the original block, because models read their blocks' attributes, such as the
    kind of attention.
    """

    def __init__(self, block: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(_block=block, _call=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_block"], name)

    def named_modules(self, *arguments: Any, **options: Any) -> Any:
        return vars(self)["_block"].named_modules(*arguments, **options)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return vars(self)["_call"](arguments, options)


def _names_by_parameter(model: nn.Module) -> dict[nn.Parameter, list[str]]:
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return names


def _pack(tensors: list[Tensor]) -> Parcel:
    rows = [[_DTYPES.index(t.dtype), *t.shape, *[-1] * (_MAX_DIMENSIONS - t.dim())] for t in tensors]
    # Copy leaf tensors. A weight that is sent unchanged, like DeBERTa's position embeddings, would otherwise keep the
    # engine's buffer as its gradient.
    tensors = [tensor * 1 if tensor.is_leaf else tensor for tensor in tensors]
    return torch.cat([tensor.flatten() for tensor in tensors]), torch.tensor(rows, device=tensors[0].device)


def _unpack(parcel: Parcel) -> list[Tensor]:
    rows = parcel[1].tolist()
    shapes = [torch.Size(size for size in row[1:] if size >= 0) for row in rows]
    pieces = parcel[0].split([shape.numel() for shape in shapes])
    return [piece.view(shape).to(_DTYPES[row[0]]) for piece, shape, row in zip(pieces, shapes, rows, strict=True)]
