"""The callbacks through which a `StepTrainer` takes part in the Trainer's loop."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import TrainerCallback, TrainerControl, TrainingArguments

from ds_toolkit.compat.deepspeed.mixed_precision import fill_missing_gradient
from ds_toolkit.compat.transformers.recomputation import offload_checkpoints, stop_backward_at_frozen_layers
from ds_toolkit.errors import StoppedError
from ds_toolkit.models.inspect.vision import vision_parameters
from ds_toolkit.models.load.build import base_model
from ds_toolkit.train.lr_schedule import Schedule
from ds_toolkit.train.runner import seed_step

if TYPE_CHECKING:
    from ds_toolkit.train.trainer import StepTrainer


@dataclass(eq=False)
class TrainerHook(TrainerCallback):
    """A callback that has its trainer at hand, and may run collectives."""

    trainer: "StepTrainer"


class OwedEvaluation(TrainerHook):
    """Runs the evaluation that a stop interrupted, when the run resumes."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.trainer.evaluate_as_scheduled()


class Supervisor(TrainerHook):
    """The parts of `StepTrainer` that the Trainer offers no method for."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self.trainer
        trainer.schedule = Schedule(trainer.lr_scheduler)
        if trainer.job.settings.recomputes and not trainer.job.settings.is_reentrant:
            stop_backward_at_frozen_layers(trainer.network)
        if trainer.job.settings.offloads_activations:
            offload_checkpoints(trainer.network)
        if not trainer.engine_initialized:
            trainer.verify_task()
        # Of the validation rows too: a later verdict would come after the next step's batches are built.
        trainer.verify_lengths(trainer.job.train, trainer.job.validation)
        # Before any checkpoint is read, while the weights are still those that training started from.
        try:
            trainer.reference.complete(trainer.job, [*trainer.job.splits.values()])
        except StoppedError:
            # A `Model` outlives the stop, and its next call goes on from the checkpoint's step.
            trainer.leave_start()
            raise
        trainer.leave_start()

    def on_step_begin(self, args: TrainingArguments, state: Any, *_: Any, **__: Any) -> None:
        self.trainer.phase.name = "passes"
        # For what comes before the passes, such as a reward function that draws numbers.
        seed_step(self.trainer.job, state.global_step)

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        # ZeRO steps a tower and a projector that no image has reached, so the others must too.
        for parameter in self._of_vision:
            fill_missing_gradient(parameter)

    @cached_property
    def _of_vision(self) -> list[nn.Parameter]:
        job = self.trainer.job
        if not job.source.processor or job.strategy.uses_deepspeed:
            return []
        return [each for each in vision_parameters(base_model(self.trainer.network)) if each.requires_grad]

    def on_step_end(self, args: TrainingArguments, state: Any, control: TrainerControl, **_: Any) -> None:
        control.should_log |= control.should_training_stop and args.logging_strategy != "no"
