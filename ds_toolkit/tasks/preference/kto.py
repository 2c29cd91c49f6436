"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024).

The loss's KL baseline is estimated over the whole optimizer step, so that it does not depend on the micro-batches.
"""

from collections.abc import Mapping

import torch

from ds_toolkit.batching.batches import Batch
from ds_toolkit.config.facts import CHECKED, flag
from ds_toolkit.data.examples import Example, Judged, Preference, RowSchema, as_prompt
from ds_toolkit.data.fields import Fields, by_plain_name
from ds_toolkit.data.mismatched import MismatchedRows
from ds_toolkit.data.rows import Row, Rows
from ds_toolkit.data.schemas.generative import has_chosen_and_rejected
from ds_toolkit.data.schemas.preferences import judged_schema, verdict_column
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.parts.objective import Loss, StepContext
from ds_toolkit.tasks.preference.pairs import (
    REWARD_METRICS,
    PreferenceBatch,
    PreferenceObjective,
    PreferenceTask,
    ReferenceFlags,
    Scores,
    summed,
)
from ds_toolkit.tokenize.chat import Encoded
from ds_toolkit.tokenize.decoder import DecoderEncoder
from ds_toolkit.tokenize.pairs import answer_in, answers_in, judged_row, pairs_or_prompts
from ds_toolkit.utils.notices import notify


class KtoFlags(ReferenceFlags, task="kto"):
    """The flags of --task kto, which weight the losses of desirable and of undesirable answers."""

    desirable_weight: float = flag(1.0, "the loss weight of rows whose label is true", CHECKED, at_least=0)
    undesirable_weight: float = flag(1.0, "the loss weight of rows whose label is false", CHECKED, at_least=0)


class KtoEncoder(DecoderEncoder):
    """Tokenises KTO's rows, each of which is a prompt with one answer that is labelled desirable or undesirable.

    A pair of a chosen and a rejected answer becomes two rows: one desirable and one undesirable.
    """

    def recognise(self, fields: Fields, source: str, split: str) -> RowSchema:
        columns = by_plain_name(fields)
        if verdict_column(columns) or not (has_chosen_and_rejected(columns) or split == "test"):
            return self.adopt(judged_schema(fields, self.settings, source))
        return self.adopt(pairs_or_prompts(self, fields, source, split))

    def encode(self, example: Example) -> Row:
        return self.encode_all(example)[0]

    def encode_all(self, example: Example) -> list[Row]:
        if isinstance(example, Preference):
            return [*map(self._row, answers_in(self, example), (True, False))]
        if isinstance(example, Judged):
            return [self._row(answer_in(self, example.answered), example.is_desirable)]
        return [super().encode(as_prompt(example)) | {"items": 0}]

    def _row(self, answer: Encoded, is_desirable: bool) -> Row:
        row = judged_row(self, [answer]) | {"score": float(is_desirable)}
        return row if is_desirable else row | {"reference": None}

    def show(self, row: Row) -> str:
        return {1.0: "desirable: ", 0.0: "undesirable: ", None: ""}[row.get("score")] + super().show(row)

    def review(self, rows: Rows, split: str) -> None:
        super().review(rows, split)
        if split == "validation":
            self._require_best_metric(rows)
        if split != "train":
            return
        if lone := [part.source.name for part in rows.each_source if part.column("items").sum() == 1]:
            raise UserError(f"kto holds each prompt against another row's answer, and {lone[0]} has one row.")
        good, flags = int(rows.column("score").sum()), KtoFlags.of(self.settings)
        weights = flags.desirable_weight * good, flags.undesirable_weight * (len(rows) - good)
        if max(weights) > 2 * min(weights):
            notify(
                f"{good:,} of {len(rows):,} rows are desirable. KTO's authors advise a --desirable_weight and an "
                "--undesirable_weight with which the two kinds weigh about the same."
            )

    def _require_best_metric(self, rows: Rows) -> None:
        metric = str(self.settings.forwarded.get("metric_for_best_model"))
        needed = {"chosen": {1}, "rejected": {0}, "margins": {0, 1}}.get(metric.rpartition("rewards/")[2], set())
        if lacking := needed - set(rows.column("score").tolist()):
            raise UserError(
                f"--metric_for_best_model is {metric}, and no validation row is "
                f"{'undesirable' if 0 in lacking else 'desirable'}. Add some, or use rewards/accuracies."
            )


class KtoObjective(PreferenceObjective):
    """The KTO loss, which pushes desirable answers' log-ratios above a baseline, and undesirable answers' below it.

    An answer's log-ratio is its log-probability under the trained model, minus that under the reference model.
    """

    reference_answers = extra_passes = 1

    def __init__(self, encoder: DecoderEncoder) -> None:
        super().__init__(encoder)
        self._mismatched: list[MismatchedRows] = []

    def scored_rows(self, rows: Rows) -> list[Rows]:
        return [rows, self._mismatched_for(rows)]

    def _mismatched_for(self, rows: Rows) -> MismatchedRows:
        """Return a version of `rows` in which each prompt has another row's answer. The result is cached."""
        if not any(table.matched is rows for table in self._mismatched):
            self._mismatched.append(MismatchedRows.of(rows, self.settings.row_seed, self.encoder.max_length))
        return next(table for table in self._mismatched if table.matched is rows)

    def step_terms(self, model: LoadedModel, context: StepContext) -> Batch:
        """Estimate KTO's baseline, which is the KL divergence between the trained model and the reference model.

        The estimate uses all prompts of the step, each paired with another row's answer.
        """
        sums = torch.zeros(2, dtype=torch.float64, device=model.device)
        with context.forward_only():
            for batch in context.batches_of(self._mismatched_for(context.rows)):
                scores = self.scores(model, model.module, batch)
                sums += torch.stack([scores.ratios[:, 0].where(scores.is_real, 0).sum(), scores.is_real.sum()])
        # The ranks of one replica all add the same values. That scales `total` and `count` alike, so their quotient is
        # correct.
        total, count = context.world.all_reduce_sum(sums)
        return {"kl": (total / count).clamp(min=0)}

    def loss_of(self, scores: Scores, batch: PreferenceBatch) -> Loss:
        ratios, kl, is_good = scores.ratios[:, 0], batch["kl"], batch["is_desirable"].to(scores.sums.device)
        signs, flags = 2 * is_good - 1, KtoFlags.of(self.settings)
        losses = (self.beta * signs * (kl - ratios)).sigmoid()
        losses = torch.where(is_good, flags.desirable_weight * losses, flags.undesirable_weight * losses)
        kinds = {"rewards/chosen": is_good, "rewards/rejected": ~is_good}
        metrics = {name: self.beta * ratios * is_kind for name, is_kind in kinds.items()}
        metrics |= {"rewards/accuracies": scores.is_positive(signs * ratios), "kl": kl.expand_as(ratios)}
        counts = {name: (is_kind & scores.is_real).sum() for name, is_kind in kinds.items()}
        return summed(losses, metrics, scores.is_real)._replace(counts=counts)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        has_both = means.keys() >= {"rewards/chosen", "rewards/rejected"}
        return {"rewards/margins": means["rewards/chosen"] - means["rewards/rejected"]} if has_both else {}


class Kto(PreferenceTask):
    """The KTO task, which trains on answers labelled desirable or undesirable, relative to a frozen reference model."""

    name = "kto"
    flags_class = KtoFlags
    encoder_class, objective_class = KtoEncoder, KtoObjective
    sequences_per_row = 1
    loss_metrics = (*REWARD_METRICS, "kl")
