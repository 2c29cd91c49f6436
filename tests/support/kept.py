"""Measure how much memory a forward pass keeps for its backward pass."""

import gc

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class _Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given, made = (
            [leaf.untyped_storage() for leaf in tree_leaves(tree) if hasattr(leaf, "untyped_storage")]
            for tree in (args, result)
        )
        for storage in made:
            if not any(storage is other for other in given):
                self.sizes[storage] = storage.nbytes()
        return result


def kept_by(forward):
    """Return the result of `forward()`, and the bytes of the tensors that it made and that are still alive."""
    with _Allocations() as allocations:
        result = forward()
    gc.collect(0)
    return result, sum(allocations.sizes.values())
