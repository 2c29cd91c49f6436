"""Running a function on fresh ranks, so that whatever becomes of them, the caller goes on and none is left."""

import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from ds_toolkit.distributed.launch import exit_process, rank_environments
from ds_toolkit.distributed.signals import after_parent
from ds_toolkit.errors import OutOfMemoryError, ToolkitError, UserError, first_line
from ds_toolkit.utils.files import write_json

Status = Literal["ok", "out of memory", "refused", "crashed", "timed out"]


class Outcome(TypedDict):
    """How a function ended on its ranks."""

    status: Status
    # The first rank's result, or else why there is none.
    value: NotRequired[Any]
    reason: NotRequired[str]


def core_shares(devices: int) -> list[list[int]]:
    """Equal sets of whole cores, one logical CPU of each. With too few cores, devices take turns on them."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    cpus, each = list(cores.values()), max(1, len(cores) // devices)
    return [[cpus[(device * each + at) % len(cpus)] for at in range(each)] for device in range(devices)]


class Launcher:
    """Starts fresh ranks for each function that it runs."""

    def __init__(self, on_gpus: bool, most_devices: int) -> None:
        # CUDA does not survive a fork, and importing DeepSpeed starts it.
        self.context: Any = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
        self.context.set_forkserver_preload(["ds_toolkit.bench.preload"])
        self.shares = None if on_gpus else core_shares(most_devices)

    def run(self, function: str, arguments: Sequence[Any], ranks: int, timeout: float, log: Path) -> Outcome:
        """Run a function on fresh ranks.

        `function` is "module:name", and returns what JSON can hold. The log is kept only if something went wrong.
        """
        log.write_text("")
        processes = []
        with tempfile.TemporaryDirectory(prefix="ds_toolkit-cell-") as scratch:
            try:
                for rank, environment in enumerate(rank_environments(ranks)):
                    cores = self.shares[rank] if self.shares else None
                    details = (function, arguments, environment, cores, Path(scratch), rank, log)
                    process = self.context.Process(target=_rank, args=details)
                    process.start()
                    processes.append(process)
                outcome = _await(processes, Path(scratch), timeout)
            finally:
                for process in processes:
                    # Each rank leads a group, with its loader workers and compilers in it.
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()
                    process.join()
        if outcome["status"] not in ("crashed", "timed out"):
            log.unlink()
        return outcome


def _await(processes: list[Any], scratch: Path, timeout: float) -> Outcome:
    deadline = time.monotonic() + timeout
    while (running := [process.sentinel for process in processes if process.exitcode is None]) and not any(
        process.exitcode for process in processes
    ):
        if not wait(running, max(0, deadline - time.monotonic())):
            return {"status": "timed out", "reason": f"It took more than {timeout:.0f} s. Raise --timeout."}
    for rank, process in enumerate(processes):
        if process.exitcode and process.exitcode < 0:
            name = signal.Signals(-process.exitcode).name
            hint = ", usually for want of host memory" if name == "SIGKILL" else ""
            return {"status": "crashed", "reason": f"Rank {rank} was ended by {name}{hint}."}
    # The first failure is the cause of the others.
    for path in (*sorted(scratch.glob("failure-*.json")), *scratch.glob("result.json")):
        outcome: Outcome = json.loads(path.read_text())
        return outcome
    return {"status": "crashed", "reason": "A rank exited without a result."}


def _rank(
    function: str,
    arguments: Sequence[Any],
    environment: dict[str, str],
    cores: list[int] | None,
    scratch: Path,
    rank: int,
    log: Path,
) -> None:
    os.setsid()
    after_parent(lambda: os.killpg(0, signal.SIGKILL))
    # As in a process of its own. Under the other methods, a lock that a library makes outlives a rank that is killed.
    multiprocessing.set_start_method("fork", force=True)
    os.environ.clear()
    os.environ |= environment | {"TMPDIR": str(scratch)}
    tempfile.tempdir = str(scratch)
    if cores:
        os.sched_setaffinity(0, cores)
        os.environ |= {"OMP_NUM_THREADS": str(len(cores)), "CUDA_VISIBLE_DEVICES": ""}
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
    try:
        value = pkgutil.resolve_name(function)(*arguments)
    except Exception as error:
        write_json(scratch / f"failure-{time.monotonic_ns():020}.json", _failure(error))
        traceback.print_exc()
        exit_process(1)
    if rank == 0:
        write_json(scratch / "result.json", Outcome(status="ok", value=value))
    exit_process(0)


def _failure(error: Exception) -> Outcome:
    if isinstance(error, OutOfMemoryError | UserError):
        return {"status": "refused" if isinstance(error, UserError) else "out of memory", "reason": str(error)}
    reason = str(error) if isinstance(error, ToolkitError) else f"{type(error).__name__}: {first_line(error)}."
    return {"status": "crashed", "reason": reason}
