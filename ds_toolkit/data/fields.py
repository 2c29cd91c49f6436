"""Taking one value out of a record, or saying what is wrong with it."""

import ast
import json
import math
import re
import unicodedata
import warnings
from contextlib import suppress
from functools import lru_cache
from typing import Any

Fields = dict[str, Any]
# Far above real use: a long novel has three million characters, and a tool call nests some ten levels.
MOST_CHARACTERS, MOST_LEVELS = 2**24, 100
TOO_LONG = f"it has more than {MOST_CHARACTERS:,} characters. Split it into several rows"
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)

_LIST_MEMBER = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d.}\]])(\s+(?=['"\d{[-]))?""")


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
    return ast.literal_eval(_LIST_MEMBER.sub(lambda member: member[1] + ("," if member[2] else ""), text))


def structured(value: Any) -> Any:
    """A list or an object, also from a table's cell that has it as JSON, or as Python or NumPy prints it."""
    if isinstance(value, str) and value.strip()[:1] + value.strip()[-1:] in ("[]", "{}"):
        for parse in (json.loads, _python_literal):
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                warnings.catch_warnings(action="ignore"),
            ):
                return parse(value.strip())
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
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
