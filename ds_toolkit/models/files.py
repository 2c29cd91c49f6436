"""A model's single files, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

from transformers.utils import cached_file


def find_file(name: str, file: str) -> Path | None:
    """Find a model's file, in a folder or on the hub."""
    if Path(name).is_file():
        return None
    found = cached_file(
        name, file, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
    )
    return Path(found) if found else None


def read_model_json(name: str, file: str) -> Any:
    """The content of a model's JSON file, or None if it has no such file."""
    path = find_file(name, file)
    return json.loads(path.read_text(encoding="utf-8")) if path else None
