"""What an engine may ask of a task."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from ds_toolkit.data.rows import Row
from ds_toolkit.data.shapes import Example
from ds_toolkit.data.steps import Batch


class Task(ABC):
    name: ClassVar[str]
    auto_class: ClassVar[Any]
    # Whether `collate` lays rows end to end. It is settled by `verify`.
    packs: bool = False
    # Truncation of the tokens counted in `Row.source_size` and `Row.target_size`.
    max_length: int
    max_target_length: int
    # Generation reads this many of a prompt's last tokens.
    max_prompt_length: int
    generates_by_default: ClassVar[bool]

    @abstractmethod
    def identity(self) -> object:
        """Everything that `encode` depends on, as the key of its cache."""

    @abstractmethod
    def encode(self, example: Example) -> Row: ...

    @abstractmethod
    def collate(self, rows: list[Row]) -> Batch:
        """No rows make a batch of weight zero, with which an idle rank keeps up with the collectives."""

    @abstractmethod
    def verify(self, model: Any, device: Any) -> list[str]:
        """Test the fast paths on the placed model, on every rank, and keep those that are exact. Returns notices."""

    @abstractmethod
    def summed_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Tensor:
        """The sum over the batch's items. `caller` is the verified model or the engine around it."""

    @abstractmethod
    def predict(self, rows: list[Row], *, in_lockstep: bool, beams: int | None = None) -> list[str]:
        """With `in_lockstep`, every rank runs as many forward passes as the slowest, even given no rows."""

    @abstractmethod
    def score(self, predictions: list[str], references: list[str]) -> dict[str, float]: ...

    @abstractmethod
    def fast_paths(self) -> dict[str, bool]:
        """What `verify` kept, for the run's record."""
