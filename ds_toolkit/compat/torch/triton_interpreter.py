"""Patch Triton's interpreter so that it can run Liger's kernels on a CPU, for tests without a GPU."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from ds_toolkit.compat.patching import patch_for_good


@cache
def complete_interpreter() -> None:
    """Patch Triton's CPU interpreter so that it can run Liger's kernels. Call this before Liger is imported.

    The patches add libdevice's `rsqrt`, and make scalars behave as they do on a GPU.
    """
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
        # Replace Triton's `__index__`, because it calls `int` on an array of one element, which numpy 2.4 refuses.
        tensor.__index__ = lambda scalar: scalar.handle.data.item()

    patch_for_good(interpreter, "_implicit_cvt", with_floats)
    patch_for_good(interpreter, "_patch_lang_tensor", with_loop_bounds)
    # `language.rsqrt` is looked up on each call, because the interpreter replaces it while a kernel runs.
    patch_for_good(libdevice, "rsqrt", lambda value: language.rsqrt(value))
