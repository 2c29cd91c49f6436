"""Keep a model that trains in the caller's process from changing that process's global state.

accelerate and transformers keep the state of one training run in globals, and seed the whole process.
"""

import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

_VARIABLES = (
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "ACCELERATE_BYPASS_DEVICE_MAP",
    "DS_ACCELERATOR",
)


class LibraryState:
    """The libraries' global state for one model, which is in effect only inside `swapped_in`.

    If a ZeRO-3 run's state stayed in effect, transformers would shard the next model that the caller loads.
    """

    def __init__(self) -> None:
        self._states: dict[type, dict[str, Any]] = {}
        self._deepspeed: Any = None
        self._variables: dict[str, str] = {}

    def _swap(self) -> None:
        from accelerate.state import AcceleratorState, GradientState, PartialState
        from transformers.integrations import deepspeed

        for owner in (PartialState, AcceleratorState, GradientState):
            current = dict(owner._shared_state)
            owner._shared_state.clear()
            owner._shared_state.update(self._states.get(owner, {}))
            self._states[owner] = current
        config = deepspeed._hf_deepspeed_config_weak_ref
        deepspeed._hf_deepspeed_config_weak_ref, self._deepspeed = self._deepspeed, config
        variables = {name: os.environ.pop(name) for name in _VARIABLES if name in os.environ}
        os.environ.update(self._variables)
        self._variables = variables

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Swap this state in. Afterwards, restore the caller's state, random generators and warning filters."""
        with ExitStack() as undo:
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            undo.enter_context(torch.random.fork_rng(gpus))
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            undo.enter_context(warnings.catch_warnings())
            undo.enter_context(torch.enable_grad())
            self._swap()
            undo.callback(self._swap)
            yield
