"""The private settings of `torch.compile` that blocks need."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ds_toolkit.errors import UserError

# Blocks share their code, and so one count: for each kind of block, of mask and of batch with a single row.
_MOST_GRAPHS = 64


@contextmanager
def compiler_settings() -> Iterator[None]:
    # Imported here, since they take seconds.
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    with (
        # Past the limit torch would go on without compiling. A layer's scale or epsilon is a constant.
        dynamo.patch(recompile_limit=_MOST_GRAPHS, fail_on_recompile_limit_hit=True, specialize_float=True),
        # Sizes that happen to be equal in the first micro-batch would be taken as always equal.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # A weight's transpose, kept for the backward pass, would keep alive what ZeRO-3 has released.
        functorch.patch(recompute_views=True),
        # Dropout draws what it draws in eager mode.
        inductor.patch(fallback_random=True),
    ):
        yield


def share_triton_cache(gpu: torch.device) -> None:
    """Move Triton's cache into the compiler's now, as the first compilation would, so that a trial tests that one."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    try:
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(gpu.index))
    except OSError as error:
        raise UserError(
            f"--torch_compile cannot make its cache ({error}). Set TORCHINDUCTOR_CACHE_DIR to a writable folder."
        ) from error


def show_allocations() -> None:
    """Have compiled CPU code allocate through the dispatcher, where a count of tensor memory can see it."""

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    torch._C._dynamo.guards._empty_strided_cpu = allocate  # type: ignore[attr-defined]


def graphs_compiled() -> int:
    """The count of graphs that this process has compiled so far."""
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])
