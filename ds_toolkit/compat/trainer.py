"""The only uses of the Trainer's and accelerate's private parts."""

import torch
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import deepspeed_init
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME


def forbid_data_parallel(arguments: TrainingArguments) -> None:
    """A lone process that sees several GPUs would wrap the model in `nn.DataParallel`."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def prepare_for_inference(trainer: Trainer) -> None:
    """Wrap the model where no training will. The Trainer does this only inside its own evaluation loop."""
    if trainer.is_deepspeed_enabled:
        deepspeed_init(trainer, num_training_steps=0, inference=True)
        trainer.model_wrapped = trainer.deepspeed = trainer.accelerator.prepare(trainer.model)
    else:
        trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)


class HostResumingTrainer(Trainer):
    """With several ranks the Trainer reads the optimizer's state onto one GPU, which a split model does not fit."""

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or self.is_deepspeed_enabled:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        for owner, name in ((self.optimizer, OPTIMIZER_NAME), (self.lr_scheduler, SCHEDULER_NAME)):
            assert owner is not None
            owner.load_state_dict(torch.load(f"{checkpoint}/{name}", map_location="cpu", weights_only=True))


def mark_last_micro_batch(trainer: Trainer, is_last: bool) -> None:
    """accelerate steps DeepSpeed's optimizer inside `backward` when this is set, and counts to set it."""
    trainer.accelerator.gradient_state._set_sync_gradients(is_last)
