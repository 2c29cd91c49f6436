"""Every use of the Hugging Face Trainer's private methods. Three of them are overridden, all in `OpenTrainer`."""

import copy
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from transformers import PreTrainedConfig, Trainer, TrainingArguments
from transformers.integrations.deepspeed import deepspeed_init

from ds_toolkit.compat.patching import patch_for_good, patched
from ds_toolkit.compat.torch.ddp import gradients_in_buckets


def forbid_data_parallel(arguments: TrainingArguments) -> None:
    """Keep a single process that sees several GPUs from wrapping the model in `nn.DataParallel`."""
    patch_for_good(arguments, "_n_gpu", min(arguments.n_gpu, 1))


class OpenTrainer(Trainer, ABC):
    """A Hugging Face Trainer whose subclass supplies the loop over an epoch's steps.

    The Trainer's own loop is replaced for two reasons. That loop cannot repeat a step. Also, its checkpoints are
    pickles that load only with the same strategy and number of ranks.

    This class also keeps the DeepSpeed or DDP engine from one `train` call to the next.
    """

    # Whether an earlier `train` call has built the engine and the optimizer.
    reuses_engine = False

    def __init__(self, model: Any, arguments: TrainingArguments, **options: Any) -> None:
        # The Trainer sets `use_cache` to False on any attribute called `config`, so the saved model would generate
        # without a KV cache. So the Trainer is shown a copy of the config if that is a transformers config, and
        # otherwise None.
        config = getattr(model, "config", None)
        stand_in = copy.copy(config) if isinstance(config, PreTrainedConfig) else None
        with nullcontext() if config is None else patched(model, "config", stand_in):
            super().__init__(model, arguments, **options)

    @abstractmethod
    def restore_state(self) -> None:
        """Fill in `self.state`, the `TrainerState` that each `train` call creates, before the engine is built."""

    @abstractmethod
    def building_engine(self) -> AbstractContextManager[None]:
        """Return the context in which DeepSpeed or DDP wraps the model."""

    @abstractmethod
    def train_epoch(self, loader: Any, epochs_done: int) -> None:
        """Train for one epoch. `epochs_done` is the number of epochs that the current `train` call has finished."""

    @abstractmethod
    def load_best_weights(self) -> None:
        """Load the weights of the best checkpoint, once training has ended."""

    def train(self, *arguments: Any, **options: Any) -> Any:
        self.reuses_engine = self.optimizer is not None
        # Turn `free_memory` off when the engine is reused, because the Trainer calls it first and it destroys a
        # DeepSpeed engine.
        with patched(self.accelerator, "free_memory", lambda: None) if self.reuses_engine else nullcontext():
            return super().train(*arguments, **options)

    def prepare_for_inference(self) -> None:
        """Set up DeepSpeed or accelerate around the model, for a run that does not train.

        This method is needed because the stock Trainer does that set-up only inside its own evaluation loop.
        """
        with self.building_engine():
            if self.is_deepspeed_enabled:
                deepspeed_init(self, num_training_steps=0, inference=True)
                self.model_wrapped = self.deepspeed = self.accelerator.prepare(self.model)
            else:
                self.accelerator.prepare_model(self.model, evaluation_mode=True)

    def record_if_best(self, metrics: dict[str, float]) -> bool:
        """Return whether this evaluation is the best so far. If it is, record its step and score in `state`."""
        return self._determine_best_metric(metrics, trial=None)

    def _prepare_for_training(self, max_steps: int, dataloader: Any, *arguments: Any) -> Any:
        self.restore_state()
        if not self.reuses_engine:
            is_ddp = self.accelerator.num_processes > 1 and not self.is_deepspeed_enabled
            keeps_buckets = is_ddp and self.args.ddp_find_unused_parameters
            with gradients_in_buckets(self) if keeps_buckets else nullcontext(), self.building_engine():
                return super()._prepare_for_training(max_steps, dataloader, *arguments)  # type: ignore[no-untyped-call]
        # A later call keeps the optimizer's state, and starts a new learning-rate schedule.
        optimizer: Any = self.optimizer
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] = self.args.learning_rate * group.get("lr_ratio", 1)
        self.lr_scheduler = None
        self.callback_handler.lr_scheduler = self.create_scheduler(max_steps)
        return self.model_wrapped, dataloader

    def _run_epoch(self, *_: Any, **options: Any) -> None:
        self.train_epoch(options["train_dataloader"], options["epoch"])

    def _load_best_model(self) -> None:
        self.load_best_weights()
