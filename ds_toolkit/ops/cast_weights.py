"""Cast a model's trained fp32 weights to the autocast dtype once before generating, instead of once for each token.

Autocast's own cache covers neither fused experts nor compiled blocks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ds_toolkit.compat.torch.private import parameter_slots
from ds_toolkit.models.experts import fused_experts
from ds_toolkit.ops.loss.head_loss import product_dtype


@contextmanager
def weights_cast_once(model: nn.Module) -> Iterator[None]:
    """Replace the trained linear layers' and fused experts' weights with copies in the autocast dtype, for the block.

    Casting a weight takes far longer than multiplying a few tokens by it.
    """
    # An adapter is left alone, because it is small, and peft's variants compute with its weights outside any product.
    linear = {
        path: ["weight"] for path, layer in model.named_modules() if type(layer) is nn.Linear and "lora_" not in path
    }
    with ExitStack() as undo:
        for path, slots in (linear | dict(fused_experts(model))).items():
            parameters = parameter_slots(model.get_submodule(path))
            for slot in slots:
                weight = parameters.get(slot)
                if weight is not None and weight.requires_grad and (dtype := product_dtype(weight)) != weight.dtype:
                    parameters[slot] = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
                    undo.callback(parameters.update, {slot: weight})
        yield
