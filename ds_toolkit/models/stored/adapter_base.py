"""Record which base weights an adapter was trained on, and refuse to load the adapter on other weights.

The weights are identified by the `revision` field of adapter_config.json. For a base model on the hub, the field is a
commit, and peft also loads the base at that commit. For a base model in a local folder, the field is a checksum of the
weights, which peft keeps but ignores.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from ds_toolkit.errors import UserError
from ds_toolkit.models.stored.folder_checksum import folder_checksum

_CHECKSUM = "weights-xxh3-"


def base_revision(base: str, commit: str | None) -> str | None:
    """Return the `revision` for an adapter's config: a checksum if `base` is a local folder, otherwise `commit`."""
    return f"{_CHECKSUM}{folder_checksum(Path(base))}" if os.path.isdir(base) else commit


def hub_revision(recorded: str | None) -> str | None:
    """Return the `revision` from an adapter's config if it names a hub revision, and None if it is a local checksum."""
    return None if recorded is None or recorded.startswith(_CHECKSUM) else recorded


def require_same_base(adapter: str, base: str, recorded: str | None) -> None:
    """Refuse to load an adapter on a local base model whose weights have changed since the adapter was trained.

    `recorded` is the `revision` in the adapter's config. Nothing is checked unless it is a checksum.
    """
    if recorded and recorded.startswith(_CHECKSUM) and base_revision(base, recorded) != recorded:
        raise UserError(
            f"{adapter} was trained on other weights than its base {base} holds now. Restore those, or name a copy of "
            'them as "base_model_name_or_path" in its adapter_config.json. To use the new weights all the same, set '
            '"revision" to null there.'
        )


def record_loaded_base(adapter_config: Any, base: str) -> None:
    """Record in an adapter's config which base weights the user has loaded in Python.

    `base` is the base model's folder or hub name. The config's `revision` is set to the folder's checksum, or to the
    hub commit. An existing `revision` is never replaced. If it is a checksum that differs from the folder's, a
    `UserError` is raised.
    """
    require_same_base("The adapter", base, adapter_config.revision)
    if adapter_config.revision is None and os.path.isdir(base):
        adapter_config.revision = base_revision(base, None)
    elif adapter_config.revision is None:
        # A loaded model does not know its commit. If it came from the hub, the hub's cache has the commit.
        with suppress(HFValidationError):
            config = try_to_load_from_cache(base, "config.json")
            adapter_config.revision = Path(config).parent.name if isinstance(config, str) else None
