"""Recognising what a file's columns mean, and turning each record into one of four kinds of example."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.settings import Settings

IGNORED = -100
Fields = dict[str, Any]


class BadRowError(Exception):
    """What is wrong with one row. Whoever knows the file and the line adds them."""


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


Example = Text | Pair | Chat | Tokens


_ask = partial(Pair, target=None)
_continue = partial(Pair, target=None, is_prompt=True)


@dataclass(frozen=True)
class Shape:
    description: str
    build: Callable[[Fields], Example]
    # Puts a question in the form that the rows have.
    ask: Callable[[str], Example] = _ask

    def example(self, fields: Fields) -> Example:
        return self.build(_by_plain_name(fields))


_PAIRS = (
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
    columns = _by_plain_name(fields)
    found = f"{source} has the columns {', '.join(map(repr, fields))}"
    if settings.source_column or settings.target_column:
        return _named_shape(columns, settings, found, needs_targets)
    if settings.source_prefix and columns.keys() & {"input_ids", "messages"}:
        raise UserError(f"{source} holds tokens or chat messages, which take no --source_prefix. Drop that flag.")
    if "input_ids" in columns:
        return Shape("tokenised", partial(_tokens, has_labels="labels" in columns), _continue)
    if "messages" in columns:
        return Shape("chat messages", _chat, lambda text: Chat([{"role": "user", "content": text}]))
    if "translation" in columns:
        return _translation_shape(columns["translation"], settings, source)
    if "instruction" in columns and ("output" in columns or not needs_targets):
        return Shape("instruction, input -> output", partial(_alpaca, has_output="output" in columns))
    pairs = [pair for pair in _PAIRS if pair[0] in columns and pair[1] in columns]
    if len(pairs) > 1:
        raise UserError(f"{found}, which could mean {' or '.join(map(' -> '.join, pairs))}. {_NAME_THE_COLUMNS}")
    if pairs:
        return _pair_shape(*pairs[0])
    if not needs_targets:
        sources = {name for name, _ in _PAIRS if name in columns}
        if len(sources) == 1:
            return _pair_shape(sources.pop(), None)
    if "text" in columns:
        if not settings.task and columns.keys() & {"label", "category"}:
            raise UserError(f"{found}. To learn the text alone, add --task causal_lm. Otherwise: {_NAME_THE_COLUMNS}")
        return Shape("text", partial(_plain_text, column="text"), _continue)
    raise UserError(f"{found}, which are not recognised. {_NAME_THE_COLUMNS}")


def _plain_name(name: str) -> str:
    return name.strip().casefold()


def _by_plain_name(fields: Fields) -> Fields:
    plain = {_plain_name(name): value for name, value in fields.items()}
    if len(plain) < len(fields):
        raise BadRowError("two columns differ only in case or spacing. Rename one")
    return plain


def _named_shape(columns: Fields, settings: Settings, found: str, needs_targets: bool) -> Shape:
    source, target = (_plain_name(name) if name else None for name in (settings.source_column, settings.target_column))
    if source is None:
        raise UserError("--target_column needs --source_column beside it.")
    for flag, name in (("--source_column", source), ("--target_column", target if needs_targets else None)):
        if name and name not in columns:
            raise UserError(f"{found}, and {flag} {name!r} is not among them.{suggestion(name, columns)}")
    target = target or next((answer for name, answer in _PAIRS if name == source and answer in columns), None)
    if target is None and needs_targets:
        return Shape(f"text in {source}", partial(_plain_text, column=source), _continue)
    return _pair_shape(source, target if target in columns else None)


def _pair_shape(source: str, target: str | None) -> Shape:
    def build(fields: Fields) -> Pair:
        return Pair(_text(fields, source), _text(fields, target) if target else None, is_prompt)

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
        source, target = (_text(texts, code if code in texts else code.split("_")[0]) for code in codes)
        return Pair(source, target)

    return Shape(f"translation {' -> '.join(codes)}", build)


def _text(fields: Fields, column: str) -> str:
    value = fields.get(column)
    if value is None:
        raise BadRowError(f"{column!r} is missing. Fill it in, or remove the row")
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRowError(f"{column!r} is {str(value)[:40]}, not text. Write it as a string")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise BadRowError(f"{column!r} holds half of a surrogate pair. Remove that escape") from None
    return str(value)


def _plain_text(fields: Fields, column: str) -> Text:
    return Text(_text(fields, column))


def _alpaca(fields: Fields, has_output: bool) -> Pair:
    if fields.get("history"):
        raise BadRowError('"history" would be lost in an Alpaca row. Write the conversation as "messages"')
    parts = [_text(fields, name) for name in ("system", "instruction", "input") if fields.get(name) is not None]
    _text(fields, "instruction")
    return Pair("\n".join(part for part in parts if part).strip(), _text(fields, "output") if has_output else None)


def _chat(fields: Fields) -> Chat:
    messages = fields.get("messages")
    if not messages or not isinstance(messages, list) or not all(isinstance(turn, dict) for turn in messages):
        raise BadRowError('"messages" must be a list of objects with a "role" and a "content"')
    return Chat([turn | {"role": _text(turn, "role"), "content": _text(turn, "content")} for turn in messages])


def _tokens(fields: Fields, has_labels: bool) -> Tokens:
    def integers(column: str) -> list[int]:
        values = fields.get(column)
        if not values or not isinstance(values, list) or any(type(value) is not int for value in values):
            raise BadRowError(f"{column!r} must be a list of one or more whole numbers")
        return values

    ids = integers("input_ids")
    mask = integers("attention_mask") if fields.get("attention_mask") is not None else None
    if mask and (len(mask) != len(ids) or not any(mask)):
        raise BadRowError('"attention_mask" must be as long as "input_ids", and not all zero')
    return Tokens(ids, integers("labels") if has_labels else None, mask)
