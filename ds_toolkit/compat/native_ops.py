"""DeepSpeed compiles its C++ ops on first use: silently, for minutes, and behind a lock that outlives a kill."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
from filelock import FileLock

from ds_toolkit.errors import UserError, first_line

_BUILDERS = {"cpu_adam": "CPUAdamBuilder", "pin_memory": "PinMemoryBuilder", "async_io": "AsyncIOBuilder"}


def load_op(name: str, notify: Callable[[str], None]) -> None:
    """Compile the op if need be, and say so first."""
    from deepspeed.accelerator import get_accelerator
    from deepspeed.git_version_info import installed_ops
    from torch.utils.cpp_extension import _get_build_directory

    if installed_ops.get(name):
        return
    builder = get_accelerator().create_op_builder(_BUILDERS[name])
    if not shutil.which(os.environ.get("CXX", "c++")):
        raise UserError(f"Offloading compiles DeepSpeed's {name}, and there is no C++ compiler. Install g++.")
    if name == "async_io" and not builder.is_compatible():
        raise UserError(
            "NVMe offload needs the libaio headers. Install them (`apt install libaio-dev` on Debian and Ubuntu, "
            "`dnf install libaio-devel` on Fedora), or use --strategy zero3-offload."
        )
    if name == "async_io":
        # Its builder would compile this one too, unannounced.
        load_op("pin_memory", notify)
    folder = Path(_get_build_directory(name, verbose=False))
    with FileLock(folder.with_suffix(".ds_toolkit.lock")):
        remove_stale_lock(folder)
        if not (folder / f"{name}.so").exists():
            notify(f"Compiling DeepSpeed's {name} op. This takes a few minutes, once.")
        try:
            builder.load(verbose=False)
        except RuntimeError as error:
            raise UserError(
                f"DeepSpeed's {name} op did not compile ({first_line(error)[:200]}). "
                f"Run `ninja -C {folder}` to see why, or use a strategy without offload."
            ) from error


def put_ninja_on_path() -> None:
    """pip installs ninja beside the interpreter, where torch finds it only if the environment is activated."""
    if not shutil.which("ninja"):
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)


def remove_stale_lock(folder: Path) -> None:
    """torch waits for ever on a `lock` file. A live build has its ninja running in the folder."""
    lock = folder / "lock"
    if lock.exists() and not any(
        process.info["cwd"] == str(folder.resolve()) and process.info["name"] == "ninja"
        for process in psutil.process_iter(["name", "cwd"])
    ):
        lock.unlink(missing_ok=True)
