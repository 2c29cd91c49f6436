"""`nn.DataParallel`, as a baseline: the stock Trainer falls into it when one process sees several GPUs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.data.examples import IGNORED
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.ops.attention.packing import disable_packing
from ds_toolkit.train.runner import StepRunner, TorchRunner
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware


class _SummedLoss(nn.Module):
    """Computes the loss from full logits on each replica's own GPU, as a stock model does."""

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        self.model, self.precision = model, precision

    def forward(self, wanted: Tensor, **inputs: Any) -> Tensor:
        # Autocast is per thread, and accelerate's wrapper of `forward` is bound to the original, not to this replica.
        with torch.autocast(wanted.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"):
            logits = type(self.model).forward(self.model, **inputs).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), wanted.flatten(), reduction="sum")[None]


class _DataParallelRunner(TorchRunner):
    """Spreads each padded micro-batch over the GPUs."""

    gpus: list[torch.device]

    def weighted_loss(self, caller: nn.Module, batch: Batch, weight: float) -> Tensor:
        task: Any = self.job.task
        inputs = task.model_inputs(batch)
        wanted = torch.full(inputs.get("decoder_input_ids", inputs["input_ids"]).shape, IGNORED)
        wanted.view(-1)[batch["positions"]] = batch["targets"]
        spread = nn.DataParallel(_SummedLoss(caller, self.job.settings.precision), self.gpus)
        # It cuts tensors by rows, and would give GPUs that get no row the other arguments alone.
        spread.device_ids = [gpu.index for gpu in self.gpus[: len(wanted.chunk(max(1, len(self.gpus))))]]
        loss: Tensor = spread(wanted.to(self.job.world.device), **inputs).sum() * weight
        return loss


class DataParallelTrainer(StepTrainer):
    """Trains with `nn.DataParallel`, which copies the model to each GPU for every padded micro-batch."""

    gpu_count = 1

    @classmethod
    def over(cls, gpu_count: int) -> type["DataParallelTrainer"]:
        return type(cls.__name__, (cls,), {"gpu_count": gpu_count})

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if self.job.task.name not in ("causal_lm", "seq2seq"):
            raise UserError("The dataparallel baseline has only a language model's loss. Leave it out of --strategies.")
        self.gpus = hardware.visible_gpus()[: self.gpu_count]
        self.meter.devices = self.gpus or self.meter.devices
        settings = self.job.settings
        batch = settings.per_device_train_batch_size * self.gpu_count
        tokens = settings.micro_batch_tokens and settings.micro_batch_tokens * self.gpu_count
        settings = replace(settings, per_device_train_batch_size=batch, micro_batch_tokens=tokens)
        self.job = replace(self.job, settings=settings)

    def verify_task(self) -> None:
        super().verify_task()
        if self.job.task.packs:
            self.job.task.packs = False
            disable_packing(self.network)

    def runner_class(self) -> type[StepRunner]:
        return type("DataParallelRunner", (_DataParallelRunner,), {"gpus": self.gpus})
