"""Run ZeRO-3's reduce-scatter over gloo as an all-reduce in place.

gloo has no reduce-scatter of its own. torch copies the input, all-reduces the copy, and copies this rank's part to the
output. ZeRO-3's output is a view of its input, so an all-reduce in place gives the same result without the copies.

On GPUs, this also avoids a wrong gradient. DeepSpeed copies the input and the output to the host separately for gloo,
and then copies both back, so the unreduced input overwrites the result.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ds_toolkit.compat.patching import patch_for_good
from ds_toolkit.compat.torch.collectives import counted_as_reduce_scatter


def reduce_scatter_in_place() -> None:
    from deepspeed import comm
    from deepspeed.runtime.comm import coalesced_collectives

    def reduce_scatter(whole: Tensor, own_part: Tensor, group: Any = None) -> None:
        if dist.get_backend(group) == "gloo" and own_part.untyped_storage() is whole.untyped_storage():
            with counted_as_reduce_scatter():
                comm.all_reduce(whole, group=group)
        else:
            comm.reduce_scatter_fn(own_part, whole, group=group)

    patch_for_good(coalesced_collectives, "_torch_reduce_scatter_fn", reduce_scatter)
