"""Apply Liger's Triton kernels for norms, rotary embeddings and MLPs. Liger's loss kernels are not used."""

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
        raise UserError(f"--use_liger_kernel cannot run here: {reason}. Fix that, or drop the flag.")


def liger_disabled_reason(model: Any) -> str | None:
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    kind = model.config.model_type
    return None if kind in MODEL_TYPE_TO_APPLY_LIGER_FN else f"Liger has no kernels for {kind} models"


class LigerKernels:
    """Liger's patches to a model, which are active only inside `applied`.

    Liger permanently patches the model's layers and transformers' Python modules, after which no model of that
    architecture could run on a CPU. So this class records the patches and undoes them.
    """

    def __init__(self, model: nn.Module) -> None:
        sources = [module for name, module in sys.modules.items() if name.startswith("transformers.models.")]
        before = [(vars(owner), dict(vars(owner))) for owner in (*model.modules(), *sources)]
        apply_liger_kernels(model)
        self._changes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        for namespace, earlier in before:
            changed = {
                name: value for name, value in namespace.items() if name not in earlier or earlier[name] is not value
            }
            # Skip packages: their only changes are the submodules that Liger imported.
            if changed and "__path__" not in namespace:
                self._changes.append((namespace, changed))
                _restore(namespace, changed, earlier)

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as undo:
            for namespace, changed in self._changes:
                undo.callback(
                    _restore, namespace, changed, {name: namespace[name] for name in changed.keys() & namespace.keys()}
                )
                namespace.update(changed)
            yield


def _restore(namespace: dict[str, Any], changed: dict[str, Any], earlier: dict[str, Any]) -> None:
    for name in changed:
        if name in earlier:
            namespace[name] = earlier[name]
        else:
            del namespace[name]
