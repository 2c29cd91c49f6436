"""Find the modules of a model that a forward pass never uses, such as the vision tower when the input is text."""

from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ds_toolkit.models.inspect.anatomy import TRACE_FAILURES, parameters_behind
from ds_toolkit.models.inspect.blocks import stacks_of
from ds_toolkit.models.inspect.meta_model import (
    CountedProducts,
    fill_with_fakes,
    fill_with_zeros,
    stand_in_inputs,
    traceable_meta_model,
)
from ds_toolkit.models.source import ModelSource

_TOKENS = 4


def unreached_modules(source: ModelSource, trust_remote_code: bool, inputs: dict[str, Any] | None = None) -> list[str]:
    """Return the paths of the modules that a forward pass never uses. Children of a listed module are not listed.

    The pass runs on `inputs`, or by default on a dummy text. If the pass cannot be traced, the list is empty.
    """
    try:
        model = traceable_meta_model(source.auto_class, source.config, trust_remote_code=trust_remote_code)
        weights = dict(model.named_parameters(remove_duplicate=False))
        names, called = (fill_with_fakes if inputs else fill_with_zeros)(model), set[nn.Module]()
        layers = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear)}
        for layer in layers.values():
            layer.register_forward_pre_hook(lambda layer, _: called.add(layer))
        with (
            torch.random.fork_rng([]),
            torch.enable_grad(),
            nullcontext() if inputs else CountedProducts(),
            saved_tensors_hooks(lambda _: None, lambda _: Tensor()),
        ):
            output = model.train()(**inputs or stand_in_inputs(model, _TOKENS, _TOKENS))[0]
    except TRACE_FAILURES:
        return []
    reached = {weights[names[leaf]] for leaf in parameters_behind(output) if leaf in names}

    # Also search the lists of blocks, because the language model may not use a vision tower's last blocks.
    stacks = [*stacks_of(model).values()] if inputs else []

    def search(parent: nn.Module, prefix: str) -> Iterator[str]:
        for name, module in parent.named_children():
            held = {weights[key] for key, _ in module.named_parameters(prefix + name, remove_duplicate=False)}
            if held and not held & reached:
                yield prefix + name
            # Do not search other module collections: other tokens may use other members, as they do with experts.
            elif not isinstance(module, nn.ModuleList | nn.ModuleDict) or module in stacks:
                yield from search(module, f"{prefix}{name}.")

    # If the model reads a layer's weight without calling the layer, an adapter on that layer never runs.
    read = [path for path, layer in layers.items() if layer not in called and weights[f"{path}.weight"] in reached]
    return [
        *search(model, ""),
        *(f"{path}.{part}" for path in read for part in ("lora_A", "lora_B", "lora_magnitude_vector")),
    ]
