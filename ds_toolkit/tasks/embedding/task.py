"""The task that trains sentence embeddings, with sentence-transformers' softmax, cosine or in-batch negatives loss."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NotRequired, Self, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy

from ds_toolkit.batching.batches import BatchFormat, with_terms
from ds_toolkit.batching.collate import padded_inputs
from ds_toolkit.compat.patching import patched
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.metrics.labels import correlations
from ds_toolkit.models.heads import Head
from ds_toolkit.models.inspect.meta_model import without_cache
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.sentence import HEAD
from ds_toolkit.tasks.embedding.encoder import (
    EmbeddingEncoder,
    EmbeddingFlags,
    all_row_texts,
    details,
    row_texts,
    texts_of,
)
from ds_toolkit.tasks.embedding.in_batch import CachedStep, Ranking, RowTexts
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective, StepContext
from ds_toolkit.tasks.parts.predictor import Predictor
from ds_toolkit.tasks.task import Task

# How many evaluation rows serve as each other's negatives, if no global batch size was chosen.
_EVALUATION_GROUP = 32


class EmbeddingBatch(TypedDict):
    """A batch whose texts are padded in two groups, called columns: each row's first text, and all the other texts."""

    # For each column: its padded inputs (texts, length), and how many tokens pooling skips (texts, 1).
    columns: list[dict[str, Tensor]]
    unpooled: list[Tensor]
    # (texts,): the permutation that puts the columns' texts back in the order of the rows.
    order: Tensor
    # (2, rows): the index of each row's first text and of its second.
    pairs: Tensor
    # The count of real rows. It is 0 in the batch of an idle rank.
    rows: int
    # (rows,): the targets of the softmax loss and of the cosine loss.
    classes: Tensor
    scores: Tensor
    # For in-batch negatives: the rows' texts, and in training the batch's step and its index in that step.
    texts: list[RowTexts]
    step: NotRequired[CachedStep]
    number: NotRequired[int]


@dataclass(frozen=True)
class EmbeddingCollator:
    """Builds an embedding model's micro-batch as two padded groups: each row's first text, and all the other texts.

    Two groups need less padding than one, because a first text is usually a query, which is far shorter than a passage.
    """

    encoder: EmbeddingEncoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> EmbeddingBatch:
        fed = rows or [self.encoder.probe_row(2, 2)]
        texts, unpooled = [texts_of(row) for row in fed], [details(row)["unpooled"] for row in fed]
        firsts = [(row[0], skipped) for row, (skipped, _) in zip(texts, unpooled, strict=True)]
        later = [(text, skipped) for row, (_, skipped) in zip(texts, unpooled, strict=True) for text in row[1:]]
        columns = [column for column in (firsts, later) if column]
        # Where each row's texts start, once they are back in the order of the rows.
        starts = np.cumsum([0, *map(len, texts)])
        places = np.concatenate([starts[:-1], np.delete(np.arange(starts[-1]), starts[:-1])])
        return {
            "columns": [padded_inputs([text for text, _ in column], self.encoder.pad_id) for column in columns],
            "unpooled": [torch.tensor([[skipped] for _, skipped in column]) for column in columns],
            "order": torch.tensor(places.argsort().tolist()),
            "pairs": torch.tensor([starts[:-1].tolist(), (starts[:-1] + bool(later)).tolist()]),
            "rows": len(rows),
            "texts": [*map(row_texts, rows)] if self.encoder.loss == "in_batch" else [],
            "classes": torch.tensor([(row["labels"] or [0])[0] for row in fed]),
            "scores": torch.tensor([row.get("score") or 0.0 for row in fed]),
        }


@dataclass(frozen=True)
class EmbeddingLoss(Objective[EmbeddingBatch]):
    """Computes the softmax, cosine or in-batch negatives loss of an embedding model, as `encoder.loss` selects.

    For in-batch negatives, the logits are the cosine similarities times `scale`.
    """

    encoder: EmbeddingEncoder
    scale: float

    def outputs(self, model: LoadedModel, engine: nn.Module, batch: EmbeddingBatch) -> Tensor:
        return self.embeddings_and_logits(model, engine, batch)["embeddings"]

    def embeddings_and_logits(self, model: LoadedModel, engine: nn.Module, batch: EmbeddingBatch) -> dict[str, Tensor]:
        """Return the batch's embeddings, and the logits of the softmax classifier if the model has one.

        The transformer runs once on the rows' first texts and once on their other texts. Both runs and the pooling
        happen within one call of `engine`, because DDP and DeepSpeed expect one call per micro-batch.
        """
        base, encode, device = base_model(model.module), model.module.forward, model.device

        def forward(columns: list[dict[str, Tensor]]) -> Any:
            head = getattr(base, HEAD)
            dtype = next((parameter.dtype for parameter in head.parameters()), torch.float32)
            states = [encode(**column, **without_cache(base))[0].to(dtype) for column in columns]
            masks = [column["attention_mask"] for column in columns]
            if not self.encoder.recipe.pools_prompts:
                skipped = (counts.to(device) for counts in batch["unpooled"])
                masks = [mask * (mask.cumsum(1) > count) for mask, count in zip(masks, skipped, strict=True)]
            return head(states, masks, batch["order"].to(device), batch["pairs"].to(device))

        with patched(model.module, "forward", forward):
            outputs = engine(columns=[*map(model.on_device, batch["columns"])])
        return {name: tensor.float() for name, tensor in outputs.items()}

    def cosine_losses(self, cosines: Tensor, scores: Tensor) -> Tensor:
        low, high = self.encoder.space.bounds
        return (cosines - (scores - low) / (high - low)).square()

    def prepare_step(
        self, model: LoadedModel, batches: list[EmbeddingBatch], context: StepContext
    ) -> list[EmbeddingBatch]:
        if self.encoder.loss != "in_batch":
            return batches
        step = CachedStep([batch["texts"] for batch in batches], context.world, self.scale)
        step.embed_later(lambda number: self.outputs(model, model.module, batches[number]), context.forward_only())
        return [with_terms(batch, {"step": step, "number": number}) for number, batch in enumerate(batches)]

    def loss(self, model: LoadedModel, engine: nn.Module, batch: EmbeddingBatch, *, training: bool) -> Loss:
        if "step" in batch:
            return Loss(batch["step"].loss(lambda _: self.outputs(model, engine, batch), batch["number"]))
        outputs = self.embeddings_and_logits(model, engine, batch)
        if "logits" in outputs:
            losses = cross_entropy(outputs["logits"], batch["classes"].to(model.device), reduction="none")
        else:
            first, second = (outputs["embeddings"].index_select(0, side) for side in batch["pairs"].to(model.device))
            losses = self.cosine_losses(cosine_similarity(first, second), batch["scores"].to(model.device))
        return Loss(losses[: batch["rows"]].sum())


@dataclass
class EmbeddingPredictor(Predictor):
    """Predicts the embeddings of each row's texts, and computes evaluation metrics from them.

    Rows with class labels are scored by accuracy, and rows with similarity scores by correlation. Data without labels
    or scores is scored by how well each query ranks its matching texts above other texts.
    """

    objective: EmbeddingLoss
    score_names = ("spearman", "pearson", "accuracy")

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        tensors = self.objective.embeddings_and_logits(model, model.module, self.collator(rows, model.batch_format))
        outputs = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        # As in `SentenceTransformer.encode`, the model's settings may keep only the first dimensions.
        embeddings = outputs.pop("embeddings")[:, : self.objective.encoder.recipe.model_settings.get("truncate_dim")]
        spans = pairwise(accumulate((len(row["segments"]) for row in rows), initial=0))
        return [
            {"embeddings": embeddings[start:stop]} | {name: values[index] for name, values in outputs.items()}
            for index, (start, stop) in enumerate(spans)
        ]

    def scorer(self, predictions: list[Any], rows: Rows) -> None:
        """Each query is ranked against the other rows' texts, so the rows cannot be resampled."""

    def score(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        if len(predictions[0]["embeddings"]) < 2:
            return {}
        labels, given, scores = rows.values("labels"), rows.values("score"), {}
        if labelled := [index for index, label in enumerate(labels) if label]:
            logits = torch.from_numpy(np.stack([predictions[index]["logits"] for index in labelled]))
            classes = torch.tensor([labels[index][0] for index in labelled])
            scores["loss"] = float(cross_entropy(logits, classes))
            scores["accuracy"] = float((logits.argmax(dim=1) == classes).double().mean())
        if scored := [index for index, score in enumerate(given) if score is not None]:
            pairs = torch.from_numpy(np.stack([predictions[index]["embeddings"][:2] for index in scored]))
            cosines, targets = (
                cosine_similarity(pairs[:, 0], pairs[:, 1]),
                torch.tensor([given[index] for index in scored]),
            )
            if self.objective.encoder.loss == "cosine":
                scores["loss"] = float(self.objective.cosine_losses(cosines, targets).mean())
            scores |= correlations(cosines.numpy(), targets.numpy())
        return scores if labelled or scored else self._ranking_scores(predictions, rows)

    def _ranking_scores(self, predictions: list[Any], rows: Rows) -> dict[str, float]:
        embeddings = torch.from_numpy(np.concatenate([prediction["embeddings"] for prediction in predictions]))
        settings = self.objective.encoder.settings
        # Without training, ignore the default global batch size, because it would make the loss depend on the number of
        # devices.
        is_chosen = settings.do_train or "global_batch_size" in settings.given
        size = (settings.global_batch_size or len(rows)) if is_chosen else _EVALUATION_GROUP
        whole, total = Ranking([*all_row_texts(rows)]), 0.0
        for start, stop in pairwise([*range(0, len(rows), size), len(rows)]):
            own = embeddings[whole.starts[start] : whole.starts[stop]]
            total += float(Ranking(whole.rows[start:stop]).loss(own, slice(None), self.objective.scale))
        scores = {"loss": total / len(rows)}
        if hits := whole.hits(embeddings):
            scores["accuracy"] = sum(hits) / len(hits)
            if len(hits) < len(rows):
                scores["accuracy_rows"] = len(hits)
        return scores

    def present(self, prediction: Any) -> dict[str, Any]:
        """Return a row's prediction for the user: the cosine similarity of the row's first text with each later text.

        For a row with a single text, return that text's embedding instead.
        """
        embeddings = torch.from_numpy(prediction["embeddings"])
        if len(embeddings) == 1:
            return {"prediction": embeddings[0].tolist()}
        return {"prediction": cosine_similarity(embeddings[:1], embeddings[1:]).squeeze().tolist()}


class Embedding(Task[EmbeddingBatch]):
    """The task that trains a model to map each text to one vector, so that similar texts get similar vectors."""

    name = "embedding"
    flags_class = EmbeddingFlags
    head = Head.NONE
    has_loss_pass = can_be_split = False

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        encoder = EmbeddingEncoder(source, settings, training)
        collator, objective = EmbeddingCollator(encoder), EmbeddingLoss(encoder, encoder.flags.similarity_scale)
        return cls(encoder, collator, objective, EmbeddingPredictor(collator, objective))
