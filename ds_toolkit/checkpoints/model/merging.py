"""Prepare a peft model for merging its adapter one layer at a time, and measure what rounding the merge would lose."""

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


def unload_adapter(model: Any) -> tuple[Any, dict[nn.Module, list[Any]]]:
    """Return the base model without its adapter, and for each base layer the adapter layers still to be merged."""
    was_tied = bool(
        model.get_output_embeddings() and model.all_tied_weights_keys and not model.config.is_encoder_decoder
    )
    unties = adapts_tied_weights(model)
    tuners: list[Any] = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for module in model.modules():
        if isinstance(module, ModulesToSaveWrapper):
            # Keep the trained copy. `unload` would restore the untrained layer, such as a classifier's random head.
            module.original_module = active_layer(module)
    plain = model.unload()
    head = plain.get_output_embeddings()
    if unties:
        # Untie the output head. In a shared matrix, the embeddings' update and the head's update would each affect
        # both.
        head.weight = nn.Parameter(head.weight.detach().clone())
    # The embeddings and the head are also untied if the adapter trained a copy of either.
    if was_tied and head.weight is not plain.get_input_embeddings().weight:
        plain.config.tie_word_embeddings = plain.config.get_text_config().tie_word_embeddings = False
    unmerged: dict[nn.Module, list[Any]] = defaultdict(list)
    for tuner in tuners:
        if isinstance(tuner, TrainableTokensLayer):
            # This layer overwrites rows instead of adding to them, so merging it twice into a tied weight is safe.
            tuner.float().merge()
        else:
            unmerged[tuner.get_base_layer()].append(tuner)
    return plain, unmerged


@torch.no_grad()
def fraction_after_rounding(model: Any, dtype: torch.dtype) -> float:
    """Return the fraction of a LoRA adapter's update that survives rounding the merged weights to `dtype`.

    An update of less than half the gap between two numbers of that dtype is rounded back to the base weight. The
    fraction is the projection of the rounded update onto the exact update, over a sample of the layers.
    """
    layers: list[Any] = [module for module in model.modules() if isinstance(module, LoraLayer)]
    surviving = total = 0.0
    for layer in random.Random(0).sample(layers, min(len(layers), _SAMPLED_LAYERS)):
        weight = layer.get_param() if hasattr(layer, "get_param") else layer.get_base_layer().weight
        change = layer.get_delta_weight(model.active_adapter).float()
        rounded = (weight + change).to(dtype).float() - weight.to(dtype)
        surviving += float((rounded * change).sum())
        total += float(change.square().sum())
    return surviving / total if total else 1.0
