"""Restart a run's ranks, for example with other settings after an out-of-memory error.

Ranks that an external launcher such as torchrun has started cannot be restarted. Importing this module does not import
torch.
"""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from ds_toolkit.distributed import launch
from ds_toolkit.distributed.signals import OWN_LAUNCHER
from ds_toolkit.errors import ToolkitError

# Environment variables. The first names a file in which a rank asks the toolkit's launcher for a restart, by writing
# the run's output folder. The second passes that folder to the restarted ranks.
_REQUEST, _FOLDER = "DS_TOOLKIT_RESTART_REQUEST", "DS_TOOLKIT_RESTARTED_IN"


class RestartError(ToolkitError):
    """Raised to make all ranks exit, so that newly started ranks continue the run whose output is in `folder`."""

    label, exit_status = "note", os.EX_TEMPFAIL

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message)
        self.folder = folder


def may_restart() -> bool:
    """Return whether this run can restart itself: it is a single process, or `run_ranks` started it."""
    return launch.current_rank_info().size == 1 or {OWN_LAUNCHER, _REQUEST} <= os.environ.keys()


def restarted_folder() -> Path | None:
    """Return the output folder of the run to continue if this rank was started by a restart, and otherwise None."""
    return Path(os.environ[_FOLDER]) if _FOLDER in os.environ else None


def run_ranks(arguments: list[str], count: int) -> int:
    """Run `ds-toolkit ARGUMENTS` as `count` ranks, and start new ranks whenever they exit with a restart request."""
    with tempfile.TemporaryDirectory(prefix="ds_toolkit-launch-") as scratch:
        request = Path(scratch) / "restart"
        extra = {_REQUEST: str(request)}
        while (status := launch.start_ranks(arguments, count, extra)) == RestartError.exit_status and request.exists():
            extra[_FOLDER] = os.fsdecode(request.read_bytes())
            request.unlink()
        return status


def restart_run(error: RestartError, arguments: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Restart the command `ds-toolkit ARGUMENTS`, to continue the run in `error.folder`.

    A single process replaces itself with `execve`. One of several ranks leaves a restart request for its launcher, and
    raises `error` to exit.
    """
    if launch.current_rank_info().size > 1:
        Path(os.environ[_REQUEST]).write_bytes(os.fsencode(error.folder))
        raise error
    sys.stdout.flush()
    print(f"{error.label}: {error}", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "ds_toolkit", *arguments]
    os.execve(sys.executable, command, {**environment, _FOLDER: str(error.folder)})
