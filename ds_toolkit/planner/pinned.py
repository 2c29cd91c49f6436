"""The host memory that torch's allocator of pinned buffers takes beyond their size."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ds_toolkit.compat.torch.cuda_allocator import can_pin_exact_sizes

if TYPE_CHECKING:
    from ds_toolkit.planner.memory_models import Setup


def pinned_excess(setup: "Setup", held: Iterable[float], freed: Iterable[float] = ()) -> float:
    """The excess bytes for pinned buffers of these sizes, where the run cannot pin exact sizes.

    Each `held` buffer is rounded up to a power of two. Each `freed` one is too, and stays in the allocator's cache.
    """
    if not setup.on_gpus or can_pin_exact_sizes(setup.offloads_activations):
        return 0
    return sum(_rounded(size) - size for size in held) + sum(map(_rounded, freed))


def _rounded(size: float) -> float:
    return 2.0 ** math.ceil(math.log2(size)) if size else 0
