"""Defines `Episode`: all that a model wrote for one prompt, over one turn or several, as the tokens to train on."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ds_toolkit.data.fields import Fields
from ds_toolkit.data.rollouts import SampledText
from ds_toolkit.ops.decoding.requests import Completion


class Start(NamedTuple):
    """A row's prompt, and one seed for each episode to sample from it."""

    # Names the row in error messages.
    place: str
    record: dict[str, Any]
    prompt: list[int]
    seeds: list[int]
    # The seed of the tools and the environment. It is the same for the whole group, which then faces the same task.
    world_seed: int


@dataclass
class Transcript:
    """An episode with tools, as messages."""

    # The row's turns, with the environment's first observation.
    prompt: list[Fields]
    # The assistant's turns and the replies to them.
    messages: list[Fields] = field(default_factory=list)
    calls: int = 0
    failures: int = 0
    # The environment's pickled attributes, and what its `get_reward` returned.
    environment: dict[str, bytes] = field(default_factory=dict)
    reward: float | None = None


@dataclass
class Episode:
    """The turns that were sampled for one prompt. Without tools, that is a single completion."""

    # A turn starts a new text if its context is not the previous text followed by more tokens. That happens only if
    # the chat template rewrites earlier turns.
    texts: list[SampledText] = field(default_factory=list)
    # All sampled tokens, and the sums of their log-probabilities and of their entropies.
    tokens: list[int] = field(default_factory=list)
    log_probability: float = 0.0
    entropy: float = 0.0
    # Whether a limit ended the episode.
    is_truncated: bool = False
    # The text of the last turn.
    answer: str = ""
    transcript: Transcript | None = None

    def add(self, context: list[int], completion: Completion, answer: str) -> None:
        """Add a turn that was sampled after `context`."""
        text = SampledText(context, [], [])
        if self.texts and context[: len(self.texts[-1].tokens)] == self.texts[-1].tokens:
            text = self.texts.pop()
        given = context[len(text.tokens) :]
        is_sampled = text.is_sampled + [False] * len(given) + [True] * len(completion.tokens)
        self.texts.append(SampledText(text.prompt, text.completion + given + completion.tokens, is_sampled))
        self.tokens += completion.tokens
        self.log_probability += completion.log_probability
        self.entropy += completion.entropy
        self.is_truncated, self.answer = completion.is_truncated, answer
