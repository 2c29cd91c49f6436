"""Hook into `from_pretrained`, and edit the private attributes that it sets on a model."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn
from transformers import PreTrainedModel, core_model_loading, modeling_utils

from ds_toolkit.compat.deepspeed.zero3 import is_sharded, unsharded_construction
from ds_toolkit.compat.patching import patch_for_good, patched


@contextmanager
def one_weight_at_a_time(prepare: Callable[[Any], None], receive: Callable[[Any, str], None]) -> Iterator[None]:
    """Make `from_pretrained` read its tensors one by one, so that each can be quantised before the next is read.

    `prepare(model)` is called before any tensor loads. `receive(model, name)` is called after each tensor loads.

    transformers' own quantisation is not used, because it skips experts. Under ZeRO-3, it also loads the whole model on
    every rank.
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


@contextmanager
def selecting_values(is_skipped: Callable[[str], bool], select: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Make `from_pretrained` load only some values. Enter this before `one_weight_at_a_time`.

    A tensor of the files is not read if `is_skipped(key)`. The model's tensor `name` gets `select(name, values)`.
    """
    load, place = modeling_utils.convert_and_load_state_dict_in_model, core_model_loading.set_param_for_module

    def loading(model: Any, state_dict: dict[str, Any], **options: Any) -> Any:
        return load(model, {key: tensor for key, tensor in state_dict.items() if not is_skipped(key)}, **options)

    def placing(model: Any, name: str, values: Tensor, *others: Any) -> None:
        place(model, name, select(name, values), *others)

    with (
        patched(modeling_utils, "convert_and_load_state_dict_in_model", loading),
        patched(core_model_loading, "set_param_for_module", placing),
    ):
        yield


def mark_as_loaded(module: Any, parameter: Any) -> None:
    """Mark a parameter and its module as initialised, so that `from_pretrained` does not give them random values.

    Call this after replacing a loaded parameter with a new object, because the new object lacks transformers' mark.
    """
    parameter._is_hf_initialized = module._is_hf_initialized = True


def sparing_sharded_layers() -> AbstractContextManager[None]:
    """Keep `from_pretrained` from initialising a layer whose weights are already loaded and sharded by ZeRO-3.

    transformers would otherwise run its initialisation on the layer's tensors, which look empty while they are sharded.
    """
    initialise = PreTrainedModel._initialize_weights

    def unless_loaded(model: Any, module: nn.Module, *arguments: Any) -> None:
        tensors = [*module.parameters(), *module.buffers()]
        if not (tensors and all(is_sharded(tensor) and hasattr(tensor, "_is_hf_initialized") for tensor in tensors)):
            initialise(model, module, *arguments)

    return patched(PreTrainedModel, "_initialize_weights", unless_loaded)


def forget_quantiser(model: Any) -> None:
    """Remove the attributes that loading a 4-bit checkpoint sets, so that libraries treat the model as unquantised."""
    for name in ("hf_quantizer", "quantization_method", "is_loaded_in_4bit", "hf_device_map"):
        vars(model).pop(name, None)
    vars(model.config).pop("quantization_config", None)
    for module in model.modules():
        vars(module).pop("is_quantized", None)
        vars(getattr(module, "config", module)).pop("_is_quantized", None)
    # Saving would reverse these conversions, and look for bitsandbytes' scales ("absmax"), which no longer exist.
    drop_conversions(model, lambda conversion: any("absmax" in name for name in conversion.source_patterns))


def drop_conversions(model: Any, is_dropped: Callable[[Any], bool]) -> None:
    """Keep `save_pretrained` from reversing some renamings and fusions of weights that `from_pretrained` applied.

    `is_dropped` gets each of transformers' conversion objects, and returns True if saving should not reverse it.
    """
    # A model that transformers has dequantised has no `_weight_conversions`.
    if hasattr(model, "_weight_conversions"):
        model._weight_conversions = [
            conversion for conversion in model._weight_conversions if not is_dropped(conversion)
        ]


def always_save_every_weight(model: Any) -> None:
    """Make `save_pretrained` also write weights that the class treats as constant, such as Marian's position table."""
    patch_for_good(model, "_keys_to_ignore_on_save", None)


def turn_off_hub_kernels(model: nn.Module) -> None:
    """Give a model that the user has loaded its stock layers back.

    On a machine with a GPU, `from_pretrained` marks the model to use kernels from the Hub. The first call of `train` on
    the GPU would then download and run them, and fail on a machine without a network.
    """
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.use_kernels:
            part.use_kernels = False
