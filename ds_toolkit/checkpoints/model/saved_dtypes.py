"""The types of a saved model's tensors: one for the whole model, and fp32 for those that the model keeps so."""

import json
from pathlib import Path
from typing import Any

import torch

from ds_toolkit.models.inspect.fp32_tensors import kept_in_fp32


class SavedDtypes:
    """The type of each tensor of a model that is saved in `dtype`."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.dtype, self._kept = dtype, kept_in_fp32(model, dtype)

    def of(self, name: str, own: torch.dtype) -> torch.dtype:
        """The saved type of the tensor that has this name, and this type in memory."""
        if not own.is_floating_point:
            return own
        return torch.float32 if name in self._kept else self.dtype


def write_config_dtype(path: Path, dtype: torch.dtype) -> None:
    """Have a config.json name this type, also for the parts of a composite model."""
    name, config = str(dtype).removeprefix("torch."), json.loads(path.read_text())

    def rename(part: dict[str, Any]) -> None:
        if "dtype" in part:
            part["dtype"] = name
        for inner in part.values():
            if isinstance(inner, dict) and "model_type" in inner:
                rename(inner)

    rename(config)
    path.write_text(json.dumps(config | {"dtype": name}, indent=2) + "\n")
