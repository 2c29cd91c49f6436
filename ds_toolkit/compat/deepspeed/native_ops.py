"""Compile DeepSpeed's C++ ops, with a notice first and a clear error on failure.

By default, DeepSpeed compiles an op on first use, which takes minutes and prints nothing. If that build is killed, its
lock file stays behind and blocks later builds.
"""

import os
import shutil
import sys
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock

from ds_toolkit.compat.patching import patch_for_good
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils.notices import notify

_BUILDERS = {"cpu_adam": "CPUAdamBuilder", "pin_memory": "PinMemoryBuilder", "async_io": "AsyncIOBuilder"}


def compiler() -> str | None:
    return shutil.which(os.environ.get("CXX", "c++"))


def cache_hardware_probes() -> None:
    """Make DeepSpeed detect the CPU's features and the compatible ops now, and cache the results.

    Each detection takes about a second. Ranks that are forked later inherit the cached results, and so save that time.
    """
    import cpuinfo
    import deepspeed

    patch_for_good(cpuinfo, "get_cpu_info", cache(cpuinfo.get_cpu_info))
    assert deepspeed.ops.__compatible_ops__


def _builder(name: str) -> Any:
    from deepspeed.accelerator import get_accelerator

    return get_accelerator().create_op_builder(_BUILDERS[name])


def has_libaio() -> bool:
    builder = _builder("async_io")
    # Silence the builder, which would print its own advice on installing libaio.
    patch_for_good(builder, "warning", lambda _: None)
    return bool(builder.is_compatible())


def _build_folder(name: str) -> Path:
    from torch.utils.cpp_extension import _get_build_directory

    return Path(_get_build_directory(name, verbose=False))


def is_built(name: str) -> bool:
    from deepspeed.git_version_info import installed_ops

    return bool(installed_ops.get(name)) or (_build_folder(name) / f"{name}.so").exists()


def require_build_tools(name: str) -> bool:
    """Raise a `UserError` if DeepSpeed's op `name` needs compiling and this machine lacks the tools for that.

    Return False if DeepSpeed was installed with the op precompiled, and otherwise True.
    """
    from deepspeed.git_version_info import installed_ops

    if installed_ops.get(name):
        return False
    if not compiler():
        raise UserError(f"Offloading compiles DeepSpeed's {name}, and there is no C++ compiler. Install g++.")
    if name == "async_io" and not has_libaio():
        raise UserError(
            "NVMe offload needs the libaio headers. Install them (`apt install libaio-dev` on Debian and Ubuntu, "
            "`dnf install libaio-devel` on Fedora), or use --strategy zero3-offload."
        )
    return True


def load_op(name: str) -> None:
    """Load DeepSpeed's C++ op `name`. If the op must be compiled first, tell the user."""
    if not require_build_tools(name):
        return
    if name == "async_io":
        # Load pin_memory first, because the builder of async_io would otherwise compile it without a notice.
        load_op("pin_memory")
    folder = _build_folder(name)
    with FileLock(folder.with_suffix(".ds_toolkit.lock")):
        remove_stale_lock(folder)
        if not is_built(name):
            notify(f"Compiling DeepSpeed's {name} op. This takes a few minutes, once.")
        try:
            _builder(name).load(verbose=False)
        except RuntimeError as error:
            raise UserError(
                f"DeepSpeed's {name} op did not compile ({first_line(error)[:200]}). "
                f"Run `ninja -C {folder}` to see why, or use a strategy without offload."
            ) from error


def catch_up_cpu_adam(optimizer: Any, steps: int) -> None:
    """Run `steps` dummy updates on DeepSpeed's CPU Adam, so that a resumed run matches an uninterrupted run exactly.

    Adam's bias correction needs beta ** step. In an uninterrupted run, CPU Adam gets this value by one multiplication
    per step. After a jump to a later step, it would compute the power directly, which rounds differently.
    """
    if type(optimizer).__name__ == "DeepSpeedCPUAdam":
        dummies = [torch.zeros(1) for _ in range(4)]
        betas = optimizer.param_groups[0]["betas"]
        for step in range(1, steps + 1):
            optimizer.ds_opt_adam.adam_update(optimizer.opt_id, step, 0.0, *betas, 1.0, 0.0, True, *dummies)


def put_ninja_on_path() -> None:
    """Add the interpreter's folder to PATH.

    This lets torch find ninja, which pip installs beside the interpreter, even if the environment is not activated.
    """
    if not shutil.which("ninja"):
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)


def _is_stale(lock: Path) -> bool:
    """Return whether this lock file of a torch extension's build exists although no build is running.

    A killed build leaves such a file behind, and torch then waits on it for ever. A running build is recognised by a
    ninja process in the lock's folder.
    """
    return lock.exists() and not any(
        process.info["cwd"] == str(lock.parent.resolve()) and process.info["name"] == "ninja"
        for process in psutil.process_iter(["name", "cwd"])
    )


def stale_locks() -> list[Path]:
    return [lock for lock in sorted(_build_folder("cpu_adam").parent.glob("*/lock")) if _is_stale(lock)]


def remove_stale_lock(folder: Path) -> None:
    if _is_stale(folder / "lock"):
        (folder / "lock").unlink(missing_ok=True)
