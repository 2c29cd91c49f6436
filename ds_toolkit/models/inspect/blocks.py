"""Find a model's transformer blocks. `torch.compile` compiles one block at a time, and ZeRO-3 gathers one at a time."""

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.transformers.private import unsplit_class_names


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Return each `nn.ModuleList` of the model that is not nested inside another, keyed by its path."""
    stacks: dict[str, nn.ModuleList] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(path.startswith(f"{outer}.") for outer in stacks):
            stacks[path] = module
    return stacks


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the model's transformer blocks. A model that is not built on transformers has none.

    The candidates are the members of the model's outermost `nn.ModuleList`s. A candidate counts if it is a
    `GradientCheckpointingLayer`, or if its class is in `_no_split_modules`. Other candidates do not count, because the
    model might call their submodules directly.
    """
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    unsplit = {name for part in parts for name in unsplit_class_names(part) or ()}
    # A pipeline stage may have replaced a block with a wrapper, whose `modules()` yields the real block first.
    members = dict.fromkeys(next(member.modules()) for stack in stacks_of(model).values() for member in stack)
    return [
        block for block in members if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in unsplit
    ]
