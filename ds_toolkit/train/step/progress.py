"""Track a run's progress: the losses and metrics to log, and what a checkpoint needs besides weights and optimizer."""

from dataclasses import asdict
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_pt_utils import nested_gather

from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.errors import NotFiniteError
from ds_toolkit.train.evaluation.earlier_scores import scoring_record
from ds_toolkit.train.evaluation.early_stopping import standing
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.step.lr_schedule import Schedule
from ds_toolkit.train.step.meter import Meter, Tally
from ds_toolkit.train.step.runner import StepResult, StepRunner, is_finite
from ds_toolkit.utils.notices import notify

# The fields of `TrainerState` that a checkpoint keeps.
_STATE_FIELDS = ("epoch", "log_history", "best_metric", "best_global_step")


class Progress(TrainerCallback):
    """Sums the losses and metrics of the steps between two log lines.

    It also records the step count, the learning-rate schedule and the loss scale for a checkpoint, and restores them on
    a resume.
    """

    def __init__(self, runner: StepRunner, meter: Meter) -> None:
        self.model, self.source, self.loss_scale, self.meter = runner.model, runner.source, runner.loss_scale, meter
        # Each `train` call brings a new state.
        self.state = TrainerState()
        self.learning_rate = 0.0
        self.grad_norm: torch.Tensor | None = None
        self._metrics = MetricSums()
        # The sum of all losses and gradient norms. It is never reset, so one non-finite step leaves it non-finite.
        self._sum_of_all = torch.zeros((), device=self.model.job.world.device)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **parts: Any
    ) -> None:
        self.state, self._control, self.schedule = state, control, Schedule(parts["lr_scheduler"])
        # The step of the last log line, and the sums of the steps' losses up to that line and since.
        self.logged_step, self._logged_loss = state.global_step, 0.0
        self._unlogged_loss = torch.zeros_like(self._sum_of_all)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A run's last step always gets a log line.
        control.should_log |= control.should_training_stop and args.logging_strategy != "no"

    def add(self, result: StepResult) -> None:
        """Add a finished step's loss and metrics to the sums. This does not make the CPU wait for the GPU."""
        self.meter.step, self.learning_rate, self.grad_norm = result.step, result.learning_rate, result.grad_norm
        self._metrics.merge(result.metrics)
        self._unlogged_loss += result.loss
        self._sum_of_all += result.loss + result.grad_norm.to(self._sum_of_all)

    def take_log(self, arguments: TrainingArguments) -> dict[str, float]:
        """Return the values to log for the steps since the previous log line, and reset the sums.

        All ranks call this together.
        """
        loss_sum = nested_gather(self._unlogged_loss, arguments.parallel_mode).mean().item()
        logs = {"loss": loss_sum / (self.state.global_step - self.logged_step)}
        self.logged_step, self._logged_loss = self.state.global_step, self._logged_loss + loss_sum
        self._unlogged_loss.zero_()
        self.require_finite_loss()
        if self.grad_norm is not None:
            logs["grad_norm"] = self.grad_norm.item()
        tally, self.meter.unlogged = self.meter.unlogged, Tally()
        logs |= {
            "learning_rate": self.learning_rate,
            **self.source.take_log(tally.seconds),
            "tokens": tally.tokens,
            "seconds": tally.seconds,
            "computed_tokens": tally.computed_tokens,
        }
        if self.loss_scale:
            logs |= self.loss_scale.take_log()
        metrics, self._metrics = self._metrics.means(self.model.job), MetricSums()
        return logs | {name: mean for name, mean in metrics.items() if name not in logs}

    def mean_loss(self) -> float:
        """Return the mean loss of the steps of the current `train` call."""
        steps = self.state.global_step - self.model.job.steps_done
        return (self._logged_loss + self._unlogged_loss.item()) / max(steps, 1)

    def require_finite_loss(self) -> None:
        """Raise on all ranks if any step's loss or gradient was not finite.

        This is not called after every step, because it waits for the GPU.
        """
        self.require_finite(is_finite(self._sum_of_all), "The loss or its gradient")

    def require_finite(self, is_finite_here: bool, subject: str) -> None:
        """Raise a `NotFiniteError` on all ranks unless `is_finite_here` is true on every rank.

        `subject` names what was tested, such as "The weights", and starts the error's message.
        """
        if self.model.job.world.maximum(not is_finite_here):
            advice = "Lower --learning_rate, or train without --fp16" if self.loss_scale else "Lower --learning_rate"
            raise NotFiniteError(
                f"{subject} stopped being finite by step {self.state.global_step}, and no model was saved after that. "
                f"{advice}."
            )

    def record(self) -> dict[str, Any]:
        """Return what a checkpoint must store for the run to continue, apart from weights and optimizer state.

        This includes the log, the learning-rate schedule, the loss scale and the position in the data. All ranks call
        this together.
        """
        job = self.model.job
        return {
            "total_steps": self.state.max_steps,
            "schedule": self.schedule.record(),
            "loss_scale": self.loss_scale.record() if self.loss_scale else None,
            "progress": {name: getattr(self.state, name) for name in _STATE_FIELDS},
            "scoring": job.world.on_main(lambda: scoring_record(job)),
            "unlogged": {
                "after_step": self.logged_step,
                "loss_sums": job.world.gather(self._unlogged_loss.item()),
                "tally": asdict(self.meter.unlogged),
                "metrics": self._metrics.totals(job),
            },
            "evaluation_due": self._control.should_evaluate,
            **self.source.record(),
        }

    def restore_state(self, state: TrainerState, arguments: TrainingArguments) -> None:
        """Set a new `TrainerState`'s step, log history and best score to those of the run that is being continued.

        This can be called before the DeepSpeed or DDP engine exists.
        """
        job = self.model.job
        state.global_step = job.steps_done
        state.num_train_epochs += self.source.position.epoch
        if job.resumed:
            vars(state).update({name: job.resumed.state["progress"][name] for name in _STATE_FIELDS})
            self._restore_best(state, arguments, job.resumed)

    def _restore_best(self, state: TrainerState, arguments: TrainingArguments, resumed: Checkpoint) -> None:
        """On a resume, set the best score, step and checkpoint in `state` from the logged evaluations.

        The stored values are not reused, because --metric_for_best_model may have changed since they were saved.
        """
        folder, history = resumed.path.resolve().parent, state.log_history
        saved_steps = self.model.job.world.on_main(lambda: folders.complete_steps_in(folder))
        if arguments.metric_for_best_model:
            best = standing(arguments, history)
            if best and best.step not in saved_steps and arguments.load_best_model_at_end:
                notify(
                    f"Step {best.step} has the best {best.metric} so far, but {folders.path_of(folder, best.step)} is "
                    "not there. The best model is chosen among the other checkpoints and those to come."
                )
                best = standing(arguments, [entry for entry in history if entry["step"] in saved_steps])
            state.best_metric, state.best_global_step = (best.value, best.step) if best else (None, None)
        if state.best_global_step and state.best_global_step in saved_steps:
            state.best_model_checkpoint = str(folders.path_of(folder, state.best_global_step))

    def restore(self, checkpoint: Checkpoint) -> None:
        """Restore the loss scale, the learning-rate schedule and the sums that were not logged yet."""
        world, record, unlogged = self.model.job.world, checkpoint.state, checkpoint.state["unlogged"]
        if self.loss_scale and record["loss_scale"]:
            self.loss_scale.restore(record["loss_scale"])
        if checkpoint.step == self.model.job.began.step:
            # A new `Model.fit` call starts at this checkpoint, with a schedule and a log of its own.
            return
        self.schedule.replay(record["schedule"])
        sums = unlogged["loss_sums"]
        self._unlogged_loss.fill_(sums[world.rank] if len(sums) == world.size else sum(sums) / len(sums))
        self.logged_step, self.meter.unlogged = unlogged["after_step"], Tally(**unlogged["tally"])
        self._metrics = MetricSums(**unlogged.get("metrics", {}))
        if record["total_steps"] != self.state.max_steps:
            notify(
                f"The run had {record['total_steps']} steps, and now has {self.state.max_steps}. The learning rate "
                "follows the new length."
            )
