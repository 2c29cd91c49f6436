"""The trivial Triton kernel that `triton_trial` launches. Importing this module needs Triton."""

import triton
from triton import language as tl


@triton.jit
def store_one(target):  # type: ignore[no-untyped-def]
    tl.store(target, 1.0)
