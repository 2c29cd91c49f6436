"""What `from_pretrained` offers no hook or switch for."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import nn
from transformers import PreTrainedModel, core_model_loading, modeling_utils

from ds_toolkit.compat.deepspeed.zero3 import is_sharded, unsharded_construction


@contextmanager
def one_weight_at_a_time(prepare: Callable[[Any], None], receive: Callable[[Any, str], None]) -> Iterator[None]:
    """Call `prepare` with the meta model, and `receive` with each tensor's name before the next one is read.

    transformers quantises no experts, and under ZeRO-3 it loads a quantised model whole on every rank.
    """
    load, place = modeling_utils.convert_and_load_state_dict_in_model, core_model_loading.set_param_for_module

    def loading(model: Any, **options: Any) -> Any:
        prepare(model)
        return load(model, **options)

    def placing(model: Any, name: str, *others: Any) -> None:
        place(model, name, *others)
        receive(model, name)

    with (
        patch.object(modeling_utils, "convert_and_load_state_dict_in_model", loading),
        patch.object(core_model_loading, "set_param_for_module", placing),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        unsharded_construction(),
    ):
        yield


@contextmanager
def sparing_sharded_layers() -> Iterator[None]:
    """Keep transformers from working out first values for layers that are loaded and sharded, and so have no shape."""
    initialise = PreTrainedModel._initialize_weights

    def unless_loaded(model: Any, module: nn.Module, *arguments: Any) -> None:
        tensors = [*module.parameters(), *module.buffers()]
        if not (tensors and all(is_sharded(each) and hasattr(each, "_is_hf_initialized") for each in tensors)):
            initialise(model, module, *arguments)

    with patch.object(PreTrainedModel, "_initialize_weights", unless_loaded):
        yield


def forget_quantiser(model: Any) -> None:
    """Make a model that was loaded from a 4-bit checkpoint look plain, so that no library treats it in its own way."""
    for name in ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "hf_device_map"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    for module in model.modules():
        vars(module).pop("is_quantized", None)
        vars(getattr(module, "config", module)).pop("_is_quantized", None)
    # Saving would undo these, and look for scales that are gone.
    kept = [each for each in model._weight_conversions if not any("absmax" in name for name in each.source_patterns)]
    model._weight_conversions = kept
