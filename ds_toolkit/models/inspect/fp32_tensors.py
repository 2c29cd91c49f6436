"""The tensors that a model keeps in fp32 when the rest is in half precision, such as a router's bias."""

import re
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.compat.deepspeed.zero3 import full_shape, is_sharded
from ds_toolkit.compat.transformers.fp32_modules import lists_fp32_modules, names_loaded_in_fp32
from ds_toolkit.models.inspect.meta_model import traceable_meta_model

_UNROUNDED = "unrounded_values"
# What peft adds to the name of a tensor in a layer that it wraps or copies.
_ADAPTER_PARTS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\.")


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """The tensors that are fp32 once transformers has loaded this model in `dtype`.

    The given model cannot tell, since an engine has cast its tensors. Its class lists some, and builds others in fp32.
    """
    if dtype == torch.float32:
        return set()
    try:
        built = _built_anew(model, dtype)
    except TypeError:
        # A user's subclass may need more than a config.
        return names_loaded_in_fp32(model, dtype)
    built_in_fp32 = {name for name, tensor in built.state_dict().items() if tensor.dtype == torch.float32}
    return built_in_fp32 | names_loaded_in_fp32(built, dtype)


def _built_anew(model: Any, dtype: torch.dtype) -> Any:
    with torch.random.fork_rng(devices=[]):
        return traceable_meta_model(type(model), model.config, dtype=dtype)


def name_without_adapter(name: str) -> str:
    return _ADAPTER_PARTS.sub("", name)


def freeze_fp32_statistics(model: Any) -> None:
    """Freeze the fp32 parameters that the model's class builds frozen, such as ERNIE's routing bias.

    Loading makes them trainable, and DeepSpeed computes with a half-precision copy of whatever it trains.
    """
    if not lists_fp32_modules(model):
        return
    built = _built_anew(model, torch.bfloat16)
    listed = names_loaded_in_fp32(built, torch.bfloat16)
    for name, parameter in built.named_parameters():
        if name in listed and not parameter.requires_grad:
            model.get_parameter(name).requires_grad_(False)


def remember_unrounded(parameter: Tensor, values: Tensor) -> None:
    """Keep the stored values of a parameter that was rounded as it loaded, until an engine can hold them."""
    vars(parameter)[_UNROUNDED] = values


def take_unrounded(tensor: Tensor) -> Tensor | None:
    """A tensor's whole values in fp32, if they are at hand before an engine casts it."""
    values: Tensor | None = vars(tensor).pop(_UNROUNDED, None)
    # Embeddings may have grown since.
    if values is not None and values.shape == full_shape(tensor):
        return values
    return tensor.data if tensor.dtype == torch.float32 and not (is_sharded(tensor) or tensor.is_meta) else None
