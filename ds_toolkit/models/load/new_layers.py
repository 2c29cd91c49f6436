"""Initialise the layers that a model's files lack, such as a classifier's head."""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from ds_toolkit.compat.deepspeed.zero3 import full_shape, gathered


def label_layer(model: nn.Module) -> str:
    """Return the path of a classifier's last layer, which has one row for each label."""
    return [str(path) for path, module in model.named_modules() if isinstance(module, nn.Linear)][-1]


def skip_layer_options(path: str) -> dict[str, Any]:
    """Return the `from_pretrained` options that skip a stored layer of another size.

    `key_mapping` is for ZeRO-3's loader, and `ignore_mismatched_sizes` is for the ordinary loader.
    """
    return {"key_mapping": {rf"^{re.escape(path)}\.": "replaced."}, "ignore_mismatched_sizes": True}


def draw_missing_layers(model: Any, missing: Collection[str], seed: int) -> list[str]:
    """Initialise the linear layers whose weights are missing, and return their paths.

    transformers initialises them too, but its values differ under ZeRO-3, between pipeline stages and by precision.
    """
    loaded = {parameter for name, parameter in model.named_parameters(remove_duplicate=False) if name not in missing}
    linear = {path: layer for path, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    layers = {path: layer for path, layer in linear.items() if layer.weight not in loaded}
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(seed)
    spread = getattr(config, "initializer_range", None) or getattr(config, "init_std", None) or 0.02
    for layer in layers.values():
        weight = torch.normal(0.0, spread, full_shape(layer.weight), generator=generator)
        with gathered(layer.parameters(), write=True), torch.no_grad():
            layer.weight.copy_(weight)
            if layer.bias is not None:
                layer.bias.zero_()
    return list(layers)
