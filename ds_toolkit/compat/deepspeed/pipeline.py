"""What DeepSpeed's pipeline engine, accelerate and transformers' loader offer no switch for."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from torch import nn

from ds_toolkit.utils.waiting import waiting


def without_blocks(model_class: Any, paths: list[str]) -> Any:
    """A class whose `from_pretrained` never reads these blocks. A device map would read them, and then drop them."""
    blocks: dict[str, nn.Module] = {}

    def swap(model: nn.Module) -> None:
        for path in paths:
            other, blocks[path] = blocks.get(path, nn.Module()), model.get_submodule(path)
            model.set_submodule(path, other)

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:  # noqa: N807
        model_class.__init__(self, *arguments, **options)
        swap(self)
        # Checkpoints may or may not have the base model's prefix.
        ignored = [rf"(^|\.){path.removeprefix(self.base_model_prefix + '.')}\." for path in paths]
        self._keys_to_ignore_on_load_unexpected = {*(self._keys_to_ignore_on_load_unexpected or ()), *ignored}

    def _initialize_missing_keys(self: Any, *arguments: Any, **options: Any) -> None:
        # Some models reach into every block here. Those that come back for it are on the meta device.
        swap(self)
        model_class._initialize_missing_keys(self, *arguments, **options)
        swap(self)

    members = {"__init__": __init__, "_initialize_missing_keys": _initialize_missing_keys}
    return type(model_class.__name__, (model_class,), members | {"__module__": model_class.__module__})


def run_one_micro_batch_at_a_time(engine: Any) -> None:
    """Make the pipeline engine do naive model parallelism. It has no setting for its schedule."""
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

    engine._train_schedule = lambda: OneAtATime(engine.micro_batches, engine.num_stages, engine.stage_id)


@contextmanager
def without_update(engine: Any, reports_loss: bool) -> Iterator[None]:
    """Have `train_batch` end once the gradients are exchanged. It may report its loss to DeepSpeed's own monitors."""
    from deepspeed.runtime.pipe import schedule

    with (
        patch.dict(engine._INSTRUCTION_MAP, {schedule.OptimizerStep: lambda _engine: None}),
        patch.object(engine, "steps_per_print", lambda: None),
        patch.object(engine.monitor, "enabled", engine.monitor.enabled and reports_loss),
    ):
        yield


def step_optimizer(engine: Any) -> None:
    """Make the update that `without_update` left out. The pipeline engine refuses `step`."""
    engine._exec_optimizer_step()


def drop_spent_losses(engine: Any) -> None:
    """Let the last stage's earlier losses go. Their graphs keep what they received alive, and its gradient."""
    if engine.is_last_stage():
        engine.loss = None
        engine.pipe_buffers["outputs"] = [None for _ in engine.pipe_buffers["outputs"]]


@cache
def mark_transfers_as_waiting() -> None:
    """Tell the watchdog of a stage's sends and receives, which the backends do not count as collectives."""
    from deepspeed.runtime.pipe import p2p

    p2p.send, p2p.recv = waiting()(p2p.send), waiting()(p2p.recv)


def allow_ddp_over_several_devices() -> None:
    """Let DDP wrap a model that lies on several devices.

    accelerate refuses a model with a device map under a launcher, or names one device and DDP asserts.
    """
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"


def sum_gradient_norm_once(zero: Any) -> None:
    """Have ZeRO-1 sum the gradients' norm over the stages in one collective.

    It takes one for each parameter group, and would wait for a stage that lacks a group, such as that of biases where
    only the last stage trains one.
    """
    from deepspeed.runtime.utils import combine_grad_norm_groups

    def scaled_global_norm() -> Any:
        gradients, parameters = [], []
        for group, own in enumerate(zero.params_in_partition):
            unpadded = [each for each in zero.averaged_gradients[group] if not getattr(each, "_zero_padding", False)]
            gradients += unpadded[: len(own)]
            parameters += own[: len(unpadded)]
        return combine_grad_norm_groups([zero.get_grad_norm_direct(gradients, parameters)])

    zero.scaled_global_norm = scaled_global_norm
