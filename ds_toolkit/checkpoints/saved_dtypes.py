"""The types of a saved model's tensors: one for the whole model, and fp32 for those that the model keeps so."""

import json
from pathlib import Path
from typing import Any

import torch

from ds_toolkit.compat.fp32_modules import names_loaded_in_fp32
from ds_toolkit.models.meta_model import traceable_meta_model


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that are fp32 once transformers has loaded this model in `dtype`, such as a router's bias.

    The given model cannot tell, since an engine has cast its tensors. Its class lists some, and builds others in fp32.
    """
    if dtype == torch.float32:
        return set()
    with torch.random.fork_rng(devices=[]):
        built = traceable_meta_model(type(model), model.config, dtype=dtype)
    built_in_fp32 = {name for name, tensor in built.state_dict().items() if tensor.dtype == torch.float32}
    return built_in_fp32 | names_loaded_in_fp32(built, dtype)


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
