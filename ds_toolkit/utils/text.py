"""Format text from users, data or models, so that it is safe to print or to write as JSON."""

import json
import re
from collections.abc import Sequence

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape control characters, which a terminal would otherwise interpret."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def first_few(names: Sequence[str], limit: int, separator: str = ", ") -> str:
    """Join the first `limit` names, followed by "..." if there are more."""
    return separator.join([*names[:limit], "..."] if len(names) > limit else names)


def aligned(rows: list[list[str]]) -> list[str]:
    """Format rows as the lines of a table, with the first column aligned left and the other columns aligned right."""
    rows = [[one_line(text) for text in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])]) for first, *others in rows]


def as_json_value(value: object) -> str:
    """Return a string to write in place of a value that JSON cannot represent.

    For bytes, such as an image, the string gives only the length.
    """
    return f"<{len(value):,} bytes>" if isinstance(value, bytes) else str(value)


def json_line(value: object, ensure_ascii: bool = False) -> str:
    """Format a value as one line of a JSON Lines file. The line can always be encoded as UTF-8."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, default=as_json_value)
    # UTF-8 cannot encode a lone surrogate, such as half of a truncated emoji. Python's backslash escape for it is valid
    # JSON too.
    return text.encode(errors="backslashreplace").decode() + "\n"


def numbered_repeats(names: list[str]) -> list[str]:
    """Append _1, _2, ... to each name that occurs more than once."""
    return [
        f"{name}_{names[: index + 1].count(name)}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]
