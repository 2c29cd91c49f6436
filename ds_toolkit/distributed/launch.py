"""Starting ranks, finding the ones that a launcher started, and failing with one voice."""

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

# Each launcher's names for rank, world size, local rank and ranks on this machine.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # The step's task count, because a batch script has SLURM_NTASKS without being one of the tasks.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Libraries take LOCAL_RANK for the index of the rank's GPU. Where that is another number, this keeps the rank's.
_OWN_LOCAL_RANK = "DS_TOOLKIT_LOCAL_RANK"
_LAUNCHER_VARIABLE = re.compile("|".join((*chain(*_LAUNCHERS), "LOCAL_SIZE", _OWN_LOCAL_RANK, "TORCHELASTIC_.*")))
_GRACE_SECONDS = 5
# The backend gives up this much later than the watchdog, which can name the rank that hangs.
_BACKEND_PATIENCE_SECONDS = 60

_watchdog: "Watchdog | None" = None


@dataclass(frozen=True)
class Place:
    """Where a launcher put this process."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    def environment(self, gpu: int | None = None) -> dict[str, str]:
        values = (self.rank, self.size, self.local_rank, self.local_size)
        # DeepSpeed counts CPU devices by LOCAL_SIZE.
        variables = dict(zip(_LAUNCHERS[0], map(str, values), strict=True), LOCAL_SIZE=str(self.local_size))
        if gpu in (None, self.local_rank):
            return variables
        # DeepSpeed insists that Open MPI's name for it agrees.
        return variables | {
            _OWN_LOCAL_RANK: str(self.local_rank),
            **dict.fromkeys(("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"), str(gpu)),
        }


def launched_place(environment: Mapping[str, str] = os.environ) -> Place | None:
    for rank, size, local_rank, local_size in _LAUNCHERS:
        if rank in environment and size in environment:
            ranks = int(environment[size])
            # SLURM lists every machine's count, with runs shortened: "4(x2),3".
            listed = re.findall(
                r"(\d+)(?:\(x(\d+)\))?", environment.get(local_size) or environment.get("LOCAL_SIZE", "")
            )
            counts = [int(count) for count, times in listed for _ in range(int(times or 1))] or [ranks]
            here = counts[int(environment.get("SLURM_NODEID", 0)) if len(counts) > 1 else 0]
            index = int(environment[rank])
            local = environment.get(_OWN_LOCAL_RANK, environment.get(local_rank, index % here))
            return Place(index, ranks, int(local), here)
    return None


def own_place() -> Place:
    return launched_place() or Place()


def must_start_ranks(devices: int | None) -> bool:
    launched = own_place().local_size
    if devices is None or devices == launched:
        return False
    if launched > 1:
        raise UserError(f"--devices is {devices}, but the launcher started {launched} ranks here. Drop --devices.")
    if own_place().size > 1:
        raise UserError("--devices starts ranks on one machine only. Drop it, and let the launcher start every rank.")
    return True


def free_port() -> int:
    with socket.socket() as listener:
        # torch's store listens on every address, so the port must be free on all of them.
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def rank_environments(count: int) -> list[dict[str, str]]:
    """Each rank's environment for a new group on this machine, whatever launcher started this process."""
    shared = {name: value for name, value in os.environ.items() if not _LAUNCHER_VARIABLE.fullmatch(name)}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    # A lone rank is a plain process, which forms no group unless its strategy needs one.
    return [shared | Place(rank, count, rank, count).environment() for rank in range(count)] if count > 1 else [shared]


def start_ranks(arguments: list[str], count: int, extra: Mapping[str, str]) -> int:
    """Run `ds-toolkit ARGUMENTS` as `count` ranks with these `extra` variables, and return the first failure's status.

    torchrun would do, but it answers a mistyped flag with a page of traceback and status 1.
    """
    command = [sys.executable, "-m", "ds_toolkit", *arguments]
    ranks: list[subprocess.Popen[bytes]] = []
    received: list[int] = []

    def pass_on(number: int, _frame: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > 1:
            sys.exit(128 + number)
        for process in ranks:
            # Not SIGINT, which the ranks may have had from the terminal already, and would count as a second one.
            process.send_signal(signal.SIGTERM if number == signal.SIGINT else number)

    earlier = {number: signal.signal(number, pass_on) for number in stop_signals()}
    try:
        for environment in rank_environments(count):
            if not received:
                ranks.append(subprocess.Popen(command, env=environment | {**extra, OWN_LAUNCHER: str(os.getpid())}))
        while not any(statuses := [process.poll() for process in ranks]) and None in statuses:
            time.sleep(0.1)
        rank, status = min(
            enumerate(statuses), key=lambda entry: (not entry[1], entry[1] or 0), default=(0, -signal.SIGTERM)
        )
        if status and status < 0 and not received:
            hint = " That is usually the system running out of memory." if -status == signal.SIGKILL else ""
            print(f"error: rank {rank} was ended by {signal.Signals(-status).name}.{hint}", file=sys.stderr)
        # The others end by themselves, and may have something to clean up.
        deadline = time.monotonic() + _GRACE_SECONDS
        while any(process.poll() is None for process in ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
        if received and status == os.EX_TEMPFAIL:
            # They asked to be started again, and the user for the opposite.
            return 128 + received[0]
        return 128 - status if status and status < 0 else status or 0
    finally:
        for process in ranks:
            process.kill()
            process.wait()
        for number, handler in earlier.items():
            signal.signal(number, handler)


def gpus_per_rank(settings: "DeviceSettings") -> int:
    """The GPUs that each rank may spread its model over, or 0.

    Only naive model parallelism gives a rank more than one, so only it pays for importing torch this early.
    """
    if settings.use_cpu or not (settings.strategy == "mp" or settings.device_map):
        return 0
    torch_environment.set_defaults()
    from ds_toolkit.utils import hardware

    return len(hardware.visible_gpus()) // (settings.devices or own_place().local_size)


def join_world(settings: "DeviceSettings", strategy: "Strategy") -> "World":
    """Take this rank's device and, unless it works alone without DeepSpeed, join the process group."""
    torch_environment.set_defaults()
    import torch

    from ds_toolkit.distributed import rank_device
    from ds_toolkit.distributed.world import World
    from ds_toolkit.utils import hardware

    place = own_place()
    device = rank_device.take_device(settings, place.local_rank, place.local_size)
    # Beside GPUs too, where an offloaded optimizer runs on these threads.
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, hardware.usable_cores() // place.local_size))
    if threads.isdigit():
        torch.set_num_threads(int(threads))
    if place.size > 1:
        # A lone process may be a caller's, whose later ranks would inherit every core.
        os.environ["OMP_NUM_THREADS"] = threads

    world = World(device, place.rank, place.size, place.local_rank, place.local_size)
    if strategy.data_parallel:
        return _in_group(world, place, settings, strategy)
    # Left set, it makes accelerate wrap a lone process in DDP.
    os.environ.pop("LOCAL_RANK", None)
    return world


def _in_group(world: "World", place: Place, settings: "DeviceSettings", strategy: "Strategy") -> "World":
    from ds_toolkit.compat import startup
    from ds_toolkit.distributed import rank_device
    from ds_toolkit.utils import hardware

    spans_machines = place.size > place.local_size
    if spans_machines and "MASTER_ADDR" not in os.environ:
        raise UserError("The ranks are on several machines. Set MASTER_ADDR to the first one's address.")
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", str(free_port()) if place.size == 1 else "29500")
    os.environ.update(place.environment(world.device.index))
    on_gpu, timeout = world.device.type == "cuda", timedelta(seconds=settings.ddp_timeout + _BACKEND_PATIENCE_SECONDS)
    backend = settings.ddp_backend or ("nccl" if on_gpu else "gloo")
    # A group that is bound to a GPU connects at once, and refuses tensors on the rank's other GPUs.
    is_bound = backend == "nccl" and not strategy.is_in_process and len(hardware.visible_gpus()) >= place.local_size
    startup.init_process_group(backend, world.device if is_bound else None, timeout, spans_machines)
    if place.size > 1:
        world = replace(world, host_group=startup.host_group())
    if on_gpu:
        world = replace(world, ranks_on_gpu=rank_device.ranks_on_gpu(world, backend))
    if backend == "nccl" and not is_bound:
        startup.connect_on(world.device)
    return world


def _joined_group() -> Any:
    """`torch.distributed` if this process is in a group. Looked up, since a failure is no reason to import torch."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist is not None and dist.is_initialized() else None


def start_watchdog(world: "World", timeout: int, report: Callable[[str], None] | None) -> None:
    """From now on, end this rank soon after another rank or its launcher ends or hangs. All ranks call this."""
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
    # A launcher would cut the first rank's words short if another left with a failure.
    world.barrier()
    if dist := _joined_group():
        dist.destroy_process_group()


def exit_process(status: int) -> NoReturn:
    """Exit without tearing the interpreter down, if torch has run.

    A gloo thread that is still letting go of a tensor at that point aborts the process, and a finished run would fail.
    """
    if "torch" not in sys.modules:
        sys.exit(status)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def fail(report: Callable[[], None], status: int, patience: float = 0) -> int:
    """Report unless another rank has, and take the other ranks along. Returns the status to exit with.

    An error that may only be the echo of another rank's waits `patience` seconds for that rank to end the job.
    """
    if patience and _watchdog and (earlier := _watchdog.status_if_ended(patience)):
        return earlier

    def report_if_heard() -> None:
        # The terminal may have closed, or the pipe's reader ended. The status still tells what happened.
        with suppress(OSError):
            report()

    _report_once(report_if_heard)
    if _watchdog:
        _watchdog.end_all(status)
    return status


def _report_once(report: Callable[[], None]) -> None:
    """Let the first rank that fails report, and hold the others until it has: launchers kill all when one exits."""
    place = own_place()
    if place.size == 1:
        report()
    elif not _joined_group():
        # Before the group forms, every rank fails on the same flags.
        if place.rank == 0:
            report()
        else:
            time.sleep(_GRACE_SECONDS)
    else:
        from ds_toolkit.compat.startup import group_store

        # The store fails when the rank that serves it is gone, which has then spoken or been named by the launcher.
        with suppress(RuntimeError):
            store = group_store()
            if store.add("failures", 1) == 1:
                report()
                store.set("reported", "")
            store.wait(["reported"], timedelta(seconds=_GRACE_SECONDS))
