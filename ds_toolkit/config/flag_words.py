"""Write a flag and its value as a user would type them."""

import json
from typing import Any


def flag_words(name: str, value: Any) -> list[str]:
    """Return the command-line arguments that set the flag `name` to `value`."""
    if value is True:
        return [f"--{name}"]
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]
