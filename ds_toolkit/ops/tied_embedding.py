"""Give an embedding that is tied to the output head one gradient tensor instead of two.

The head's gradient is as large as the table, and exists from the start of the backward pass. At its end, autograd would
fill a second such tensor for the embedding, nearly all of it with zeros, and add the two. Here the head hands its
gradient to the lookup, which adds the few rows that it has.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ds_toolkit.compat.torch.private import is_in_this_backward_pass


@dataclass
class HandOver:
    """Carries the gradient of the head's weight `table` to a lookup in that table, within one backward pass."""

    table: Tensor
    # A weak reference to the lookup's autograd node, until that node's backward pass has run.
    lookup: Callable[[], Any] | None = None
    gradient: Tensor | None = None

    def pass_on(self, gradient: Tensor | None) -> Tensor | None:
        """Take the head's gradient if a lookup will collect it. Return what the head must give to autograd itself."""
        # A later pipeline stage may run the lookup and discard its result.
        node = self.lookup and self.lookup()
        if node is None or not is_in_this_backward_pass(node):
            return gradient
        self.gradient = gradient
        return None


_current: ContextVar[HandOver | None] = ContextVar("tied_embedding", default=None)


@contextmanager
def handing_over(head_weight: Tensor) -> Iterator[HandOver]:
    """Offer the head's gradient to a lookup of the one forward pass that runs inside the `with` block."""
    token = _current.set(hand_over := HandOver(head_weight))
    try:
        yield hand_over
    finally:
        _current.reset(token)


def look_up(indices: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Tensor | None:
    """Return `F.embedding`'s result if this is a pass's first plain lookup in the head's weight, and otherwise None."""
    hand_over = _current.get()
    is_plain = not any(options.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))
    if not (hand_over and hand_over.table is table and table.requires_grad and is_plain) or hand_over.lookup:
        return None
    rows: Tensor = _Lookup.apply(indices, table, padding_idx, hand_over)  # type: ignore[no-untyped-call]
    return rows


class _Lookup(torch.autograd.Function):
    """An embedding lookup whose backward pass adds to the head's gradient, in at least fp32."""

    @staticmethod
    def forward(ctx: Any, indices: Tensor, table: Tensor, padding_index: int | None, hand_over: HandOver) -> Tensor:
        ctx.save_for_backward(indices)
        # ZeRO-3 may have released the table by the time of the backward pass.
        ctx.shape, ctx.padding_index, ctx.hand_over = table.shape, padding_index, hand_over
        hand_over.lookup = weakref.ref(ctx)
        return functional.embedding(indices, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hand_over = ctx.hand_over
        total, hand_over.gradient, hand_over.lookup = hand_over.gradient, None, None
        if total is None:
            total = gradient.new_zeros(ctx.shape, dtype=torch.promote_types(gradient.dtype, torch.float32))
        indices, rows = ctx.saved_tensors[0].flatten(), gradient.flatten(0, -2).to(total.dtype)
        if ctx.padding_index is not None:
            rows = rows.masked_fill(indices[:, None] == ctx.padding_index % len(total), 0)
        # Unlike `index_add_`, this adds repeated indices in a fixed order on a GPU.
        return None, total.index_put_((indices,), rows, accumulate=True), None, None
