"""Temporarily replace the `.data` of tensors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor


@contextmanager
def swapped_data(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Set each key's `.data` to its value within the block. Nothing is copied, and the old storage is left alone."""
    originals = {tensor: tensor.data for tensor in values}
    try:
        for tensor, value in values.items():
            tensor.data = value
        yield
    finally:
        for tensor, original in originals.items():
            tensor.data = original
