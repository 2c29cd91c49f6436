"""Showing and writing text that comes from users, data or models."""

import json
import re
from collections.abc import Sequence

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, since a terminal would obey them."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def first_few(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first names of a list, and dots if there are more."""
    return separator.join([*names[:most], *["..."] * (len(names) > most)])


def aligned(rows: list[list[str]]) -> list[str]:
    """A table's lines: the first column to the left, and the figures to the right."""
    rows = [[one_line(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]) for first, *others in rows]


def as_json_value(value: object) -> str:
    """A cell that JSON has no type for, as text. Bytes, such as an image's, are only counted."""
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else str(value)


def json_line(value: object, ensure_ascii: bool = False) -> str:
    """A value as one line of a JSON-lines file, which UTF-8 can always encode."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=as_json_value)
    # UTF-8 has no bytes for half a surrogate pair, as a cut emoji leaves it. Python's escape for one is JSON's too.
    return text.encode(errors="backslashreplace").decode() + "\n"


def numbered_repeats(names: list[str]) -> list[str]:
    """The names, with a number after each of those that occur more than once."""
    return [f"{name}_{names[: at + 1].count(name)}" if names.count(name) > 1 else name for at, name in enumerate(names)]
