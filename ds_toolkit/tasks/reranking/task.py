"""The reranking task: its batches, its two losses, and its ranking scores."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self, TypedDict

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ds_toolkit.batching.batches import BatchFormat, ModelBatch
from ds_toolkit.batching.collate import unpadded_positions
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import is_blank, plain_name, structured
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.ranked import RELEVANT, relevance_of, well_known_columns
from ds_toolkit.data.survey import typical_rows
from ds_toolkit.metrics import ranking
from ds_toolkit.metrics.scorer import Scorer, joined, mean_scorer, ratio_scorer
from ds_toolkit.models.heads import Head, is_reranker
from ds_toolkit.models.load.build import base_model
from ds_toolkit.models.source import ModelSource
from ds_toolkit.models.stored.cross_encoder import activation_of
from ds_toolkit.ops.attention.encoder_packing import encoder_packing_disabled_reason
from ds_toolkit.tasks.parts.classifier import classifier_batch, classifier_logits
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, Objective
from ds_toolkit.tasks.parts.predictor import ResamplingPredictor, outputs_in_batches
from ds_toolkit.tasks.reranking.encoder import Candidates, RerankingEncoder, RerankingFlags, pairs_of
from ds_toolkit.tasks.task import Task
from ds_toolkit.utils.notices import notify


class Targets(TypedDict):
    """What the loss needs to know of some rows. Each tensor is (rows, most candidates), unless it says otherwise."""

    # Each candidate's index among the logits, and whether it is a candidate at all, and not padding.
    picks: Tensor
    is_real: Tensor
    relevance: Tensor
    # (rows,): whether the row has the listwise loss, and whether it has any loss.
    is_listwise: Tensor
    has_loss: Tensor


class RankingBatch(ModelBatch, Targets):
    """A padded or packed batch of all the pairs of some rows."""


def _targets(rows: list[Candidates]) -> Targets:
    counts = [len(row.lengths) for row in rows]
    real, shape = unpadded_positions(counts), (len(rows), max(counts))
    values = torch.tensor([value for row in rows for value in row.relevance or [0.0] * len(row.lengths)])

    def spread(flat: Tensor) -> Tensor:
        return flat.new_zeros(shape[0] * shape[1]).index_copy(0, real, flat).view(shape)

    return Targets(
        picks=spread(torch.arange(len(real))),
        is_real=spread(torch.ones(len(real), dtype=torch.bool)),
        relevance=spread(values),
        is_listwise=torch.tensor([row.is_listwise for row in rows]),
        has_loss=torch.tensor([bool(row.relevance) for row in rows]),
    )


def _losses(logits: Tensor, targets: Targets) -> Tensor:
    """Return each row's loss, given the logits of all the rows' candidates.

    Binary cross-entropy is summed over a row's candidates. The listwise loss is the cross-entropy between the softmax
    of a row's logits and its relevances, scaled to a sum of 1.
    """
    device = logits.device
    is_real, relevance = targets["is_real"].to(device), targets["relevance"].to(device)
    scores = logits.index_select(0, targets["picks"].to(device).flatten()).view_as(relevance)
    binary = binary_cross_entropy_with_logits(scores, relevance.clamp(max=1), reduction="none").where(is_real, 0)
    logs = scores.where(is_real, -torch.inf).log_softmax(dim=1).where(is_real, 0)
    listwise = -(logs * relevance).sum(dim=1) / relevance.sum(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    return listwise.where(targets["is_listwise"].to(device), binary.sum(dim=1)) * targets["has_loss"].to(device)


@dataclass(frozen=True)
class RankingCollator:
    encoder: RerankingEncoder

    def __call__(self, rows: list[Row], form: BatchFormat) -> RankingBatch:
        rows = rows or [self.encoder.probe_row(2)]
        batch = classifier_batch([*chain.from_iterable(map(pairs_of, rows))], form, self.encoder.pad_id)
        return RankingBatch(**batch, **_targets([Candidates.of(row["record"]) for row in rows]))


class RankingLoss(Objective[RankingBatch]):
    def outputs(self, model: LoadedModel, engine: nn.Module, batch: RankingBatch) -> Any:
        return classifier_logits(model, engine, batch)

    def loss(self, model: LoadedModel, engine: nn.Module, batch: RankingBatch, *, training: bool) -> Loss:
        return Loss(_losses(self.outputs(model, engine, batch)[:, 0], batch).sum())


def _queries(rows: Rows, candidates: list[Candidates]) -> list[list[int]]:
    """Return the indices of the labelled rows of each query. Pairs that have the same query belong together."""
    queries = defaultdict[object, list[int]](list)
    for index, (query, found) in enumerate(zip(rows.column("checksum").tolist(), candidates, strict=True)):
        if found.relevance:
            queries[(index,) if found.is_list else query].append(index)
    return list(queries.values())


@dataclass
class Ranker(ResamplingPredictor):
    """Predicts the logit of a pair, or a list of logits for a row that lists candidates."""

    encoder: RerankingEncoder

    @property
    def score_names(self) -> tuple[str, ...]:
        return ranking.NAMES

    def predict(self, model: LoadedModel, rows: list[Row], synced_gpus: bool, beams: int | None = None) -> list[Any]:
        pairs = [*chain.from_iterable(map(pairs_of, rows))]

        def run(indices: list[int]) -> Any:
            batch = classifier_batch([pairs[index] for index in indices], model.batch_format, self.encoder.pad_id)
            return classifier_logits(model, model.module, batch)[:, 0].cpu()

        lengths = [len(tokens) for tokens, _ in pairs]
        logits = map(float, outputs_in_batches(run, lengths, model, self.encoder, synced_gpus))
        candidates = (Candidates.of(row["record"]) for row in rows)
        return [list(islice(logits, len(found.lengths))) if found.is_list else next(logits) for found in candidates]

    def review(self, rows: Rows, split: str) -> None:
        if split == "train":
            return
        candidates, lacks_positive = [*map(Candidates.of, rows.values("record"))], np.zeros(len(rows), np.bool_)
        for indices in _queries(rows, candidates):
            lacks_positive[indices] = max(max(candidates[index].relevance) for index in indices) < RELEVANT
        if lacks_positive.any():
            notify(f"The ranking scores pass over {rows.counted_at(lacks_positive, ' whose query has no positive')}.")

    def scorer(self, predictions: list[Any], rows: Rows) -> Scorer:
        """A query's scores stand in its first row, so a resample of the rows is a resample of the queries."""
        candidates, logits = [*map(Candidates.of, rows.values("record"))], [*map(np.atleast_1d, predictions)]
        scores = np.full((len(rows), len(ranking.NAMES)), np.nan)
        for indices in _queries(rows, candidates):
            relevance = np.concatenate([candidates[index].relevance for index in indices])
            found = np.concatenate([logits[index] for index in indices])
            if len(relevance) > 1 and relevance.max() >= RELEVANT and np.isfinite(found).all():
                scores[indices[0]] = ranking.ranking_scores(found, relevance, relevance >= RELEVANT)
        losses = [
            float(_losses(torch.from_numpy(own).float(), _targets([found])))
            for own, found in zip(logits, candidates, strict=True)
        ]
        loss = ratio_scorer({"loss": (np.array(losses), rows.column("items"))})
        return joined([loss, mean_scorer(dict(zip(ranking.NAMES, scores.T, strict=True)))])

    def present(self, prediction: Any) -> dict[str, Any]:
        """Return the scores that `CrossEncoder.predict` gives. A list also gets its indices, best first."""
        logits = torch.tensor(prediction, dtype=torch.float64)
        scores = {"prediction": activation_of(self.encoder.source.config)(logits).tolist()}
        return scores | ({"ranking": logits.argsort(descending=True, stable=True).tolist()} if logits.ndim else {})


class Reranking(Task[RankingBatch]):
    """The task that trains a model to score how well a text matches a query."""

    name = "reranking"
    flags_class = RerankingFlags
    head = Head.CLASSIFIER
    has_loss_pass = False
    can_pack = True
    usual_learning_rate = 2e-5

    def packing_disabled_reason(self, model: Any) -> str | None:
        return encoder_packing_disabled_reason(base_model(model))

    @classmethod
    def recognises(cls, source: ModelSource, settings: Settings, splits: Mapping[str, Source]) -> bool:
        if settings.value("reranking_loss") or settings.value("max_negatives"):
            return True
        config = source.config
        if source.head is not Head.CLASSIFIER or config.num_labels != 1 or settings.value("problem_type"):
            return False
        if is_reranker(config):
            return True
        rows = typical_rows(splits)
        layouts = [*map(well_known_columns, rows)]
        if not rows or settings.text_columns or settings.source_column or None in layouts:
            return False
        if all(
            found and (found.negatives or isinstance(structured(row[found.candidates]), list))
            for found, row in zip(layouts, rows, strict=True)
        ):
            return True
        # Labelled pairs also suit a classifier or a regressor, which records its `problem_type`.
        named = {plain_name(settings.target_column or found.relevance or "") for found in layouts if found}
        return not config.problem_type and ("train" not in splits or _are_probabilities(splits["train"], named))

    @classmethod
    def build(cls, source: ModelSource, settings: Settings, training: Source | None) -> Self:
        encoder = RerankingEncoder(source, settings, training)
        return cls(encoder, RankingCollator(encoder), RankingLoss(), Ranker(encoder))


def _are_probabilities(rows: Source, columns: set[str]) -> bool:
    """Whether every value that the rows have in these columns is a relevance between 0 and 1."""
    cells = (
        value for record in rows.scan() for name, value in record.fields.items() if plain_name(str(name)) in columns
    )
    return all((value := relevance_of(cell)) is not None and value <= 1 for cell in cells if not is_blank(cell))
