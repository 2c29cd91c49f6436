"""Choose the dtype of each saved tensor: one dtype for the model, and fp32 where the architecture requires it."""

import json
from pathlib import Path
from typing import Any

import torch

from ds_toolkit.models.inspect.fp32_tensors import kept_in_fp32


class SavedDtypes:
    """The dtype on disk of each tensor of a model that is saved in `dtype`."""

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.dtype, self._fp32_names = dtype, kept_in_fp32(model, dtype)

    def of(self, name: str, current: torch.dtype) -> torch.dtype:
        """Return the dtype on disk for the tensor `name`, whose dtype in memory is `current`."""
        if not current.is_floating_point:
            return current
        return torch.float32 if name in self._fp32_names else self.dtype


def write_config_dtype(path: Path, dtype: torch.dtype) -> None:
    """Set the dtype in a config.json, including the sub-configs of a composite model."""
    name, config = str(dtype).removeprefix("torch."), json.loads(path.read_text())

    def set_dtype(part: dict[str, Any]) -> None:
        if "dtype" in part:
            part["dtype"] = name
        for inner in part.values():
            if isinstance(inner, dict) and "model_type" in inner:
                set_dtype(inner)

    set_dtype(config)
    path.write_text(json.dumps(config | {"dtype": name}, indent=2) + "\n")
