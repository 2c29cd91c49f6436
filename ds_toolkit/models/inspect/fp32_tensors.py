"""Find the tensors that a model keeps in fp32 when the rest is in half precision, such as a router's bias."""

import re
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.compat.deepspeed.zero3 import full_shape, is_sharded
from ds_toolkit.compat.transformers.fp32_modules import lists_fp32_modules, names_loaded_in_fp32
from ds_toolkit.models.inspect.meta_model import traceable_meta_model

_UNROUNDED = "unrounded_values"
# The pieces that peft adds to a tensor's name when it wraps or copies the layer.
_ADAPTER_PARTS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\.")


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Return the names of the tensors that stay in fp32 when transformers loads this model in `dtype`.

    An engine may have cast the given model's tensors, so a meta model is built to find out. The model's class lists
    some of these tensors, and its constructor creates others in fp32.
    """
    if dtype == torch.float32:
        return set()
    try:
        built = _built_anew(model, dtype)
    except TypeError:
        # The constructor of a user's subclass may need more arguments than a config.
        return names_loaded_in_fp32(model, dtype)
    built_in_fp32 = {name for name, tensor in built.state_dict().items() if tensor.dtype == torch.float32}
    return built_in_fp32 | names_loaded_in_fp32(built, dtype)


def _built_anew(model: Any, dtype: torch.dtype) -> Any:
    with torch.random.fork_rng(devices=[]):
        return traceable_meta_model(type(model), model.config, dtype=dtype)


def name_without_adapter(name: str) -> str:
    return _ADAPTER_PARTS.sub("", name)


def freeze_fp32_statistics(model: Any) -> None:
    """Freeze the fp32 parameters that the model's constructor creates frozen, such as ERNIE's routing bias.

    Loading makes them trainable, and DeepSpeed computes with a half-precision copy of every trained parameter.
    """
    if not lists_fp32_modules(model):
        return
    built = _built_anew(model, torch.bfloat16)
    listed = names_loaded_in_fp32(built, torch.bfloat16)
    for name, parameter in built.named_parameters():
        if name in listed and not parameter.requires_grad:
            model.get_parameter(name).requires_grad_(False)


def remember_unrounded(parameter: Tensor, values: Tensor) -> None:
    """Keep the original values of a parameter that was rounded on loading, until `take_unrounded` takes them."""
    vars(parameter)[_UNROUNDED] = values


def take_unrounded(tensor: Tensor) -> Tensor | None:
    """Return a tensor's full values in fp32, or None if they are not available. Call this before an engine casts it."""
    values: Tensor | None = vars(tensor).pop(_UNROUNDED, None)
    # The remembered values are stale if the embeddings were resized after loading.
    if values is not None and values.shape == full_shape(tensor):
        return values
    return tensor.data if tensor.dtype == torch.float32 and not (is_sharded(tensor) or tensor.is_meta) else None
