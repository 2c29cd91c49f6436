"""The only uses of the Trainer's private methods."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers import PreTrainedConfig, Trainer, TrainingArguments
from transformers.integrations.deepspeed import deepspeed_init

from ds_toolkit.compat.torch.ddp import gradients_in_buckets


def forbid_data_parallel(arguments: TrainingArguments) -> None:
    """Keep a lone process that sees several GPUs from wrapping the model in `nn.DataParallel`."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


@contextmanager
def config_left_alone(model: Any) -> Iterator[None]:
    """Keep a new Trainer from changing the model's config.

    A new Trainer sets `use_cache` on whatever is called `config`, and the saved model would generate without one.
    """
    config = getattr(model, "config", None)
    if isinstance(config, PreTrainedConfig):
        with patch.object(config, "use_cache", False, create=True):
            yield
    else:
        with nullcontext() if config is None else patch.object(model, "config", None):
            yield


def prepare_for_inference(trainer: Trainer) -> None:
    """Wrap the model where no training will. The Trainer does this only inside its own evaluation loop."""
    if trainer.is_deepspeed_enabled:
        deepspeed_init(trainer, num_training_steps=0, inference=True)
        trainer.model_wrapped = trainer.deepspeed = trainer.accelerator.prepare(trainer.model)
    else:
        trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)


class OpenTrainer(Trainer):
    """Hands the update, saving and resuming to a subclass.

    The Trainer's own update cannot run a step again, and its checkpoints are pickles that fit one layout.
    """

    # Whether an earlier `train` has made the engine and the optimizer.
    engine_initialized = False
    checkpointer: Any
    _grad_norm: Tensor

    def train(self, *arguments: Any, **options: Any) -> Any:
        self.engine_initialized = self.optimizer is not None
        # The Trainer begins by having accelerate destroy the engine.
        with patch.object(self.accelerator, "free_memory") if self.engine_initialized else nullcontext():
            return super().train(*arguments, **options)

    def _prepare_for_training(self, max_steps: int, dataloader: Any, *arguments: Any) -> Any:
        if not self.engine_initialized:
            is_ddp = self.accelerator.num_processes > 1 and not self.is_deepspeed_enabled
            has_buckets = is_ddp and self.args.ddp_find_unused_parameters
            with gradients_in_buckets(self) if has_buckets else self.making_engine():
                prepared = super()._prepare_for_training(max_steps, dataloader, *arguments)  # type: ignore[no-untyped-call]
            self.prepare_engine_for_training()
            return prepared
        optimizer: Any = self.optimizer
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] = self.args.learning_rate * group.get("lr_ratio", 1)
        self.lr_scheduler = None
        self.create_scheduler(max_steps)
        return self.model_wrapped, dataloader

    def making_engine(self) -> AbstractContextManager[None]:
        """A context in which the DeepSpeed engine is built."""
        raise NotImplementedError

    def prepare_engine_for_training(self) -> None:
        """Adjust a new engine, before any pass runs."""
        raise NotImplementedError

    def start_position(self) -> tuple[int, int]:
        """Fill in `state`, and return the epoch and its step at which to start."""
        raise NotImplementedError

    def announce_update(self) -> None:
        """Call the callbacks' `on_pre_optimizer_step`, which the Trainer's loop would do only after our update."""
        self.control = self.callback_handler.call_event("on_pre_optimizer_step", self.args, self.state, self.control)

    def note_update(self, grad_norm: Tensor) -> None:
        """Tell the Trainer's loop that the weights are updated. It then only logs this norm and steps the scheduler."""
        self._grad_norm = grad_norm
        # accelerate's optimizer does nothing until the loop sets this again, for the next step.
        self.accelerator.gradient_state._set_sync_gradients(False)

    @property
    def unlogged_loss(self) -> tuple[float, int]:
        """This rank's sum of the steps' losses since the last log line, and that line's step."""
        return self._tr_loss.item(), self._globalstep_last_logged

    @unlogged_loss.setter
    def unlogged_loss(self, value: tuple[float, int]) -> None:
        self._tr_loss.fill_(value[0])
        self._globalstep_last_logged = value[1]

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        super()._init_training_state(*arguments, **options)
        return self.start_position()

    def _run_epoch(self, *arguments: Any, **options: Any) -> None:
        # It would take a step even if a callback has ended the run at its start.
        if not self.control.should_training_stop:
            # It starts within an epoch only if it is given a checkpoint's name.
            options["resume_from_checkpoint"] = ""
            with patch.object(self.callback_handler, "on_pre_optimizer_step", lambda _args, _state, control: control):
                super()._run_epoch(*arguments, **options)  # type: ignore[no-untyped-call]
        if self.control.should_training_stop and self.args.logging_strategy != "no":
            # An evaluation that ends the run comes after the last chance to log its steps.
            self.control.should_log = True
            self._maybe_log_save_evaluate(self._tr_loss, None, self.model_wrapped, None, 0, None, 0.0)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Load nothing, since each step seeds itself."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.checkpointer.save(with_optimizer=not self.args.save_only_model)

    def _determine_best_metric(self, *arguments: Any, **options: Any) -> bool:
        is_best = super()._determine_best_metric(*arguments, **options)
        # The Trainer would count a best model that it has not saved.
        self.control.should_save |= is_best and self.args.load_best_model_at_end
        return is_best

    def evaluate_as_scheduled(self) -> None:
        """Evaluate with all that follows from it: the best metric, a scheduler that goes by one, and a checkpoint."""
        self.control.should_evaluate = True
        self._maybe_log_save_evaluate(self._tr_loss, None, self.model_wrapped, None, 0, None, 0.0)

    def _load_best_model(self) -> None:
        self.checkpointer.load_weights(Path(str(self.state.best_model_checkpoint)))

    def _clip_grad_norm(self, model: Any) -> None:
        """Clip nothing: see `note_update`."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Tensor:
        return self._grad_norm
