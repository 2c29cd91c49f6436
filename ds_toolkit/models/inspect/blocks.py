"""A transformers model's blocks: the repeated layers that are compiled, and that ZeRO-3 gathers, as a whole."""

from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.transformers.private import unsplit_class_names


def stacks_of(model: nn.Module) -> dict[str, nn.ModuleList]:
    """The outermost module lists, by path."""
    stacks: dict[str, nn.ModuleList] = {}
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not any(path.startswith(f"{outer}.") for outer in stacks):
            stacks[path] = module
    return stacks


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of its stacks that the model declares as units, and so calls as a whole. A plain module has none."""
    parts = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    unsplit = {name for part in parts for name in unsplit_class_names(part) or ()}
    # A stage puts stand-ins into its stacks, whose first module is the block itself.
    members = dict.fromkeys(next(member.modules()) for stack in stacks_of(model).values() for member in stack)
    return [each for each in members if isinstance(each, GradientCheckpointingLayer) or type(each).__name__ in unsplit]
