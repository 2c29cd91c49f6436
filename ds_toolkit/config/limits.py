"""The limits that settings, suites, DeepSpeed files and device maps share, whichever language they are in."""

import re
from typing import Any

from ds_toolkit.errors import UserError, shortened

# Far above real use: a large suite of benchmarks has a few hundred values on five levels.
MOST_BYTES, MOST_VALUES, MOST_LEVELS, MOST_DIGITS = 2**22, 100_000, 50, 100
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep"
TOO_MANY = f"it has more than {MOST_VALUES:,} values"
# Escapes can spell these, and no path or UTF-8 file can hold them.
_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def whole_number(digits: str) -> int:
    """Read an integer that is short enough to be printed, and to become a float."""
    if len(digits) > MOST_DIGITS:
        raise ValueError(f"the number {shortened(digits, 40)} has more than {MOST_DIGITS} digits")
    return int(digits)


def too_deep(name: str) -> UserError:
    return UserError(f"{name}: {TOO_DEEP}. Flatten it.")


def require_within_limits(content: Any, name: str) -> None:
    """Refuse what a parser has read if it is too deep, has too many values, or has a text that cannot be written."""
    level, count = [content], 1
    for _ in range(MOST_LEVELS + 1):
        for text in (each for each in level if isinstance(each, str)):
            if odd := _NO_TEXT.search(text):
                raise UserError(
                    f"{name}: {shortened(repr(text))} holds {odd[0]!r}, which is no character. Remove that escape, or "
                    "write the character itself."
                )
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return
        level = [member for each in nested for member in ([*each, *each.values()] if isinstance(each, dict) else each)]
        if (count := count + len(level)) > MOST_VALUES:
            raise UserError(f"{name}: {TOO_MANY}. Remove some.")
    raise too_deep(name)
