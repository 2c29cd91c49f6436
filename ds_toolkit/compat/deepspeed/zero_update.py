"""Let the step runner decide ZeRO's loss scale, and when its gradients are exchanged or dropped."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch


def set_loss_scale(zero: Any, scale: float) -> None:
    """Give ZeRO's optimizer a fixed scale, which an overflow neither changes nor reports as a skipped step."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler

    zero.loss_scaler = LossScaler(scale)
    zero.loss_scaler.update_scale = lambda _overflow: None


def discard_gradients(zero: Any) -> None:
    """Drop the gradients that ZeRO has reduced. It does that only for a step that overflowed, so this feigns one."""

    def overflow(**_: Any) -> None:
        zero.overflow = True

    if hasattr(zero, "parameter_offload"):
        feigned = patch.object(zero, "_overflow_check_and_loss_scale_update", overflow)
    else:
        feigned = patch.multiple(zero, check_grad_overflow=True, check_overflow=overflow)
    with feigned:
        zero.step()
    zero.overflow = False


@contextmanager
def coalescing(engine: Any) -> Iterator[None]:
    """Keep gradients whole within this, and exchange them on leaving it, unless an error ends it.

    DeepSpeed exchanges them after an error too. The other ranks are in other collectives then, and NCCL would hang.
    """
    flushes = ("_flush_coalesced_reduction_zero12", "_flush_coalesced_reduction_zero3")
    with ExitStack() as after_error, engine.coalesce_grad_reduction():
        try:
            yield
        except BaseException:
            for name in flushes:
                after_error.enter_context(patch.object(engine, name, lambda _optimizer: None))
            raise
