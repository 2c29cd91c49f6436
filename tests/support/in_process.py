"""Opens a stored model with some rows, as a run does, but in this process."""

from dataclasses import replace

import torch

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.distributed.world import World
from ds_toolkit.models.load.build import build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.setup.rows import load_splits
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import StepContext
from ds_toolkit.utils import notices
from ds_toolkit.utils.hardware import CPU


class Run:
    """A task with its rows and its notices, in this process."""

    def __init__(self, folder, rows, split="train", resumed=None, **flags):
        settings = Settings.of({"model_name_or_path": str(folder), "do_train": split == "train"} | flags)
        source = rows if isinstance(rows, Source) else listed_source("rows", rows)
        with notices.held() as said:
            model = replace(open_model(settings), resumed=resumed and str(resumed))
            self.task = choose_task(model, settings, source if split == "train" else None, {split: source})
            self.table = load_splits({split: [source]}, self.task)[split]
        self.said, self.rows = "\n".join(said), self.table.take(range(len(self.table)))
        self.labels = [row["labels"] for row in self.rows]

    def loaded(self):
        model = build_model(self.task.source, self.task.settings, engine_keeps_masters=False)
        self.task.encoder.adapt_generation(getattr(model, "generation_config", None))
        return LoadedModel(model.eval())

    @torch.no_grad()
    def predictions(self):
        return self.task.predictor.predict(self.loaded(), self.rows, synced_gpus=False)

    def shown(self):
        return [self.task.predictor.present(each) for each in self.predictions()]

    def embeddings(self):
        return torch.cat([torch.from_numpy(each["embeddings"]) for each in self.predictions()])

    def scores(self):
        return self.task.score(self.predictions(), self.table)

    def loss(self):
        """That of all rows as one step, in two micro-batches."""
        model, objective = self.loaded(), self.task.objective
        batches = [self.task.collator(rows, model.batch_format) for rows in (self.rows[:2], self.rows[2:])]
        batches = objective.prepare_step(model, batches, StepContext(World(CPU), self.table, None, torch.no_grad, None))
        total = sum(objective.loss(model, model.module, batch, training=True).total for batch in batches)
        return total.item() / self.table.column("items").sum()
