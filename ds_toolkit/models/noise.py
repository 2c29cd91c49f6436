"""Finding out whether a forward pass draws random numbers, as dropout, NEFTune and a router's jitter do."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class NoiseWatch(TorchDispatchMode):
    """Watches the operators. Comparing two passes would not do: a new adapter's output is zero whatever it drops."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.has_seen_noise = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags:
            declared = func._schema.arguments
            values = {each.name: each.default_value for each in declared}
            values |= dict(zip(values, args, strict=False)) | (kwargs or {})
            # Attention and dropout have the tag whatever their rate. LayerDrop draws one number even where it is off.
            rate = values.get("dropout_p", values.get("p") if "dropout" in func.name() else 1)
            self.has_seen_noise |= (
                bool(rate) and values.get("train") is not False and tree_leaves(result)[0].numel() > 1
            )
        return result


def draws_noise(model: nn.Module, forward: Callable[[], object]) -> bool:
    """Whether a forward pass of this model draws random numbers in training mode."""
    watch = NoiseWatch()
    with ExitStack() as undo:
        for module in model.modules():
            # transformers' `train` may also swap the modules' `forward`, which a pipeline's relay has replaced.
            undo.enter_context(patch.object(module, "training", True))
        with watch:
            forward()
    return watch.has_seen_noise
