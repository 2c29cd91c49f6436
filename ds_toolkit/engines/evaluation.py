"""Loss and predictions over a set of rows, spread over the ranks with each row exactly once."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from ds_toolkit.data.rows import Rows
from ds_toolkit.data.schedule import Layout
from ds_toolkit.data.steps import StepBuilder
from ds_toolkit.tasks.base import Task
from ds_toolkit.world import World

# Shows how far a named loop has come.
Tracker = Callable[[range, str], Iterable[int]]


@dataclass(frozen=True)
class Evaluator:
    task: Task
    world: World
    batch_size: int
    # Sharded parameters need every rank in every forward pass.
    in_lockstep: bool
    track: Tracker

    def loss(self, model: nn.Module, rows: Rows, layout: Layout) -> float:
        """The mean over all items of all rows."""
        builder = StepBuilder(rows, self.task.collate, lambda: layout, self.world.rank)
        order = np.argsort(-builder.sizes.sum(axis=1), kind="stable")
        stride = self.batch_size * self.world.size
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for start in self.track(range(0, len(rows), stride), "evaluating"):
            for batch in builder[order[start : start + stride]]["micro_batches"]:
                total += self.task.summed_loss(model, batch, training=False)
        return sum(self.world.gather(total.item())) / int(builder.items.sum())

    def predictions(self, rows: Rows) -> list[str]:
        """One per row, in the rows' order, on every rank."""
        order = np.argsort(-rows.column("prompt_size"), kind="stable").tolist()
        stride = self.batch_size * self.world.size
        mine: dict[int, str] = {}
        for start in self.track(range(0, len(rows), stride), "generating"):
            indices = order[start : start + stride][self.world.rank :: self.world.size]
            if indices or self.in_lockstep:
                texts = self.task.predict(rows.take(indices), in_lockstep=self.in_lockstep)
                mine.update(zip(indices, texts, strict=True))
        everyone = {index: text for share in self.world.gather(mine) for index, text in share.items()}
        return [everyone[index] for index in range(len(rows))]

    def scores(self, rows: Rows, predictions: list[str]) -> dict[str, float]:
        """Over the rows that have a reference."""
        pairs = [pair for pair in zip(predictions, rows.table["reference"], strict=True) if pair[1] is not None]
        if not pairs:
            return {}
        return self.world.on_main(lambda: self.task.score([pair[0] for pair in pairs], [pair[1] for pair in pairs]))
