"""Finds the images in a row of a data file, and attaches each image to the chat turn that it belongs to."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Example, Preference, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured
from ds_toolkit.data.images import SUFFIXES
from ds_toolkit.data.media import URL, path_of
from ds_toolkit.data.names import ANY_SIDE, CAPTIONS, IMAGES, PROMPTS, REPLIES, SOURCE_TARGET_PAIRS
from ds_toolkit.data.schemas.chats import IMAGE, IMAGE_FILES, IMAGE_PARTS, holds_turns
from ds_toolkit.errors import ToolkitError
from ds_toolkit.utils.files import expanded
from ds_toolkit.utils.words import counted

# In a turn's text, marks the position of the next image from the record's image columns.
_NEXT = "<image>"
# Temporary markers in a record's text while the text schema reads it. `_PART` replaces an image content part, and holds
# its index. `_NO_QUESTION` is the question of a row that has only an image and a caption.
_PART, _NO_QUESTION = "\ue003{}\ue003", "\ue004"
_MARKS = re.compile(f"{_NEXT}|{_PART.format('([0-9]+)')}")
_PART_KEYS = ("image", "path", "url", "image_url", "value")

_QUESTIONS = {*PROMPTS, *(source for source, _ in SOURCE_TARGET_PAIRS), "input_ids"} - {"text"}


class ImagesFoundError(ToolkitError):
    """Raised when a row has an image, but the run is for text only. The run is then set up again for images."""


def has_images(fields: Fields) -> bool:
    """Return whether a row has an image, either in a chat turn's content or in an image column."""
    columns, parts = {plain_name(str(name)): value for name, value in fields.items()}, list[Any]()
    _with_marks(columns, parts)
    return bool(parts) or any(map(_looks_like_image, _column_images(columns)))


def _looks_like_image(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, bytes | dict)
    return value.strip().lower().endswith(SUFFIXES) or value.startswith("data:image/") or bool(URL.match(value))


def text_only_schema(recognise: Callable[[Fields], RowSchema], fields: Fields) -> RowSchema:
    """Return a schema for text-only rows, which raises `ImagesFoundError` at the first row that has an image."""

    def require_text(fields: Fields) -> Fields:
        if has_images(fields):
            raise ImagesFoundError("A row has an image.")
        return fields

    schema = recognise(require_text(fields))
    return replace(schema, build=lambda fields: schema.build(require_text(fields)))


def with_images(recognise: Callable[[Fields], RowSchema], fields: Fields, settings: Settings) -> RowSchema:
    """Return a `RowSchema` that reads both the text and the images of each row.

    `fields` is a typical row of the file. `recognise` is a function that returns the schema for a text-only row. It is
    called on a copy of `fields` in which the images inside chat turns are replaced by text markers.
    """
    columns, target = by_plain_name(fields), plain_name(settings.target_column or "")
    read = [name for name in IMAGES if name in columns and any(_column_images({name: columns[name]}))]
    has_question = settings.source_column or columns.keys() & _QUESTIONS
    is_captioned = read and not (has_question or any(holds_turns(columns.get(side)) for side in ANY_SIDE))
    caption = next((name for name in (target, *REPLIES, *CAPTIONS) if name in columns), None)

    def as_text(columns: Fields, parts: list[Any]) -> Fields:
        if not is_captioned:
            return _with_marks(columns, parts)
        others = {name: value for name, value in columns.items() if name not in ("text", *REPLIES)}
        return others | {"question": _NO_QUESTION} | ({target or "answer": columns.get(caption)} if caption else {})

    schema = recognise(as_text(columns, []))
    description = (
        f"{', '.join(read)} -> {caption}" if is_captioned and caption else ", ".join([*read, schema.description])
    )
    named = (*schema.columns, *read, caption if is_captioned else None)

    def in_folder(folder: Path) -> RowSchema:
        folder = expanded(settings.image_folder).absolute() if settings.image_folder else folder

        def build(columns: Fields) -> Example:
            parts: list[Any] = []
            example, listed = schema.build(as_text(columns, parts)), [*_column_images(columns)]
            return _attach_images(
                example, *([path_of(image, folder, "image") for image in found if image] for found in (listed, parts))
            )

        return replace(
            schema, description=description, build=build, columns=named, folder=str(folder), in_folder=in_folder
        )

    return in_folder(Path.cwd())


def _column_images(columns: Fields) -> Iterator[Any]:
    """Yield the images in a row's image columns.

    A "file_name" or "file_names" column counts only if its value has an image suffix, because a text corpus may have
    such a column too.
    """
    for name in IMAGES:
        values = structured(columns.get(name))
        for value in filterfalse(is_blank, values if isinstance(values, list) else [values]):
            if name.startswith("image") or str(value).strip().lower().endswith(SUFFIXES):
                yield value


def _with_marks(columns: Fields, parts: list[Any]) -> Fields:
    """Return a copy of a row in which each image inside a chat turn is replaced by a text marker.

    Each replaced image's path or data is appended to the list `parts`. A turn may also hold a bare `{"type": "image"}`,
    which refers to the next image in the row's image column. In that case, None is appended.
    """

    def marked(part: Any) -> Any:
        if not isinstance(part, dict) or part.get("type", "image" if "image" in part else None) not in IMAGE_PARTS:
            return part
        parts.append(next((part[key] for key in _PART_KEYS if not is_blank(part.get(key))), None))
        return {"type": "text", "text": _PART.format(sum(map(bool, parts)) - 1) if parts[-1] else _NEXT}

    def in_turn(turn: Any) -> Any:
        listed = [key for key in ("content", "value") if isinstance(turn, dict) and isinstance(turn.get(key), list)]
        return turn | {key: [*map(marked, turn[key])] for key in listed} if listed else turn

    def in_column(value: Any) -> Any:
        if not holds_turns(turns := structured(value)):
            return value
        return [*map(in_turn, turns)] if isinstance(turns, list) else in_turn(turns)

    return {name: in_column(value) for name, value in columns.items()}


def _attach_images(example: Example, listed: list[str], parts: list[str]) -> Example:
    """Return a chat example in which each turn lists its image files. Markers in a turn's text show where images go.

    `listed` holds the files from the row's image columns. `parts` holds the files that the turns themselves named. If
    no turn has a marker, the images go at the start of the first user turn.
    """
    if isinstance(example, Preference):
        chosen, rejected = (_attach_images(side, listed, parts) for side in (example.chosen, example.rejected))
        return replace(example, chosen=chosen, rejected=rejected)
    if not isinstance(example, Chat):
        if listed or parts:
            raise BadRowError("it has an image, which only a chat can hold. Give a question and an answer as text")
        return example
    texts, numbers = [message["content"].replace(_NO_QUESTION, "") for message in example.messages], count()
    if any(IMAGE in text for text in texts):
        raise BadRowError(f"it holds the character U+{ord(IMAGE):X}, which marks an image here. Remove that")
    marks, roles = sum(text.count(_NEXT) for text in texts), [message["role"] for message in example.messages]
    if not (marks or parts) and "user" in roles:
        texts[roles.index("user")], marks = _NEXT * len(listed) + texts[roles.index("user")], len(listed)
    if marks != len(listed):
        raise BadRowError(
            f"it has {counted(len(listed), 'image')}, but its text has {counted(marks, 'image marker')}. Write one "
            f"{_NEXT} for each image"
        )
    turns = []
    for turn, text in zip(example.messages, texts, strict=True):
        found = [mark[1] for mark in _MARKS.finditer(text)]
        if any(number and int(number) >= len(parts) for number in found):
            raise BadRowError("it holds the character U+E003, which marks an image here. Remove that")
        files = [parts[int(number)] if number else listed[next(numbers)] for number in found]
        if files and turn["role"] == "assistant":
            raise BadRowError("an answer has an image, and a model writes only text. Move it to a question")
        turns.append(turn | {"content": _MARKS.sub(IMAGE, text)} | ({IMAGE_FILES: files} if files else {}))
    return replace(example, messages=turns)
