"""The random numbers of a forward pass, such as dropout's, NEFTune's and a router's: finding and stopping them."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.torch.private import TorchDispatchMode, declared_arguments, tree_leaves


class NoiseWatch(TorchDispatchMode):
    """Watches the operators. Comparing two passes would not do: a new adapter's output is zero whatever it drops."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_noise = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            values = {each.name: each.default_value for each in declared_arguments(func)}
            values |= dict(zip(values, args, strict=False)) | (kwargs or {})
            # Attention and dropout have the tag whatever their rate. LayerDrop draws one number even where it is off.
            rate = values.get("dropout_p", values.get("p") if "dropout" in func.name() else 1)
            self.has_seen_noise |= (
                bool(rate) and values.get("train") is not False and tree_leaves(result)[0].numel() > 1
            )
        return result


def is_noise_rate(name: str, value: Any) -> bool:
    """Whether this attribute of a config or a module says how much noise there is."""
    return isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "jitter_noise"))


def turn_off_noise(model: nn.Module) -> None:
    """Set the rates in a built model and its adapter to zero. Its config stays as it is."""
    for module in model.modules():
        vars(module).update({name: 0.0 for name, value in vars(module).items() if is_noise_rate(name, value)})
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def draws_noise(model: nn.Module, forward: Callable[[], object]) -> bool:
    """Whether a forward pass of this model draws random numbers in training mode."""
    watch = NoiseWatch()
    with ExitStack() as undo:
        for module in model.modules():
            # transformers' `train` may also swap the modules' `forward`, which a pipeline's relay has replaced.
            undo.enter_context(patched(module, "training", True))
        with watch:
            forward()
    return watch.has_seen_noise
