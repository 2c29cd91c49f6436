"""Choose which of a model's weights are stored in 4 bits, and quantise each of those weights as it loads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ds_toolkit.compat.torch.private import parameter_slots
from ds_toolkit.compat.transformers.loading import mark_as_loaded
from ds_toolkit.compat.transformers.private import fp32_module_names
from ds_toolkit.models import four_bit
from ds_toolkit.models.expert_shards import ExpertShard
from ds_toolkit.models.experts import fused_experts

# This file in an adapter's folder records that the base was quantised on loading. It holds a `BitsAndBytesConfig`.
RECORD = "quantization_config.json"
RECORDED: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def is_4bit(stored: dict[str, Any] | None) -> bool:
    """Whether a `quantization_config` describes a 4-bit bitsandbytes checkpoint."""
    return bool(stored and (stored.get("load_in_4bit") or stored.get("_load_in_4bit")))


@dataclass(frozen=True)
class Quantisation:
    """The settings that decide which of a base model's weights are stored in 4 bits, and in which format."""

    # Whether weights are quantised as they load. In a checkpoint that is already in 4 bits, this affects only experts.
    on_loading: bool
    # The `quantization_config` of a checkpoint in 4 bits.
    stored: dict[str, Any] | None = None
    # Path suffixes of the modules that are trained in full (peft's `modules_to_save`).
    trained_whole: tuple[str, ...] = ()

    def formats(self, model: Any) -> dict[str, four_bit.Format]:
        """Map the name of each weight that should be stored in 4 bits to its 4-bit format.

        These weights belong to the linear layers that transformers would quantise, and to fused experts (a layer's
        experts stacked in 3D tensors).
        """
        stored = self.stored or RECORDED
        kind, is_nested = stored.get("bnb_4bit_quant_type", "fp4"), bool(stored.get("bnb_4bit_use_double_quant"))
        skipped = HfQuantizer.get_modules_to_not_convert(
            model, stored.get("llm_int8_skip_modules"), fp32_module_names(model)
        )
        modules, body = dict(model.named_modules()), set(model.base_model.modules())
        whole = {module for path in modules if path.endswith(self.trained_whole) for module in modules[path].modules()}
        formats = {}
        for path, module in modules.items():
            is_linear = type(module) is nn.Linear or isinstance(module, Conv1D)
            # A classifier's head lies outside the body.
            is_frozen = module in body and module not in whole
            if is_linear and should_convert_module(path, skipped) and (self.stored or is_frozen):
                shape = module.weight.shape[::-1] if isinstance(module, Conv1D) else module.weight.shape
                formats[f"{path}.weight"] = four_bit.Format(tuple(shape), kind, is_nested=is_nested)
        for path, slots in fused_experts(model).items():
            if self.on_loading and modules[path] not in whole:
                formats |= {
                    f"{path}.{slot}": four_bit.Format(tuple(getattr(modules[path], slot).shape)) for slot in slots
                }
        return formats

    def record_in(self, folder: Path) -> None:
        if self.on_loading:
            (folder / RECORD).write_text(json.dumps(RECORDED, indent=2) + "\n")


def _owner(model: nn.Module, name: str) -> tuple[Any, str]:
    path, _, slot = name.rpartition(".")
    return model.get_submodule(path), slot


def quantise_meta_model(model: Any, quantisation: Quantisation, dtype: torch.dtype) -> None:
    for name, form in quantisation.formats(model).items():
        module, slot = _owner(model, name)
        blank = torch.empty(form.nbytes // dtype.itemsize, dtype=dtype, device="meta")
        parameter_slots(module)[slot] = nn.Parameter(blank, False)
        four_bit.install(module, slot, form)


class Quantiser:
    """Quantises each weight right after transformers loads it, so that only one unquantised weight is in memory."""

    def __init__(self, quantisation: Quantisation, dtype: torch.dtype | None, device: torch.device) -> None:
        """Set up a quantiser that computes on `device`.

        The packed 4-bit data is viewed as `dtype`, or as the model's dtype if `dtype` is None.
        """
        self.quantisation, self.dtype, self.device = quantisation, dtype, device
        self._to_quantise: dict[str, four_bit.Format] = {}
        self._done: dict[str, four_bit.Format] = {}

    def prepare(self, model: Any, stored_dtype: torch.dtype) -> None:
        """Make the weights that will be quantised load in the dtype of the model's files, `stored_dtype`.

        Otherwise they would first be rounded to the run's precision, and the 4-bit values would depend on that
        precision.
        """
        self.dtype, formats = self.dtype or model.dtype, self.quantisation.formats(model)
        # In a 4-bit checkpoint, the quantised layers are already bitsandbytes modules, so `formats` omits them.
        self._to_quantise = formats if self.quantisation.on_loading else {}
        for name in self._to_quantise:
            module, slot = _owner(model, name)
            parameter_slots(module)[slot] = nn.Parameter(parameter_slots(module)[slot].to(stored_dtype), False)

    def receive(self, model: Any, name: str, shard: ExpertShard | None = None) -> bool:
        """Convert a weight that has just loaded to this toolkit's 4-bit storage, and return whether it was converted.

        A weight from a 4-bit checkpoint keeps its 4-bit values, which are only repacked. Any other weight is quantised
        if it is among the weights that `Quantisation.formats` selects. With a `shard`, only its experts are kept.
        """
        module, slot = _owner(model, name)
        weight = getattr(module, slot)
        assert self.dtype
        if (state := getattr(weight, "quant_state", None)) is not None:
            form = four_bit.Format(tuple(state.shape), state.quant_type, state.blocksize, state.nested)
            stored = four_bit.joined([(weight.data, state)], self.dtype)
            module.quant_state = None
        elif form := self._to_quantise.get(name):  # type: ignore[assignment]
            values = weight.data.to(self.device)
            stored = four_bit.quantise(values.T if isinstance(module, Conv1D) else values, form, self.dtype).cpu()
        else:
            return False
        if shard:
            stored, form = four_bit.part_of(stored, form, shard.index, shard.size)
        self._done[name] = form
        parameter_slots(module)[slot] = nn.Parameter(stored, False)
        mark_as_loaded(module, parameter_slots(module)[slot])
        return True

    def finish(self, model: Any) -> None:
        """After loading, make each layer whose weight was quantised compute with the 4-bit data."""
        # Keep the model's parameter order: peft nests and names the adapters of a layer's experts by that order.
        for name in [name for name, _ in model.named_parameters() if name in self._done]:
            (module, slot), form = _owner(model, name), self._done[name]
            module.__class__ = vars(module).pop("source_cls", type(module))
            if isinstance(module, Conv1D):
                module.nf, module.nx = form.shape
            four_bit.install(module, slot, form)
        for name in self._to_quantise.keys() - self._done.keys():
            # The checkpoint lacks this weight, so it belongs to a new layer, which stays unquantised.
            _owner(model, name)[0].to(self.dtype)
