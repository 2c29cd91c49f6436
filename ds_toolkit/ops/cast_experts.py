"""Cast a model's trained fp32 experts to the autocast dtype once before generating, instead of once for each token.

Autocast's cache already does this for the other weights.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ds_toolkit.compat.torch.private import parameter_slots
from ds_toolkit.models.experts import fused_experts
from ds_toolkit.ops.loss.head_loss import product_dtype


@contextmanager
def experts_cast_once(model: nn.Module) -> Iterator[None]:
    """Replace the trained fused experts with copies in the autocast dtype inside the `with` block.

    Otherwise every generated token would cast all experts again, which takes far longer than the token's matrix
    products.
    """
    with ExitStack() as undo:
        for path, slots in fused_experts(model).items():
            parameters = parameter_slots(model.get_submodule(path))
            for slot in slots:
                weight = parameters.get(slot)
                if weight is not None and weight.requires_grad and (dtype := product_dtype(weight)) != weight.dtype:
                    parameters[slot] = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
                    undo.callback(parameters.update, {slot: weight})
        yield
