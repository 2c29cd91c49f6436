"""Running the real command on real ranks."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import forkserver
from pathlib import Path

import psutil
import pytest

from ds_toolkit.distributed.launch import RankInfo
from tests.support import turns

ROOT = Path(__file__).parents[2]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
# A command with one of these words starts ranks of its own.
_LAUNCHING_WORDS = {"deepspeed", "torchrun", "mpirun", "--devices", "benchmark"}
# The fork server imports from wherever the first test stands, and says nothing if it cannot.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))


def start_fork_server():
    """Start the process that ranks are forked from. Its imports go on in the background."""
    forkserver.ensure_running()


@dataclass
class Result:
    status: int
    out: str
    err: str

    def succeeded(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *phrases, status=2):
        """One message, with these phrases in it, and no traceback."""
        assert self.status == status, self.out + self.err
        assert self.err.count("error: ") == 1 and "Traceback" not in self.err, self.err
        for phrase in phrases:
            assert phrase in self.err, self.err


def exhaustive(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def flags(**values):
    words = []
    for name, value in values.items():
        if value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def _rank(work, arguments, environment, logs, folder):
    os.environ |= environment
    os.chdir(folder)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(logs) / name, os.O_WRONLY | os.O_APPEND), descriptor)
    if environment.get("RANK", "0") != "0":
        _join_after_rank_0()
    sys.exit(work(*arguments))


def _bound_socket(port):
    """Bind a socket to the port. torch's store can still listen on the port, since both set SO_REUSEADDR."""
    with ExitStack() as on_failure:
        bound = on_failure.enter_context(socket.socket())
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(("", port))
        on_failure.pop_all()
    return bound


def _join_after_rank_0():
    """Wait briefly for rank 0 to listen. A rank that connects too early sleeps half a second before it tries again."""
    import torch.distributed as dist

    rendezvous = dist.rendezvous

    def after_waiting(*arguments, **options):
        deadline = time.monotonic() + 0.5
        # Binding fails once rank 0 listens.
        with suppress(OSError):
            while time.monotonic() < deadline:
                _bound_socket(int(os.environ["MASTER_PORT"])).close()
                time.sleep(0.005)
        return rendezvous(*arguments, **options)

    dist.rendezvous = after_waiting


def _leave_the_loss_curve_empty():
    """Rendering the picture takes a sixth of a tiny run's time. The code that lays the curve out still runs."""
    from matplotlib.figure import Figure

    savefig = Figure.savefig

    def save_unless_loss_curve(figure, target, **options):
        if isinstance(target, Path) and target.name == "loss.png":
            target.touch()
        else:
            savefig(figure, target, **options)

    Figure.savefig = save_unless_loss_curve


def _main(inject, plans, draws, *words):
    from ds_toolkit.cli.main import main
    from ds_toolkit.distributed import launch
    from ds_toolkit.setup import startup
    from ds_toolkit.train import verification

    # These ranks wait for the first to report, lest a launcher end it. Here none would.
    launch._GRACE_SECONDS = 1
    if not plans:
        # Tracing a tiny model takes as long as training it. --strategy auto still plans.
        resolve = startup.resolve_strategy
        startup.resolve_strategy = lambda *arguments, predicts: resolve(*arguments, predicts=False)
    if not draws:
        _leave_the_loss_curve_empty()
    if inject:
        # Under a limit on file size, Python would cache truncated bytecode, and later imports would fail on it.
        sys.dont_write_bytecode = True
        if not getattr(inject, "remembers_checks", False):
            # An injected fault changes what the start-up checks would find, though no file of the model has changed.
            verification.remembered = lambda _job, runner, check, *arguments: check(runner, *arguments)
        inject()
    return main(list(words))


def on_ranks(work, arguments, ranks=1, timeout=180, environment=None):
    """Fork `work` as each rank of a job. One rank gets no launcher's variables, as under plain python."""
    # The bound socket keeps the system from giving the port to a test in another worker.
    with turns.for_job(ranks > 1), _bound_socket(0) as reserved, tempfile.TemporaryDirectory() as logs:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])} | (environment or {})
        for name in ("out", "err"):
            (Path(logs) / name).touch()
        places = [RankInfo(rank, ranks, rank, ranks).environment() if ranks > 1 else {} for rank in range(ranks)]
        processes = [
            _CONTEXT.Process(target=_rank, args=(work, arguments, shared | place, logs, os.getcwd()))
            for place in places
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            statuses = [process.exitcode for process in processes]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
        out, err = ((Path(logs) / name).read_text() for name in ("out", "err"))
    assert None not in statuses, f"timed out\n{out}{err}"
    return Result(next(filter(None, statuses), 0), out, err)


def toolkit(command, *words, ranks=1, environment=None, inject=None, plans=False, draws=False, **values):
    """Run `ds-toolkit COMMAND` on forked ranks.

    Each rank calls `inject` first: see `tests.support.fault_injection`. To save time, a run predicts its memory only
    if `plans` is set, and renders loss.png only if `draws` is set.
    """
    # An op or a graph may have to compile first.
    offloads = any(kind in f"{values.get('strategy')}{values.get('deepspeed')}" for kind in ("offload", "nvme"))
    is_long = offloads or values.get("torch_compile")
    arguments = [inject, plans, draws, command, *map(str, words), *flags(**values)]
    with turns.for_job(_starts_ranks(arguments)):
        return on_ranks(_main, arguments, ranks, 800 if is_long else 180, environment)


def _starts_ranks(words):
    return not _LAUNCHING_WORDS.isdisjoint(map(str, words))


@contextmanager
def started(*words, cwd=ROOT, environment=None):
    """A real process, for launchers. Whatever is left of it and its children is ended afterwards."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path} | (environment or {})
    pipe = subprocess.PIPE
    with (
        turns.for_job(_starts_ranks(words)),
        psutil.Popen([*map(str, words)], cwd=cwd, env=variables, stdout=pipe, stderr=pipe, text=True) as process,
    ):
        try:
            yield process
        finally:
            for each in (*process.children(recursive=True), process) if process.poll() is None else ():
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def finished(process, timeout=300):
    out, err = process.communicate(timeout=timeout)
    return Result(process.returncode, out, err)


def shell(*words, timeout=300, **options):
    with started(*words, **options) as process:
        return finished(process, timeout)


def wait_for(path, process):
    while not path.exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def all_end(pids, seconds=30):
    def is_gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    deadline = time.monotonic() + seconds
    while not all(map(is_gone, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return all(map(is_gone, pids))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def read_json(path):
    return json.loads(Path(path).read_text())


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
