"""Remove this machine's paths from a model's JSON files before the model is exported or uploaded."""

import json
import os
import re
from pathlib import Path
from typing import Any

# The keys under which libraries record where they found a file, such as `_name_or_path` and `vocab_file`.
_PATH_KEY = re.compile(r"(^|_)(path|file|dir|folder)$")
# These files only map tokens to ids, and may be large, so they are skipped.
_VOCABULARIES = ("tokenizer.json", "vocab.json", "added_tokens.json")


def is_hub_name(name: str) -> bool:
    """Return whether transformers would look for this model or dataset on the hub."""
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not os.path.exists(name)


def is_local_path(text: str) -> bool:
    return bool(re.match(r"(/|~/|\.\.?/)\S", text)) or ("/" in text and os.path.exists(text))


def without_local_paths(path: Path) -> bytes | None:
    """Return a JSON file's content without the entries that are local paths, or None if it has no such entries.

    The model still loads without these entries, because libraries look for a model's files beside its config.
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
        return {key: _cleaned(item) for key, item in value.items() if not _is_local_path_entry(key, item)}
    return value


def _is_local_path_entry(key: str, value: Any) -> bool:
    return isinstance(value, str) and bool(_PATH_KEY.search(key)) and is_local_path(value)
