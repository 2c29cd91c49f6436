"""Recognising where a record has images, and putting each into the turn that it belongs to."""

import base64
import binascii
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Chat, Example, Preference, RowSchema
from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name, is_blank, plain_name, structured
from ds_toolkit.data.images import SUFFIXES, stored
from ds_toolkit.data.names import ANSWERED, ANY_SIDE, CAPTIONS, IMAGES, PROMPTS, REPLIES
from ds_toolkit.data.schemas.chats import IMAGE, IMAGE_FILES, IMAGE_PARTS, holds_turns
from ds_toolkit.errors import ToolkitError
from ds_toolkit.utils.files import expanded

# Where the next image of a record's column goes.
_NEXT = "<image>"
# Stand in a record's text, while its shape is read: for the image of a part, by its number, and for no question.
_PART, _NO_QUESTION = "\ue003{}\ue003", "\ue004"
_MARKS = re.compile(f"{_NEXT}|{_PART.format('([0-9]+)')}")
_PART_KEYS = ("image", "path", "url", "image_url", "value")
_ADDRESS = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_QUESTIONS = {*PROMPTS, *(source for source, _ in ANSWERED), "input_ids"} - {"text"}


class ImagesFoundError(ToolkitError):
    """A row has an image, in a run that has so far been set up for text."""


def has_images(fields: Fields) -> bool:
    """Whether a record has an image part, or a column of images whose value looks like one."""
    columns, parts = {plain_name(str(name)): value for name, value in fields.items()}, list[Any]()
    _with_marks(columns, parts)
    return bool(parts) or any(map(_looks_like_image, _listed(columns)))


def _looks_like_image(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, bytes | dict)
    return value.strip().lower().endswith(SUFFIXES) or value.startswith("data:image/") or bool(_ADDRESS.match(value))


def watching_for_images(recognise: Callable[[Fields], RowSchema], fields: Fields) -> RowSchema:
    """The shape of text rows, which raises `ImagesFoundError` at the first that has an image."""

    def require_text(fields: Fields) -> Fields:
        if has_images(fields):
            raise ImagesFoundError("A row has an image.")
        return fields

    shape = recognise(require_text(fields))
    return replace(shape, build=lambda fields: shape.build(require_text(fields)))


def with_images(recognise: Callable[[Fields], RowSchema], fields: Fields, settings: Settings) -> RowSchema:
    """The shape of rows that may have images. `recognise` sees them with text in the images' places."""
    columns, target = by_plain_name(fields), plain_name(settings.target_column or "")
    read = [name for name in IMAGES if name in columns and any(_listed({name: columns[name]}))]
    has_question = settings.source_column or columns.keys() & _QUESTIONS
    is_captioned = read and not (has_question or any(holds_turns(columns.get(side)) for side in ANY_SIDE))
    caption = next((name for name in (target, *REPLIES, *CAPTIONS) if name in columns), None)

    def as_text(columns: Fields, parts: list[Any]) -> Fields:
        if not is_captioned:
            return _with_marks(columns, parts)
        others = {name: value for name, value in columns.items() if name not in ("text", *REPLIES)}
        return others | {"question": _NO_QUESTION} | ({target or "answer": columns.get(caption)} if caption else {})

    shape = recognise(as_text(columns, []))
    description = (
        f"{', '.join(read)} -> {caption}" if is_captioned and caption else ", ".join([*read, shape.description])
    )
    named = (*shape.columns, *read, caption if is_captioned else None)

    def in_folder(folder: Path) -> RowSchema:
        folder = expanded(settings.image_folder).absolute() if settings.image_folder else folder

        def build(columns: Fields) -> Example:
            parts: list[Any] = []
            example, listed = shape.build(as_text(columns, parts)), [*_listed(columns)]
            return _placed(example, *([_path(each, folder) for each in found if each] for found in (listed, parts)))

        return replace(
            shape, description=description, build=build, columns=named, folder=str(folder), in_folder=in_folder
        )

    return in_folder(Path.cwd())


def _listed(columns: Fields) -> Iterator[Any]:
    """The images of a record's columns. A corpus of text may have file names too."""
    for name in IMAGES:
        values = structured(columns.get(name))
        for value in filterfalse(is_blank, values if isinstance(values, list) else [values]):
            if name.startswith("image") or str(value).strip().lower().endswith(SUFFIXES):
                yield value


def _with_marks(columns: Fields, parts: list[Any]) -> Fields:
    """The record with a mark in place of each image part. `parts` gains what each names, or None for the next."""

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


def _path(value: Any, folder: Path) -> str:
    """The file of an image that is given as a path, as bytes, as a `data:` address, or as `datasets` stores it."""
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except (binascii.Error, ValueError):
            raise BadRowError("an image's data: address is not in Base64. Write it again") from None
    if isinstance(value, bytes):
        return stored(value)
    if not isinstance(value, str) or "\0" in value:
        raise BadRowError(f"an image is {str(value)[:40]!r}. Give its path, or its bytes in Parquet")
    if _ADDRESS.match(value := value.removeprefix("file://")):
        raise BadRowError(
            f"the image {value[:80]} is an address, and nothing is downloaded. Save it, and give its path"
        )
    # A table may pad its cells, and macOS stores an accent apart from its letter.
    spellings = (value, *(unicodedata.normalize(form, value.strip()) for form in ("NFC", "NFD")))
    return str(next((folder / each for each in spellings if os.path.exists(folder / each)), folder / value.strip()))


def _placed(example: Example, listed: list[str], parts: list[str]) -> Example:
    """The example with each image in its turn. Where nothing marks them, they go before the first question."""
    if isinstance(example, Preference):
        chosen, rejected = (_placed(each, listed, parts) for each in (example.chosen, example.rejected))
        return replace(example, chosen=chosen, rejected=rejected)
    if not isinstance(example, Chat):
        if listed or parts:
            raise BadRowError("it has an image, which only a chat can hold. Give a question and an answer as text")
        return example
    texts, numbers = [each["content"].replace(_NO_QUESTION, "") for each in example.messages], count()
    if any(IMAGE in text for text in texts):
        raise BadRowError(f"it holds the character U+{ord(IMAGE):X}, which marks an image here. Remove that")
    marks, roles = sum(text.count(_NEXT) for text in texts), [each["role"] for each in example.messages]
    if not (marks or parts) and "user" in roles:
        texts[roles.index("user")], marks = _NEXT * len(listed) + texts[roles.index("user")], len(listed)
    if marks != len(listed):
        raise BadRowError(f"its images are {len(listed)}, and its places for one are {marks}. Give each an {_NEXT}")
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
