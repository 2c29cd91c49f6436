"""Compute a string that identifies a model, so that a later run can detect that the model has changed.

A local folder is identified by its content, so moving the folder keeps its identity. A hub model is identified by its
commit.
"""

from pathlib import Path

import xxhash

from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.files import commit_of
from ds_toolkit.models.stored.folder_checksum import folder_checksum
from ds_toolkit.utils.files import checksum

# The files besides the weights that affect a model's outputs: configs, remote code and sentence-transformers layers.
_DESCRIPTION = (
    *("config.json", "adapter_config.json", "quantization_config.json", "modeling_*.py"),
    *("modules.json", "[0-9]_*/config.json", "[0-9]_*/*.safetensors", "[0-9]_*/*.bin"),
)
_TEXT_FILES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*.spm"),
    *("chat_template.jinja", "generation_config.json"),
)


def model_identity(source: ModelSource, with_tokenizer: bool = False) -> str:
    """Return a string that changes when a model's weights or configs change.

    For an adapter, the string covers the base model too. `source` must come from `open_model`. With `with_tokenizer`,
    the string also covers the tokenizer, the chat template and the generation config.
    """
    assert source.name, "only a model that was opened by name has files"
    patterns = (*_DESCRIPTION, *_TEXT_FILES) if with_tokenizer else _DESCRIPTION
    weights = _stored_identity(source.weights or source.name, source.revision, patterns)
    if source.adapter is None:
        return weights
    return f"{_stored_identity(source.adapter, commit_of(source.adapter), patterns)} on {weights}"


def _stored_identity(name: str, commit: str | None, patterns: tuple[str, ...]) -> str:
    path = Path(name)
    if not path.exists():
        return f"{name}@{commit}"
    return f"files with checksum {folder_checksum(path, patterns) if path.is_dir() else checksum(path)}"


def released_identity(name: str) -> str:
    """Return the string by which old releases of the toolkit (up to commit ed0f5b4) identified a model.

    Those releases wrote the string into checkpoints, and into the progress files of `generate`. For a hub model, the
    string is the model's name. For a local folder, it is a checksum of the last MiB of each config and weight file.
    """
    path = Path(name)
    if not path.exists():
        return name
    patterns = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin")
    entries = sorted(entry for pattern in patterns for entry in path.glob(pattern)) if path.is_dir() else [path]
    digest = xxhash.xxh3_64()
    for entry in entries:
        with entry.open("rb") as file:
            file.seek(max(0, entry.stat().st_size - 2**20))
            digest.update(file.read())
    return f"files with checksum {digest.hexdigest()}"
