"""What a run is doing, which says what to change if memory runs out."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

PhaseName = Literal["start", "trial", "passes", "optimizer", "between steps", "evaluation"]


class Phase:
    """The current phase, which a trainer and its step runner both set."""

    name: PhaseName = "start"

    @contextmanager
    def during(self, name: PhaseName) -> Iterator[None]:
        """Set the phase for the block. After an error it stays, for whoever handles that."""
        earlier, self.name = self.name, name
        yield
        self.name = earlier
