"""A model's blocks, the modules around them, and what flows between them, read off one traced forward pass.

Nothing here knows an architecture. Segment i of the pass runs from the entry of block i to the entry of block i + 1;
the first also has what precedes the blocks, and the last what follows them. The autograd graph then shows which weights
each segment needs, and whether a block's arguments carry all that the later segments take from the earlier.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.inspect.meta_model import CountedProducts, fill_with_zeros, has_second_stack, stand_in_inputs

# A block's argument, by position or by name.
Slot = int | str
_Edge = tuple[Any, int]
TRACE_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AttributeError)
# The trace does compute with its activations, so a large model gets fewer tokens.
_TRACED_TOKENS, _FEW_TOKENS, _LARGE_MODEL = 32, 8, 10**10


class TypicalRow(NamedTuple):
    """A typical row: tokens in each stack, and how many of them reach the output head."""

    source: float = 1.0
    target: float = 1.0
    supervised: float = 1.0


class Totals(NamedTuple):
    """The figures of a run of blocks, added up."""

    elements: int
    flops: float
    activations: float
    largest_activations: float


@dataclass
class Block:
    """A block, and the figures of its segment."""

    path: str
    stack: str
    index: int
    # The arguments that depend on earlier weights, and so must cross a cut before this block.
    crossing: list[Slot] = field(default_factory=list)
    # The length of the tuple that it returns, or 0 for a bare tensor.
    arity: int = 0
    can_start_stage: bool = True
    surroundings: set[str] = field(default_factory=set)
    # Per token of a typical row: forward operations, and elements kept for the backward pass.
    flops: float = 0.0
    activations: float = 0.0


@dataclass(frozen=True)
class Anatomy:
    """A model's blocks in the order in which they run, and the modules around them."""

    blocks: list[Block]
    # Each part is a block, or a module outside the blocks that has parameters of its own. It maps its parameters' names
    # to the weights that they are: tied parameters are one weight, under the first of their names.
    parts: dict[str, dict[str, str]]
    elements: dict[str, int]
    # Parts whose weights others read directly, so that every stage needs them.
    everywhere: set[str]
    head: str | None
    _totals: dict[range, Totals] = field(default_factory=dict, compare=False, repr=False)

    def parts_of(self, span: range) -> set[str]:
        blocks = self.blocks[span.start : span.stop]
        return self.everywhere.union(*({block.path} | block.surroundings for block in blocks))

    def weights_of(self, span: range) -> set[str]:
        return {weight for part in self.parts_of(span) for weight in self.parts[part].values()}

    def totals(self, span: range) -> Totals:
        """Add up a span's figures. They are cached, since a search for cuts asks for every span many times."""
        if span not in self._totals:
            activations = [self.blocks[index].activations for index in span]
            elements = sum(self.elements[weight] for weight in self.weights_of(span))
            flops = sum(self.blocks[index].flops for index in span)
            self._totals[span] = Totals(elements, flops, sum(activations), max(activations))
        return self._totals[span]


def owning_part(name: str, parts: Iterable[str]) -> str:
    """The innermost of these modules that the named parameter lies in."""
    return max((part for part in parts if not part or name.startswith(part + ".")), key=len)


def by_slot(arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[Slot, Any]:
    slots: dict[Slot, Any] = dict(enumerate(arguments))
    slots.update(options.items())
    return slots


def trace_anatomy(model: Any, shape: TypicalRow) -> Anatomy:
    """Trace a meta model's anatomy. The model is consumed."""
    first_name: dict[Tensor, str] = {}
    weight_of = {name: first_name.setdefault(p, name) for name, p in model.named_parameters(remove_duplicate=False)}
    elements = {name: parameter.numel() for parameter, name in first_name.items()}
    names = fill_with_zeros(model)
    inputs = _inputs(model, shape, _FEW_TOKENS if sum(elements.values()) > _LARGE_MODEL else _TRACED_TOKENS)
    try:
        blocks, called = _find_blocks(model, inputs)
        reached = _trace(model, inputs, blocks, shape)
    except TRACE_FAILURES as error:
        raise _unsplittable(model, f"a trace of its forward pass failed ({first_line(error)})") from error

    position = {block.path: index for index, block in enumerate(blocks)}
    parts: dict[str, dict[str, str]] = {path: {} for path in position}
    for name, weight in weight_of.items():
        part = next((path for path in position if name.startswith(path + ".")), name.rpartition(".")[0])
        parts.setdefault(part, {})[name] = weight
    part_of = {name: part for part, members in parts.items() for name in members}
    for index, leaves in enumerate(reached):
        for part in {part_of[names[leaf]] for leaf in leaves if leaf in names}:
            if part not in position:
                blocks[index].surroundings.add(part)
                continue
            # This segment reaches into another block, so no cut may separate the two.
            low, high = sorted((position[part], index))
            for block in blocks[low + 1 : high + 1]:
                block.can_start_stage = False
    used = {part for block in blocks for part in block.surroundings}
    blocks[0].surroundings |= parts.keys() - used - position.keys()
    everywhere = {part for part in used if part not in called or any(model.get_submodule(part).children())}
    head = next((path for path, module in model.named_modules() if module is model.get_output_embeddings()), None)
    return Anatomy(blocks, parts, elements, everywhere, head)


def _unsplittable(model: nn.Module, reason: str) -> UserError:
    return UserError(f"{type(model).__name__} cannot be split into stages: {reason}. Use --strategy zero3.")


def _inputs(model: Any, shape: TypicalRow, length: int) -> dict[str, Any]:
    share = shape.source / (shape.source + shape.target) if has_second_stack(model) else 1
    return stand_in_inputs(model, *(max(2, round(length * part)) for part in (share, 1 - share)))


def _find_blocks(model: Any, inputs: dict[str, Any]) -> tuple[list[Block], set[str]]:
    """Find the members of the outermost module lists that run, and the path of every module that ran."""
    calls: list[str] = []
    with ExitStack() as hooks, torch.no_grad(), CountedProducts():
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: calls.append(path)))
        model(**inputs)
    counts = Counter(calls)
    stacks: list[str] = []
    for path, module in model.named_modules():
        is_inner = any(path.startswith(stack + ".") for stack in stacks)
        if isinstance(module, nn.ModuleList) and not is_inner and counts[f"{path}.0"]:
            if any(counts[f"{path}.{index}"] != 1 for index in range(len(module))):
                raise _unsplittable(model, f"the layers in {path} do not each run exactly once")
            stacks.append(path)
    order = [path.rpartition(".") for path in calls if path.rpartition(".")[0] in stacks]
    runs = [stack for at, (stack, _, _) in enumerate(order) if at == 0 or order[at - 1][0] != stack]
    is_encoder = bool(runs) and not model.can_generate() and any(word in runs[0] for word in ("encoder", "bert"))
    labels = ("encoder", "decoder") if model.config.is_encoder_decoder else ("encoder" if is_encoder else "decoder",)
    if len(runs) != len(labels):
        raise _unsplittable(
            model, f"it is not one plain list of blocks per stack (found: {', '.join(stacks) or 'none'})"
        )
    return [Block(f"{stack}.{index}", labels[runs.index(stack)], int(index)) for stack, _, index in order], set(calls)


def _trace(model: Any, inputs: dict[str, Any], blocks: list[Block], shape: TypicalRow) -> list[set[Tensor]]:
    """Fill in the blocks' figures, and return the parameters that each segment reaches."""
    entries: list[set[_Edge]] = []
    products, kept = CountedProducts(), Counter[int]()
    marks: list[int] = []

    def enter(block: Block, _module: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        slots = by_slot(arguments, options)
        block.crossing = [slot for slot, value in slots.items() if isinstance(value, Tensor) and value.requires_grad]
        block.can_start_stage = bool(block.crossing) and block.crossing[0] == next(iter(slots))
        entries.append({_edge(slots[slot]) for slot in block.crossing})
        marks.append(products.flops)

    def leave(block: Block, _module: nn.Module, _arguments: Any, output: Any) -> None:
        block.arity = 0 if isinstance(output, Tensor) else len(output)

    def keep(tensor: Tensor) -> None:
        # Weights are the tensors without a stride.
        kept[max(0, len(entries) - 1)] += tensor.numel() * any(tensor.stride())

    with ExitStack() as hooks, torch.enable_grad(), products, saved_tensors_hooks(keep, lambda _: Tensor()):
        for block in blocks:
            module = model.get_submodule(block.path)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, block), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, block)))
        logits = model(**inputs).logits

    # The head runs on supervised positions only.
    head = model.get_output_embeddings()
    head_flops = 2 * logits.shape[1] * head.weight.numel() if isinstance(head, nn.Linear) else 0
    supervised = shape.supervised / (shape.target if has_second_stack(model) else shape.source)
    tokens = sum(value.numel() for value in inputs.values() if isinstance(value, Tensor))
    ends = [*marks[1:], products.flops - head_flops * (1 - supervised)]
    for index, (block, start, end) in enumerate(zip(blocks, [0, *marks[1:]], ends, strict=True)):
        block.flops, block.activations = (end - start) / tokens, kept[index] / tokens
    exits = [*entries[1:], {_edge(logits)}]
    return [_leaves(start, stop) for start, stop in zip(exits, [set(), *entries[1:]], strict=True)]


def parameters_behind(tensor: Tensor) -> set[Tensor]:
    return _leaves({_edge(tensor)}, set())


def _edge(tensor: Tensor) -> _Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _leaves(start: set[_Edge], stop: set[_Edge]) -> set[Tensor]:
    seen, pending = set(stop), list(start)
    leaves = set()
    while pending:
        edge = pending.pop()
        if edge[0] is not None and edge not in seen:
            seen.add(edge)
            pending += edge[0].next_functions
            if hasattr(edge[0], "variable"):
                leaves.add(edge[0].variable)
    return leaves
