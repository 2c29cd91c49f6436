"""Recognises the columns of data for token classification: words with tags, or a text with spans of characters."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from ds_toolkit.config.groups import DataSettings
from ds_toolkit.data.class_names import ClassName
from ds_toolkit.data.examples import Labelled, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured
from ds_toolkit.data.names import SINGLES, SPANS, TAGS, WORDS
from ds_toolkit.data.records import columns_of, require_column
from ds_toolkit.data.schemas.labelled import raw_text
from ds_toolkit.data.tags import Entity
from ds_toolkit.errors import UserError
from ds_toolkit.utils.words import counted

# The keys of a span, as spaCy, Prodigy, doccano, Label Studio and transformers write them.
_STARTS, _ENDS = ("start", "start_offset"), ("end", "end_offset")
_TYPES, _SPELLINGS = ("label", "labels", "type", "entity_group", "entity", "tag"), ("text", "value")
# A range of characters.
Span = tuple[int, int]


@dataclass(frozen=True)
class Tagged(Labelled):
    """One text, with either `words` and their `tags`, or `entities`. A test row may have no tags and no entities."""

    words: tuple[Span, ...] | None = None
    tags: tuple[str, ...] | None = None
    entities: tuple[Entity, ...] | None = None


@dataclass(frozen=True)
class TagColumns:
    text: str
    target: str | None
    # Whether `text` holds words and `target` their tags. Otherwise they hold a text and its spans.
    has_words: bool

    def schema(self, is_test: bool, tag_names: Sequence[str]) -> RowSchema:
        def build(fields: Fields) -> Tagged:
            cell = fields.get(self.target) if self.target else None
            if not self.has_words:
                text = raw_text(fields.get(self.text), self.text)
                return Tagged(
                    (text,), entities=None if is_test and is_blank(cell) else _entities(cell, text, str(self.target))
                )
            words = _members(fields.get(self.text))
            if not all(isinstance(word, str | int | float) for word in words):
                raise BadRowError(f"{self.text!r} must be a list of words. Correct it")
            text = raw_text(" ".join(words := [*map(str, words)]), self.text)
            starts = accumulate((len(word) + 1 for word in words), initial=0)
            spans = tuple((start, end - 1) for start, end in pairwise(starts))
            tags = _members(cell)
            if is_test and not tags:
                return Tagged((text,), words=spans)
            if len(tags) != len(words):
                raise BadRowError(
                    f"it has {counted(len(words), 'word')} and {counted(len(tags), 'tag')}. Give each word one tag"
                )
            return Tagged((text,), words=spans, tags=tuple(_tag(tag, tag_names) for tag in tags))

        return RowSchema(self.text + (f" -> {self.target}" if self.target else ""), build, (self.text, self.target))


def _members(cell: Any) -> list[Any]:
    """Return a cell's words or tags, which are a list, or a text with spaces between them."""
    parsed = structured(cell)
    return list(parsed) if isinstance(parsed, list | tuple) else [] if is_blank(cell) else str(cell).split()


def _tag(value: Any, names: Sequence[str]) -> str:
    if isinstance(value, ClassName):
        return value
    if is_blank(value) or not isinstance(value, str | int):
        raise BadRowError(f"one of its tags is {str(value)[:40]!r}. Give a name, such as O or B-PER")
    if not (tag := str(value).strip()).lstrip("-").isdecimal():
        return tag
    if not names:
        raise BadRowError(
            f"it has the tag {tag[:9]}, and the file does not say what that number means. List the "
            "names in order with --tag_names"
        )
    if len(tag) > 9 or not tag.isdecimal() or int(tag) >= len(names):
        raise BadRowError(f"it has the tag {tag[:9]}, and --tag_names lists {len(names)} names. Correct one of them")
    return names[int(tag)]


def _span(value: Any) -> tuple[Entity, Any] | None:
    """Return the entity that a dict or a triple describes, and its text if that is given. Return None if it is none."""
    if isinstance(value, dict):
        value = [
            next((value[key] for key in keys if key in value), None) for keys in (_STARTS, _ENDS, _TYPES, _SPELLINGS)
        ]
    match value:
        case [int(start), int(end), str(kind) | [str(kind)], *rest] if kind.strip():
            return Entity(start, end, kind.strip()), next(iter(rest), None)
    return None


def _entities(cell: Any, text: str, column: str) -> tuple[Entity, ...]:
    """Return a text's entities in order, without the spaces at their ends. An empty cell has no entities."""
    values, entities = structured(cell), set()
    for value in values if isinstance(values, list | tuple) else [] if is_blank(cell) else [values]:
        if not (found := _span(value)):
            raise BadRowError(f"{column!r} has {str(value)[:60]}. Give each entity a start, an end and a label")
        (start, end, kind), spelling = found
        if not (0 <= start < end <= len(text) and (own := text[start:end]).strip()):
            raise BadRowError(f"the span {start} to {end} covers no word of its {len(text):,} characters. Correct it")
        if isinstance(spelling, str) and spelling.strip() != own.strip():
            raise BadRowError(
                f"the span {start} to {end} is {own[:40]!r}, and not {spelling[:40]!r}. Count characters from 0, and "
                "end after the last one"
            )
        entities.add(Entity(end - len(own.lstrip()), start + len(own.rstrip()), kind))
    for first, second in pairwise(ordered := sorted(entities)):
        if second.start < first.end:
            both = " and ".join(repr(text[one.start : one.end][:40]) for one in (first, second))
            raise BadRowError(f"the entities {both} overlap, and a word can have one tag. Keep one of them")
    return tuple(ordered)


def recognised_columns(columns: Fields, settings: DataSettings) -> TagColumns | None:
    """Return the columns of words and tags, or of a text and spans, among these normalised columns, or else None."""
    named_text, named_target = next(iter(settings.text_columns or ()), settings.source_column), settings.target_column

    def present(named: str | None, usual: tuple[str, ...]) -> list[str]:
        return [name for name in ([plain_name(named)] if named else usual) if name in columns]

    lists = {name: parsed for name, value in columns.items() if isinstance(parsed := structured(value), list | tuple)}
    texts = [name for name in present(named_text, SINGLES) if name not in lists]
    for target in present(named_target, SPANS):
        if texts and target in lists and all(map(_span, lists[target])) and (lists[target] or target in SPANS[:2]):
            return TagColumns(texts[0], target, has_words=False)
    for words in present(named_text, WORDS):
        for target in present(named_target, TAGS):
            is_plain = (words in lists and target in lists) or (words in WORDS and len(_members(columns[target])) > 1)
            if is_plain and all(isinstance(word, str) for word in _members(columns[words])[:1]):
                return TagColumns(words, target, has_words=True)
    return None


def tag_columns(fields: Fields, settings: DataSettings, source: str, is_test: bool) -> TagColumns:
    """Find a file's columns for token classification, from the flags or else from well-known names."""
    columns, found = by_plain_name(fields), columns_of(source, fields)
    if recognised := recognised_columns(columns, settings):
        return recognised
    named = next(iter(settings.text_columns or ()), settings.source_column)
    text = plain_name(named or next((name for name in (*WORDS, *SINGLES) if name in columns), ""))
    target = plain_name(
        settings.target_column or next((name for name in (*TAGS[:1], *SPANS[:2]) if name in columns), "")
    )
    if not text or not (is_test or target):
        raise UserError(
            f"{found}, and token classification needs words and their tags, or a text and its entities. Name them "
            "with --source_column and --target_column."
        )
    require_column(text, "--source_column", columns, found)
    if not is_test:
        require_column(target, "--target_column", columns, found)
    has_tags = target in columns and target not in SPANS[:2] and not is_blank(columns[target])
    has_words = has_tags or text in WORDS or isinstance(columns[text], list)
    return TagColumns(text, target if target in columns else None, has_words)
