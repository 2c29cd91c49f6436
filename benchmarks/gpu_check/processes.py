"""Fresh processes that import the libraries side by side, and then wait for their turn on the GPU.

Importing takes longer than most measurements. A waiting process is idle, so it does not disturb a timing.
"""

import multiprocessing
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ds_toolkit.distributed.spawn import Launcher, Outcome

_IMPORT_SECONDS = 300


def work_in_turn(orders: Connection) -> Any:
    """Import the libraries, say so, and then run the one function that the parent names."""
    pkgutil.resolve_name("peers.training")
    orders.send("ready")
    function, arguments = orders.recv()
    return pkgutil.resolve_name(function)(*arguments)


class WaitingProcesses(ExitStack):
    """Starts `count` processes. Each runs one function, so that what it does to the GPU ends with it."""

    def __init__(self, count: int, folder: Path) -> None:
        super().__init__()
        self._waiting: list[tuple[Connection, ExitStack, Callable[[float], Outcome], Path]] = []
        launcher = Launcher(on_gpus=True, max_devices=1)
        for number in range(count):
            (orders, theirs), lifetime = multiprocessing.Pipe(), self.enter_context(ExitStack())
            log = folder / f"log-{number}"
            with theirs:
                outcome = lifetime.enter_context(launcher.started(f"{__name__}:work_in_turn", [theirs], 1, log))
            self._waiting.append((orders, lifetime, outcome, log))
        for orders, *_ in self._waiting:
            orders.poll(_IMPORT_SECONDS)

    def run(self, function: str, arguments: list[Any], timeout: float) -> tuple[Outcome, str]:
        """Run "module:name" in the next process. Return the outcome, and the process's output if it failed."""
        orders, lifetime, wait_for_outcome, log = self._waiting.pop(0)
        with lifetime, orders:
            # A process that failed to import has gone, and its outcome says why.
            with suppress(ConnectionError):
                orders.send((function, arguments))
            outcome = wait_for_outcome(timeout)
        return outcome, "" if outcome["status"] == "ok" else log.read_text()
