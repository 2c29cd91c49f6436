"""Find the tensors that a transformers model keeps in fp32, and keep ZeRO-3 from rounding them."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.core_model_loading import build_glob_alternation

from ds_toolkit.compat.patching import patched


def names_loaded_in_fp32(model: Any, dtype: torch.dtype) -> set[str]:
    """Return the names of the tensors that `from_pretrained` loads in fp32 when it is asked for `dtype`."""
    patterns = list(model._get_dtype_plan(dtype))
    if not patterns:
        return set()
    expression = build_glob_alternation([*patterns])[0]
    return {name for name in model.state_dict() if expression.search(name)}


@contextmanager
def catching_rounded_values(names: Collection[str]) -> Iterator[dict[str, Tensor]]:
    """Save fp32 copies of parameters that `from_pretrained` rounds to half precision under ZeRO-3.

    Load the model inside the `with` block. The yielded dictionary gets the files' values for each parameter in `names`
    that was rounded. All ranks must enter the block, because rank 0 broadcasts the copies at its end.

    DeepSpeed rounds a parameter unless the model's class lists it among its fp32 modules. With parameter offload,
    DeepSpeed rounds the listed parameters too.
    """
    load, values = nn.Module._load_from_state_dict, dict[str, Tensor]()

    def catching(module: nn.Module, stored: dict[str, Tensor], prefix: str, *others: Any) -> None:
        for slot, parameter in module.named_parameters(recurse=False):
            name = prefix + slot
            if name in names and name in stored and parameter.dtype not in (torch.float32, stored[name].dtype):
                values[name] = stored[name].to(torch.float32, copy=True)
        load(module, stored, prefix, *others)

    with patched(nn.Module, "_load_from_state_dict", catching):
        yield values
    # Only rank 0 reads the files.
    message = [values]
    dist.broadcast_object_list(message, src=0)
    values.update(message[0])


def hold_in_fp32(module: nn.Module, slot: str) -> None:
    """Convert a module's frozen tensor to fp32, sharded or not. A tensor that is swapped to NVMe keeps its dtype."""
    from deepspeed.runtime.keep_in_fp32 import keep_tensors_in_fp32

    shard = getattr(getattr(module, slot), "ds_tensor", None)
    if shard is None or shard.final_location != "nvme":
        keep_tensors_in_fp32(module, re.compile(f"^{re.escape(slot)}$"))
