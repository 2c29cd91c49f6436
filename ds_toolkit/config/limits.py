"""Limit the size and depth of settings files, benchmark suites, DeepSpeed files and device maps, in JSON or YAML."""

import re
from typing import Any

from ds_toolkit.errors import UserError, shortened

# These limits are far above real use: a large benchmark suite has a few hundred values on five levels.
MOST_BYTES, MOST_VALUES, MOST_LEVELS, MOST_DIGITS = 2**22, 100_000, 50, 100
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
TOO_MANY = f"it has more than {MOST_VALUES:,} values"
# NUL and lone surrogates. An escape sequence can produce them, but a path or a UTF-8 file cannot hold them.
_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def whole_number(digits: str) -> int:
    """Parse an integer, and raise ValueError if it has more than `MOST_DIGITS` digits.

    The limit exists because Python cannot print a huge integer or convert it to a float.
    """
    if len(digits) > MOST_DIGITS:
        raise ValueError(f"the number {shortened(digits, 40)} has more than {MOST_DIGITS} digits")
    return int(digits)


def too_deep(name: str) -> UserError:
    return UserError(f"{name}: {TOO_DEEP}. Flatten it.")


def require_within_limits(content: Any, name: str) -> None:
    """Refuse parsed content that is nested too deeply, has too many values, or has a string with invalid characters."""
    level, count = [content], 1
    for _ in range(MOST_LEVELS + 1):
        for text in level:
            if isinstance(text, str) and (odd := _NO_TEXT.search(text)):
                raise UserError(
                    f"{name}: {shortened(repr(text))} holds {odd[0]!r}, which is no character. Remove that escape, or "
                    "write the character itself."
                )
        nested = [
            [*part, *part.values()] if isinstance(part, dict) else part
            for part in level
            if isinstance(part, dict | list)
        ]
        if not nested:
            return
        level = [member for members in nested for member in members]
        if (count := count + len(level)) > MOST_VALUES:
            raise UserError(f"{name}: {TOO_MANY}. Remove some.")
    raise too_deep(name)
