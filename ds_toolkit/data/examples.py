"""The kinds of row that tasks encode."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, integers_in

IGNORED = -100


@dataclass(frozen=True)
class Text:
    """Plain text, all of which is learnt."""

    text: str


@dataclass(frozen=True)
class Pair:
    """A source and the target to learn from it."""

    source: str
    # None in a test file without answers.
    target: str | None
    # A prompt is continued as it stands; any other source is followed by a line break.
    is_prompt: bool = False
    # The source as the turns of a chat, where it is more than one question.
    turns: list[Fields] | None = None
    # Whether the source has a context or earlier turns before its question, so that its end must not be cut.
    ends_in_question: bool = False


@dataclass(frozen=True)
class Chat:
    """A conversation, whose assistant turns are learnt."""

    messages: list[Fields]
    tools: list[Any] | None = None
    # Turns before this one are a prompt, whoever speaks. It is 0 for a row that was stored as one whole conversation.
    first_learnt: int = 0
    # Whether it was made of a source and its target, and not stored as turns.
    is_from_pair: bool = False


@dataclass(frozen=True)
class Tokens:
    """A row that is tokenised already."""

    input_ids: list[int]
    labels: list[int] | None
    attention_mask: list[int] | None = None
    token_type_ids: list[int] | None = None

    def unmasked(self, values: list[int]) -> list[int]:
        """Of a value for each token, those that the attention mask keeps."""
        return list(compress(values, self.attention_mask) if self.attention_mask else values)


@dataclass(frozen=True)
class Labelled:
    """Texts to classify or compare, perhaps with a label or a score."""

    texts: tuple[str, ...]
    # As they were written.
    label: Any = None
    score: Any = None
    # In place of texts.
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Preference:
    """Two answers to one prompt, each with that prompt."""

    chosen: "Example"
    rejected: "Example"
    # By how much the chosen one's reward should be the higher.
    margin: float | None = None


@dataclass(frozen=True)
class Judged:
    """An answer with its prompt, and whether it is a good one."""

    answered: "Example"
    is_desirable: bool


@dataclass(frozen=True)
class Prompted:
    """A prompt to sample from, and as JSON all that reward functions are told of its row."""

    prompt: "Example"
    record: str


Example = Text | Pair | Chat | Tokens | Labelled | Preference | Judged | Prompted
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "token_type_ids")

asked = partial(Pair, target=None)
continued = partial(Pair, target=None, is_prompt=True)


@dataclass(frozen=True)
class RowSchema:
    """How a source's records become examples."""

    description: str
    build: Callable[[Fields], Example]
    # Those that it reads.
    columns: tuple[str | None, ...] = ()
    # Puts a question in the form that the rows have.
    ask: Callable[[str], Example] = asked
    # Whether its examples are chats, and whether its records are a source with a target. Both may be true.
    is_chat: bool = False
    is_pair: bool = False
    # Whether `build` gets the columns under the names that the file has.
    takes_stored_names: bool = False
    # For rows that may name images: the folder that their paths start at, and the same shape for another.
    folder: str | None = None
    in_folder: Callable[[Path], "RowSchema"] | None = None

    def example(self, fields: Fields) -> Example:
        return self.build(fields if self.takes_stored_names else by_plain_name(fields))


def tokens_in(fields: Fields, has_labels: bool) -> Tokens:
    ids = integers_in(fields, "input_ids")
    mask, types = (integers_in(fields, name) if fields.get(name) is not None else None for name in TOKEN_COLUMNS[2:])
    if mask and (len(mask) != len(ids) or not any(mask)):
        raise BadRowError('"attention_mask" must be as long as "input_ids", and not all zero')
    if types and len(types) != len(ids):
        raise BadRowError('"token_type_ids" must be as long as "input_ids"')
    return Tokens(ids, integers_in(fields, "labels") if has_labels else None, mask, types)


def as_prompt(example: Example) -> Example:
    """What a model should go on from, without any answer that the row has."""
    match example:
        case Text(text):
            return continued(text)
        case Pair():
            return replace(example, target=None)
        case Chat(messages) if messages[-1]["role"] == "assistant" and len(messages) > 1:
            return replace(example, messages=messages[:-1])
        case Tokens(tokens, labels) if labels and len(labels) == len(tokens) and labels[0] == IGNORED:
            length = next((at for at, label in enumerate(labels) if label != IGNORED), len(tokens))
            return Tokens(tokens[:length], [IGNORED] * length, (example.attention_mask or [1] * length)[:length])
        case Tokens(tokens):
            return replace(example, labels=[IGNORED] * len(tokens))
    return example
