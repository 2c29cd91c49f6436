"""Reads JSON Lines, JSON arrays and pandas' JSON exports. A file's content decides its format, not its suffix."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TextIO

from ds_toolkit.data.fields import MOST_CHARACTERS, TOO_DEEP, TOO_LONG, BadRowError, is_too_deep, plain_name
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.names import CHATS, KNOWN, TAGS, WORDS
from ds_toolkit.data.records import Record
from ds_toolkit.errors import UserError, shortened

# The size limit for a file that is one JSON object, which cannot be streamed and is read whole.
_MAX_OBJECT_LENGTH = 2**27
_CHUNK = 2**20
# Matches what may stand between two values: whitespace, commas, comments and code fences.
_FILLER = re.compile(r"(?:[\s,\ufeff]++|(?://|#|```)[^\n]*+)*+")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a dict from a JSON object's members, and refuse a key that occurs twice."""
    members = dict(pairs)
    if len(members) < len(pairs):
        twice = min(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise BadRowError(f"it has {shortened(repr(twice))} twice. Keep one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _problem(error: Exception, indent: int = 0) -> str:
    """Describe an error of the JSON decoder for the user.

    `indent` is the number of characters on the line before the text that the decoder was given. It is added to the
    column number of a syntax error.
    """
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')}, column {indent + error.colno}). Correct it"
    # The decoder's only other ValueError comes from `int`.
    if isinstance(error, ValueError):
        return f"it has a number of more than {sys.get_int_max_str_digits():,} digits. Put it in quotes"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def as_record(value: Any, place: str) -> Record:
    """Turn a parsed JSON value into a `Record`, one raw row. A bare string becomes a row with a "text" column."""
    if isinstance(value, str):
        return Record(place, {"text": value})
    if not isinstance(value, dict):
        return Record(place, {}, 'a row must be an object with named fields, such as {"text": "..."}')
    return Record(place, {}, TOO_DEEP) if is_too_deep(value) else Record(place, value)


def numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return (as_record(row, f"row {number}") for number, row in enumerate(rows, 1))


def read_json(file: TextFile) -> Iterator[Record]:
    if _is_json_lines(file):
        yield from (_parse_line(number, line) for number, line in _filled_lines(file))
    else:
        with file.opened() as text:
            yield from _Stream(text, str(file.path)).records()


def _is_json_lines(file: TextFile) -> bool:
    """Return whether a file is JSON Lines, judging by its first lines.

    The caller parses JSON Lines line by line, so that a bad line loses only one row. A file whose first line ends in an
    opening bracket is indented JSON, and gives False.
    """
    with file.opened() as text:
        start = text.read(_CHUNK)
    if _FILLER.sub("", start, count=1).startswith("["):
        return False
    if not file.reading.skips_bad_rows and next(_filled_lines(file), (0, ""))[1] is None:
        # The first line is too long for a row, but it may be a whole table written as one JSON value on one line.
        return False
    head = list(islice(_filled_lines(file), 3))
    if len(head) < 2 or (head[0][1] or "").rstrip().endswith(("[", "{")):
        return False
    return any(
        line and line.lstrip().startswith("{") and not _parse_line(number, line).problem for number, line in head
    )


def _filled_lines(file: TextFile) -> Iterator[tuple[int, str | None]]:
    lines = enumerate(file.lines(), 1)
    return ((number, line) for number, line in lines if line is None or not _FILLER.fullmatch(line))


def _parse_line(number: int, line: str | None) -> Record:
    place = f"line {number}"
    try:
        return Record(place, {}, TOO_LONG) if line is None else as_record(_DECODER.decode(line.rstrip(", \t\n")), place)
    except (BadRowError, ValueError, RecursionError) as error:
        return Record(place, {}, _problem(error))


class _Stream:
    """Parses consecutive JSON values regardless of line breaks, with one value in memory at a time."""

    def __init__(self, text: TextIO, path: str) -> None:
        self.text, self.path = text, path
        self.buffer, self.position, self.line = "", 0, 1
        # How many characters of the buffer's first line have been dropped from the buffer, for column numbers in
        # errors.
        self.indent = 0

    def records(self) -> Iterator[Record]:
        is_first = True
        while start := self._peek():
            place = f"line {self.line}"
            if start == "[":
                yield from self._array()
            else:
                value = self._value(_MAX_OBJECT_LENGTH if is_first else MOST_CHARACTERS)
                rows = _exported_rows(value, self.path) if is_first and not self._peek() else None
                yield from [as_record(value, place)] if rows is None else numbered(rows)
            is_first = False

    def _array(self) -> Iterator[Record]:
        self._advance(self.position + 1)
        number = 0
        while (start := self._peek()) != "]":
            if not start:
                raise UserError(f"{self.path} ends before its array does. It may have been cut short; export it again.")
            number += 1
            place = f"row {number} at line {self.line}"
            yield as_record(self._value(MOST_CHARACTERS), place)
        self._advance(self.position + 1)

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.position, to)
        self.position = to

    def _read_more(self, limit: int) -> bool:
        """Read more of the file into the buffer, and return whether there was any more.

        Each read roughly doubles the unparsed text in the buffer. Small reads would be slow, because the parser
        restarts an incomplete JSON value after every read. The reads get smaller as the unparsed text nears `limit`
        characters.
        """
        held = len(self.buffer) - self.position
        chunk = self.text.read(max(_CHUNK, min(held, limit - held)))
        line_start = self.buffer.rfind("\n", 0, self.position) + 1
        self.indent = self.position - line_start + (0 if line_start else self.indent)
        self.buffer, self.position = self.buffer[self.position :] + chunk, 0
        return bool(chunk)

    def _peek(self) -> str:
        """Skip to the next value and return its first character, or an empty string at the end of the file."""
        has_more = True
        # The buffer may end inside a comment, or inside the `//` or the code fence that starts one.
        while (end := _FILLER.match(self.buffer, self.position).end()) > len(self.buffer) - 3 and has_more:  # type: ignore[union-attr]
            self._advance(max(self.position, self.buffer.rfind("\n", self.position, end) + 1))
            if end - self.position > MOST_CHARACTERS:
                raise self._refusal(self.line, f"it has more than {MOST_CHARACTERS:,} characters and no row. Remove it")
            has_more = self._read_more(MOST_CHARACTERS)
        self._advance(end)
        return self.buffer[end : end + 1]

    def _value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                may_be_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                line = self.line + self.buffer.count("\n", self.position, error.pos)
                if may_be_cut_off and len(self.buffer) - self.position > limit:
                    raise self._refusal(self.line, self._too_long(limit)) from None
                problem = _problem(error, self.indent if error.lineno == 1 else 0)
                if not (may_be_cut_off and self._read_more(limit)):
                    raise self._refusal(line, problem) from None
            except (BadRowError, ValueError, RecursionError) as error:
                raise self._refusal(self.line, _problem(error)) from None
            else:
                # `_read_more` moves the value to the start of the buffer, so keep its size rather than its end.
                if (size := end - self.position) > limit:
                    raise self._refusal(self.line, self._too_long(limit))
                # A number that the buffer cuts off still parses, also when the cut is within "e+". So read on and
                # retry.
                if not (end > len(self.buffer) - 3 and isinstance(value, int | float) and self._read_more(limit)):
                    self._advance(self.position + size)
                    return value

    def _too_long(self, limit: int) -> str:
        if limit == MOST_CHARACTERS:
            return TOO_LONG
        return f"one object has more than {limit:,} characters. Export an array or JSON Lines instead"

    def _refusal(self, line: int, problem: object) -> UserError:
        return UserError(f"{self.path}, line {line}: {problem}.")


def _exported_rows(value: Any, path: str) -> Iterable[Any] | None:
    """Return the rows of a file that is one JSON object, or None if that object is itself a single row.

    The object may have any of the layouts that pandas exports, or hold a list of rows under one key.
    """
    if not isinstance(value, dict) or not value or _is_row(value):
        return None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = [str(name) for name in value["columns"]]
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"{path}: two columns are named {shortened(repr(repeated[0]))}. Rename one.")
        return (
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else None
            for row in value["data"]
        )
    members = list(value.values())
    if all(isinstance(member, dict) for member in members):
        by_column = any(map(_is_column_name, value)) or not any(map(_is_column_name, chain.from_iterable(members)))
        if all(key.isdigit() for key in value) or not by_column:
            return members
        keys = dict.fromkeys(key for member in members for key in member)
        return ({name: column.get(key) for name, column in value.items()} for key in keys)
    listed = [name for name, member in value.items() if isinstance(member, list) and dict in map(type, member)]
    if listed and not any(map(_is_column_name, listed)):
        if len(listed) > 1:
            raise UserError(f"{path} holds rows under {' and under '.join(map(repr, listed))}. Give each a file.")
        return list(value[listed[0]])
    if all(isinstance(member, list) for member in members):
        if len(set(map(len, members))) > 1:
            raise UserError(f"The columns of {path} have different lengths. Give each a value for every row.")
        return (dict(zip(value, row, strict=True)) for row in zip(*members, strict=True))
    return None


def _is_column_name(name: str) -> bool:
    return plain_name(name) in KNOWN


def _is_row(value: dict[str, Any]) -> bool:
    """Return whether a JSON object is a single row, rather than a whole table that maps column names to columns.

    A row and a table look alike if every value is a list or an object, so the types inside well-known columns decide.
    For example, `{"input_ids": [1, 2]}` is a row, and `{"input_ids": [[1, 2], [3]]}` is a table.
    """
    kinds = {**dict.fromkeys((*CHATS, "prompt", "chosen_messages"), dict), "input_ids": int, "translation": str}
    for name, member in value.items():
        items = member.values() if isinstance(member, dict) else member if isinstance(member, list) else ()
        if isinstance(next(iter(items), None), kinds.get(plain_name(name), ())):
            return True
    # In a table, each member of these columns would be a whole sentence.
    words = (member for name, member in value.items() if plain_name(name) in WORDS and isinstance(member, list))
    has_tags = not {*TAGS}.isdisjoint(map(plain_name, value)) or len(value) == 1
    return has_tags and any(all(isinstance(word, str) and " " not in word for word in member) for member in words)
