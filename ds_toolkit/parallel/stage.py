"""One rank's stage of an unmodified model.

Every stage runs the model's own forward pass. Earlier stages' blocks are skipped; at the stage's first block, received
tensors replace the arguments that depend on earlier weights; at the next stage's first block, those arguments are taken
and the pass ends. Whatever stands in for another stage's work is NaN, so using it by mistake cannot go unseen.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.compat.torch.private import buffer_slots, child_slots, non_persistent_buffer_names
from ds_toolkit.models.inspect.anatomy import Block, Slot, by_slot, owning_part
from ds_toolkit.models.inspect.meta_model import separate_aliases
from ds_toolkit.models.load.build import base_model
from ds_toolkit.parallel.device_map import Placement

# All crossing tensors as one, since the engine runs a backward pass for each; and a row of dtype and shape for each.
Parcel = tuple[Tensor, Tensor]
BlockCall = Callable[[int, nn.Module, tuple[Any, ...], dict[str, Any]], Any]
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_DIMENSIONS = 6


class Stage(nn.Module):
    """One stage of a model. It takes the other stages' parameters out, so that `parameters()` are its own."""

    def __init__(self, model: nn.Module, placement: Placement, index: int, device: torch.device) -> None:
        super().__init__()
        self.model, self.anatomy, self.index = model, placement.anatomy, index
        self.spans = [span for _, span in placement.runs()]
        self.span = self.spans[index]
        base, own_parts = base_model(model), self.anatomy.parts_of(self.span)
        separate_aliases(base)
        # Weights that several stages hold (None if not this one), with those stages: their gradients must be summed.
        parts_by_stage = [self.anatomy.parts_of(span) for span in self.spans]
        self.shared: list[tuple[nn.Parameter | None, list[int]]] = []
        self._absent: list[tuple[nn.Module, str, nn.Parameter, Tensor]] = []
        for parameter, names in _names_by_parameter(base).items():
            parts = [owning_part(name, self.anatomy.parts) for name in names]
            holders = [stage for stage, held in enumerate(parts_by_stage) if held.intersection(parts)]
            if len(holders) > 1 and parameter.requires_grad:
                self.shared.append((parameter if index in holders else None, holders))
            outline = (
                parameter if index in holders else nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            )
            for name, part in zip(names, parts, strict=True):
                if part not in own_parts:
                    path, _, slot = name.rpartition(".")
                    poison = torch.full((), torch.nan, dtype=parameter.dtype, device=device).expand(parameter.shape)
                    self._absent.append((base.get_submodule(path), slot, outline, poison))
        self._remove_absent()
        for number, block in enumerate(self.anatomy.blocks):
            if number not in self.span:
                # These were never loaded, and must not be saved in place of their owner's.
                for module in base.get_submodule(block.path).modules():
                    non_persistent_buffer_names(module).update(buffer_slots(module))
        # The engine calls `forward` once per micro-batch, in order; each of these runs the model on one.
        self.pending: Iterator[Callable[[], Tensor]] = iter(())

    def _remove_absent(self) -> None:
        for module, slot, _, poison in self._absent:
            delattr(module, slot)
            setattr(module, slot, poison)

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Put the other stages' parameters back, without data, for code that counts or names them."""
        for module, slot, outline, _ in self._absent:
            setattr(module, slot, outline)
        try:
            yield
        finally:
            self._remove_absent()

    @contextmanager
    def intercepting(self, call: BlockCall) -> Iterator[None]:
        """Route the model's calls of its blocks through `call`.

        Hooks would not do: activation checkpointing runs them again, after the micro-batch that they served is gone.
        """
        base = base_model(self.model)
        places = [block.path.rpartition(".") for block in self.anatomy.blocks]
        slots = [(child_slots(base.get_submodule(stack)), name) for stack, _, name in places]
        blocks = [members[name] for members, name in slots]
        for index, (members, name) in enumerate(slots):
            members[name] = _StandIn(blocks[index], partial(call, index, blocks[index]))
        try:
            yield
        finally:
            for (members, name), block in zip(slots, blocks, strict=True):
                members[name] = block

    def forward(self, received: Any) -> Tensor | Parcel:
        """Run this stage. The last returns the loss, and the others a parcel for the next."""
        replacements: list[tuple[Any, Tensor]] = []

        def call(index: int, block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
            outline = self.anatomy.blocks[index]
            slots = by_slot(arguments, options)
            if index < self.span.start:
                return skipped(outline, slots)
            # Later blocks get some of the same tensors again, such as the encoder's output.
            slots = {
                slot: next((new for old, new in replacements if old is value), value) for slot, value in slots.items()
            }
            if index == self.span.start > 0:
                for slot, tensor in zip(outline.crossing, _unpack(received), strict=True):
                    if slots[slot] is not None:
                        replacements.append((slots[slot], tensor))
                    slots[slot] = tensor
            if index == self.span.stop:
                raise _StageEnd([slots[slot] for slot in outline.crossing])
            return block(*(slots[at] for at in range(len(arguments))), **{name: slots[name] for name in options})

        try:
            with self.intercepting(call):
                return next(self.pending)()
        except _StageEnd as end:
            return _pack(end.args[0])


def skipped(block: Block, slots: dict[Slot, Any]) -> Any:
    hidden = torch.full_like(next(iter(slots.values())), torch.nan)
    return (hidden, *[None] * (block.arity - 1)) if block.arity else hidden


class _StageEnd(Exception):  # noqa: N818 (control flow, not an error)
    pass


class _StandIn(nn.Module):
    """Takes a block's place, and passes on its attributes and its modules.

    Models read attributes of their blocks, such as the kind of attention.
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
    # A weight that crosses as it is, like DeBERTa's positions, would keep the engine's buffer as its gradient.
    tensors = [tensor * 1 if tensor.is_leaf else tensor for tensor in tensors]
    return torch.cat([tensor.flatten() for tensor in tensors]), torch.tensor(rows, device=tensors[0].device)


def _unpack(parcel: Parcel) -> list[Tensor]:
    rows = parcel[1].tolist()
    shapes = [torch.Size(size for size in row[1:] if size >= 0) for row in rows]
    pieces = parcel[0].split([shape.numel() for shape in shapes])
    return [piece.view(shape).to(_DTYPES[row[0]]) for piece, shape, row in zip(pieces, shapes, rows, strict=True)]
