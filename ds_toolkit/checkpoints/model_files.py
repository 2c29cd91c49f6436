"""Writing a model or an adapter as `from_pretrained` expects it."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor

from ds_toolkit.errors import ToolkitError, first_line
from ds_toolkit.models.build import is_adapter, token_parameters

_CONFIGS = ("config.json", "adapter_config.json")


def write_model(folder: Path, model: Any, weights: dict[str, Tensor], tokenizer: Any) -> None:
    """Files are moved in once all are written, the config last: a folder that loads is a whole one."""
    options = {}
    if is_adapter(model):
        options["save_embedding_layers"] = any(parameter.requires_grad for parameter in token_parameters(model))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=folder) as staging:
            model.save_pretrained(staging, state_dict=weights, **options)
            if tokenizer is not None:
                tokenizer.save_pretrained(staging)
            paths = sorted(Path(staging).iterdir(), key=lambda path: path.name in _CONFIGS)
            for path in paths:
                if path.suffix == ".safetensors":
                    # safetensors ignores the umask, and leaves weights that only their owner can read.
                    shutil.copymode(paths[-1], path)
                # peft's model card is an empty form, and the user may have a README here.
                if path.name != "README.md":
                    path.replace(folder / path.name)
    except (OSError, SafetensorError) as error:
        raise ToolkitError(
            f"Cannot write the model to {folder}: {first_line(error)}. Check the disk's room."
        ) from error
