"""Recognise the layers and tensors of DeepSpeed's expert parallelism (AutoEP), by their private attributes."""

from torch import Tensor, nn


def is_autoep_layer(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_autoep_layer", False))


def is_expert_shard(tensor: Tensor) -> bool:
    return getattr(tensor, "ds_zero_placement_family", None) == "autoep_expert"
