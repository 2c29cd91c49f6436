"""The terminal, on the first rank only. Nothing that is printed is read as markup."""

import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from ds_toolkit.utils.text import printable


class Screen:
    """Prints text, notices and progress bars."""

    def __init__(self, is_main: bool, shows_bars: bool = True) -> None:
        self.console = Console(file=sys.stdout, quiet=not is_main, soft_wrap=True, highlight=False)
        self.shows_bars = shows_bars and is_main and self.console.is_terminal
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

    def track(self, positions: range, description: str) -> Iterable[int]:
        bar = self.bars.add_task(description, total=len(positions), status="")
        for position in positions:
            yield position
            self.bars.advance(bar)
        self.bars.remove_task(bar)
