"""Temporarily replace the `.data` of tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def swapped_data(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Inside the `with` block, set `tensor.data = values[tensor]` for each key of `values`, and restore it afterwards.

    Nothing is copied, and the original storage is not changed.
    """
    originals = {tensor: tensor.data for tensor in values}
    try:
        for tensor, value in values.items():
            tensor.data = value
        yield
    finally:
        for tensor, original in originals.items():
            tensor.data = original
