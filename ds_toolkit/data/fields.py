"""Taking one value out of a record, or saying what is wrong with it."""

import math
import re
from functools import lru_cache
from typing import Any

Fields = dict[str, Any]
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)


class BadRowError(Exception):
    """What is wrong with one row. Whoever knows the file and the line adds them."""


@lru_cache(1024)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def by_plain_name(fields: Fields) -> Fields:
    plain = {plain_name(str(name)): value for name, value in fields.items()}
    if len(plain) < len(fields):
        raise BadRowError("two columns differ only in case or spacing. Rename one")
    return plain


def text_in(fields: Fields, column: str) -> str:
    value = fields.get(column)
    if value is None:
        raise BadRowError(f"{column!r} is missing. Fill it in, or remove the row")
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        raise BadRowError(f"{column!r} is {str(value)[:40]}, not text. Write it as a string")
    try:
        str(value).encode()
    except UnicodeEncodeError:
        raise BadRowError(f"{column!r} holds half of a surrogate pair. Remove that escape") from None
    return str(value)


def integers_in(fields: Fields, column: str) -> list[int]:
    values = fields.get(column)
    if not values or not isinstance(values, list) or any(type(value) is not int for value in values):
        raise BadRowError(f"{column!r} must be a list of one or more whole numbers")
    return values


def number_of(value: Any) -> float | None:
    """A comma is a decimal comma here. Whoever sees the whole column tells that from a separator of thousands."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value.replace(",", "."))
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
