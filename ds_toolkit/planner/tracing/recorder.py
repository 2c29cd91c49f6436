"""Record the allocations and releases of one forward and backward pass on fake tensors.

The recording also marks when a transformer block starts, when a parameter is used, and when a gradient is ready.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from ds_toolkit.compat.torch.private import (
    FakeTensor,
    TorchDispatchMode,
    cpu_flash_attention,
    cpu_flash_attention_backward,
    grouped_mm_operator,
    item_operator,
    tree_leaves,
)
from ds_toolkit.models.inspect.anatomy import by_slot
from ds_toolkit.ops.lean_lora import LeanLinear

# The kinds of `Amount`. CROSSING is the bytes of a block's inputs, and OPERATORS is the number of operator calls.
ACTIVATIONS, LOSS, GRADIENTS, FLOPS, CROSSING, OPERATORS = KINDS = range(6)
_ATTENTION_PASSES = {
    cpu_flash_attention: (0, 2),
    cpu_flash_attention_backward: (1, 5),
}


class Amount(NamedTuple):
    """One recorded quantity of a traced pass: a number of bytes or of operations. `kind` is one of `KINDS`.

    The kinds ACTIVATIONS, LOSS and GRADIENTS are allocations, which are released later. The other kinds, such as FLOPS,
    are only added up.
    """

    kind: int
    size: int
    # Whether this is a weight's copy or gradient, whose size does not depend on the number of images.
    is_of_weight: bool = False


class Landmark(NamedTuple):
    """A marker in the recording of a traced pass. `name` is the block or parameter that the marker is about.

    `event` is "forward" or "backward" when a block starts that pass, "use" when a parameter is used, and "gradient"
    when a parameter's gradient is ready.
    """

    event: str
    name: str


class Release(NamedTuple):
    """Records that an allocation was freed. `entry` is the allocation's index in `Recorder.entries`."""

    entry: int


Entry = Amount | Landmark | Release


class Recorder(TorchDispatchMode):
    """Records what a forward and backward pass allocates and frees, and events such as the start of each block.

    The pass normally runs entirely on fake tensors. A batch with images is an exception: its inputs are real tensors,
    because models read the values in an image's grid and mask. The weights are still fake, and so is every tensor that
    is computed from a weight.

    `pixels` is the shape of the batch's image tensor, or () if the batch has no images.
    """

    def __init__(
        self, model: nn.Module, blocks: list[str], head: nn.Module | None, pixels: tuple[int, ...] = ()
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model, self.blocks, self.head, self.pixels = model, blocks, head, pixels
        self.entries: list[Entry] = []
        self._known = {id(parameter.untyped_storage()) for parameter in model.parameters()}
        # The storages of weights and buffers, and of tensors that are computed from nothing else.
        self._of_weights = self._known | {id(buffer.untyped_storage()) for buffer in model.buffers()}
        self._trained_shapes = [sorted(weight.shape) for weight in model.parameters() if weight.requires_grad]
        self._is_backward = self._is_in_head = False

    def record(self, forward: Callable[[], Tensor]) -> list[Entry]:
        with ExitStack() as undo:
            self._watch(undo)
            # Garbage collection would release tensors at different moments in each pass.
            undo.callback(gc.enable if gc.isenabled() else gc.disable)
            gc.disable()
            with self:
                self.entries.append(Landmark("forward", self.blocks[0]))
                loss = forward()
                self._is_backward = True
                self.entries.append(Landmark("backward", self.blocks[-1]))
                loss.backward()
        return list(self.entries)

    def _watch(self, undo: ExitStack) -> None:
        """Register the hooks that record when a block starts, a parameter is used, and a gradient is ready.

        Closing `undo` removes the hooks.
        """
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        for index, path in enumerate(self.blocks):
            block = self.model.get_submodule(path)
            undo.enter_context(block.register_forward_pre_hook(partial(self._enter, index), with_kwargs=True))
            undo.enter_context(block.register_forward_hook(partial(self._on_way_back, [Landmark("backward", path)])))
        for module in self.model.modules():
            # A lean LoRA layer uses its children's weights without calling them.
            parameters = module.parameters(recurse=isinstance(module, LeanLinear))
            if uses := [Landmark("use", names[parameter]) for parameter in parameters]:
                undo.enter_context(module.register_forward_pre_hook(lambda *_, uses=uses: self.entries.extend(uses)))
                undo.enter_context(module.register_forward_hook(partial(self._on_way_back, uses)))
        for parameter, name in names.items():
            if parameter.requires_grad:
                undo.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, name)))
        if self.head is not None:
            undo.enter_context(self.head.register_forward_pre_hook(self._enter_head))

    def _enter_head(self, _head: nn.Module, arguments: tuple[Tensor]) -> None:
        """Start counting allocations as the loss's memory.

        This hook runs when the forward pass reaches the output head. The counting ends when the backward pass has left
        the output head.
        """
        self._is_in_head = True
        if arguments[0].requires_grad:
            arguments[0].register_hook(lambda _: setattr(self, "_is_in_head", False))

    def _enter(self, index: int, _block: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        # Activation checkpointing runs the block again during the backward pass. That second run is not recorded as the
        # start of the block's forward pass.
        if self._is_backward:
            return
        self.entries.append(Landmark("forward", self.blocks[index]))
        hidden, *others = (value for value in by_slot(arguments, options).values() if isinstance(value, Tensor))
        crossing = [hidden, *(tensor for tensor in others if tensor.requires_grad)]
        self.entries += [Amount(CROSSING, tensor.numel() * tensor.itemsize) for tensor in crossing]
        if index:
            self._on_way_back([Landmark("backward", self.blocks[index - 1])], None, None, hidden)

    def _on_way_back(self, landmarks: list[Landmark], _module: Any, _inputs: Any, output: Any) -> None:
        """Register a hook on `output` that records `landmarks` when the backward pass reaches `output`."""
        first = next((value for value in tree_leaves(output) if isinstance(value, Tensor)), None)
        if first is not None and first.requires_grad and not self._is_backward:
            first.register_hook(lambda _: self.entries.extend(landmarks))

    def _on_gradient(self, name: str, parameter: Tensor) -> None:
        parameter.grad = None
        self.entries.append(Landmark("gradient", name))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is item_operator.default and isinstance(args[0], FakeTensor):
            # Fake tensors have no values. Models read one to decide whether to skip a layer or take a shortcut, so
            # answer with zero or False.
            return 0.0 if args[0].is_floating_point() else False if args[0].dtype == torch.bool else 0
        if func is torch.ops.aten.index.Tensor and self.pixels:
            # Indexing a fake tensor with a mask gives an unknown size, so turn real masks into indices.
            args = args[0], [part for index in args[1] for part in _mask_to_indices(index)]
        if func is grouped_mm_operator.default:
            # The experts' grouped matrix product accepts fake tensors only in bf16, so make its result by hand.
            left, right, ends = args[:3]
            result = left.new_empty(*ends.shape[: right.dim() == 2], len(left), right.shape[-1])
        else:
            result = func(*args, **(kwargs or {}))
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if func.namespace not in ("aten", "ds_toolkit") or (self.pixels and not any(map(self._matters, outputs))):
            return result
        self.entries.append(Amount(OPERATORS, 1))
        if flops := _flops(func.overloadpacket, args, kwargs or {}, result):
            self.entries.append(Amount(FLOPS, flops))
        # An output that shares its storage with an existing tensor is a view, and allocates nothing.
        inputs = {id(value.untyped_storage()) for value in tree_leaves(args) if isinstance(value, Tensor)}
        for tensor in outputs:
            storage = tensor.untyped_storage()
            if id(storage) not in self._known and id(storage) not in inputs:
                self._known.add(id(storage))
                kind = LOSS if self._is_in_head else GRADIENTS if self._is_backward else ACTIVATIONS
                if is_copy := bool(inputs) and inputs <= self._of_weights:
                    self._of_weights.add(id(storage))
                is_gradient = self._is_backward and sorted(tensor.shape) in self._trained_shapes
                self.entries.append(Amount(kind, storage.nbytes(), bool(self.pixels) and (is_copy or is_gradient)))
                weakref.finalize(storage, self._release, id(storage), len(self.entries) - 1).atexit = False
        return result

    def _matters(self, tensor: Tensor) -> bool:
        """Return whether an operator's output tensor is worth recording, when the traced batch has images.

        Fake tensors, floating-point tensors and the image itself are recorded. The remaining tensors are real and hold
        integers. They are ignored, because they are only small indices that a model computes for each row.
        """
        return isinstance(tensor, FakeTensor) or tensor.is_floating_point() or tensor.shape[-2:] == self.pixels[-2:]

    def _release(self, key: int, entry: int) -> None:
        self._known.discard(key)
        self._of_weights.discard(key)
        self.entries.append(Release(entry))


def _mask_to_indices(index: Tensor | None) -> tuple[Tensor | None, ...]:
    """Turn a real boolean mask into index tensors, and leave any other index unchanged."""
    is_real_mask = index is not None and index.dtype == torch.bool and not isinstance(index, FakeTensor)
    return index.nonzero(as_tuple=True) if index is not None and is_real_mask else (index,)


def _flops(operator: Any, arguments: Any, options: dict[str, Any], result: Any) -> int:
    if operator in _ATTENTION_PASSES:
        position, products = _ATTENTION_PASSES[operator]
        query, key = arguments[position : position + 2]
        is_causal = options.get("is_causal") or any(value is True for value in arguments)
        return int(2 * products * query.numel() * key.shape[2] // (2 if is_causal else 1))
    if operator is grouped_mm_operator:
        return int(2 * arguments[0].numel() * arguments[1].shape[-1])
    formula = flop_registry.get(torch.ops.aten.addmm if operator is torch.ops.aten.addmm_ else operator)
    return int(formula(*arguments, **options, out_val=result)) if formula else 0
