"""Run a function on newly started ranks. The caller survives any failure of the ranks, and no rank is left running."""

import json
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from ds_toolkit.distributed.launch import exit_process, rank_environments
from ds_toolkit.distributed.signals import on_parent_exit
from ds_toolkit.errors import OutOfMemoryError, ToolkitError, UserError, first_line
from ds_toolkit.utils.files import write_json


class Outcome(TypedDict):
    """The result of running a function on new ranks."""

    status: Literal["ok", "out of memory", "refused", "crashed", "timed out"]
    # Rank 0's return value if the status is "ok". Otherwise `reason` says what went wrong.
    value: NotRequired[Any]
    reason: NotRequired[str]


def core_shares(devices: int) -> list[list[int]]:
    """Divide the physical cores equally among `devices` ranks, and return a list of CPU numbers for each rank.

    A core with several hardware threads appears only once. If there are more ranks than cores, ranks share cores.
    """
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    cpus, per_device = list(cores.values()), max(1, len(cores) // devices)
    return [
        [cpus[(device * per_device + index) % len(cpus)] for index in range(per_device)] for device in range(devices)
    ]


class Launcher:
    """Runs a function on several ranks of this machine, with newly started processes for each call of `run`."""

    def __init__(self, on_gpus: bool, max_devices: int) -> None:
        # Do not fork on GPUs, because CUDA does not survive a fork and importing DeepSpeed initialises CUDA.
        self.context: Any = multiprocessing.get_context("spawn" if on_gpus else "forkserver")
        self.context.set_forkserver_preload(["ds_toolkit.bench.preload"])
        self.cores_by_rank = None if on_gpus else core_shares(max_devices)

    def run(self, function: str, arguments: Sequence[Any], ranks: int, timeout: float, log: Path) -> Outcome:
        """Start `ranks` processes, call `function(*arguments)` in each, and return rank 0's result or the failure.

        `function` is given as "module:name", and must return a JSON-serialisable value. The ranks' output goes to the
        file `log`, which is kept only after a crash or a timeout.
        """
        with self.started(function, arguments, ranks, log) as wait_for_outcome:
            outcome = wait_for_outcome(timeout)
        if outcome["status"] not in ("crashed", "timed out"):
            log.unlink()
        return outcome

    @contextmanager
    def started(
        self, function: str, arguments: Sequence[Any], ranks: int, log: Path
    ) -> Iterator[Callable[[float], Outcome]]:
        """Start the ranks as `run` does, and yield a function that waits for their outcome for a number of seconds.

        The ranks are ended when the `with` block ends.
        """
        log.write_text("")
        processes = []
        with tempfile.TemporaryDirectory(prefix="ds_toolkit-cell-") as scratch:
            try:
                for rank, environment in enumerate(rank_environments(ranks)):
                    cores = self.cores_by_rank[rank] if self.cores_by_rank else None
                    rank_arguments = (function, arguments, environment, cores, Path(scratch), rank, log)
                    process = self.context.Process(target=_run_rank, args=rank_arguments)
                    process.start()
                    processes.append(process)
                yield partial(_wait_for_outcome, processes, Path(scratch))
            finally:
                for process in processes:
                    # Each rank leads a Unix process group, which includes its dataloader workers and compilers.
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    process.kill()
                    process.join()


def _wait_for_outcome(processes: list[Any], scratch: Path, timeout: float) -> Outcome:
    deadline = time.monotonic() + timeout
    while (running := [process.sentinel for process in processes if process.exitcode is None]) and not any(
        process.exitcode for process in processes
    ):
        if not wait(running, max(0, deadline - time.monotonic())):
            return {"status": "timed out", "reason": f"It took more than {timeout:.0f} s. Raise --timeout."}
    for rank, process in enumerate(processes):
        if process.exitcode and process.exitcode < 0:
            name = signal.Signals(-process.exitcode).name
            hint = ", usually because the host ran out of memory" if name == "SIGKILL" else ""
            return {"status": "crashed", "reason": f"Rank {rank} was ended by {name}{hint}."}
    # The earliest failure caused the others.
    reports = [*sorted(scratch.glob("failure-*.json")), *scratch.glob("result.json")]
    if not reports:
        return {"status": "crashed", "reason": "A rank exited without a result."}
    return cast(Outcome, json.loads(reports[0].read_text()))


def _run_rank(
    function: str,
    arguments: Sequence[Any],
    environment: dict[str, str],
    cores: list[int] | None,
    scratch: Path,
    rank: int,
    log: Path,
) -> None:
    """Set up a rank's process, call the function, and write the result or the failure into `scratch`."""
    os.setsid()
    on_parent_exit(lambda: os.killpg(0, signal.SIGKILL))
    # Use fork, as a normally started process would. Under the other start methods, a library's lock outlives a killed
    # rank.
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
