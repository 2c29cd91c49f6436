"""Keeping the paths of this machine out of a model's files, before those go elsewhere."""

import json
import os
import re
from pathlib import Path
from typing import Any

# The keys under which libraries note where they found something, such as `_name_or_path` and `vocab_file`.
_PLACE_KEY = re.compile(r"(^|_)(path|file|dir|folder)$")
# These map tokens to numbers, and may be large.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")


def is_hub_name(name: str) -> bool:
    """Whether transformers would look for this model or dataset on the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.exists(name)


def is_local_path(text: str) -> bool:
    return bool(re.match(r"(/|~/|\.\.?/)\S", text)) or ("/" in text and os.path.exists(text))


def without_local_paths(path: Path) -> bytes | None:
    """A model's JSON file without the entries that are local paths, or None if the file needs no change.

    Loading needs none of them, since each library finds a model's files beside its config.
    """
    if path.suffix != ".json" or path.name in _VOCABULARIES:
        return None
    content = json.loads(path.read_bytes())
    cleaned = _cleaned(content)
    # Compared as text, since NaN does not equal itself.
    return None if json.dumps(cleaned) == json.dumps(content) else (json.dumps(cleaned, indent=2) + "\n").encode()


def remove_local_paths(folder: Path) -> None:
    for path in folder.rglob("*.json"):
        if cleaned := without_local_paths(path):
            path.write_bytes(cleaned)


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_cleaned, value)]
    if isinstance(value, dict):
        return {key: _cleaned(item) for key, item in value.items() if not _is_place(key, item)}
    return value


def _is_place(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_PLACE_KEY.search(key)) and is_local_path(value)
