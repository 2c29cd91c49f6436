"""Taking one value out of a record, or saying what is wrong with it."""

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
# Far above real use: a long novel has three million characters, and a tool call nests some ten levels.
MOST_CHARACTERS, MOST_LEVELS = 2**24, 100
# A spreadsheet has at most 16,384.
MOST_COLUMNS = 100_000
TOO_LONG = f"it has more than {MOST_CHARACTERS:,} characters. Split it into several rows"
TOO_DEEP = f"it is nested more than {MOST_LEVELS} levels deep. Flatten it"
# Python's parser takes hundreds of bytes for each member of a list.
_MOST_IN_PYTHON = 2**22
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)

# A string that is never closed matches too, or each quote inside it would start another search for its end.
_LIST_MEMBER = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d.}\]])(\s+(?=['"\d{[-]))?""")


class BadRowError(Exception):
    """What is wrong with one row. Whoever knows the file and the line adds them."""


@lru_cache(1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def by_plain_name(fields: Fields) -> Fields:
    plain = {plain_name(str(name)): value for name, value in fields.items()}
    if len(plain) < len(fields):
        raise BadRowError("two columns differ only in case or spacing. Rename one")
    return plain


def is_blank(value: Any) -> bool:
    """Whether a cell is empty. NaN is how pandas writes one."""
    return value is None or value != value or (isinstance(value, str) and not value.strip())


def is_too_deep(value: Any) -> bool:
    """Whether a list or an object has more levels than code that walks it recursively can be trusted with."""
    level = [value]
    for _ in range(MOST_LEVELS + 1):
        nested = [each for each in level if isinstance(each, dict) or (isinstance(each, list) and not _is_tokens(each))]
        if not nested:
            return False
        level = []
        for each in nested:
            level += each.values() if isinstance(each, dict) else each
    return True


def _is_tokens(members: list[Any]) -> bool:
    """Whether a list is all whole numbers. Such lists are long, and adding one up is the fastest way to tell."""
    try:
        return bool(members) and type(members[0]) is int and type(sum(members)) is int
    except (TypeError, ValueError, OverflowError):
        return False


def text_in(fields: Fields, column: str, may_be_blank: bool = False) -> str:
    """A column's text in NFC. macOS may store an accent apart from its letter, and tokenizers tell the two apart."""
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
    """Read a list as Python or NumPy prints it.

    NumPy prints no commas, and without them Python would join neighbouring strings into one.
    """
    if len(text) > _MOST_IN_PYTHON:
        raise ValueError
    return ast.literal_eval(_LIST_MEMBER.sub(lambda member: member[1] + ("," if member[2] else ""), text))


def structured(value: Any) -> Any:
    """A list or an object, also from a table's cell that has it as JSON, or as Python or NumPy prints it.

    A cell that has neither, or is past a limit, stays text.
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


def number_of(value: Any) -> float | None:
    """The value as a number, or None.

    A comma is a decimal comma here. Whoever sees the whole column tells that from a separator of thousands.
    """
    if isinstance(value, str) and _NUMBER.fullmatch(digits := unicodedata.normalize("NFKC", value).strip()):
        value = float(digits.replace(",", "."))
    return float(value) if isinstance(value, int | float) and abs(value) <= sys.float_info.max else None
