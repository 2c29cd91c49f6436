"""JSON Lines, arrays and dataframes' exports, whichever the content is: they all go by the same names."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, TextIO

from ds_toolkit.data.fields import MOST_CHARACTERS, MOST_LEVELS, TOO_LONG, BadRowError, plain_name
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.names import CHATS, KNOWN
from ds_toolkit.data.records import Record
from ds_toolkit.errors import UserError

# An export that is one object cannot be streamed.
_MOST_IN_ONE_OBJECT = 2**27
_CHUNK = 2**20
_TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep. Flatten it"
# Between values: spaces, commas, comments and code fences.
_FILLER = re.compile(r"(?:[\s,\ufeff]++|(?://|#|```)[^\n]*+)*+")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, following in pairwise(keys) if key == following)
        raise BadRowError(f"it has {twice!r} twice. Keep one")
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def _invalid(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno}). Correct it"


def as_record(value: Any, place: str) -> Record:
    if isinstance(value, str):
        return Record(place, {"text": value})
    if not isinstance(value, dict):
        return Record(place, {}, 'a row must be an object with named fields, such as {"text": "..."}')
    level: list[Any] = [value]
    for _ in range(MOST_LEVELS):
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for some in members for member in some if _may_nest(member)]
        if not level:
            return Record(place, value)
    return Record(place, {}, _TOO_DEEP)


def _may_nest(value: Any) -> bool:
    """Whether a value may hold further objects. Lists of tokens are long, and are not searched."""
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and type(value[0]) is not int)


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
    except (BadRowError, ValueError) as problem:
        return Record(place, {}, str(problem))
    except RecursionError:
        return Record(place, {}, _TOO_DEEP)


class _Stream:
    """Values one after another, however they are laid out in lines, with one of them in memory at a time."""

    def __init__(self, text: TextIO, path: str) -> None:
        self.text, self.path = text, path
        self.buffer, self.at, self.line = "", 0, 1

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

    def _more(self) -> bool:
        chunk = self.text.read(max(_CHUNK, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + chunk, 0
        return bool(chunk)

    def _peek(self) -> str:
        """The next value's first character, or nothing at the end."""
        while (end := _FILLER.match(self.buffer, self.at).end()) == len(self.buffer):  # type: ignore[union-attr]
            if not self._more():
                return ""
        self._advance(end)
        return self.buffer[end]

    def _value(self, limit: int) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                line = self.line + self.buffer.count("\n", self.at, error.pos)
                if may_go_on and len(self.buffer) - self.at > limit:
                    raise self._refusal(self.line, self._too_long(limit)) from None
                if not (may_go_on and self._more()):
                    raise self._refusal(line, _invalid(error)) from None
            except (BadRowError, ValueError) as problem:
                raise self._refusal(self.line, problem) from None
            except RecursionError:
                raise self._refusal(self.line, _TOO_DEEP) from None
            else:
                if end - self.at > limit:
                    raise self._refusal(self.line, self._too_long(limit))
                self._advance(end)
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
        names = value["columns"]
        return (
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else None
            for row in value["data"]
        )
    members = list(value.values())
    if all(isinstance(member, dict) for member in members):
        by_column = any(map(_is_column_name, value)) or not any(map(_is_column_name, members[0]))
        if all(key.isdigit() for key in value) or not by_column:
            return members
        keys = dict.fromkeys(key for member in members for key in member)
        return ({name: column.get(key) for name, column in value.items()} for key in keys)
    listed = [
        name for name, member in value.items() if isinstance(member, list) and member and isinstance(member[0], dict)
    ]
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
    kinds = {**dict.fromkeys((*CHATS, "prompt"), dict), "input_ids": int, "translation": str}
    for name, member in value.items():
        items = member.values() if isinstance(member, dict) else member if isinstance(member, list) else ()
        if isinstance(next(iter(items), None), kinds.get(plain_name(name), ())):
            return True
    return False
