"""Running the real command on real ranks."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from ds_toolkit.distributed.launch import Place, free_port

ROOT = Path(__file__).parents[2]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["ds_toolkit.bench.preload", "sentence_transformers"])
# The fork server imports from wherever the first test stands, and says nothing if it cannot.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))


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
    sys.exit(work(*arguments))


def _main(inject, plans, *words):
    from ds_toolkit.cli.main import main
    from ds_toolkit.distributed import launch
    from ds_toolkit.setup import startup

    # These ranks wait for the first to report, lest a launcher end it. Here none would.
    launch._GRACE_SECONDS = 1
    if not plans:
        # Tracing a tiny model takes as long as training it. --strategy auto still plans.
        resolve = startup.resolve_strategy
        startup.resolve_strategy = lambda *arguments, predicts: resolve(*arguments, predicts=False)
    if inject:
        inject()
    return main(list(words))


def on_ranks(work, arguments, ranks=1, timeout=120, environment=None):
    """Fork `work` as each rank of a job. One rank gets no launcher's variables, as under plain python."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | (environment or {})
    with tempfile.TemporaryDirectory() as logs:
        for name in ("out", "err"):
            (Path(logs) / name).touch()
        places = [Place(rank, ranks, rank, ranks).environment() if ranks > 1 else {} for rank in range(ranks)]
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


def toolkit(command, *words, ranks=1, environment=None, inject=None, plans=False, **values):
    """Each rank calls `inject` first: see `tests.support.fault_injection`."""
    # An op or a graph may have to compile first.
    offloads = any(kind in f"{values.get('strategy')}{values.get('deepspeed')}" for kind in ("offload", "nvme"))
    is_long = offloads or values.get("torch_compile")
    arguments = [inject, plans, command, *map(str, words), *flags(**values)]
    return on_ranks(_main, arguments, ranks, 800 if is_long else 120, environment)


@contextmanager
def started(*words, cwd=ROOT, environment=None):
    """A real process, for launchers. Whatever is left of it and its children is ended afterwards."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": path} | (environment or {})
    pipe = subprocess.PIPE
    with psutil.Popen([*map(str, words)], cwd=cwd, env=variables, stdout=pipe, stderr=pipe, text=True) as process:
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
