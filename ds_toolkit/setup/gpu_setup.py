"""Prepare a rank's GPU before the first tensor is allocated on it."""

import torch

from ds_toolkit.compat.torch.compiler import share_triton_cache
from ds_toolkit.compat.torch.cuda_allocator import use_expandable_segments
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.triton_trial import triton_disabled_reason


def set_up_gpu(settings: Settings, world: World) -> None:
    """Set the CUDA allocator's options, and test whether Triton works. All ranks must call this together."""
    use_expandable_segments(world.device)
    if settings.torch_compile:
        share_triton_cache(world.device)
    do_without_broken_triton(world)


def do_without_broken_triton(world: World) -> None:
    """Turn off torch's Triton kernels on each rank where Triton does not work, and tell the user once."""
    reasons = world.gather(triton_disabled_reason(world.device))
    # torch 2.13 computes some matrix products with Triton, such as the one in every rotary embedding.
    if reasons[world.rank] and hasattr(torch.backends, "python_native"):
        torch.backends.python_native.triton.disable()  # type: ignore[attr-defined]
    if failed := [rank for rank, reason in enumerate(reasons) if reason]:
        where = f" on rank {', '.join(map(str, failed))}" if len(failed) < world.size else ""
        notify(f"Running without Triton's kernels{where}, which may be slower: {reasons[failed[0]]}.")
