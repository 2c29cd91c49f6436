"""A task in one file: score texts so that each row's better text beats its worse one. See docs/adding-a-task.md.

ds-toolkit train --task examples/ranking_task.py --model_name_or_path distilbert/distilbert-base-uncased \
    --train_file pairs.jsonl --margin 0.5 --strategy zero3 --devices 2
"""

import copy
from dataclasses import dataclass, replace
from typing import Self, TypedDict

from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from ds_toolkit.batching.batches import BatchFormat
from ds_toolkit.batching.collate import padded_inputs
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import TaskFlags
from ds_toolkit.data.examples import Example, Labelled, RowSchema
from ds_toolkit.data.fields import Fields, text_in
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import Predictor
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.encoder import Encoder

COLUMNS = ("better", "worse")


class RankingFlags(TaskFlags):
    """The task's own flags. CHECKED means that a resumed run must keep the value."""

    margin: float = flag(0.0, "by how much the better text's score should be higher", CHECKED, at_least=0)


class RankingEncoder(Encoder):
    """Tokenises both texts of a record into one row: first the better text, then the worse."""

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        config = copy.deepcopy(source.config)
        config.num_labels = 1
        super().__init__(replace(source, config=config), settings, Head.CLASSIFIER)
        self.max_length = self.length_of("max_length", default=512)

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        return RowSchema("ranked pairs", lambda row: Labelled(tuple(text_in(row, name) for name in COLUMNS)), COLUMNS)

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Labelled)
        (better, cut), (worse, other_cut) = (self.tokenise(self.max_length, text=text) for text in example.texts)
        return make_row(better["input_ids"], worse["input_ids"], cut + other_cut)

    def probe_row(self, length: int) -> Row:
        return make_row(self.probe_tokens(length, seed=0), self.probe_tokens(length, seed=1))


def make_row(better: list[int], worse: list[int], tokens_cut: int = 0) -> Row:
    tokens = better + worse
    return Row(
        input_ids=tokens,
        labels=[],
        source_size=len(better),
        target_size=len(worse),
        items=1,
        prompt_size=len(tokens),
        reference=None,
        tokens_cut=tokens_cut,
    )


class RankingBatch(TypedDict):
    """A padded batch whose texts alternate between better and worse."""

    # Each (2 x rows, length).
    inputs: dict[str, Tensor]
    # The count of real rows.
    rows: int


@dataclass(frozen=True)
class RankingCollator:
    """Pads the texts of some rows into one batch."""

    encoder: Encoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> RankingBatch:
        texts = []
        # A rank without rows still runs a forward pass, on a made-up row that adds nothing to the loss.
        for row in rows or [self.encoder.probe_row(2)]:
            texts += [row["input_ids"][: row["source_size"]], row["input_ids"][row["source_size"] :]]
        return RankingBatch(inputs=padded_inputs(texts, self.encoder.pad_id), rows=len(rows))


@dataclass(frozen=True)
class RankingLoss(Objective[RankingBatch]):
    """The Bradley-Terry loss with a margin."""

    margin: float

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: RankingBatch) -> Tensor:
        """Return each row's difference between the better text's score and the worse one's."""
        scores = engine(**model.on_device(batch["inputs"])).logits.float()
        return (scores[0::2, 0] - scores[1::2, 0])[: batch["rows"]]

    def loss(self, model: LoadedModel, engine: nn.Module, batch: RankingBatch, *, training: bool) -> Loss:
        gaps = self.outputs(model, engine, batch)
        return Loss(-logsigmoid(gaps - self.margin).sum(), {"accuracy": (gaps > 0).sum(), "margin": gaps.sum()})


class Ranking(Task[RankingBatch]):
    """Trains a classifier with one output to rank texts."""

    name = "ranking"
    head = Head.CLASSIFIER
    flags_class = RankingFlags

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        encoder = RankingEncoder(source, settings)
        collator, objective = RankingCollator(encoder), RankingLoss(RankingFlags.of(settings).margin)
        return cls(encoder, collator, objective, Predictor(collator, objective))
