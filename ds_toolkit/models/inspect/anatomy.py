"""Trace one forward pass to find a model's blocks, the modules around them, and the tensors passed between them.

The trace works for any architecture. It divides the pass into segments: segment i runs from the entry of block i to the
entry of block i + 1. The first segment also includes everything before the blocks. The last segment includes everything
after them.

The autograd graph then shows which weights each segment needs. The graph also shows where the model can be cut into
pipeline stages. A cut before a block is possible if earlier results reach later segments only through that block's
arguments.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from ds_toolkit.errors import UserError, first_line
from ds_toolkit.models.inspect.meta_model import CountedProducts, fill_with_zeros, has_second_stack, stand_in_inputs

# The position or the keyword of a block's argument.
Slot = int | str
_Edge = tuple[Any, int]
TRACE_FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AttributeError)
# The trace computes with real activations, so a large model is traced with fewer tokens.
_TRACED_TOKENS, _FEW_TOKENS, _LARGE_MODEL = 32, 8, 10**10


class TypicalRow(NamedTuple):
    """The token counts of a typical training row.

    `source` and `target` are the lengths of the row's input and output. `supervised` counts the tokens that have a
    loss.
    """

    source: float = 1.0
    target: float = 1.0
    supervised: float = 1.0


class Totals(NamedTuple):
    """The parameter count, FLOPs and saved activations of a range of consecutive transformer blocks."""

    elements: int
    flops: float
    activations: float
    largest_activations: float


@dataclass
class Block:
    """One transformer block, with measurements of the forward pass from its entry to the next block's entry."""

    path: str
    stack: str
    index: int
    # The arguments that depend on earlier weights. If a stage starts at this block, they must be sent to it.
    crossing: list[Slot] = field(default_factory=list)
    # The length of the tuple that the block returns, or 0 if it returns a tensor.
    arity: int = 0
    can_start_stage: bool = True
    surroundings: set[str] = field(default_factory=set)
    # Per token of a typical row: the forward FLOPs, and the elements saved for the backward pass.
    flops: float = 0.0
    activations: float = 0.0


@dataclass(frozen=True)
class Anatomy:
    """The structure of a model: its transformer blocks in the order in which they run, and the modules around them."""

    blocks: list[Block]
    # A part is a block, or a module outside the blocks that directly holds parameters. For each part, this maps a
    # parameter's name to its weight's name. Tied parameters are one weight, which has the first of their names.
    parts: dict[str, dict[str, str]]
    elements: dict[str, int]
    # The modules whose weights other modules read directly. Every pipeline stage needs these modules.
    everywhere: set[str]
    head: str | None
    _totals: dict[range, Totals] = field(default_factory=dict, compare=False, repr=False)

    def parts_of(self, span: range) -> set[str]:
        blocks = self.blocks[span.start : span.stop]
        return self.everywhere.union(*({block.path} | block.surroundings for block in blocks))

    def totals(self, span: range) -> Totals:
        """Return the parameter count, FLOPs and saved activations of the blocks whose indices are in `span`.

        The result is cached, because the search for the best split into stages asks for the same span many times.
        """
        if span not in self._totals:
            activations = [self.blocks[index].activations for index in span]
            weights = {weight for part in self.parts_of(span) for weight in self.parts[part].values()}
            elements = sum(self.elements[weight] for weight in weights)
            flops = sum(self.blocks[index].flops for index in span)
            self._totals[span] = Totals(elements, flops, sum(activations), max(activations))
        return self._totals[span]


def owning_part(name: str, parts: Iterable[str]) -> str:
    """Return the path of the innermost module that contains the parameter `name`, among the module paths `parts`."""
    return max((part for part in parts if not part or name.startswith(part + ".")), key=len)


def by_slot(arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[Slot, Any]:
    """Return a call's arguments in one dictionary. A positional argument's key is its index."""
    return dict([*enumerate(arguments), *options.items()])


def trace_anatomy(model: Any, row: TypicalRow) -> Anatomy:
    """Run a meta model on a dummy row, and return its blocks, their costs and the weights that each block needs.

    This replaces the model's parameters, so do not use the model afterwards.
    """
    first_name: dict[Tensor, str] = {}
    weight_of = {name: first_name.setdefault(p, name) for name, p in model.named_parameters(remove_duplicate=False)}
    elements = {name: parameter.numel() for parameter, name in first_name.items()}
    names = fill_with_zeros(model)
    length = _FEW_TOKENS if sum(elements.values()) > _LARGE_MODEL else _TRACED_TOKENS
    source_share = row.source / (row.source + row.target) if has_second_stack(model) else 1
    inputs = stand_in_inputs(model, *(max(2, round(length * share)) for share in (source_share, 1 - source_share)))
    try:
        blocks, called = _find_blocks(model, inputs)
        reached = _trace(model, inputs, blocks, row)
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
            else:
                # This segment uses another block's weights, so the two blocks must be on the same stage.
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


def _find_blocks(model: Any, inputs: dict[str, Any]) -> tuple[list[Block], set[str]]:
    """Run the model, and return its transformer blocks and the paths of all modules that ran.

    The blocks are the members of the outermost `nn.ModuleList`s. A list whose members do not run is ignored.
    """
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
    runs = [stack for stack, _ in groupby(stack for stack, _, _ in order)]
    is_encoder = bool(runs) and not model.can_generate() and any(word in runs[0] for word in ("encoder", "bert"))
    labels = ("encoder", "decoder") if model.config.is_encoder_decoder else ("encoder" if is_encoder else "decoder",)
    if len(runs) != len(labels):
        raise _unsplittable(
            model, f"it is not one plain list of blocks per stack (found: {', '.join(stacks) or 'none'})"
        )
    return [Block(f"{stack}.{index}", labels[runs.index(stack)], int(index)) for stack, _, index in order], set(calls)


def _trace(model: Any, inputs: dict[str, Any], blocks: list[Block], row: TypicalRow) -> list[set[Tensor]]:
    """Run the model, and record each block's inputs, FLOPs and saved activations in `blocks`.

    Return one set for each block: the parameters that the forward pass uses between that block's entry and the next
    block's entry.
    """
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
        # Count activations only. The traced weights are broadcast zeros, so all their strides are 0.
        kept[max(0, len(entries) - 1)] += tensor.numel() if any(tensor.stride()) else 0

    with ExitStack() as hooks, torch.enable_grad(), products, saved_tensors_hooks(keep, lambda _: Tensor()):
        for block in blocks:
            module = model.get_submodule(block.path)
            hooks.enter_context(module.register_forward_pre_hook(partial(enter, block), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(leave, block)))
        logits = model(**inputs).logits

    # The head runs on supervised positions only.
    head = model.get_output_embeddings()
    head_flops = 2 * logits.shape[1] * head.weight.numel() if isinstance(head, nn.Linear) else 0
    supervised = row.supervised / (row.target if has_second_stack(model) else row.source)
    tokens = sum(value.numel() for value in inputs.values() if isinstance(value, Tensor))
    ends = [*marks[1:], products.flops - head_flops * (1 - supervised)]
    for index, (block, start, end) in enumerate(zip(blocks, [0, *marks[1:]], ends, strict=True)):
        block.flops, block.activations = (end - start) / tokens, kept[index] / tokens
    exits = [*entries[1:], {_edge(logits)}]
    return [_leaves(start, stop) for start, stop in zip(exits, [set(), *entries[1:]], strict=True)]


def parameters_behind(tensor: Tensor) -> set[Tensor]:
    """Return the parameters that a tensor depends on in the autograd graph."""
    return _leaves({_edge(tensor)}, set())


def _edge(tensor: Tensor) -> _Edge:
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _leaves(start: set[_Edge], stop: set[_Edge]) -> set[Tensor]:
    """Walk the autograd graph backwards from the edges in `start`, and return the leaf tensors that the walk reaches.

    The walk does not continue past an edge in `stop`.
    """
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
