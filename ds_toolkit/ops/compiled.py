"""Apply `torch.compile` to each block. Blocks of one class share a graph with dynamic batch and sequence sizes.

Only a block's `forward` is compiled. DeepSpeed's and DDP's hooks, the loss and activation checkpointing are not.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.compat.deepspeed.zero3 import stock_linear
from ds_toolkit.compat.patching import all_entered, patched
from ds_toolkit.compat.peft import traceable_dora
from ds_toolkit.compat.torch.compiler import compiler_settings, show_allocations
from ds_toolkit.compat.torch.private import has_triton
from ds_toolkit.compat.transformers.private import checkpointing_function
from ds_toolkit.errors import UserError
from ds_toolkit.ops.compiled_check import require_same_pass
from ds_toolkit.ops.lean_lora import BASE_LAYERS
from ds_toolkit.utils.triton_trial import triton_disabled_reason


def compiler_disabled_reason(device: torch.device) -> str | None:
    """Return why `torch.compile` cannot make kernels for this device on this machine, or None if it can."""
    if not native_ops.compiler():
        return "there is no C++ compiler; install g++"
    if device.type != "cuda":
        return None
    return triton_disabled_reason(device) or (None if has_triton() else "torch cannot use this Triton on this GPU")


def require_compiler(device: torch.device) -> None:
    if reason := compiler_disabled_reason(device):
        raise UserError(f"--torch_compile cannot run here: {reason}. Fix that, or drop the flag.")


class CompiledBlocks:
    """Compiled versions of a model's transformer blocks, which are used only inside the `applied` context.

    Outside that context the model is unchanged, so evaluation and saving use the original blocks.
    """

    def __init__(
        self, blocks: list[nn.Module], device: torch.device, is_selective: bool = False, is_checked: bool = False
    ) -> None:
        """With `is_selective`, the compiler does what --selective_checkpointing does in eager mode.

        With `is_checked`, the first training pass compares one compiled block with the eager one. That runs the block
        several times, so it must have no side effects.
        """
        self._is_selective, self._needs_check = is_selective, is_checked
        if device.type == "cpu":
            show_allocations()
        kinds = {type(block): block for block in blocks}
        compiled = {kind: torch.compile(_bare_forward(block), dynamic=True) for kind, block in kinds.items()}
        self._forwards = {
            block: partial(self._run, compiled[type(block)], block, any(p.requires_grad for p in block.parameters()))
            for block in blocks
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Replace each transformer block's `forward` with its compiled version inside the `with` block.

        Run the backward pass inside the `with` block too, because a backward graph is compiled when it first runs.
        """
        patches = (patched(block, "forward", forward) for block, forward in self._forwards.items())
        with compiler_settings(self._is_selective), stock_linear(), traceable_dora(BASE_LAYERS), all_entered(patches):
            yield

    def _run(self, compiled: Callable[..., Any], block: Any, is_trained: bool, *arguments: Any, **options: Any) -> Any:
        states = arguments[0] if arguments else None
        if is_trained and isinstance(states, Tensor) and states.is_floating_point() and not states.requires_grad:
            # After frozen embeddings, the first block's input needs no gradient, which would compile a second graph.
            arguments = (states.detach().requires_grad_(torch.is_grad_enabled()), *arguments[1:])
        call = partial(compiled, block, **options)
        if self._needs_check and is_trained and torch.is_grad_enabled():
            require_same_pass(block, partial(_bare_forward(block), block, **options), call, *arguments)
            self._needs_check = False
        if isinstance(block, GradientCheckpointingLayer) and block.gradient_checkpointing and torch.is_grad_enabled():
            return checkpointing_function(block)(call, *arguments)
        return call(*arguments)


def _bare_forward(block: nn.Module) -> Callable[..., Any]:
    """Return the block's `forward` without transformers' activation checkpointing wrapper.

    The wrapper is removed because under `torch.compile`, a single graph break inside it would make the whole block run
    eagerly.
    """
    forward: Any = type(block).forward
    return forward.__wrapped__ if isinstance(block, GradientCheckpointingLayer) else forward  # type: ignore[no-any-return]
