"""The `nn.DataParallel` baseline, which is what the stock Trainer uses when one process sees several GPUs."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ds_toolkit.data.examples import IGNORED
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import DTYPES
from ds_toolkit.ops.attention.packing import disable_packing
from ds_toolkit.train.step.runner import TorchRunner
from ds_toolkit.train.step.source import StepSource
from ds_toolkit.utils import hardware


class _SummedLoss(nn.Module):
    """Wraps a model so that each `nn.DataParallel` replica returns its summed cross-entropy.

    The loss is computed from the full logits on the replica's GPU, as in a stock transformers model.
    """

    def __init__(self, model: nn.Module, precision: str) -> None:
        super().__init__()
        self.model, self.precision = model, precision

    def forward(self, targets: Tensor, **inputs: Any) -> Tensor:
        # Autocast applies per thread. accelerate's autocast wrapper would call the original model, not this replica.
        with torch.autocast(targets.device.type, DTYPES[self.precision], enabled=self.precision != "fp32"):
            logits = type(self.model).forward(self.model, **inputs).logits
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum")[None]


class DataParallelRunner(TorchRunner):
    """Runs training steps with `nn.DataParallel`, as a baseline for the benchmark.

    Each padded micro-batch is split over the GPUs, and the model is copied to the GPUs for every forward pass.
    """

    def __init__(self, source: StepSource, gpu_count: int) -> None:
        super().__init__(source)
        job, settings = self.model.job, self.model.job.settings
        if job.task.name not in ("causal_lm", "seq2seq"):
            raise UserError("The dataparallel baseline has only a language model's loss. Leave it out of --strategies.")
        self.gpus = hardware.visible_gpus()[:gpu_count]
        self.devices = self.gpus or self.devices
        # One micro-batch holds the rows of all GPUs.
        settings = replace(
            settings,
            per_device_train_batch_size=settings.per_device_train_batch_size * gpu_count,
            micro_batch_tokens=settings.micro_batch_tokens and settings.micro_batch_tokens * gpu_count,
        )
        self.model.job = replace(job, settings=settings)

    def verify(self) -> None:
        super().verify()
        if (loaded := self.model.job.loaded).paths.packs:
            loaded.paths = loaded.paths.with_reason("packed_rows", "`nn.DataParallel` splits a batch by its rows")
            disable_packing(self.model.network)

    def weighted_loss(self, engine: nn.Module, batch: Any, weight: float) -> Tensor:
        job = self.model.job
        inputs = job.loaded.inputs(batch)
        targets = torch.full(inputs.get("decoder_input_ids", inputs["input_ids"]).shape, IGNORED)
        targets.view(-1)[batch["positions"]] = batch["targets"]
        parallel = nn.DataParallel(_SummedLoss(engine, job.settings.precision), self.gpus)
        # Use only the GPUs that get a row. `DataParallel` would call the others too, without the tensor arguments.
        parallel.device_ids = [gpu.index for gpu in self.gpus[: len(targets.chunk(max(1, len(self.gpus))))]]
        return torch.sum(parallel(targets.to(job.world.device), **inputs)) * weight
