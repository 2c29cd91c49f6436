"""Loss and predictions over a set of rows, spread over the ranks with each row exactly once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from ds_toolkit.data.rows import Rows
from ds_toolkit.data.steps import StepBuilder
from ds_toolkit.engines.job import Job

# Shows how far a named loop has come.
Tracker = Callable[[range, str], Iterable[int]]


@dataclass(frozen=True)
class Evaluator:
    job: Job
    track: Tracker

    @property
    def in_lockstep(self) -> bool:
        """Sharded parameters need every rank in every forward pass."""
        return self.job.strategy.shards_parameters and self.job.world.size > 1

    def loss(self, model: nn.Module, rows: Rows) -> float:
        """The mean over all items of all rows."""
        job, batch_size = self.job, self.job.settings.per_device_eval_batch_size
        layout = replace(job.layout(job.token_budget(rows, batch_size)), least_micro_batches=1)
        builder = StepBuilder(rows, job.task.collate, lambda: layout, job.replica)
        order = np.argsort(-builder.sizes.sum(axis=1), kind="stable")
        stride = batch_size * job.replicas
        total = torch.zeros((), dtype=torch.float64, device=job.world.device)
        for start in self.track(range(0, len(rows), stride), "evaluating"):
            for batch in builder[order[start : start + stride]]["micro_batches"]:
                total += job.task.summed_loss(model, batch, training=False)
        # The ranks of one replica hold the same sum.
        by_replica = dict(job.world.gather((job.replica, total.item())))
        return sum(by_replica.values()) / int(builder.items.sum())

    def predictions(self, rows: Rows, beams: int | None = None) -> list[str]:
        """One per row, in the rows' order, on every rank."""
        job = self.job
        order = np.argsort(-rows.column("prompt_size"), kind="stable").tolist()
        stride = job.settings.per_device_eval_batch_size * job.replicas
        mine: dict[int, str] = {}
        for start in self.track(range(0, len(rows), stride), "generating"):
            indices = order[start : start + stride][job.replica :: job.replicas]
            if indices or self.in_lockstep:
                texts = job.task.predict(rows.take(indices), in_lockstep=self.in_lockstep, beams=beams)
                mine.update(zip(indices, texts, strict=True))
        everyone = {index: text for share in job.world.gather(mine) for index, text in share.items()}
        return [everyone[index] for index in range(len(rows))]

    def scores(self, rows: Rows, predictions: list[str]) -> dict[str, float]:
        """Over the rows that have a reference."""
        pairs = [pair for pair in zip(predictions, rows.table["reference"], strict=True) if pair[1] is not None]
        if not pairs:
            return {}
        return self.job.world.on_main(
            lambda: self.job.task.score([pair[0] for pair in pairs], [pair[1] for pair in pairs])
        )
