"""Find and read single files of a model, in a local folder or on the hub."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    HTTPError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from ds_toolkit.errors import UserError, first_line

# The HTTP statuses with which the hub, or a mirror of it, reports that a file is not available.
_ABSENT = (403, 404)


def find_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """Return the local path of a model's file, downloading it if needed, or None if the model has no such file.

    If the hub cannot tell whether the file exists, raise an error.
    """
    if os.path.exists(name):
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        # The hub's cache also records which files a commit lacks, which can save a request.
        is_known_absent = not isinstance(try_to_load_from_cache(name, file, revision=revision), str | None)
    except HFValidationError as error:
        raise OSError(first_line(error)) from error
    if is_known_absent and revision:
        return None
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except GatedRepoError as error:
        raise OSError("it is gated, and you have not been given access") from error
    except RepositoryNotFoundError as error:
        raise OSError("it shows no model of that name") from error
    except RevisionNotFoundError as error:
        raise UserError(
            f"The hub has no revision {revision} of {name}, which a stored run or adapter was made with. Have its "
            'owner restore that. To put an adapter on today\'s weights, set "revision" to null in its '
            "adapter_config.json."
        ) from error
    except (EntryNotFoundError, HTTPError) as error:
        cause = error if isinstance(error, HTTPError) else error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in _ABSENT or is_known_absent or is_offline_mode():
            return None
        raise UserError(
            f"Cannot load {name}: there is no such folder, and the hub did not say whether it has {file} "
            f"({f'status {status}' if status else first_line(cause)}). Try again later, or set HF_HUB_OFFLINE=1 if "
            "the whole model is in the cache."
        ) from error


def read_model_json(name: str, file: str, revision: str | None = None) -> Any:
    """Return the content of a model's JSON file, or None if the model has no such file."""
    path = find_file(name, file, revision)
    return json.loads(path.read_text(encoding="utf-8")) if path else None


def fetch_optional_files(name: str, files: Iterable[str], revision: str | None) -> None:
    """Download each of `files` that a hub model has, and raise an error if the hub fails to answer.

    Call this before transformers loads the files, because transformers treats a hub failure as a missing file and
    silently goes on.
    """
    for file in files:
        find_file(name, file, revision)


def commit_of(name: str, revision: str | None = None) -> str | None:
    """Return the commit hash of a model or adapter on the hub, at `revision` or else at its newest revision.

    Return None for a local folder.
    """
    if os.path.exists(name):
        return None
    found = find_file(name, "config.json", revision) or find_file(name, "adapter_config.json", revision)
    # The hub's cache keeps each commit's files in a folder that is named after the commit.
    return found.parent.name if found else None
