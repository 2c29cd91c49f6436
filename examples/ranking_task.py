"""A task in one file: score texts so that each row's better one beats its worse one. See docs/adding-a-task.md.

ds-toolkit train --task examples/ranking_task.py --model_name_or_path distilbert/distilbert-base-uncased \
    --train_file pairs.jsonl --strategy zero3 --devices 2
"""

import copy
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Example, Labelled, RowSchema
from ds_toolkit.data.fields import Fields, text_in
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.base import Loss
from ds_toolkit.tasks.text import TextTask

COLUMNS = ("better", "worse")


class Ranking(TextTask):
    """The Bradley-Terry loss on pairs of texts, with an encoder that gives each text one score."""

    name = "ranking"
    head = Head.CLASSIFIER

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        config = copy.deepcopy(source.config)
        config.num_labels = 1
        super().__init__(replace(source, config=config), settings)
        self.max_length = self.length_of("max_length", default=512)

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return RowSchema("ranked pairs", lambda row: Labelled(tuple(text_in(row, name) for name in COLUMNS)), COLUMNS)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Labelled)
        (better, cut), (worse, other_cut) = (self.tokenise(self.max_length, text=text) for text in example.texts)
        return _row(better["input_ids"], worse["input_ids"], cut + other_cut)

    def probe_row(self, length: int) -> Row:
        return _row(self.probe_tokens(length, seed=0), self.probe_tokens(length, seed=1))

    def collate(self, rows: list[Row]) -> Batch:
        # A rank without rows still runs a pass, which adds nothing to the loss.
        fed = rows or [self.probe_row(2)]
        texts = [part for row in fed for part in _texts(row)]
        return {"inputs": self.padded_inputs(texts), "rows": len(rows)}

    def compute_loss(self, caller: nn.Module, batch: Batch, *, training: bool) -> Loss:
        margins = self._margins(caller, batch)
        return Loss(-logsigmoid(margins).sum(), {"accuracy": (margins > 0).sum(), "margin": margins.sum()})

    def predict(self, rows: list[Row], *, synced_gpus: bool, beams: int | None = None) -> list[Any]:
        return self._margins(self.model, self.collate(rows)).tolist()

    def _margins(self, caller: nn.Module, batch: Batch) -> Tensor:
        scores = caller(**{name: tensor.to(self.device) for name, tensor in batch["inputs"].items()}).logits.float()
        return (scores[0::2, 0] - scores[1::2, 0])[: batch["rows"]]


def _row(better: list[int], worse: list[int], tokens_cut: int = 0) -> Row:
    sizes = {"source_size": len(better), "target_size": len(worse), "prompt_size": len(better) + len(worse)}
    return Row(input_ids=better + worse, labels=[], items=1, reference=None, tokens_cut=tokens_cut, **sizes)


def _texts(row: Row) -> tuple[list[int], list[int]]:
    return row["input_ids"][: row["source_size"]], row["input_ids"][row["source_size"] :]
