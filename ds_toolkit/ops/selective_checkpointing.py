"""Selective activation checkpointing: keep the results of matrix products and attention, and recompute the rest.

A transformer block saves about half of its activations for cheap operations: norms, gated activations, casts and rotary
embeddings. Here the block runs under torch's activation checkpointing, so it saves none of them, and runs again in the
backward pass. That second run (the replay) gets each expensive result from the first run instead of computing it.

torch's `create_selective_checkpoint_contexts` does the same, but fails if a model changes a kept result in place, and
cannot keep a LoRA layer's two products as one result.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ds_toolkit.compat.patching import all_entered, patched
from ds_toolkit.compat.torch.private import (
    TorchDispatchMode,
    attention_dropout_positions,
    changes_arguments,
    grouped_mm_operator,
    tree_leaves,
    tree_map_only,
    unsafe_view_operator,
)
from ds_toolkit.models.inspect.blocks import blocks_of
from ds_toolkit.ops.attention import varlen  # noqa: F401 (It registers the operator `packed_attention`.)

_aten = torch.ops.aten
_ALWAYS_KEPT = {_aten.mm, _aten.addmm, grouped_mm_operator, torch.ops.ds_toolkit.packed_attention}
# Like views, these operators save nothing for the backward pass.
_SAVING_NOTHING = {_aten.add, _aten.detach, unsafe_view_operator, torch.ops.prim.device}


@dataclass
class _Kept:
    """One expensive result of a block's forward pass, and the operator that produced it."""

    operator: Any
    # None if the backward pass does not need the result's values. `blank` then makes a tensor of the same shape.
    result: Any
    blank: Callable[[], Tensor] | None = None


class _Pass(TorchDispatchMode):
    """The base class of the dispatch modes in which a block's forward pass and its replay run."""

    def __init__(self, kept: deque[_Kept]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.kept = kept

    def __enter__(self) -> Any:
        self._token = _current.set(self)
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        _current.reset(self._token)
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _current.get() is self and _is_expensive(func.overloadpacket, args):
            return self.expensive(func, partial(func, *args, **kwargs or {}))
        self.before_cheap(func, args, kwargs)
        return func(*args, **kwargs or {})

    def expensive(self, operator: Any, compute: Callable[[], Any]) -> Any:
        """Return the result of an expensive operation, which `compute` would produce."""
        raise NotImplementedError

    def before_cheap(self, operator: Any, args: Any, kwargs: Any) -> None:
        """A hook that runs before each operator whose result is not kept."""


class _Forward(_Pass):
    """Computes a block's forward pass, and keeps the expensive results."""

    # Whether an operator that may save its input has run since the last expensive operation.
    _may_need_last = True

    def expensive(self, operator: Any, compute: Callable[[], Any]) -> Any:
        with keeping_nothing():
            result = compute()
        self.kept.append(_Kept(operator, tree_map_only(Tensor, Tensor.detach, result)))
        self._may_need_last = False
        return result

    def before_cheap(self, operator: Any, args: Any, kwargs: Any) -> None:
        if not (operator.is_view or operator.overloadpacket in _SAVING_NOTHING):
            self._may_need_last = True
        if changes_arguments(operator):
            self._copy_results_in(tree_leaves([args[:1], (kwargs or {}).get("out")]))

    def _copy_results_in(self, changed: list[Any]) -> None:
        """Replace a kept result with a copy if an in-place operator is about to change it."""
        storages = [tensor.untyped_storage() for tensor in changed if isinstance(tensor, Tensor)]

        def unchanged(result: Tensor) -> Tensor:
            return result.clone() if any(result.untyped_storage() is storage for storage in storages) else result

        for entry in self.kept:
            entry.result = tree_map_only(Tensor, unchanged, entry.result)

    def drop_last_if_unneeded(self) -> None:
        """Free the block's last product if it was only added to the residual stream, which saves nothing."""
        if not self._may_need_last and isinstance(result := self.kept[-1].result, Tensor):
            self.kept[-1].result = None
            self.kept[-1].blank = partial(torch.empty, result.shape, dtype=result.dtype, device=result.device)


class _Replay(_Pass):
    """Runs a block's forward pass again, with the expensive results of the first run."""

    def expensive(self, operator: Any, compute: Callable[[], Any]) -> Any:
        if not self.kept or (entry := self.kept.popleft()).operator is not operator:
            raise RuntimeError("A block ran other operators in its backward pass than in its forward pass.")
        return entry.blank() if entry.blank else entry.result


# The pass that this thread is running, or None if results are not being kept.
_current: ContextVar[_Pass | None] = ContextVar("selective_checkpointing", default=None)


def _is_expensive(operator: Any, args: Any) -> bool:
    if operator in _ALWAYS_KEPT:
        return True
    # Attention with dropout is replayed. Skipping it would give the block's later dropout other random numbers.
    position = attention_dropout_positions.get(operator)
    return position is not None and not any(args[position : position + 1])


def as_one_result(compute: Callable[[], Tensor]) -> Tensor:
    """Return `compute()`. Under selective checkpointing, keep only that tensor, and skip `compute` in the replay.

    Call this only from the `forward` of an autograd function, because `compute` must save nothing for autograd.
    """
    if torch.compiler.is_compiling() or (current := _current.get()) is None:
        return compute()
    result: Tensor = current.expensive(as_one_result, compute)
    return result


@contextmanager
def keeping_nothing() -> Iterator[None]:
    """Keep no result of the operators in the `with` block. The replay then computes all of them again."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def selective_blocks(model: Any) -> list[nn.Module]:
    """Return the blocks to checkpoint selectively: those that can be checkpointed, but are not recomputed in full."""
    return [
        block
        for block in blocks_of(model)
        if isinstance(block, GradientCheckpointingLayer) and not block.gradient_checkpointing
    ]


def checkpointing_selectively(blocks: list[nn.Module]) -> AbstractContextManager[None]:
    """Checkpoint these blocks selectively inside the `with` block. Run the backward pass inside it too."""
    return all_entered(patched(block, "forward", partial(_checkpointed, block.forward)) for block in blocks)


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    kept = deque[_Kept]()
    passes = _Forward(kept), _Replay(kept)
    output = checkpoint(partial(forward, **options), *arguments, use_reentrant=False, context_fn=lambda: passes)
    passes[0].drop_last_if_unneeded()
    return output


class _Watched(_Forward):
    """A forward pass that also copies each result, to find out afterwards whether the kept result has changed."""

    def __init__(self) -> None:
        super().__init__(deque())
        self._copies: list[Any] = []

    def expensive(self, operator: Any, compute: Callable[[], Any]) -> Any:
        result = super().expensive(operator, compute)
        self._copies.append(tree_map_only(Tensor, Tensor.clone, result))
        return result

    def is_intact(self) -> bool:
        # A kernel may leave some of its result uninitialised, such as the rows that pad a grouped product.
        pairs = zip(tree_leaves([entry.result for entry in self.kept]), tree_leaves(self._copies), strict=True)
        return all(
            kept.allclose(copy, rtol=0, atol=0, equal_nan=True)
            for kept, copy in pairs
            if isinstance(kept, Tensor) and kept.is_floating_point()
        )


def keeps_results_intact(blocks: list[nn.Module], run_model: Callable[[], object]) -> bool:
    """Run the model once, and return whether the results that these blocks would keep stay as they were computed.

    They would not if a kernel that bypasses torch's dispatcher, such as one written in Triton, changed one in place.
    """
    verdicts = []

    def watched(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with _Watched() as watch:
            output = forward(*arguments, **options)
        verdicts.append(watch.is_intact())
        return output

    with all_entered(patched(block, "forward", partial(watched, block.forward)) for block in blocks):
        run_model()
    return all(verdicts)
