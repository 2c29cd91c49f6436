"""Let the toolkit's training step control ZeRO's loss scale, and when ZeRO reduces or drops its gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ds_toolkit.compat.patching import patch_for_good, patched


def set_loss_scale(zero: Any, scale: float) -> None:
    """Give ZeRO's optimizer a fixed loss scale. An overflow neither lowers the scale nor logs a skipped step."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler

    patch_for_good(zero, "loss_scaler", LossScaler(scale))
    patch_for_good(zero.loss_scaler, "update_scale", lambda _overflow: None)


def discard_gradients(zero: Any) -> None:
    """Drop the gradients that ZeRO has reduced, without updating the weights.

    This fakes an overflow, because ZeRO drops its gradients without an update only after an overflow.
    """

    def overflow(**_: Any) -> None:
        patch_for_good(zero, "overflow", True)

    if hasattr(zero, "parameter_offload"):
        with patched(zero, "_overflow_check_and_loss_scale_update", overflow):
            zero.step()
    else:
        with patched(zero, "check_grad_overflow", True), patched(zero, "check_overflow", overflow):
            zero.step()
    zero.overflow = False


@contextmanager
def coalescing(engine: Any) -> Iterator[None]:
    """Accumulate gradients locally inside the `with` block, and reduce them across ranks once at the block's end.

    If the block raises an error, the gradients are not reduced. DeepSpeed by itself would reduce them, and NCCL would
    then hang, because the other ranks are in different collectives.
    """
    with ExitStack() as after_error, engine.coalesce_grad_reduction():
        try:
            yield
        except BaseException:
            for name in ("_flush_coalesced_reduction_zero12", "_flush_coalesced_reduction_zero3"):
                after_error.enter_context(patched(engine, name, lambda _optimizer: None))
            raise
