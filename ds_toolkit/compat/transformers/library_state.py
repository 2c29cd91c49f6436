"""Isolate the global state of accelerate and transformers, for a model that trains in the user's own Python process.

Those libraries keep a training run's state in globals, and seed the whole process. Without isolation, training would
affect the user's other code.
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
    """One model's copy of the global state of accelerate and transformers, which is in effect only inside `swapped_in`.

    The state must not stay in effect: after a ZeRO-3 run, transformers would shard the next model that the user loads.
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
        """Put this model's copy of accelerate's and transformers' global state into effect inside the `with` block.

        Afterwards, restore the previous global state, random generators and warning filters.
        """
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        with torch.random.fork_rng(gpus), warnings.catch_warnings(), torch.enable_grad(), ExitStack() as undo:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            self._swap()
            undo.callback(self._swap)
            yield
