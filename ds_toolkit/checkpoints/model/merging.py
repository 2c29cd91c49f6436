"""Taking an adapter off its base, to merge it a layer at a time."""

import random
from collections import defaultdict
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from ds_toolkit.models.load.lora import active_layer, adapts_tied_weights

_SAMPLED_LAYERS = 16


def without_adapter(model: Any) -> tuple[Any, dict[nn.Module, list[Any]]]:
    """The base model, and for each of its layers the adapter's layers that have yet to be merged into it."""
    was_tied = bool(
        model.get_output_embeddings() and model.all_tied_weights_keys and not model.config.is_encoder_decoder
    )
    unties = adapts_tied_weights(model)
    tuners: list[Any] = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            # Unloading would put the untrained layer back, such as a classifier's random head.
            module.original_module = active_layer(module)
    plain = model.unload()
    head = plain.get_output_embeddings()
    if unties:
        # Merged into one matrix, the embeddings' change would reach the head too, and the head's the embeddings.
        head.weight = nn.Parameter(head.weight.detach().clone())
    # They also part where the adapter trains a copy of either.
    if was_tied and head.weight is not plain.get_input_embeddings().weight:
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    unmerged: dict[nn.Module, list[Any]] = defaultdict(list)
    for tuner in tuners:
        if isinstance(tuner, TrainableTokensLayer):
            # It replaces rows, so each of the layers that share a weight may merge it.
            tuner.float().merge()
        else:
            unmerged[tuner.get_base_layer()].append(tuner)
    return plain, unmerged


@torch.no_grad()
def share_after_rounding(model: Any, dtype: torch.dtype) -> float:
    """The share of a LoRA adapter's change that is left once the merged weights are rounded to `dtype`.

    A change of less than half the gap between two numbers of that type is rounded back to the base's weight. The share
    is measured along the change, on a sample of the layers.
    """
    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    left = whole = 0.0
    for layer in random.Random(0).sample(layers, min(len(layers), _SAMPLED_LAYERS)):
        weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
        change = layer.get_delta_weight(model.active_adapter).float()
        rounded = (weight + change).to(dtype).float() - weight.to(dtype)
        left += float((rounded * change).sum())
        whole += float(change.square().sum())
    return left / whole if whole else 1.0
