"""Showing text that comes from users, data or models."""

import re

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out control characters, since a terminal would obey them."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)
