"""Liger's Triton kernels for norms, rotary embeddings and MLPs. The loss stays the toolkit's own."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ds_toolkit.compat.torch.triton_interpreter import complete_interpreter
from ds_toolkit.compat.transformers.private import apply_liger_kernels
from ds_toolkit.errors import UserError, require_extra
from ds_toolkit.utils.triton_trial import triton_disabled_reason


def require_liger(device: torch.device) -> None:
    # Triton's interpreter runs the kernels on a CPU, slowly, for tests.
    if device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise UserError("Liger's kernels run on GPUs only. Drop --use_liger_kernel, or use --torch_compile.")
    require_extra("liger_kernel", "liger", "--use_liger_kernel")
    if device.type != "cuda":
        complete_interpreter()
    elif reason := triton_disabled_reason(device):
        raise UserError(f"--use_liger_kernel cannot run here: {reason}. Mend that, or drop the flag.")


def liger_obstacle(model: Any) -> str | None:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    kind = model.config.model_type
    return None if kind in MODEL_TYPE_TO_APPLY_LIGER_FN else f"Liger has no kernels for {kind} models"


class LigerKernels:
    """Liger's changes to a model, in force within `applied`.

    Liger rewrites the model's layers and transformers' modules for good, so that no other model of the architecture
    could run on a CPU again. Its changes are therefore recorded and undone here.
    """

    def __init__(self, model: nn.Module) -> None:
        sources = [module for name, module in sys.modules.items() if name.startswith("transformers.models.")]
        before = [(vars(owner), dict(vars(owner))) for owner in (*model.modules(), *sources)]
        apply_liger_kernels(model)
        self._changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for space, earlier in before:
            changed = {
                name: value for name, value in space.items() if name not in earlier or earlier[name] is not value
            }
            # A package gains the modules that Liger has imported.
            if changed and "__path__" not in space:
                self._changes.append((space, changed))
                _restore(space, changed, earlier)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for space, changed in self._changes:
                undo.callback(_restore, space, changed, {name: space[name] for name in changed.keys() & space.keys()})
                space.update(changed)
            yield


def _restore(space: dict[str, Any], changed: dict[str, Any], earlier: dict[str, Any]) -> None:
    for name in changed:
        if name in earlier:
            space[name] = earlier[name]
        else:
            del space[name]
