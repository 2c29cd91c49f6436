"""Keep trained fp32 experts in autocast's type while text is generated, as autocast's cache does for other weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from ds_toolkit.compat.torch.private import parameter_slots
from ds_toolkit.models.experts import fused_experts
from ds_toolkit.ops.loss.head_loss import product_dtype


@contextmanager
def experts_cast_once(model: nn.Module) -> Iterator[None]:
    """Without this, every new token would cast all experts anew, which takes far longer than its own products."""
    with ExitStack() as undo:
        for path, slots in fused_experts(model).items():
            parameters = parameter_slots(model.get_submodule(path))
            for slot in slots:
                weight = parameters.get(slot)
                if weight is not None and weight.requires_grad and (dtype := product_dtype(weight)) != weight.dtype:
                    parameters[slot] = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
                    undo.callback(parameters.update, {slot: weight})
        yield
