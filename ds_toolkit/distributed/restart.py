"""Starting a run's ranks again, where no other launcher owns them. Importing this does not import torch."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from ds_toolkit.distributed import launch
from ds_toolkit.distributed.signals import OWN_LAUNCHER
from ds_toolkit.errors import ToolkitError

# The file in which a rank tells our launcher the run's folder, and that folder for the ranks that come next.
_REQUEST, _FOLDER = "DS_TOOLKIT_RESTART_REQUEST", "DS_TOOLKIT_RESTARTED_IN"


class RestartError(ToolkitError):
    """The ranks must end, and the run goes on in new ones."""

    label, exit_status = "note", os.EX_TEMPFAIL

    def __init__(self, message: str, folder: Path) -> None:
        super().__init__(message)
        self.folder = folder


def may_restart() -> bool:
    return launch.own_place().size == 1 or {OWN_LAUNCHER, _REQUEST} <= os.environ.keys()


def restarted_folder() -> Path | None:
    """The folder of the run that these ranks take over, if they were started for that."""
    return Path(os.environ[_FOLDER]) if _FOLDER in os.environ else None


def run_ranks(arguments: list[str], count: int) -> int:
    """Run `ds-toolkit ARGUMENTS` as `count` ranks, and again for as long as they ask for that."""
    with tempfile.TemporaryDirectory(prefix="ds_toolkit-launch-") as scratch:
        request = Path(scratch) / "restart"
        extra = {_REQUEST: str(request)}
        while (status := launch.start_ranks(arguments, count, extra)) == RestartError.exit_status and request.exists():
            extra[_FOLDER] = os.fsdecode(request.read_bytes())
            request.unlink()
        return status


def hand_over(error: RestartError, arguments: list[str], environment: Mapping[str, str]) -> NoReturn:
    """Become the new process, if this one is alone. Otherwise tell the launcher, and fail as any rank does."""
    if launch.own_place().size > 1:
        Path(os.environ[_REQUEST]).write_bytes(os.fsencode(error.folder))
        raise error
    sys.stdout.flush()
    print(f"{error.label}: {error}", file=sys.stderr, flush=True)
    command = [sys.executable, "-m", "ds_toolkit", *arguments]
    os.execve(sys.executable, command, {**environment, _FOLDER: str(error.folder)})
