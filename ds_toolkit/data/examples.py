"""Defines the kinds of example that a task can tokenise, such as a text or a chat.

A `RowSchema` builds such an example from one row of a data file.
"""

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
    """Plain text. The loss covers all of its tokens."""

    text: str


@dataclass(frozen=True)
class Pair:
    """A source text, and the target text that the model learns to produce for it."""

    source: str
    # None if the row comes from a test file without answers.
    target: str | None
    # If true, the target follows the source directly. Otherwise a line break separates them.
    is_prompt: bool = False
    # The source as chat turns, for use with a chat template. None means that `source` is the only turn.
    turns: list[Fields] | None = None
    # Whether a context or earlier turns come before the question, so that truncation must keep the source's end.
    ends_in_question: bool = False


@dataclass(frozen=True)
class Chat:
    """A conversation to train on. The loss covers the assistant's turns."""

    messages: list[Fields]
    tools: list[Any] | None = None
    # The index of the first turn that the loss may cover. Earlier turns are the prompt, even assistant turns. It is 0
    # for a row that was stored as one whole conversation.
    first_learnt: int = 0
    # Whether the chat was built from a source column and a target column, rather than stored as turns.
    is_from_pair: bool = False


@dataclass(frozen=True)
class Tokens:
    """An example that the data file stores as token ids, so that it needs no tokenising."""

    input_ids: list[int]
    labels: list[int] | None
    attention_mask: list[int] | None = None
    token_type_ids: list[int] | None = None

    def unmasked(self, values: list[int]) -> list[int]:
        """Given one value for each token, return the values of the tokens whose attention mask is not zero."""
        return list(compress(values, self.attention_mask) if self.attention_mask else values)


@dataclass(frozen=True)
class Labelled:
    """Texts to classify or compare, perhaps with a label or a score."""

    texts: tuple[str, ...]
    # The label and the score exactly as the file has them.
    label: Any = None
    score: Any = None
    # Set instead of `texts` if the row is tokenised already.
    tokens: Tokens | None = None


@dataclass(frozen=True)
class Preference:
    """A chosen and a rejected answer to one prompt. Each of the two examples includes the prompt."""

    chosen: "Example"
    rejected: "Example"
    # The amount by which the chosen answer's reward should exceed the rejected answer's.
    margin: float | None = None


@dataclass(frozen=True)
class Judged:
    """A prompt with one answer, which is labelled as desirable or undesirable (for KTO)."""

    answered: "Example"
    is_desirable: bool


@dataclass(frozen=True)
class Prompted:
    """A GRPO prompt, from which completions are sampled.

    `record` is a JSON string with the values that the reward functions receive, such as the row's reference answer.
    """

    prompt: "Example"
    record: str


Example = Text | Pair | Chat | Tokens | Labelled | Preference | Judged | Prompted
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "token_type_ids")

# Constructors of a `Pair` without a target: `asked` for a question that still needs its answer, and `continued` for a
# text that the model should continue.
asked = partial(Pair, target=None)
continued = partial(Pair, target=None, is_prompt=True)


@dataclass(frozen=True)
class RowSchema:
    """Says which columns of a data file are read, and how to build an example, such as a chat, from a row's values."""

    description: str
    build: Callable[[Fields], Example]
    # The columns that `build` reads.
    columns: tuple[str | None, ...] = ()
    # Turns the text of a question into an example of the same form as the rows.
    ask: Callable[[str], Example] = asked
    # `is_chat`: the examples are chats. `is_pair`: each record has a source and a target. Both may be true.
    is_chat: bool = False
    is_pair: bool = False
    # Whether `build` gets the file's own column names, instead of the names that `plain_name` has normalised.
    takes_stored_names: bool = False
    # Only for rows that may have images: the folder that relative image paths start from, and a function that returns
    # this schema for a different folder.
    folder: str | None = None
    in_folder: Callable[[Path], "RowSchema"] | None = None

    def example(self, fields: Fields) -> Example:
        return self.build(fields if self.takes_stored_names else by_plain_name(fields))


def tokens_in(fields: Fields, has_labels: bool) -> Tokens:
    """Validate a row that the data file stores as token ids, and return its token columns, such as "input_ids"."""
    ids = integers_in(fields, "input_ids")
    mask, types = (integers_in(fields, name) if fields.get(name) is not None else None for name in TOKEN_COLUMNS[2:])
    if mask and (len(mask) != len(ids) or not any(mask)):
        raise BadRowError('"attention_mask" must be as long as "input_ids", and not all zero')
    if types and len(types) != len(ids):
        raise BadRowError('"token_type_ids" must be as long as "input_ids"')
    return Tokens(ids, integers_in(fields, "labels") if has_labels else None, mask, types)


def unwrapped(example: Example) -> Example:
    """Return the text, pair or chat inside an example for preference training or GRPO."""
    match example:
        case Preference(inner) | Judged(inner) | Prompted(inner):
            return inner
    return example


def question_of(example: Example) -> str:
    """Return the text that an example asks about, such as a chat's last question. It is "" for token ids."""
    match as_prompt(unwrapped(example)):
        case Chat(messages):
            return str(messages[-1]["content"])
        case Pair(source):
            return source
        case Labelled(texts):
            return "\n".join(texts)
    return ""


def as_prompt(example: Example) -> Example:
    """Return the prompt of an example, without any answer that the example has."""
    match example:
        case Text(text):
            return continued(text)
        case Pair():
            return replace(example, target=None)
        case Chat(messages) if messages[-1]["role"] == "assistant" and len(messages) > 1:
            return replace(example, messages=messages[:-1])
        case Tokens(tokens, labels) if labels and len(labels) == len(tokens) and labels[0] == IGNORED:
            length = next((index for index, label in enumerate(labels) if label != IGNORED), len(tokens))
            return Tokens(tokens[:length], [IGNORED] * length, (example.attention_mask or [1] * length)[:length])
        case Tokens(tokens):
            return replace(example, labels=[IGNORED] * len(tokens))
    return example
