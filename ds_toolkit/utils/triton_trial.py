"""Check whether Triton works on this machine, by launching one trivial kernel.

Triton compiles its driver and each kernel on first use. That needs a C compiler, Python's headers, a writable cache,
`ldconfig` and `libcuda.so.1`, any of which a container may lack.

If the trivial kernel fails, the toolkit runs without Triton. If it works, the toolkit uses Triton, and any later
failure of a kernel is raised as an error.
"""

import os
import shutil
import sysconfig
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch

from ds_toolkit.errors import first_line
from ds_toolkit.utils.out_of_memory import is_out_of_memory


@cache
def triton_disabled_reason(device: torch.device) -> str | None:
    """Return the reason why Triton cannot launch kernels on this GPU, with the remedy. Return None if Triton works."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (7, 0):
        return "Triton needs a Volta GPU or a later one"
    if not find_spec("triton"):
        return "Triton is not installed"
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Triton needs a C compiler; install gcc"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        return "Triton needs Python's headers; install python3-dev"
    try:
        return _unwritable_cache() or _launch(device)
    except Exception as error:
        # Catch everything: Triton fails with assertions, and with the errors of its subprocesses and its loader.
        if is_out_of_memory(error):
            raise
        return _describe_failure(error)


def _unwritable_cache() -> str | None:
    """Return an error message if Triton's cache folder is not writable, and otherwise None.

    Launching a test kernel would not always reveal this fault, because the test kernel may be in the cache already.
    """
    from triton import knobs

    try:
        os.makedirs(knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError as error:
        return f"Triton cannot write to {knobs.cache.dir} ({error.strerror}); set TRITON_CACHE_DIR to a writable folder"
    return None


def _launch(device: torch.device) -> str | None:
    from ds_toolkit.utils.triton_trial_kernel import store_one

    target = torch.zeros(1, device=device)
    with torch.cuda.device_of(target):
        store_one[(1,)](target)
    return None if target.item() == 1 else "a trial launch of Triton gave a wrong result"


def _describe_failure(error: Exception) -> str:
    cause = f"{type(error).__name__}: {first_line(error)[:200]}"
    if any(word in cause for word in ("ldconfig", "libcuda")):
        return f"Triton cannot find libcuda.so.1 ({cause}); set TRITON_LIBCUDA_PATH to the folder that has it"
    return f"a trial launch of Triton failed ({cause})"
