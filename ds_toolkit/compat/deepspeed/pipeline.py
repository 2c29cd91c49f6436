"""Patch DeepSpeed's pipeline engine, accelerate and transformers' loader for models that are split into stages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from torch import nn

from ds_toolkit.compat.patching import patch_for_good, patched
from ds_toolkit.utils.waiting import waiting


def without_blocks(model_class: Any, paths: list[str]) -> Any:
    """Return a subclass of `model_class` whose `from_pretrained` never reads the weights of the blocks at `paths`.

    A `device_map` is not used for this, because transformers would read those weights and only then drop them.
    """
    blocks: dict[str, nn.Module] = {}

    def swap(model: nn.Module) -> None:
        """Replace the blocks at `paths` with empty modules. The next call puts the blocks back."""
        for path in paths:
            other, blocks[path] = blocks.get(path, nn.Module()), model.get_submodule(path)
            model.set_submodule(path, other)

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:  # noqa: N807
        model_class.__init__(self, *arguments, **options)
        swap(self)
        # The weights' names in a checkpoint may or may not start with the base model's prefix, so match both forms.
        ignored = [rf"(^|\.){path.removeprefix(self.base_model_prefix + '.')}\." for path in paths]
        self._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), *ignored}

    def _initialize_missing_keys(self: Any, *arguments: Any, **options: Any) -> None:
        # Some models initialise every block here, so the blocks are put back meanwhile. They are on the meta device.
        swap(self)
        model_class._initialize_missing_keys(self, *arguments, **options)
        swap(self)

    members = {"__init__": __init__, "_initialize_missing_keys": _initialize_missing_keys}
    return type(model_class.__name__, (model_class,), members | {"__module__": model_class.__module__})


def run_one_micro_batch_at_a_time(engine: Any) -> None:
    """Make the pipeline engine finish each micro-batch before it starts the next.

    This needs a patch, because the engine has no option for its schedule.
    """
    from deepspeed.runtime.pipe import schedule

    class OneAtATime(schedule.PipeSchedule):
        def num_pipe_buffers(self) -> int:
            return 1

        def steps(self) -> Iterator[list[Any]]:
            first, last = self.is_first_stage, self.is_last_stage
            instructions = (
                (schedule.LoadMicroBatch, first or last),
                (schedule.RecvActivation, not first),
                (schedule.ForwardPass, True),
                (schedule.SendActivation, not last),
                (schedule.RecvGrad, not last),
                (schedule.BackwardPass, True),
                (schedule.SendGrad, not first),
            )
            for _ in range(self.micro_batches):
                yield [instruction(0) for instruction, applies in instructions if applies]
            yield [schedule.ReduceTiedGrads(), schedule.ReduceGrads(), schedule.OptimizerStep()]

    patch_for_good(
        engine, "_train_schedule", lambda: OneAtATime(engine.micro_batches, engine.num_stages, engine.stage_id)
    )


@contextmanager
def without_update(engine: Any, reports_loss: bool) -> Iterator[None]:
    """Make `train_batch` stop after the gradients are reduced, before the optimizer step.

    `train_batch` reports its loss to DeepSpeed's monitors only if `reports_loss` is true.
    """
    from deepspeed.runtime.pipe import schedule

    with (
        patched(engine, "_INSTRUCTION_MAP", engine._INSTRUCTION_MAP | {schedule.OptimizerStep: lambda _engine: None}),
        patched(engine, "steps_per_print", lambda: None),
        patched(engine.monitor, "enabled", engine.monitor.enabled and reports_loss),
    ):
        yield


def step_optimizer(engine: Any) -> None:
    """Run a pipeline engine's optimizer step, which `train_batch` skips when it runs inside `without_update`.

    This calls a private method, because the pipeline engine's public `step` raises an error.
    """
    engine._exec_optimizer_step()


def drop_spent_losses(engine: Any) -> None:
    """Free the losses of finished micro-batches, which DeepSpeed's pipeline engine keeps on the last stage.

    Each loss's autograd graph refers to the activations that the previous stage sent. Those activations and their
    gradients would otherwise stay in memory.
    """
    if engine.is_last_stage():
        patch_for_good(engine, "loss", None)
        engine.pipe_buffers["outputs"] = [None for _ in engine.pipe_buffers["outputs"]]


@cache
def mark_transfers_as_waiting() -> None:
    """Tell the watchdog when a pipeline stage is waiting in a send or a receive.

    The watchdog counts each rank's collectives, and would miss these waits because NCCL and gloo do not count a send or
    a receive as a collective.
    """
    from deepspeed.runtime.pipe import p2p

    patch_for_good(p2p, "send", waiting()(p2p.send))
    patch_for_good(p2p, "recv", waiting()(p2p.recv))


def allow_ddp_over_several_devices() -> None:
    """Let DDP wrap a model that is spread over several devices.

    Otherwise, under a launcher, accelerate would refuse a model with a device map, or pass DDP a single device id,
    which DDP rejects for such a model.
    """
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"


def sum_gradient_norm_once(zero: Any) -> None:
    """Make ZeRO-1 sum the gradient norm over the pipeline stages in a single collective.

    By default, ZeRO-1 runs one collective per parameter group, so it hangs if the stages have different numbers of
    groups. That happens, for example, if biases form a separate group and only the last stage trains a bias.
    """
    from deepspeed.runtime.utils import combine_grad_norm_groups

    def scaled_global_norm() -> Any:
        gradients, parameters = [], []
        for group, partition in enumerate(zero.params_in_partition):
            unpadded = [grad for grad in zero.averaged_gradients[group] if not getattr(grad, "_zero_padding", False)]
            gradients += unpadded[: len(partition)]
            parameters += partition[: len(unpadded)]
        return combine_grad_norm_groups([zero.get_grad_norm_direct(gradients, parameters)])

    patch_for_good(zero, "scaled_global_norm", scaled_global_norm)
