"""Reads and validates single values from a row of a data file. A value that is not valid raises `BadRowError`."""

import ast
import json
import re
import sys
import unicodedata
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

Fields = dict[str, Any]
# These limits are far above real use: a long novel has three million characters, and a tool call nests about ten levels
# deep.
MOST_CHARACTERS, MOST_LEVELS = 2**24, 100
# For comparison, a spreadsheet has at most 16,384 columns.
MOST_COLUMNS = 100_000
TOO_LONG = f"it has more than {MOST_CHARACTERS:,} characters. Split it into several rows"
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep. Flatten it"
# The longest text to give to `ast.literal_eval`, which needs hundreds of bytes of memory for each list member.
_MAX_LITERAL_LENGTH = 2**22
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)

# Matches the end of a list member (group 1), and the whitespace before a following member (group 2). An unclosed string
# matches too. Otherwise each quote inside it would start another search for its end.
_LIST_MEMBER = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d.}\]])(\s+(?=['"\d{[-]))?""")


class BadRowError(Exception):
    """Raised for a row that cannot be read or used. A caller adds the file name and the line number to the message."""


@lru_cache(1024)
def plain_name(name: str) -> str:
    """Normalise a column name: lower case, with one underscore for each run of spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def by_plain_name(fields: Fields) -> Fields:
    """Return the fields with their column names normalised by `plain_name`."""
    plain = {plain_name(str(name)): value for name, value in fields.items()}
    if len(plain) < len(fields):
        raise BadRowError("two columns differ only in case or spacing. Rename one")
    return plain


def is_blank(value: Any) -> bool:
    """Return whether a cell is empty: None, whitespace, or NaN, which pandas writes for an empty cell."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def is_too_deep(value: Any) -> bool:
    """Return whether lists and dicts are nested so deeply that recursive code could overflow the stack."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        nested = [
            member
            for member in level
            if isinstance(member, dict) or (isinstance(member, list) and not _is_integer_list(member))
        ]
        if not nested:
            return False
        level = []
        for member in nested:
            level += member.values() if isinstance(member, dict) else member
    return True


def _is_integer_list(members: list[Any]) -> bool:
    """Return whether a list holds only integers. It uses `sum`, because that is the fastest test for a long list."""
    try:
        return bool(members) and type(members[0]) is int and type(sum(members)) is int
    except (TypeError, ValueError, OverflowError):
        return False


def text_in(fields: Fields, column: str, may_be_blank: bool = False) -> str:
    """Validate the text in one column of a row, and return it in Unicode normal form NFC.

    The text is normalised because macOS may store an accent separately from its letter, and a tokenizer would then give
    other tokens for the same word.
    """
    value = fields.get(column)
    if is_blank(value) and not (may_be_blank and isinstance(value, str)):
        raise BadRowError(
            f"{column!r} is {'empty' if isinstance(value, str) else 'missing'}. Fill it in, or remove the row"
        )
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRowError(f"{column!r} is {str(value)[:40]}, not text. Write it as a string")
    if len(text := str(value)) > MOST_CHARACTERS:
        raise BadRowError(TOO_LONG)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise BadRowError(f"{column!r} holds half of a surrogate pair. Remove that escape") from None
    return unicodedata.normalize("NFC", text)


def _python_literal(text: str) -> Any:
    """Parse the text of a list or a dict, as Python or NumPy prints it.

    NumPy prints no commas between a list's members, so commas are inserted first. Otherwise Python would join
    neighbouring strings into one.
    """
    if len(text) > _MAX_LITERAL_LENGTH:
        raise ValueError
    return ast.literal_eval(_LIST_MEMBER.sub(lambda member: member[1] + ("," if member[2] else ""), text))


def structured(value: Any) -> Any:
    """Parse a text cell that holds a list or a dict, written as JSON or as Python or NumPy prints it.

    Any other value is returned unchanged. So is a text that is too long or too deeply nested to parse.
    """
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        for parse in (json.loads, _python_literal):
            with (
                suppress(ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return value if is_too_deep(parsed := parse(value.strip())) else parsed
    return value


def integers_in(fields: Fields, column: str) -> list[int]:
    values = structured(fields.get(column))
    if not values or not isinstance(values, list) or set(map(type, values)) != {int}:
        raise BadRowError(f"{column!r} must be a list of one or more whole numbers")
    return values


def truth_of(value: Any) -> bool | None:
    """Convert true, false, 1 or 0 to a bool, even if it is written as text. Return None for any other value."""
    number = {"true": 1, "false": 0}.get(str(value).strip().lower(), number_of(value))
    return bool(number) if number in (0, 1) else None


def number_of(value: Any) -> float | None:
    """Return the value as a float, or None if it is not a number.

    A comma is read as a decimal separator, so "1,5" is 1.5. That is wrong for "1,500" if it means 1500, but one value
    cannot show which is meant. Callers that read a whole column check for this.
    """
    if isinstance(value, str) and _NUMBER.fullmatch(digits := unicodedata.normalize("NFKC", value).strip()):
        value = float(digits.replace(",", "."))
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None
