"""JSON Lines, arrays and dataframes' exports, whichever the content is: they all go by the same names."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Any, TextIO

from ds_toolkit.data.fields import MOST_CHARACTERS, TOO_DEEP, TOO_LONG, BadRowError, is_too_deep, plain_name
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.names import CHATS, KNOWN
from ds_toolkit.data.records import Record
from ds_toolkit.errors import UserError, shortened

# An export that is one object cannot be streamed.
_MOST_IN_ONE_OBJECT = 2**27
_CHUNK = 2**20
# Between values: spaces, commas, comments and code fences.
_FILLER = re.compile(r"(?:[\s,\ufeff]++|(?://|#|```)[^\n]*+)*+")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, following in pairwise(keys) if key == following)
        raise BadRowError(f"it has {shortened(repr(twice))} twice. Keep one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _invalid(error: json.JSONDecodeError, indent: int = 0) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')}, column {indent + error.colno}). Correct it"


def _problem(error: Exception) -> str:
    """What is wrong with valid JSON that the decoder gave up on. Its only plain ValueError is that of `int`."""
    if isinstance(error, ValueError):
        return f"it has a number of more than {sys.get_int_max_str_digits():,} digits. Put it in quotes"
    return TOO_DEEP if isinstance(error, RecursionError) else str(error)


def as_record(value: Any, place: str) -> Record:
    if isinstance(value, str):
        return Record(place, {"text": value})
    if not isinstance(value, dict):
        return Record(place, {}, 'a row must be an object with named fields, such as {"text": "..."}')
    return Record(place, {}, TOO_DEEP) if is_too_deep(value) else Record(place, value)


def numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return (as_record(row, f"row {number}") for number, row in enumerate(rows, 1))


def read_json(file: TextFile) -> Iterator[Record]:
    if _has_a_row_a_line(file):
        yield from (_parse_line(number, line) for number, line in _filled_lines(file))
        return
    with file.opened() as text:
        yield from _Stream(text, str(file.path)).records()


def _has_a_row_a_line(file: TextFile) -> bool:
    """Whether each line is a row, so that a broken line costs no other.

    The first line of an indented object ends in a bracket.
    """
    with file.opened() as text:
        start = text.read(_CHUNK)
    if _FILLER.sub("", start, count=1).startswith("["):
        return False
    if not file.reading.skips_bad_rows and next(_filled_lines(file), (0, ""))[1] is None:
        # It may be a whole export on one line.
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
    except json.JSONDecodeError as error:
        return Record(place, {}, _invalid(error))
    except (BadRowError, ValueError, RecursionError) as error:
        return Record(place, {}, _problem(error))


class _Stream:
    """Values one after another, however they are laid out in lines, with one of them in memory at a time."""

    def __init__(self, text: TextIO, path: str) -> None:
        self.text, self.path = text, path
        self.buffer, self.at, self.line = "", 0, 1
        # The characters of the buffer's first line that came before the buffer.
        self.indent = 0

    def records(self) -> Iterator[Record]:
        is_first = True
        while start := self._peek():
            place = f"line {self.line}"
            if start == "[":
                yield from self._array()
            else:
                value = self._value(_MOST_IN_ONE_OBJECT if is_first else MOST_CHARACTERS)
                rows = _exported_rows(value, self.path) if is_first and not self._peek() else None
                yield from [as_record(value, place)] if rows is None else numbered(rows)
            is_first = False

    def _array(self) -> Iterator[Record]:
        self._advance(self.at + 1)
        number = 0
        while (start := self._peek()) != "]":
            if not start:
                raise UserError(f"{self.path} ends before its array does. It may have been cut short; export it again.")
            number += 1
            place = f"row {number} at line {self.line}"
            yield as_record(self._value(MOST_CHARACTERS), place)
        self._advance(self.at + 1)

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _more(self, limit: int) -> bool:
        """Read on. A value is parsed anew each time, so what is held doubles, until it is just past the limit."""
        held = len(self.buffer) - self.at
        chunk = self.text.read(max(_CHUNK, min(held, limit - held)))
        line_start = self.buffer.rfind("\n", 0, self.at) + 1
        self.indent = self.at - line_start + (0 if line_start else self.indent)
        self.buffer, self.at = self.buffer[self.at :] + chunk, 0
        return bool(chunk)

    def _peek(self) -> str:
        """The next value's first character, or nothing at the end."""
        goes_on = True
        # The buffer may end inside a comment, or inside the mark that starts one.
        while (end := _FILLER.match(self.buffer, self.at).end()) > len(self.buffer) - 3 and goes_on:  # type: ignore[union-attr]
            self._advance(max(self.at, self.buffer.rfind("\n", self.at, end) + 1))
            if end - self.at > MOST_CHARACTERS:
                raise self._refusal(self.line, f"it has more than {MOST_CHARACTERS:,} characters and no row. Remove it")
            goes_on = self._more(MOST_CHARACTERS)
        self._advance(end)
        return self.buffer[end : end + 1]

    def _value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                line = self.line + self.buffer.count("\n", self.at, error.pos)
                if may_go_on and len(self.buffer) - self.at > limit:
                    raise self._refusal(self.line, self._too_long(limit)) from None
                problem = _invalid(error, self.indent if error.lineno == 1 else 0)
                if not (may_go_on and self._more(limit)):
                    raise self._refusal(line, problem) from None
            except (BadRowError, ValueError, RecursionError) as error:
                raise self._refusal(self.line, _problem(error)) from None
            else:
                if (size := end - self.at) > limit:
                    raise self._refusal(self.line, self._too_long(limit))
                # The start of a number is a number too, also before an "e+".
                if not (end > len(self.buffer) - 3 and isinstance(value, int | float) and self._more(limit)):
                    self._advance(self.at + size)
                    return value

    def _too_long(self, limit: int) -> str:
        export = f"one object has more than {limit:,} characters. Export an array or JSON Lines instead"
        return TOO_LONG if limit == MOST_CHARACTERS else export

    def _refusal(self, line: int, problem: object) -> UserError:
        return UserError(f"{self.path}, line {line}: {problem}.")


def _exported_rows(value: Any, path: str) -> Iterable[Any] | None:
    """The rows of a file that is one object, in any of pandas' layouts or under one key. None if it is one row."""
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
    """Whether an object is one row.

    A row that is lists or objects through and through looks like a table by its columns.
    """
    kinds = {**dict.fromkeys((*CHATS, "prompt", "chosen_messages"), dict), "input_ids": int, "translation": str}
    for name, member in value.items():
        items = member.values() if isinstance(member, dict) else member if isinstance(member, list) else ()
        if isinstance(next(iter(items), None), kinds.get(plain_name(name), ())):
            return True
    return False
