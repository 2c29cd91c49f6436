"""Hook into `from_pretrained`, and edit the private records that it leaves on a model."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn
from transformers import PreTrainedModel, core_model_loading, modeling_utils

from ds_toolkit.compat.deepspeed.zero3 import is_sharded, unsharded_construction
from ds_toolkit.compat.patching import patch_for_good, patched


@contextmanager
def one_weight_at_a_time(prepare: Callable[[Any], None], receive: Callable[[Any, str], None]) -> Iterator[None]:
    """Make `from_pretrained` read its tensors one by one, so that each can be quantised before the next is read.

    `prepare` gets the model while it is still on the meta device. `receive` gets the model and each loaded tensor's
    name. transformers' own quantisation is not used, because it skips experts, and under ZeRO-3 loads the whole model
    on every rank.
    """
    load, place = modeling_utils.convert_and_load_state_dict_in_model, core_model_loading.set_param_for_module

    def loading(model: Any, **options: Any) -> Any:
        prepare(model)
        return load(model, **options)

    def placing(model: Any, name: str, *others: Any) -> None:
        place(model, name, *others)
        receive(model, name)

    with (
        patched(modeling_utils, "convert_and_load_state_dict_in_model", loading),
        patched(core_model_loading, "set_param_for_module", placing),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        unsharded_construction(),
    ):
        yield


def mark_as_loaded(module: Any, parameter: Any) -> None:
    """Mark a parameter and its module as already initialised, so that `from_pretrained` does not overwrite them.

    This is needed for a parameter that has replaced one that `from_pretrained` loaded.
    """
    parameter._is_hf_initialized = module._is_hf_initialized = True


@contextmanager
def sparing_sharded_layers() -> Iterator[None]:
    """Keep transformers from initialising layers that are already loaded and sharded, whose tensors look empty."""
    initialise = PreTrainedModel._initialize_weights

    def unless_loaded(model: Any, module: nn.Module, *arguments: Any) -> None:
        tensors = [*module.parameters(), *module.buffers()]
        if not (tensors and all(is_sharded(tensor) and hasattr(tensor, "_is_hf_initialized") for tensor in tensors)):
            initialise(model, module, *arguments)

    with patched(PreTrainedModel, "_initialize_weights", unless_loaded):
        yield


def forget_quantiser(model: Any) -> None:
    """Remove the marks that loading a 4-bit checkpoint leaves on a model, so that libraries treat it as unquantised."""
    for name in ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "hf_device_map"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    for module in model.modules():
        vars(module).pop("is_quantized", None)
        vars(getattr(module, "config", module)).pop("_is_quantized", None)
    # Saving would reverse these conversions, and look for bitsandbytes' scales ("absmax"), which no longer exist.
    drop_conversions(model, lambda conversion: any("absmax" in name for name in conversion.source_patterns))


def drop_conversions(model: Any, is_dropped: Callable[[Any], bool]) -> None:
    """Forget some renamings or fusions that loading applied, so that `save_pretrained` does not reverse them."""
    # A model that transformers has dequantised has no `_weight_conversions`.
    if hasattr(model, "_weight_conversions"):
        model._weight_conversions = [
            conversion for conversion in model._weight_conversions if not is_dropped(conversion)
        ]


def always_save_every_weight(model: Any) -> None:
    """Make `save_pretrained` also write weights that the class treats as constant, such as Marian's position table."""
    patch_for_good(model, "_keys_to_ignore_on_save", None)
