"""Recognising the matrix products among the torch functions that a forward pass calls."""

from typing import Any

from torch import Tensor

_PRODUCTS = {
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "grouped_mm"),
    # The operators of bitsandbytes.
    *("gemm_4bit", "gemv_4bit"),
}


def name_of(function: Any) -> str:
    """Return a function's bare name: `matmul` for `__matmul__`, and `mm` for the operator `mm.default`."""
    return str(getattr(function, "__name__", "")).partition(".")[0].strip("_")


def is_product(function: Any, arguments: tuple[Any, ...], result: Any) -> bool:
    """Whether this call summed products of floats, in an order that its kernel chose."""
    if name_of(function) not in _PRODUCTS or not (isinstance(result, Tensor) and result.is_floating_point()):
        return False
    # Rotary embeddings get their angles from an outer product, which sums nothing.
    return not (name_of(function) == "matmul" and arguments[0].shape[-1] == 1)
