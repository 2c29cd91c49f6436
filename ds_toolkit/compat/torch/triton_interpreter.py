"""What Triton's interpreter lacks to run Liger's kernels on a CPU, which is how they are tested without a GPU."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np


@cache
def complete_interpreter() -> None:
    """Supply libdevice's `rsqrt`, and scalars that act as on a GPU. Call this before Liger is imported."""
    language, libdevice, interpreter = (
        import_module(f"triton.{name}") for name in ("language", "language.extra.libdevice", "runtime.interpreter")
    )
    convert, patch_tensor = interpreter._implicit_cvt, interpreter._patch_lang_tensor

    def with_floats(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        handle = interpreter.TensorHandle(np.array([argument], dtype=np.float32), language.float32)
        return language.tensor(handle, language.float32)

    def with_loop_bounds(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Its own calls `int` on an array of one element, which numpy 2.4 refuses.
        tensor.__index__ = lambda scalar: scalar.handle.data.item()

    vars(interpreter).update(_implicit_cvt=with_floats, _patch_lang_tensor=with_loop_bounds)
    # Looked up on each call, since the interpreter swaps the language's functions while a kernel runs.
    vars(libdevice)["rsqrt"] = lambda value: language.rsqrt(value)
