"""Track which phase a run is in. After an out-of-memory error, the phase decides which settings are changed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

PhaseName = Literal["start", "trial", "passes", "optimizer", "between steps", "evaluation"]


class Phase:
    """The current phase. "passes" are a step's forward and backward passes, and "evaluation" includes sampling."""

    name: PhaseName = "start"

    @contextmanager
    def during(self, name: PhaseName) -> Iterator[None]:
        """Set the phase for the block. If the block raises, the phase stays set for the error's handler to read."""
        earlier, self.name = self.name, name
        yield
        self.name = earlier
