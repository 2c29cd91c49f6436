"""Private names of torch that have no public equivalent. The rest of the package imports them from here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from typing import Any

import torch

# Fake tensors have shapes but no data. The planner traces a training step on them.
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

# The only base class that all batch normalisation layers share.
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

# A dispatch mode sees every operator, in the backward pass too.
from torch.utils._python_dispatch import TorchDispatchMode

# These walk nested containers, including transformers' output classes, which register themselves here.
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

# The test by which `torch.compile` decides whether it can use a GPU.
from torch.utils._triton import has_triton

from ds_toolkit.compat.patching import patched

__all__ = [
    "BatchNorm",
    "FakeTensor",
    "FakeTensorMode",
    "TorchDispatchMode",
    "has_triton",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# The dictionaries in which a module keeps its direct parameters, buffers and children. Writing to a dictionary keeps
# the order of its entries, and bypasses properties of the same name and accelerate's patch of `register_parameter`.
parameter_slots = attrgetter("_parameters")
buffer_slots = attrgetter("_buffers")
child_slots = attrgetter("_modules")
# The set of a module's buffers that `state_dict` leaves out.
non_persistent_buffer_names = attrgetter("_non_persistent_buffers_set")
# A module's forward pre-hooks, by the id of their handles.
forward_pre_hooks = attrgetter("_forward_pre_hooks")
# The names and default values of an operator's arguments.
declared_arguments = attrgetter("_schema.arguments")

# torch's own `F.linear`, which stays available while ZeRO-3 has replaced the public name.
builtin_linear = torch._C._nn.linear
# Divides a whole list of tensors in a few kernel launches.
divide_in_place = torch._foreach_div_
# The kernels behind SDPA. Unlike SDPA, the fused ones return the log-sum-exp that their backward pass needs.
gpu_flash_attention = torch.ops.aten._flash_attention_forward
gpu_flash_attention_backward = torch.ops.aten._flash_attention_backward
cpu_flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_flash_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
unfused_attention = torch._scaled_dot_product_attention_math
softmax_backward = torch.ops.aten._softmax_backward_data
# Whether the backward pass that is running includes this autograd node.
is_in_this_backward_pass = torch._C._will_engine_execute_node
# The operators that a dispatch mode sees for `F.grouped_mm` and for `Tensor.item`.
grouped_mm_operator = torch.ops.aten._grouped_mm
item_operator = torch.ops.aten._local_scalar_dense
# The operator that gives the result of `F.linear` its leading dimensions.
unsafe_view_operator = torch.ops.aten._unsafe_view
# SDPA's fused kernels, each with the position of its argument `dropout_p`.
attention_dropout_positions = {
    cpu_flash_attention: 3,
    torch.ops.aten._scaled_dot_product_flash_attention: 3,
    torch.ops.aten._scaled_dot_product_efficient_attention: 5,
}


@cache
def changes_arguments(operator: Any) -> bool:
    """Return whether an operator writes into an argument. Collectives say so only by the underscore in their name."""
    return bool(operator._schema.is_mutable or operator._schema.name.endswith("_"))


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def in_place_version(tensor: torch.Tensor) -> int:
    """Return how often the tensor was changed in place, or 0 for an inference tensor, which has no such counter."""
    return 0 if tensor.is_inference() else tensor._version


def has_cuda_context(gpu: torch.device) -> bool:
    """Return whether this process has a CUDA context on the GPU.

    This uses a private function, because any public query would itself create a context.
    """
    return bool(torch._C._cuda_hasPrimaryContext(gpu.index))  # type: ignore[attr-defined]


@contextmanager
def replaced_kernels(attention: Callable[..., Any], dropout: Callable[..., Any]) -> Iterator[None]:
    """Replace `F.scaled_dot_product_attention` and `F.dropout` with the given functions inside the `with` block.

    A `TorchFunctionMode` is not used for this, because torch switches such a mode off while activation checkpointing
    recomputes a block.
    """
    with (
        patched(torch.nn.functional, "scaled_dot_product_attention", attention),
        patched(torch.nn.functional, "dropout", dropout),
    ):
        yield
