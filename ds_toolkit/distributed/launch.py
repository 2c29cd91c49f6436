"""Start ranks or read a launcher's environment, join the process group, and report a failure once for all ranks.

Importing this module does not import torch.
"""

import atexit
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn

from ds_toolkit.distributed.signals import OWN_LAUNCHER, stop_signals, watch_launcher
from ds_toolkit.errors import UserError
from ds_toolkit.utils import torch_environment

if TYPE_CHECKING:
    from ds_toolkit.config.groups import DeviceSettings
    from ds_toolkit.config.strategy import Strategy
    from ds_toolkit.distributed.watchdog import Watchdog
    from ds_toolkit.distributed.world import World

# Each launcher's environment variables for the rank, world size, local rank and number of ranks on this machine.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # Use the task count of SLURM's job step, because SLURM_NTASKS is also set in a batch script, which is not a rank.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Libraries use LOCAL_RANK as the index of the rank's GPU. If that index differs from the local rank, this variable has
# the local rank.
_TRUE_LOCAL_RANK = "DS_TOOLKIT_LOCAL_RANK"
_LAUNCHER_VARIABLE = re.compile("|".join((*chain(*_LAUNCHERS), "LOCAL_SIZE", _TRUE_LOCAL_RANK, "TORCHELASTIC_.*")))
_GRACE_SECONDS = 5
# NCCL or gloo times out this much later than the watchdog, because only the watchdog can name the rank that hangs.
_BACKEND_EXTRA_TIMEOUT_SECONDS = 60

_watchdog: "Watchdog | None" = None


@dataclass(frozen=True)
class RankInfo:
    """This process's rank and world size, in the whole job and on this machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def environment(self, gpu: int | None = None) -> dict[str, str]:
        """Return RANK, WORLD_SIZE and the other environment variables from which libraries learn this process's rank.

        `gpu` is the index of the rank's GPU.
        """
        values = (self.rank, self.size, self.local_rank, self.local_size)
        # DeepSpeed counts CPU devices by LOCAL_SIZE.
        variables = dict(zip(_LAUNCHERS[0], map(str, values), strict=True), LOCAL_SIZE=str(self.local_size))
        if gpu in (None, self.local_rank):
            return variables
        # DeepSpeed requires Open MPI's local rank to equal LOCAL_RANK.
        return variables | {
            _TRUE_LOCAL_RANK: str(self.local_rank),
            **dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(gpu)),
        }


def launcher_rank_info(environment: Mapping[str, str] = os.environ) -> RankInfo | None:
    """Read this process's rank from a launcher's environment variables. Return None if no launcher started it."""
    for rank, size, local_rank, local_size in _LAUNCHERS:
        if rank in environment and size in environment:
            ranks = int(environment[size])
            # SLURM lists each machine's number of ranks, and abbreviates repeats: "4(x2),3" means 4, 4 and 3.
            listed = re.findall(
                r"(\d+)(?:\(x(\d+)\))?", environment.get(local_size) or environment.get("LOCAL_SIZE", "")
            )
            counts = [int(count) for count, times in listed for _ in range(int(times or 1))] or [ranks]
            ranks_here = counts[int(environment.get("SLURM_NODEID", 0)) if len(counts) > 1 else 0]
            index = int(environment[rank])
            local = environment.get(_TRUE_LOCAL_RANK, environment.get(local_rank, index % ranks_here))
            return RankInfo(index, ranks, int(local), ranks_here)
    return None


def current_rank_info() -> RankInfo:
    """Return this process's rank and world size. Without a launcher, it is rank 0 of 1."""
    return launcher_rank_info() or RankInfo()


def must_start_ranks(devices: int | None) -> bool:
    """Return whether this process must start the number of ranks that --devices asks for.

    Raise a `UserError` if a launcher such as torchrun has already started the ranks, and --devices contradicts it.
    """
    launched = current_rank_info().local_size
    if devices is None or devices == launched:
        return False
    if launched > 1:
        raise UserError(f"--devices is {devices}, but the launcher started {launched} ranks here. Drop --devices.")
    if current_rank_info().size > 1:
        raise UserError("--devices starts ranks on one machine only. Drop it, and let the launcher start every rank.")
    return True


def free_port() -> int:
    with socket.socket() as listener:
        # torch's store listens on every address, so the port must be free on all of them.
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def rank_environments(count: int) -> list[dict[str, str]]:
    """Return the environment variables for each of `count` new ranks on this machine.

    Each rank gets a copy of this process's environment. In the copy, variables such as RANK and MASTER_PORT are set for
    a new process group, and any values from a launcher are removed.
    """
    common = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.fullmatch(name)}
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    # A single rank is a plain process, which creates a process group only if its strategy needs one.
    return (
        [common | RankInfo(rank, count, rank, count).environment() for rank in range(count)] if count > 1 else [common]
    )


def start_ranks(arguments: list[str], count: int, extra: Mapping[str, str]) -> int:
    """Run `ds-toolkit ARGUMENTS` as `count` ranks, and return the exit status of the first to fail, or 0.

    `extra` has additional environment variables for the ranks. torchrun is not used, because after a mistyped flag it
    prints a page of traceback and exits with status 1.
    """
    command = [sys.executable, "-m", "ds_toolkit", *arguments]
    ranks: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def forward_signal(number: int, _frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            sys.exit(128 + number)
        for process in ranks:
            # Forward SIGINT as SIGTERM, because the terminal may have sent the ranks a SIGINT already, and a second one
            # makes a rank exit at once.
            process.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    earlier = {number: signal.signal(number, forward_signal) for number in stop_signals()}
    try:
        for environment in rank_environments(count):
            if not received:
                ranks.append(subprocess.Popen(command, env=environment | {**extra, OWN_LAUNCHER: str(os.getpid())}))
        while not any(statuses := [process.poll() for process in ranks]) and None in statuses:
            time.sleep(0.1)
        # Report a failure before a success, and a death by signal (a negative status) before other failures.
        rank, status = min(
            enumerate(statuses), key=lambda entry: (not entry[1], entry[1] or 0), default=(0, -signal.SIGTERM)
        )
        if status and status < 0 and not received:
            hint = " That is usually the system running out of memory." if -status == signal.SIGKILL else ""
            print(f"error: rank {rank} was ended by {signal.Signals(-status).name}.{hint}", file=sys.stderr)
        # The other ranks exit by themselves. Give them time to clean up.
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(process.poll() is None for process in ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
        if received and status == os.EX_TEMPFAIL:
            # The ranks asked for a restart, but the user asked to stop.
            return 128 + received[0]
        return 128 - status if status and status < 0 else (status or 0)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def gpus_per_rank(settings: "DeviceSettings") -> int:
    """Return the number of GPUs that each rank may spread its model over, under naive model parallelism.

    Under any other strategy, return 0 without importing torch.
    """
    if settings.use_cpu or not (settings.strategy == "mp" or settings.device_map):
        return 0
    torch_environment.set_defaults()
    from ds_toolkit.utils import hardware

    return len(hardware.visible_gpus()) // (settings.devices or current_rank_info().local_size)


def join_world(settings: "DeviceSettings", strategy: "Strategy") -> "World":
    """Select this rank's device, and join the process group unless the rank runs alone without DeepSpeed."""
    torch_environment.set_defaults()
    import torch

    from ds_toolkit.compat import startup
    from ds_toolkit.distributed import rank_device
    from ds_toolkit.distributed.world import World
    from ds_toolkit.utils import hardware

    info = current_rank_info()
    device = rank_device.take_device(settings, info.local_rank, info.local_size)
    # Set the CPU thread count on GPU machines too, because an offloaded optimizer runs on these threads.
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, hardware.usable_cores() // info.local_size))
    if threads.isdigit():
        torch.set_num_threads(int(threads))
    if info.size > 1:
        # Set the variable only with several ranks, because a single process may be the user's script. Ranks that the
        # script starts later would inherit the variable, and each would use every core.
        os.environ["OMP_NUM_THREADS"] = threads

    world = World(device, info.rank, info.size, info.local_rank, info.local_size)
    if not strategy.data_parallel:
        # If LOCAL_RANK stays set, accelerate wraps a single process in DDP.
        os.environ.pop("LOCAL_RANK", None)
        return world

    spans_machines = info.size > info.local_size
    if spans_machines and "MASTER_ADDR" not in os.environ:
        raise UserError("The ranks are on several machines. Set MASTER_ADDR to the first machine's address.")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(free_port()) if info.size == 1 else "29500")
    os.environ.update(info.environment(world.device.index))
    on_gpu = world.device.type == "cuda"
    timeout = timedelta(seconds=settings.ddp_timeout + _BACKEND_EXTRA_TIMEOUT_SECONDS)
    backend = settings.ddp_backend or ("nccl" if on_gpu else "gloo")
    # A process group that is bound to a GPU connects at once, but refuses tensors on the rank's other GPUs.
    is_bound = backend == "nccl" and not strategy.is_in_process and len(hardware.visible_gpus()) >= info.local_size
    startup.init_process_group(backend, world.device if is_bound else None, timeout, spans_machines)
    if info.size > 1:
        world = replace(world, host_group=startup.host_group())
    if on_gpu:
        world = replace(world, ranks_on_gpu=rank_device.ranks_on_gpu(world, backend))
    if backend == "nccl" and not is_bound:
        startup.connect_on(world.device)
    return world


def _joined_group() -> Any:
    """Return `torch.distributed` if this process is in a process group, and otherwise None. Never imports torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_initialized() else None


def start_watchdog(world: "World", timeout: int, report: Callable[[str], None] | None) -> None:
    """Start threads that end this rank if another rank dies or hangs, or the launcher dies. All ranks call this."""
    global _watchdog
    from ds_toolkit.distributed.watchdog import Watchdog

    watch_launcher()
    _watchdog = Watchdog(world, timeout, report) if world.size > 1 else None


def stop_watchdog() -> None:
    global _watchdog
    if _watchdog:
        _watchdog.release()
    _watchdog = None


def leave_world(world: "World") -> None:
    """Wait for all ranks, and destroy the process group."""
    # Wait first, because if another rank exited with a failure status, the launcher would kill rank 0 in the middle of
    # its output.
    world.barrier()
    if dist := _joined_group():
        dist.destroy_process_group()


def exit_process(status: int) -> NoReturn:
    """Exit the process. If torch was imported, skip the interpreter's teardown.

    Teardown is skipped because a gloo thread that is still releasing a tensor can abort the process during it. A
    finished run would then appear to have failed.
    """
    if "torch" not in sys.modules:
        sys.exit(status)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def fail(report: Callable[[], None], status: int, patience: float = 0) -> int:
    """Handle this rank's fatal error: report it, tell the other ranks to exit, and return the status to exit with.

    `report` is a function that prints the error. It is called only if no other rank has reported an error.

    A collective can fail merely because another rank failed first. For such an error, set `patience` to a number of
    seconds. This rank waits that long for the other rank to report the real cause and end the job.
    """
    if patience and _watchdog and (earlier := _watchdog.status_if_ended(patience)):
        return earlier

    def try_to_report() -> None:
        # The terminal or the output pipe may be closed. The exit status still tells what happened.
        with suppress(OSError):
            report()

    _report_once(try_to_report)
    if _watchdog:
        _watchdog.end_all(status)
    return status


def _report_once(report: Callable[[], None]) -> None:
    """Call `report`, which prints an error, only on the rank that fails first.

    The other ranks wait until the error is printed, because launchers kill all ranks as soon as one exits.
    """
    info = current_rank_info()
    if info.size > 1 and _joined_group():
        from ds_toolkit.compat.startup import group_store

        # The store fails if the rank that hosts it has exited. That rank has then reported, or the launcher has named
        # it.
        with suppress(RuntimeError):
            store = group_store()
            if store.add("failures", 1) == 1:
                report()
                store.set("reported", "")
            store.wait(["reported"], timedelta(seconds=_GRACE_SECONDS))
    elif info.rank == 0 or info.size == 1:
        # Before the process group exists, every rank fails on the same flags, so rank 0 reports for all.
        report()
    else:
        time.sleep(_GRACE_SECONDS)
