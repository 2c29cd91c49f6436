"""Run DeepSpeed's sequence parallelism (Ulysses) without a process group, so that the planner can trace it."""

from contextlib import AbstractContextManager
from types import SimpleNamespace

from ds_toolkit.compat.patching import patched


def without_exchange(size: int) -> AbstractContextManager[None]:
    """Make Ulysses allocate its buffers as if there were `size` ranks, but skip its all-to-all."""
    from deepspeed.sequence import layer

    stand_in = SimpleNamespace(get_world_size=lambda _group: size, all_to_all_single=lambda *_, **__: None)
    return patched(layer, "dist", stand_in)
