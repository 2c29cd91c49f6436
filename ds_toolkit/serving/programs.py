"""Find and run the programs of llama.cpp and Ollama."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from ds_toolkit.errors import ToolkitError, UserError, shortened
from ds_toolkit.serving.client import Client, ServerError

CONVERTER = "convert_hf_to_gguf.py"
_LLAMA_CPP = "Run `conda install -c conda-forge llama.cpp`, or build llama.cpp and name its folder with --llama_cpp_dir"
_INSTALLING = {
    CONVERTER: "Run `git clone https://github.com/ggml-org/llama.cpp`, and add --llama_cpp_dir llama.cpp",
    "llama-server": _LLAMA_CPP,
    "llama-quantize": _LLAMA_CPP,
    "ollama": "Run `conda install -c conda-forge ollama`, or get it from https://ollama.com/download",
}
_START_SECONDS = 600


@dataclass(frozen=True)
class Programs:
    """Looks for a program in a checkout of llama.cpp, if the user has named one, and then on the PATH."""

    llama_cpp_dir: Path | None = None

    def command(self, name: str) -> list[str]:
        folders = [self.llama_cpp_dir, self.llama_cpp_dir / "build" / "bin"] if self.llama_cpp_dir else []
        search_path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])
        found = shutil.which(name, os.R_OK if name == CONVERTER else os.X_OK, search_path)
        if found is None:
            raise UserError(f"This export needs {name}, which is not installed. {_INSTALLING[name]}.")
        return [sys.executable, os.path.abspath(found)] if name == CONVERTER else [os.path.abspath(found)]


def _last_words(log: IO[bytes]) -> str:
    """Return the line of a program's output that most likely says why the program failed."""
    log.seek(0)
    lines = [line.strip() for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return shortened((errors or lines or ["it printed nothing"])[-1], 300)


def run(command: Sequence[str | Path], failure: str, environment: Mapping[str, str] | None = None) -> None:
    """Run a program to its end. If it fails, raise an error that starts with `failure` and quotes the program."""
    with tempfile.TemporaryFile() as log:
        if subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment).returncode:
            raise ToolkitError(f"{failure}: {_last_words(log)}")


@contextmanager
def serving(
    command: Sequence[str | Path], client: Client, ready_path: str, environment: Mapping[str, str]
) -> Iterator[None]:
    """Keep a server running for the `with` block, which starts once a request for `ready_path` succeeds."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
        ) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not _answers(client, ready_path):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise ToolkitError(f"{Path(command[0]).name} did not start: {_last_words(log)}")
                time.sleep(0.1)
            yield
        finally:
            # Ollama runs the model in a child process, which is in the same process group.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _answers(client: Client, path: str) -> bool:
    try:
        client.call(path)
    except ServerError:
        return False
    return True
