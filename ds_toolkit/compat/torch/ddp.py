"""One copy of the gradients under DDP, not two.

`gradient_as_bucket_view` moves a gradient into its bucket only in the pass that exchanges it, so it saves nothing while
gradients accumulate. Here each moves in as soon as it exists. One that a step never makes stays None, and the optimizer
passes over it as in one process.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor


@contextmanager
def gradients_in_buckets(trainer: Any) -> Iterator[None]:
    """Make a DDP that the Trainer builds within this keep gradients in its buckets. It must never regroup those."""
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    trainer.accelerator.ddp_handler.gradient_as_bucket_view = True
    for parameter in trained:
        # DDP points the gradients that it finds at their places in its buckets. These take no memory until then.
        parameter.grad = parameter.new_zeros(()).expand_as(parameter)
    try:
        yield
        for parameter in trained:
            hook = parameter.register_post_accumulate_grad_hook(partial(_move_in, parameter.grad))
            weakref.finalize(trainer.model_wrapped, hook.remove)
    finally:
        for parameter in trained:
            parameter.grad = None


def _move_in(place: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.data_ptr() != place.data_ptr():
        parameter.grad = place.copy_(parameter.grad)
