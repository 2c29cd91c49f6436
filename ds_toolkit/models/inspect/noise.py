"""Detect and turn off randomness in a forward pass, such as dropout, NEFTune and a router's jitter."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ds_toolkit.compat.patching import all_entered, patched
from ds_toolkit.compat.torch.private import TorchDispatchMode, declared_arguments, tree_leaves


class NoiseWatch(TorchDispatchMode):
    """A dispatch mode that sets `has_seen_noise` when an operator draws random numbers.

    Comparing the outputs of two passes would not be enough. It would miss LoRA's dropout, because a new adapter always
    outputs zero.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_noise = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            values = {argument.name: argument.default_value for argument in declared_arguments(func)}
            values |= dict(zip(values, args, strict=False)) | (kwargs or {})
            # Check the rate, because attention and dropout are tagged as random even at a rate of 0. Ignore a draw of a
            # single number, because LayerDrop makes one even when it is off.
            rate = values.get("dropout_p", values.get("p") if "dropout" in func.name() else 1)
            self.has_seen_noise |= (
                bool(rate) and values.get("train") is not False and tree_leaves(result)[0].numel() > 1
            )
        return result


def is_noise_rate(name: str, value: Any) -> bool:
    """Whether this attribute of a config or a module is a dropout rate or a jitter amount."""
    return isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "jitter_noise"))


def turn_off_noise(model: nn.Module) -> None:
    """Set all dropout and jitter rates of a built model and its adapter to zero. The config is not changed."""
    for module in model.modules():
        vars(module).update({name: 0.0 for name, value in vars(module).items() if is_noise_rate(name, value)})
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def draws_noise(model: nn.Module, forward: Callable[[], object]) -> bool:
    """Whether a forward pass of this model draws random numbers in training mode."""
    # Set `training` directly, because transformers' `train` may also swap a module's `forward`, which
    # `parallel/relay.py` has already replaced in a pipeline.
    with all_entered(patched(module, "training", True) for module in model.modules()), NoiseWatch() as watch:
        forward()
    return bool(watch.has_seen_noise)
