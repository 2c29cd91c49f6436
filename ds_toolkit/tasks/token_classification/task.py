"""The token classification task: its batches, its loss, and its scores, which count whole entities."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ds_toolkit.batching.batches import BatchFormat, TokenBatch
from ds_toolkit.batching.collate import padded_inputs, unpadded_positions
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import Fields, structured
from ds_toolkit.data.names import LABELS, SCORES
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.tagged import recognised_columns
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.data.survey import typical_rows
from ds_toolkit.data.tags import OUTSIDE, entities_in
from ds_toolkit.metrics.scorer import Scorer, ratio_scorer
from ds_toolkit.models.heads import Head
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.parts.classifier import classifier_logits
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import ResamplingPredictor, outputs_in_batches
from ds_toolkit.tasks.task import Task
from ds_toolkit.tasks.token_classification.encoder import Layout, TokenEncoder, TokenFlags


@dataclass(frozen=True)
class TagCollator:
    """Pads windows into a batch. Its `positions` are all real tokens, and its `targets` are their labels."""

    encoder: TokenEncoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> TokenBatch:
        windows = [*chain.from_iterable(map(branches_of, rows))] or [self.encoder.probe_row(2)]
        return TokenBatch(
            inputs=padded_inputs([window["input_ids"] for window in windows], self.encoder.pad_id),
            positions=unpadded_positions([len(window["input_ids"]) for window in windows]),
            targets=torch.tensor([label for window in windows for label in window["labels"]]),
        )


@dataclass(frozen=True)
class TagLoss(Objective[TokenBatch]):
    """The cross-entropy of each labelled token."""

    smoothing: float

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: TokenBatch) -> Any:
        return (
            classifier_logits(model, engine, batch).flatten(0, 1).index_select(0, batch["positions"].to(model.device))
        )

    def loss(self, model: LoadedModel, engine: nn.Module, batch: TokenBatch, *, training: bool) -> Loss:
        logits, targets = self.outputs(model, engine, batch), batch["targets"].to(model.device)
        return Loss(
            cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing if training else 0.0)
        )


class Tagging(NamedTuple):
    """The prediction for one row."""

    # What users see.
    shown: dict[str, Any]
    loss: float
    # The numbers of correct, predicted and true entities. All are 0 if the row has no labels.
    counts: tuple[int, int, int]


@dataclass
class Tagger(ResamplingPredictor):
    """Gives each word the most likely tag of its first token. An entity is correct if its type and both ends are."""

    collator: TagCollator
    objective: TagLoss

    @property
    def score_names(self) -> tuple[str, ...]:
        return "f1", "precision", "recall"

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        windows = [*chain.from_iterable(map(branches_of, rows))]
        lengths = [window["source_size"] for window in windows]

        def run(indices: list[int]) -> Any:
            batch = self.collator([windows[index] for index in indices], model.batch_format)
            return self.objective.outputs(model, model.module, batch).cpu().split([lengths[index] for index in indices])

        logits = iter(outputs_in_batches(run, lengths, model, self.collator.encoder, synced_gpus))
        return [self._tagging(row, torch.cat([*islice(logits, len(row["branches"]))])) for row in rows]

    def _tagging(self, row: Row, logits: Tensor) -> Tagging:
        layout, tag_set = Layout.of(row["record"]), self.collator.encoder.tags
        chances, best = (values.tolist() for values in logits.softmax(dim=1).max(dim=1))
        tags = [tag_set.names[best[first]] if first >= 0 else OUTSIDE for first in layout.firsts]
        by_word = entities_in(tags, tag_set.joins_plain)
        found = layout.in_characters(by_word)
        entities = [
            layout.described(entity) | {"score": float(np.mean([chances[first] for first in layout.firsts[start:end]]))}
            for entity, (start, end, _) in zip(found, by_word, strict=True)
        ]
        shown = {"prediction": tags, "entities": entities} if layout.has_words else {"prediction": entities}
        true = layout.entities
        counts = (0, 0, 0) if true is None else (len(set(found) & set(true)), len(found), len(true))
        return Tagging(shown, float(cross_entropy(logits, torch.tensor(row["labels"]), reduction="sum")), counts)

    def scorer(self, predictions: list[Tagging], rows: Rows) -> Scorer:
        correct, found, true = np.array([prediction.counts for prediction in predictions]).T
        losses = np.array([prediction.loss for prediction in predictions])
        ratios = ratio_scorer(
            {
                "loss": (losses, rows.column("items")),
                "f1": (2 * correct, found + true),
                "precision": (correct, found),
                "recall": (correct, true),
            }
        )

        def score(indices: Any) -> dict[str, float]:
            # As in seqeval, a score is 0 if there is no entity to divide by.
            scores = ratios(indices)
            return scores and {"loss": scores["loss"]} | dict.fromkeys(self.score_names, 0.0) | scores

        return score

    def present(self, prediction: Tagging) -> dict[str, Any]:
        return prediction.shown


class TokenClassification(Task[TokenBatch]):
    """The task that trains a model to tag each word of a text, as for named entities or parts of speech."""

    name = "token_classification"
    flags_class = TokenFlags
    head = Head.TOKEN_CLASSIFIER
    has_loss_pass = False

    @classmethod
    def recognises(cls, source: ModelSource, settings: Settings, splits: Mapping[str, Source]) -> bool:
        has_head = source.head is Head.TOKEN_CLASSIFIER
        if settings.value("tag_names") or (has_head and "train" not in splits):
            return True
        if settings.value("problem_type") or settings.dataset_text_field or not cls.head.exists_for(source.config):
            return False

        def is_tagged(row: Fields) -> bool:
            found = recognised_columns(row, settings)
            if found is None or has_head:
                return found is not None
            # Beside their tags, rows may have a text for a language model, or a class of the whole text.
            if not source.is_encoder:
                return found.has_words and not ("text" in row or settings.source_column)
            classes = (row[name] for name in chain(*LABELS, SCORES) if name in row and name != found.target)
            return (
                found.has_words
                or bool(settings.target_column)
                or all(isinstance(structured(value), list) for value in classes)
            )

        rows = typical_rows(splits)
        return bool(rows) and all(map(is_tagged, rows))

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        collator, objective = (
            TagCollator(TokenEncoder(source, settings, training)),
            TagLoss(settings.label_smoothing_factor),
        )
        return cls(collator.encoder, collator, objective, Tagger(collator, objective))
