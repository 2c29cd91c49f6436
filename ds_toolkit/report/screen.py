"""Print to the terminal, on rank 0 only. Printed text is never interpreted as rich markup."""

import errno
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from ds_toolkit.distributed import signals
from ds_toolkit.utils.text import printable

# Without a terminal, a line reports the progress of a long loop after this many seconds.
_QUIET_SECONDS = 15


class _Output:
    """Wraps an output stream, so that a write does not fail when the program that reads the stream has exited.

    A failed write would end training and lose the unsaved steps. So during training, a broken pipe instead asks the run
    to stop cleanly, as the signal SIGPIPE would. A closed terminal is ignored, because the system sends SIGHUP if the
    run should stop.
    """

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ignoring_lost_reader():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._ignoring_lost_reader():
            self._stream.flush()

    @contextmanager
    def _ignoring_lost_reader(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.EPIPE and signals.is_deferring():
                signals.request_stop(signal.SIGPIPE)
            elif error.errno != errno.EIO:
                raise
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())


class Screen:
    """Prints text, notices and progress bars to the terminal. On ranks other than the main rank, it prints nothing."""

    def __init__(self, is_main: bool, shows_bars: bool = True) -> None:
        output = cast(IO[str], _Output(sys.stdout))
        self.console = Console(file=output, quiet=not is_main, soft_wrap=True, highlight=False)
        self.shows_bars = shows_bars and is_main and self.console.is_terminal
        self.shows_phases = False
        self.bars = Progress(
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}", markup=False),
            console=self.console,
            transient=True,
            disable=not self.shows_bars,
            refresh_per_second=2,
        )

    def showing_bars(self) -> AbstractContextManager[object]:
        return self.bars if self.shows_bars else nullcontext()

    def say(self, text: str = "") -> None:
        self.console.print(Text(printable(text)))

    def notice(self, text: str) -> None:
        self.console.print(Text.assemble(("note: ", "yellow"), printable(text)))

    def facts(self, facts: Mapping[str, str]) -> None:
        for label, value in facts.items():
            indented = printable(value).replace("\n", "\n" + " " * 12)
            self.console.print(Text.assemble((f"{label:<12}", "bold"), indented))

    def phase(self, description: str) -> None:
        """Say what a command starts to do, such as "loading the model". Only `train` and `evaluate` show phases."""
        if self.shows_phases:
            self.console.print(Text(f"{description} ...", "dim"))

    def track(self, positions: range, description: str) -> Iterable[int]:
        """Iterate over `positions` with a progress bar. Without a terminal, print a line now and then instead."""
        bar = self.bars.add_task(description, total=len(positions), status="")
        if not self.shows_bars:
            self.phase(description)
        last_line = time.monotonic()
        for done, position in enumerate(positions, 1):
            yield position
            self.bars.advance(bar)
            if not self.shows_bars and done < len(positions) and time.monotonic() - last_line > _QUIET_SECONDS:
                self.phase(f"{description}: {done:,} of {len(positions):,} batches")
                last_line = time.monotonic()
        self.bars.remove_task(bar)
