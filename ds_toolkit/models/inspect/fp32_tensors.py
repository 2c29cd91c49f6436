"""Find the tensors, such as a router's bias, that stay in fp32 when a model is loaded in half precision."""

import re
from typing import Any

import torch
from torch import Tensor

from ds_toolkit.compat.deepspeed.zero3 import full_shape, is_sharded
from ds_toolkit.compat.transformers.fp32_modules import names_loaded_in_fp32
from ds_toolkit.models.inspect.meta_model import traceable_meta_model

_UNROUNDED = "unrounded_values"
# The pieces that peft adds to a tensor's name when it wraps or copies the layer.
_ADAPTER_PARTS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|original_module|modules_to_save\.\w+)\.")


def kept_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Return the names of the tensors that stay in fp32 when transformers loads this model in `dtype`.

    A tensor stays in fp32 if the model's class lists it as an fp32 module, or if the constructor creates it in fp32.
    This function inspects a new copy of the model on the meta device, because DeepSpeed may have cast the tensors of
    `model` already.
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

    `from_pretrained` makes these parameters trainable. They would then lose their precision, because DeepSpeed computes
    with a half-precision copy of every trained parameter.
    """
    if not names_loaded_in_fp32(model, torch.bfloat16):
        return
    built = _built_anew(model, torch.bfloat16)
    listed = names_loaded_in_fp32(built, torch.bfloat16)
    for name, parameter in built.named_parameters():
        if name in listed and not parameter.requires_grad:
            model.get_parameter(name).requires_grad_(False)


def remember_unrounded(parameter: Tensor, values: Tensor) -> None:
    """Attach a parameter's original values to it, after loading has rounded the parameter to half precision.

    `take_unrounded` reads and removes these values.
    """
    vars(parameter)[_UNROUNDED] = values


def take_unrounded(tensor: Tensor) -> Tensor | None:
    """Return a tensor's full-precision, unsharded values, or None if they are unknown.

    If `remember_unrounded` attached values to the tensor, those values are returned and removed from it. Otherwise an
    unsharded fp32 tensor gives its own data, so call this function before DeepSpeed casts the tensor.
    """
    values: Tensor | None = vars(tensor).pop(_UNROUNDED, None)
    # The remembered values are stale if the embeddings were resized after loading.
    if values is not None and values.shape == full_shape(tensor):
        return values
    return tensor.data if tensor.dtype == torch.float32 and not (is_sharded(tensor) or tensor.is_meta) else None
