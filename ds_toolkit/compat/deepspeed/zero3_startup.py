"""Skip three exchanges of the whole model that ZeRO-3 makes at start-up, and whose results nothing reads.

One exchange remains: rank 0 broadcasts the weights that it has read from the model's files.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import SimpleNamespace
from typing import Any

from transformers import modeling_utils

from ds_toolkit.compat.patching import all_entered, patched


def _skipped(*_: Any, **__: Any) -> Any:
    """Stand in for a collective, and return a handle that has nothing to wait for."""
    return SimpleNamespace(wait=lambda: None)


@contextmanager
def loading_with_one_exchange() -> Iterator[None]:
    """Keep `from_pretrained` from sending a parameter's empty storage between the ranks, inside the `with` block.

    DeepSpeed broadcasts each parameter when the model is built, before the parameter has its values. transformers then
    all-gathers the parameter, only to overwrite it with the values from the model's files.
    """
    from deepspeed import comm, zero

    shard = zero.Init._zero_init_param
    load: Any = modeling_utils._load_state_dict_into_zero3_model

    def shard_without_broadcast(*arguments: Any) -> None:
        with patched(comm, "broadcast", _skipped):
            shard(*arguments)

    def load_without_gather(*arguments: Any) -> Any:
        with patched(comm, "all_gather_into_tensor", _skipped):
            return load(*arguments)

    with (
        patched(zero.Init, "_zero_init_param", shard_without_broadcast),
        patched(modeling_utils, "_load_state_dict_into_zero3_model", load_without_gather),
    ):
        yield


def hooking_without_gather() -> AbstractContextManager[None]:
    """Keep a ZeRO-3 engine that is built inside the `with` block from all-gathering each parameter to add its hook.

    Only torch releases before 2.1 needed a parameter's data for that.
    """
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer

    add_hooks = Optimizer.create_reduce_and_remove_grad_hooks

    def without_gather(optimizer: Any) -> None:
        parameters = (parameter for group in optimizer.fp16_groups for parameter in group)
        with all_entered(patched(parameter, "all_gather", _skipped) for parameter in parameters):
            add_hooks(optimizer)

    return patched(Optimizer, "create_reduce_and_remove_grad_hooks", without_gather)
