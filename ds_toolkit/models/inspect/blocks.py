"""Find a transformers model's blocks: the repeated layers that are compiled, and gathered by ZeRO-3, as units."""

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.transformers.private import unsplit_class_names


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    """Return the outermost module lists, by path."""
    stacks: dict[str, nn.ModuleList] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(path.startswith(f"{outer}.") for outer in stacks):
            stacks[path] = module
    return stacks


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the members of the module lists that the model declares as units, and therefore calls as a whole.

    A module that is not a transformers model has no blocks.
    """
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    unsplit = {name for part in parts for name in unsplit_class_names(part) or ()}
    # A pipeline stage replaces blocks with stand-ins. The first module of a stand-in is the real block.
    members = dict.fromkeys(next(member.modules()) for stack in stacks_of(model).values() for member in stack)
    return [
        block for block in members if isinstance(block, GradientCheckpointingLayer) or type(block).__name__ in unsplit
    ]
