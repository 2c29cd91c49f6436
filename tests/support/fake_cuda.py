"""CUDA tensors without a GPU. They have a shape and a device but no values, and refuse to mix with the host's."""

import ctypes
from collections import defaultdict
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.autograd.function import BackwardCFunction
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ds_toolkit.ops.loss import fused_loss

GPU = torch.device("cuda", 0)
# Values of c10's DeviceType.
_CUDA, _META = 1, 14


@contextmanager
def fake_gpu(capability):
    """Within the block, whatever goes to `GPU` becomes a fake tensor."""
    major, minor = capability
    # transformers chooses the kernel of a mixture's experts by these.
    card = SimpleNamespace(major=major, minor=minor, memory_clock_rate=10**6, memory_bus_width=4096)
    with (
        _device_guard(),
        patch("torch.cuda.get_device_capability", lambda _device=None: capability),
        patch("torch.cuda.get_device_properties", lambda _device=None: card),
        patch("torch.autograd.grad", gradients),
        patch.object(fused_loss, "triton_disabled_reason", lambda _device: None),
        patch.object(fused_loss, "launch", _launch),
        FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv()),
        _RealOnTheHost(),
        _WithoutPinning(),
    ):
        try:
            yield
        finally:
            fused_loss.fusion_disabled_reason.cache_clear()


def move(model, dtype):
    """Put a model on the fake GPU with its weights in this type, as DeepSpeed would. Tied weights stay tied."""
    moved = {old: torch.nn.Parameter(old.detach().to(GPU, dtype), old.requires_grad) for old in model.parameters()}
    for module in model.modules():
        module._parameters.update({name: moved[old] for name, old in module._parameters.items() if old is not None})
        module._buffers.update({name: old.to(GPU) for name, old in module._buffers.items() if old is not None})


def gradients(outputs, inputs, grad_outputs=None):
    """`torch.autograd.grad` for one output. torch's own engine wants a GPU's streams, so this calls each node."""
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else inputs
    following, waiting = {}, [outputs.grad_fn]
    while waiting:
        if (node := waiting.pop()) not in following:
            following[node] = [later for later, _ in node.next_functions if later is not None]
            waiting += following[node]
    sums = defaultdict(dict)
    sums[outputs.grad_fn][outputs.output_nr] = torch.ones_like(outputs) if grad_outputs is None else grad_outputs
    with torch.no_grad():
        for node in reversed([*TopologicalSorter(following).static_order()]):
            if not (following[node] and sums[node]):
                continue
            for (later, slot), gradient in zip(node.next_functions, _backward(node, sums[node]), strict=True):
                if later is not None and gradient is not None:
                    expected = later._input_metadata[slot]
                    assert gradient.device == expected.device, f"{node.name()} gave a gradient on {gradient.device}"
                    fitted = gradient.sum_to_size(expected.shape).to(expected.dtype)
                    sums[later][slot] = sums[later].get(slot, 0) + fitted
    edges = map(torch.autograd.graph.get_gradient_edge, inputs)
    return tuple(sums[edge.node].get(edge.output_nr) for edge in edges)


def _backward(node, arrived):
    """One node's gradients, in the order of its `next_functions`."""
    given = [arrived.get(slot) for slot in range(len(node._input_metadata))]
    if not isinstance(node, BackwardCFunction):
        results = node(*given)
        return results if isinstance(results, tuple) else (results,)
    results = node.apply(*given)
    results = results if isinstance(results, tuple) else (results,)
    # It answers for all its arguments, and has edges for the tensors only.
    needed = iter([result for result, is_needed in zip(results, node.needs_input_grad, strict=True) if is_needed])
    return [None if later is None else next(needed) for later, _ in node.next_functions]


@contextmanager
def _device_guard():
    """Lend CUDA the meta device's guard, which does nothing. Without one, a torch for CPUs cannot even index."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    own, guards[_CUDA] = guards[_CUDA], guards[_META]
    try:
        yield
    finally:
        guards[_CUDA] = own


class _RealOnTheHost(TorchDispatchMode):
    """Runs the operators that involve only the host on real values, as a machine with a GPU does."""

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        is_for_device = torch.device(options.get("device") or "cpu").type != "cpu"
        if is_for_device or any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((arguments, options))):
            return operator(*arguments, **options)
        with unset_fake_temporarily():
            return operator(*arguments, **options)


class _WithoutPinning(TorchFunctionMode):
    """Pinned memory needs a driver."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.pin_memory:
            return arguments[0]
        return function(*arguments, **{name: value for name, value in (options or {}).items() if name != "pin_memory"})


def _launch(*tensors, smoothing):
    assert {tensor.device for tensor in tensors if tensor is not None} == {GPU}, "Triton was given a host tensor"
