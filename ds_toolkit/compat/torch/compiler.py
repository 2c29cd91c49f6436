"""Set the private options of `torch.compile` that compiling a model block by block needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ds_toolkit.compat.patching import patch_for_good
from ds_toolkit.errors import UserError

# All blocks run the same code object, so their graphs count against one limit. A graph is needed for each kind of
# block, for each kind of mask, and for micro-batches of a single row.
_MOST_GRAPHS = 64


@contextmanager
def compiler_settings(is_selective: bool) -> Iterator[None]:
    """Set the private options of `torch.compile` that compiling block by block needs, inside the `with` block.

    With `is_selective`, a compiled block saves only what it cannot recompute without a matrix product or attention.

    If a version of torch lacks one of these options, torch raises an error.
    """
    # These imports take seconds, so only a run that compiles pays for them.
    from torch._dynamo import config as dynamo
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    with (
        # Fail at the limit on graphs, where torch would otherwise silently stop compiling. Treat floats, such as a
        # layer's epsilon, as constants.
        dynamo.patch(recompile_limit=_MOST_GRAPHS, fail_on_recompile_limit_hit=True, specialize_float=True),
        # Otherwise, two sizes that happen to be equal in the first micro-batch are assumed to be always equal.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        # Saving a transposed view of a weight for the backward pass would keep ZeRO-3 from freeing the weight.
        functorch.patch(recompute_views=True),
        # The second option makes attention, which is a custom operator, count as expensive to recompute.
        functorch.patch(aggressive_recomputation=is_selective, is_non_builtin_to_include=is_selective),
        # Dropout draws the same random numbers as in eager mode.
        inductor.patch(fallback_random=True),
    ):
        yield


def share_triton_cache(gpu: torch.device) -> None:
    """Set TRITON_CACHE_DIR to the folder that `torch.compile` would choose at its first compilation.

    This is done early so that the start-up check of Triton (`utils.triton_trial`) tests the folder that the run will
    really use.
    """
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    try:
        os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(gpu.index))
    except OSError as error:
        raise UserError(
            f"--torch_compile cannot make its cache ({error}). Set TORCHINDUCTOR_CACHE_DIR to a writable folder."
        ) from error


def show_allocations() -> None:
    """Make code that `torch.compile` generates for a CPU allocate its tensors through torch's dispatcher.

    Otherwise `TensorLedger`, which measures peak memory on a CPU, would not see those tensors.
    """

    def allocate(size: Any, stride: Any, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, stride, dtype=dtype, device="cpu")

    patch_for_good(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)


def graphs_compiled() -> int:
    """Return how many graphs this process has compiled so far."""
    from torch._dynamo.utils import counters

    return int(counters["stats"]["unique_graphs"])
