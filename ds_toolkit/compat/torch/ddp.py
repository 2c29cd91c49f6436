"""Keep one copy of the gradients under DDP, instead of one in `.grad` and one in DDP's buckets.

DDP's option `gradient_as_bucket_view` is not enough under gradient accumulation, because it moves gradients into the
buckets only in a step's last backward pass. This module adds a hook that moves each gradient in the first backward
pass.

A parameter that gets no gradient in a step keeps `grad = None`. The optimizer then skips the parameter, as it would
without DDP.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ds_toolkit.compat.patching import patch_for_good


@contextmanager
def gradients_in_buckets(trainer: Any) -> Iterator[None]:
    """Make DDP store each gradient only in its communication bucket, instead of keeping a second copy in `.grad`.

    The Trainer must build its DDP wrapper inside the `with` block. The wrapper must have `find_unused_parameters` set,
    because otherwise DDP rebuilds its buckets.
    """
    trained = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    patch_for_good(trainer.accelerator.ddp_handler, "gradient_as_bucket_view", True)
    for parameter in trained:
        # Give each parameter a gradient, because DDP replaces each existing gradient with a view of its bucket. These
        # expanded zeros take no memory.
        parameter.grad = parameter.new_zeros(()).expand_as(parameter)
    try:
        yield
        for parameter in trained:
            hook = parameter.register_post_accumulate_grad_hook(partial(_move_into_bucket, parameter.grad))
            weakref.finalize(trainer.model_wrapped, hook.remove)
    finally:
        for parameter in trained:
            parameter.grad = None


def _move_into_bucket(bucket_view: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.data_ptr() != bucket_view.data_ptr():
        parameter.grad = bucket_view.copy_(parameter.grad)
