"""Recognising what a file's columns mean, and turning each record into an example."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, integers_in, plain_name, text_in
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.settings import Settings

IGNORED = -100


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Pair:
    source: str
    # None in a test file without answers.
    target: str | None
    # A prompt is continued as it stands; any other source is followed by a line break.
    is_prompt: bool = False


@dataclass(frozen=True)
class Chat:
    messages: list[Fields]


@dataclass(frozen=True)
class Tokens:
    input_ids: list[int]
    labels: list[int] | None
    attention_mask: list[int] | None = None
    token_type_ids: list[int] | None = None


@dataclass(frozen=True)
class Labelled:
    texts: tuple[str, ...]
    # As they were written.
    label: Any
    score: Any
    # In place of texts.
    tokens: Tokens | None = None


Example = Text | Pair | Chat | Tokens | Labelled


_ask = partial(Pair, target=None)
_continue = partial(Pair, target=None, is_prompt=True)


@dataclass(frozen=True)
class Shape:
    description: str
    build: Callable[[Fields], Example]
    # Puts a question in the form that the rows have.
    ask: Callable[[str], Example] = _ask

    def example(self, fields: Fields) -> Example:
        return self.build(by_plain_name(fields))


PAIRS = (
    ("prompt", "completion"),
    ("prompt", "response"),
    ("question", "answer"),
    ("source", "target"),
    ("input", "output"),
    ("input", "target"),
    ("article", "highlights"),
    *((source, "summary") for source in ("dialogue", "article", "document", "text")),
)
_NAME_THE_COLUMNS = "Name the input and the answer with --source_column and --target_column."


def recognise(fields: Fields, settings: Settings, source: str, needs_targets: bool) -> Shape:
    """The shape of a source, from its first record."""
    columns = by_plain_name(fields)
    found = columns_of(source, fields)
    if settings.source_column or settings.target_column:
        return _named_shape(columns, settings, found, needs_targets)
    if settings.source_prefix and columns.keys() & {"input_ids", "messages"}:
        raise UserError(f"{source} holds tokens or chat messages, which take no --source_prefix. Drop that flag.")
    if "input_ids" in columns:
        return Shape("tokenised", partial(tokens_in, has_labels="labels" in columns), _continue)
    if "messages" in columns:
        return Shape("chat messages", _chat, lambda text: Chat([{"role": "user", "content": text}]))
    if "translation" in columns:
        return _translation_shape(columns["translation"], settings, source)
    if "instruction" in columns and ("output" in columns or not needs_targets):
        return Shape("instruction, input -> output", partial(_alpaca, has_output="output" in columns))
    pairs = [pair for pair in PAIRS if pair[0] in columns and pair[1] in columns]
    if len(pairs) > 1:
        raise UserError(f"{found}, which could mean {' or '.join(map(' -> '.join, pairs))}. {_NAME_THE_COLUMNS}")
    if pairs:
        return _pair_shape(*pairs[0])
    if not needs_targets:
        sources = {name for name, _ in PAIRS if name in columns}
        if len(sources) == 1:
            return _pair_shape(sources.pop(), None)
    if "text" in columns:
        return Shape("text", partial(_plain_text, column="text"), _continue)
    raise UserError(f"{found}, which are not recognised. {_NAME_THE_COLUMNS}")


def as_prompt(example: Example) -> Example:
    """What a model should go on from, without any answer that the row has."""
    match example:
        case Text(text):
            return _continue(text)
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


def columns_of(source: str, fields: Fields) -> str:
    return f"{source} has the columns {', '.join(map(repr, fields))}"


def require_column(name: str, flag: str, columns: Fields, found: str) -> None:
    if name not in columns:
        raise UserError(f"{found}, and {flag} {name!r} is not among them.{suggestion(name, columns)}")


def _named_shape(columns: Fields, settings: Settings, found: str, needs_targets: bool) -> Shape:
    source, target = (plain_name(name) if name else None for name in (settings.source_column, settings.target_column))
    if source is None:
        raise UserError("--target_column needs --source_column beside it.")
    for flag, name in (("--source_column", source), ("--target_column", target if needs_targets else None)):
        if name:
            require_column(name, flag, columns, found)
    target = target or next((answer for name, answer in PAIRS if name == source and answer in columns), None)
    if target is None and needs_targets:
        return Shape(f"text in {source}", partial(_plain_text, column=source), _continue)
    return _pair_shape(source, target if target in columns else None)


def _pair_shape(source: str, target: str | None) -> Shape:
    def build(fields: Fields) -> Pair:
        return Pair(text_in(fields, source), text_in(fields, target) if target else None, is_prompt)

    is_prompt = source == "prompt"
    return Shape(f"{source} -> {target}" if target else source, build, _continue if is_prompt else _ask)


def _translation_shape(first: Any, settings: Settings, name: str) -> Shape:
    if not (settings.source_lang and settings.target_lang):
        languages = ", ".join(first) if isinstance(first, dict) else "unknown languages"
        raise UserError(f"{name} holds translations ({languages}). Choose with --source_lang and --target_lang.")
    codes = (settings.source_lang, settings.target_lang)

    def build(fields: Fields) -> Pair:
        texts = fields.get("translation")
        if not isinstance(texts, dict):
            raise BadRowError('"translation" must be an object with a text per language')
        # mBART's codes, such as en_XX, are longer than the data's.
        source, target = (text_in(texts, code if code in texts else code.split("_")[0]) for code in codes)
        return Pair(source, target)

    return Shape(f"translation {' -> '.join(codes)}", build)


def _plain_text(fields: Fields, column: str) -> Text:
    return Text(text_in(fields, column))


def _alpaca(fields: Fields, has_output: bool) -> Pair:
    if fields.get("history"):
        raise BadRowError('"history" would be lost in an Alpaca row. Write the conversation as "messages"')
    parts = [text_in(fields, name) for name in ("system", "instruction", "input") if fields.get(name) is not None]
    text_in(fields, "instruction")
    return Pair("\n".join(part for part in parts if part).strip(), text_in(fields, "output") if has_output else None)


def _chat(fields: Fields) -> Chat:
    messages = fields.get("messages")
    if not messages or not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise BadRowError('"messages" must be a list of objects with a "role" and a "content"')
    return Chat([turn | {"role": text_in(turn, "role"), "content": text_in(turn, "content")} for turn in messages])


def tokens_in(fields: Fields, has_labels: bool) -> Tokens:
    ids = integers_in(fields, "input_ids")
    mask, types = (
        integers_in(fields, name) if fields.get(name) is not None else None
        for name in ("attention_mask", "token_type_ids")
    )
    if mask and (len(mask) != len(ids) or not any(mask)):
        raise BadRowError('"attention_mask" must be as long as "input_ids", and not all zero')
    if types and len(types) != len(ids):
        raise BadRowError('"token_type_ids" must be as long as "input_ids"')
    return Tokens(ids, integers_in(fields, "labels") if has_labels else None, mask, types)
