"""The classification task, which maps a text or a pair of texts to a class, a set of classes or a number."""

from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, mse_loss

from ds_toolkit.batching.batches import BatchFormat, ModelBatch
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, LabelSpace
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.metrics import labels as label_metrics
from ds_toolkit.models.heads import Head
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.ops.attention.encoder_packing import encoder_packing_disabled_reason
from ds_toolkit.tasks.classification import stored_head
from ds_toolkit.tasks.classification.encoder import ClassificationEncoder, ClassificationFlags
from ds_toolkit.tasks.parts.classifier import classifier_batch, classifier_logits
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import Predictor
from ds_toolkit.tasks.task import Task


class ClassificationBatch(ModelBatch):
    """A padded or packed batch of texts, with their targets."""

    # (rows,) for a class or a number, and (rows, classes) for a set of classes.
    targets: Tensor
    # (rows,): 1 for a row that has a target, and otherwise 0.
    weights: Tensor


@dataclass(frozen=True)
class ClassificationCollator:
    """Builds a classifier's micro-batch, by padding or packing the rows' tokens, and stacking the rows' targets."""

    encoder: ClassificationEncoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> ClassificationBatch:
        rows = rows or [self.encoder.probe_row(2)]
        batch = classifier_batch([(row["input_ids"], row["segments"]) for row in rows], form, self.encoder.pad_id)
        targets = _targets(self.encoder.space, [row["labels"] for row in rows], [row.get("score") for row in rows])
        weights = torch.tensor([float(row["items"]) for row in rows])
        return ClassificationBatch(**batch, targets=targets, weights=weights)


def _targets(space: LabelSpace, labels: list[list[int]], scores: list[float | None]) -> Tensor:
    if space.problem == REGRESSION:
        return torch.tensor([score or 0.0 for score in scores])
    if space.problem == SINGLE:
        return torch.tensor([classes[0] if classes else 0 for classes in labels])
    targets, rows = torch.zeros(len(labels), len(space.names)), [row for row, own in enumerate(labels) for _ in own]
    targets[rows, [*chain.from_iterable(labels)]] = 1
    return targets


def _losses(space: LabelSpace, logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    """Return each row's loss. The mean of these losses equals the loss that transformers' classifiers compute."""
    if space.problem == SINGLE:
        return cross_entropy(_for_each_class(logits), targets, reduction="none", label_smoothing=smoothing)
    if space.problem == MULTIPLE:
        return binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)
    return mse_loss(logits[:, 0], targets, reduction="none")


@dataclass(frozen=True)
class ClassificationLoss(Objective[ClassificationBatch]):
    """Computes cross-entropy for single-label rows, binary cross-entropy for multi-label rows, or squared error.

    Squared error is for regression. `space.problem` says which of the three applies.
    """

    space: LabelSpace
    smoothing: float

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: ClassificationBatch) -> Any:
        return classifier_logits(model, engine, batch)

    def loss(self, model: LoadedModel, engine: nn.Module, batch: ClassificationBatch, *, training: bool) -> Loss:
        logits, targets = self.outputs(model, engine, batch), batch["targets"].to(model.device)
        losses = _losses(self.space, logits, targets, self.smoothing if training else 0.0)
        return Loss(torch.sum(losses * batch["weights"].to(model.device)))


@dataclass
class ClassPredictor(Predictor):
    """Predicts each row's logits, and scores them with classification metrics or, for regression, correlations."""

    space: LabelSpace
    # Whether the model's single logit may stand for a binary class, although `space` describes a regression.
    may_be_binary: bool

    @property
    def score_names(self) -> tuple[str, ...]:
        as_binary = label_metrics.names_for(stored_head.ZERO_OR_ONE) if self.may_be_binary else ()
        return (*label_metrics.names_for(self.space), *as_binary)

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        return list(self.outputs(model, rows)[: len(rows)].cpu().numpy())

    def _probabilities(self, logits: Tensor) -> Any:
        return (_for_each_class(logits).softmax(dim=-1) if self.space.problem == SINGLE else logits.sigmoid()).numpy()

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        known = torch.from_numpy(rows.column("items") > 0)
        if not known.any():
            return {}
        logits = torch.from_numpy(np.stack(predictions))[known]
        targets = _targets(self.space, rows.values("labels"), rows.values("score"))[known]
        loss = {"loss": float(_losses(self.space, logits, targets).double().mean())}
        if not logits.isfinite().all():
            return loss
        if self.space.problem == REGRESSION:
            scores = loss | label_metrics.correlations(logits[:, 0].numpy(), targets.numpy())
            if self.may_be_binary and set(targets.tolist()) <= {0, 1}:
                both, classes = _for_each_class(logits), targets.long()
                scores["loss"] = float(cross_entropy(both.double(), classes))
                scores |= label_metrics.class_scores(stored_head.ZERO_OR_ONE, both.softmax(1).numpy(), classes.numpy())
            return scores
        return loss | label_metrics.class_scores(self.space, self._probabilities(logits), targets.long().numpy())

    def present(self, prediction: Any) -> dict[str, Any]:
        if self.space.problem == REGRESSION:
            return {"prediction": float(prediction[0])}
        probabilities = self._probabilities(torch.from_numpy(prediction)).tolist()
        chances = dict(zip(map(str, self.space.names), probabilities, strict=True))
        chosen = [name for name, chance in chances.items() if chance > 0.5]
        best = max(chances, key=chances.__getitem__)
        return {"prediction": best if self.space.problem == SINGLE else chosen, "probabilities": chances}


class Classification(Task[ClassificationBatch]):
    """The task that trains a model to predict a class, a set of classes or a number for each text or pair of texts."""

    name = "classification"
    flags_class = ClassificationFlags
    head = Head.CLASSIFIER
    has_loss_pass = False
    can_pack = True

    def packing_disabled_reason(self, model: Any) -> str | None:
        return encoder_packing_disabled_reason(base_model(model))

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        encoder = ClassificationEncoder(source, settings, training)
        collator = ClassificationCollator(encoder)
        objective = ClassificationLoss(encoder.space, settings.label_smoothing_factor)
        return cls(
            encoder, collator, objective, ClassPredictor(collator, objective, encoder.space, encoder.may_be_binary)
        )


def _for_each_class(logits: Tensor) -> Tensor:
    """Return one logit per class. A binary classifier's single logit x becomes (0, x), and other logits are kept.

    The softmax of (0, x) gives the second class the probability sigmoid(x).
    """
    return torch.cat([torch.zeros_like(logits), logits], dim=-1) if logits.shape[-1] == 1 else logits
