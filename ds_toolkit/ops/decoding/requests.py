"""What a sampler is asked for, and what it returns."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol


class Group(NamedTuple):
    """A prompt, one seed for each completion to sample from it, and the most tokens that a completion may have."""

    prompt: list[int]
    seeds: list[int]
    max_length: int


class Completion(NamedTuple):
    """One sampled completion. Its `tokens` include the end token if one was sampled."""

    tokens: list[int]
    is_truncated: bool
    # Both are sums over the tokens, computed after the temperature is applied and before the processors are.
    log_probability: float
    entropy: float


@dataclass(frozen=True)
class Rules:
    """How the next token is chosen from the logits, and when a completion ends."""

    ends: Collection[int]
    temperature: float = 1.0
    # transformers' logits processors, such as top-p, which run after the temperature. They get each row's text so far,
    # padded on the left with its first token.
    processors: Sequence[Any] = ()
    is_greedy: bool = False
    # A stopping criterion of transformers that reads the end of each row's text, as the one for stop strings does.
    stops: Any = None


class Dialogue(Protocol):
    """Decides whether a completion is followed by another turn, such as the model's answer to a tool's result.

    `number` counts the completions that were asked for, over all groups. Later turns keep the first turn's number.
    """

    def reply_to(self, number: int, completion: Completion) -> bool:
        """Start working on a reply in the background and return true, or return false if the episode has ended."""

    def next_turn(self, number: int) -> Group | None:
        """Wait for the reply. Return the next turn as a group of one completion, or None if the episode has ended."""


class Sampler(Protocol):
    @property
    def rules(self) -> Rules: ...

    def sample(self, groups: Sequence[Group], dialogue: Dialogue | None = None) -> list[Completion]:
        """Return one completion for each seed of each group, in order. With a `dialogue`, it is the last turn's."""
