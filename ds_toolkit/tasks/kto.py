"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), with its baseline taken over the whole step."""

import logging
from collections.abc import Mapping

import torch

from ds_toolkit.batching.steps import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.examples import Example, Judged, Preference, RowSchema
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.mismatched import MismatchedRows
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.generative import has_sides
from ds_toolkit.data.schemas.preferences import judged_shape, verdict_column
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource
from ds_toolkit.tasks.base import Loss, StepContext
from ds_toolkit.tasks.preference import REWARD_METRICS, PreferenceTask, ReferenceFlags, Scores, summed
from ds_toolkit.tokenize.chat import Encoded
from ds_toolkit.tokenize.pairs import answer_in, answers_in, judged_row

logger = logging.getLogger(__name__)


class KtoFlags(ReferenceFlags, task="kto"):
    desirable_weight: float = flag(1.0, "the loss weight of rows whose label is true", CHECKED, at_least=0)
    undesirable_weight: float = flag(1.0, "the loss weight of rows whose label is false", CHECKED, at_least=0)


class Kto(PreferenceTask):
    """Raises desirable answers against the reference model, and lowers the others. Rows need not come in pairs."""

    name = "kto"
    sequences_per_row = extra_passes = 1
    loss_metrics = (*REWARD_METRICS, "kl")
    flags_class = KtoFlags

    def __init__(self, source: ModelSource, settings: Settings, training: Source | None = None) -> None:
        super().__init__(source, settings)
        self._mismatched: list[MismatchedRows] = []

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        columns = by_plain_name(fields)
        if verdict_column(columns) or not (has_sides(columns) or split == "test"):
            return self.adopt(judged_shape(fields, self.settings, source))
        return super().recognise(fields, source, split)

    def encode(self, example: Example) -> Row:
        return self.encode_all(example)[0]

    def encode_all(self, example: Example) -> list[Row]:
        if isinstance(example, Preference):
            return [*map(self._row, answers_in(self, example), (True, False))]
        if isinstance(example, Judged):
            return [self._row(answer_in(self, example.answered), example.is_desirable)]
        return [super().encode(example)]

    def _row(self, answer: Encoded, is_desirable: bool) -> Row:
        row = judged_row(self, [answer], self.max_length) | {"score": float(is_desirable)}
        return row if is_desirable else row | {"reference": None}

    def show(self, row: Row) -> str:
        return {1.0: "desirable: ", 0.0: "undesirable: ", None: ""}[row.get("score")] + super().show(row)

    def review(self, rows: Rows, split: str) -> None:
        super().review(rows, split)
        if split == "validation":
            self._require_best_metric(rows)
        if split != "train":
            return
        for part in (part for part in rows.each_source if part.column("items").sum() == 1):
            raise UserError(f"kto holds each prompt against another row's answer, and {part.source.name} has one row.")
        good = int(rows.column("score").sum())
        weights = (
            KtoFlags.of(self.settings).desirable_weight * good,
            KtoFlags.of(self.settings).undesirable_weight * (len(rows) - good),
        )
        if max(weights) > 2 * min(weights):
            logger.info(
                f"{good:,} of {len(rows):,} rows are desirable. KTO's authors advise a --desirable_weight and an "
                "--undesirable_weight with which the two kinds weigh about the same."
            )

    def _require_best_metric(self, rows: Rows) -> None:
        metric = str(self.settings.forwarded.get("metric_for_best_model"))
        needed = {"chosen": {1}, "rejected": {0}, "margins": {0, 1}}.get(metric.rpartition("rewards/")[2], set())
        if lacking := needed - set(rows.column("score").tolist()):
            raise UserError(
                f"--metric_for_best_model is {metric}, and no validation row is {'un' * (0 in lacking)}desirable. "
                "Add some, or use rewards/accuracies."
            )

    def scored_rows(self, rows: Rows) -> list[Rows]:
        return [rows, self._mismatched_for(rows)]

    def _mismatched_for(self, rows: Rows) -> MismatchedRows:
        if not (known := [each for each in self._mismatched if each.matched is rows]):
            self._mismatched += (known := [MismatchedRows.of(rows, self.settings.row_seed, self.max_length)])
        return known[0]

    def step_terms(self, context: StepContext) -> Batch:
        """Estimate the divergence from the reference, on the step's prompts with other rows' answers."""
        sums = torch.zeros(2, dtype=torch.float64, device=self.device)
        with context.forward_only():
            for batch in context.batches_of(self._mismatched_for(context.rows)):
                is_real = batch["lengths"].to(self.device) > 0
                ratios = (self.sequence_scores(batch) - self.reference_of(batch)).where(is_real, 0)
                sums += torch.stack([ratios.sum(), is_real.sum()])
        # The ranks of one replica repeat each other, in the sum and in the count alike.
        total, count = context.world.all_reduce_sum(sums)
        return {"kl": (total / count).clamp(min=0)}

    def probe_terms(self) -> Batch:
        return {"kl": torch.zeros((), dtype=torch.float64)}

    def objective(self, scores: Scores, batch: Batch) -> Loss:
        ratios, kl, weights = scores.ratios[:, 0], batch["kl"], batch["weights"]
        is_good = batch["labels"].to(self.device)
        signs, settings = 2 * is_good - 1, self.settings
        losses = (self.beta * signs * (kl - ratios)).sigmoid()
        losses = torch.where(
            is_good, KtoFlags.of(settings).desirable_weight * losses, KtoFlags.of(settings).undesirable_weight * losses
        )
        kinds = {"rewards/chosen": is_good, "rewards/rejected": ~is_good}
        metrics = {name: self.beta * ratios * is_kind for name, is_kind in kinds.items()}
        metrics |= {"rewards/accuracies": scores.is_positive(signs * ratios), "kl": kl.expand_as(ratios)}
        counts = {name: (is_kind & weights).sum() for name, is_kind in kinds.items()}
        return summed(losses, metrics, weights)._replace(counts=counts)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        has_both = means.keys() >= {"rewards/chosen", "rewards/rejected"}
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]} if has_both else {}
