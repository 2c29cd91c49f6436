"""Loss and predictions over a set of rows, spread over the ranks with each row exactly once."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ds_toolkit.batching.padded_batches import padded_batches
from ds_toolkit.batching.steps import Batch
from ds_toolkit.data.rows import Rows
from ds_toolkit.tasks.task import Loss, StepContext
from ds_toolkit.train.job import Job
from ds_toolkit.train.metric_sums import MetricSums, means_of
from ds_toolkit.train.passes import ForwardBatches, Tracker
from ds_toolkit.utils.out_of_memory import Splitter


@dataclass(frozen=True)
class Evaluator:
    """Computes a job's loss, predictions and scores on any rows."""

    job: Job
    track: Tracker
    splitter: Splitter

    @property
    def synced_gpus(self) -> bool:
        """Whether every rank must take part in every forward pass, as sharded parameters and experts require."""
        strategy = self.job.strategy
        return (strategy.shards_parameters or strategy.shards_experts) and self.job.world.size > 1

    def loss_sums(self, model: nn.Module, rows: Rows, indices: NDArray[np.int64] | None = None) -> dict[str, Any]:
        """The loss and its metrics over all items of these rows, or of all, as `MetricSums.totals`."""
        job, indices = self.job, np.arange(len(rows)) if indices is None else indices

        def batches_of(rows: Rows) -> Iterable[Batch]:
            return ForwardBatches(job, rows, training=False).through(indices, self.track, "evaluating")

        terms = job.task.step_terms(StepContext(job.world, rows, indices, nullcontext, batches_of))
        sums = MetricSums(int(rows.column("items")[indices].sum()))

        def loss_of(sequences: Sequence[Any]) -> Loss:
            return job.task.compute_loss(model, job.task.collate(_standing_alone(sequences)) | terms, training=False)

        listed = ForwardBatches(job, rows, training=False, collate=lambda sequences: {"sequences": sequences})
        for batch in listed.through(indices, self.track, "evaluating"):
            for loss in self.splitter.run(loss_of, batch["sequences"], job.task.sequences_per_row):
                sums.add({"loss": loss.total, **loss.metrics}, loss.counts)
        return sums.totals(job)

    def predictions(self, rows: Rows, beams: int | None = None) -> list[Any]:
        """One prediction per row, in the rows' order, on every rank."""
        mine = self._own_predictions(rows, self._prediction_rounds(rows), beams)
        everyone = {index: each for share in self.job.world.gather(mine) for index, each in share.items()}
        return [everyone[index] for index in range(len(rows))]

    def _prediction_lengths(self, rows: Rows) -> NDArray[np.int64]:
        return rows.column("prompt_size") if self.job.task.generates else rows.sizes().sum(axis=1)

    def _prediction_rounds(self, rows: Rows) -> list[list[int]]:
        """The rows that all replicas together predict for at a time, longest first."""
        job, lengths = self.job, self._prediction_lengths(rows)
        is_alone = rows.sizes().max(axis=1) > (job.task.isolation_length or np.inf)
        is_alone |= lengths > job.task.longest_independent_prompt()
        alone = self._rounds(np.flatnonzero(is_alone), lengths, 1, None)
        batch_size = job.settings.per_device_eval_batch_size
        return alone + self._rounds(np.flatnonzero(~is_alone), lengths, batch_size, job.prompt_budget)

    def _rounds(
        self, indices: NDArray[np.int64], lengths: NDArray[np.int64], most_rows: int, token_budget: int | None
    ) -> list[list[int]]:
        order = indices[np.argsort(-lengths[indices], kind="stable")]
        spans = padded_batches(lengths[order].tolist(), most_rows, token_budget, self.job.dims.data)
        return [order[span].tolist() for span in spans]

    def _own_predictions(self, rows: Rows, rounds: list[list[int]], beams: int | None = None) -> dict[int, Any]:
        job = self.job
        mine: dict[int, Any] = {}

        def predict(taken: Sequence[Any]) -> list[Any]:
            return job.task.predict(list(taken), synced_gpus=self.synced_gpus, beams=beams)

        for number in self.track(range(len(rounds)), "generating" if job.task.generates else "predicting"):
            indices = rounds[number][job.dims.replica :: job.dims.data]
            if indices or self.synced_gpus:
                # A rank without rows still keeps up with the collectives, on a row that is like the others'.
                found = self.splitter.run(predict, rows.take(indices or rounds[-1][-1:]))
                mine.update(zip(indices, chain(*found), strict=False))
        return mine

    def _predicts(self, generate: bool) -> bool:
        task = self.job.task
        return generate or bool((task.score_names or task.custom_metrics) and not task.generates)

    def try_largest(self, model: nn.Module, rows: Rows, generate: bool) -> None:
        """Run what `assess` would, on the batch with the longest row and on the fullest one, and keep nothing."""
        job, quiet = self.job, replace(self, track=lambda positions, _: positions)
        for part in rows.each_source:
            if job.task.has_loss_pass and part.column("items").any():
                lengths, batch_size = part.sizes().sum(axis=1), job.settings.per_device_eval_batch_size
                budget = None if job.prompt_budget is None else job.evaluation_budget(part)
                for indices in _largest(self._rounds(np.arange(len(part)), lengths, batch_size, budget), lengths):
                    quiet.loss_sums(model, part, np.array(indices))
        if self._predicts(generate):
            quiet._own_predictions(rows, _largest(self._prediction_rounds(rows), self._prediction_lengths(rows)))

    def assess(self, model: nn.Module, rows: Rows, generate: bool) -> tuple[dict[str, float], list[Any]]:
        """The rows' scores and predictions. A task that generates has predictions only with `generate`.

        Several sources are scored together, and each under its own label.
        """
        task, parts = self.job.task, rows.each_source
        has_loss = [task.has_loss_pass and part.column("items").any() for part in parts]
        sums = [[self.loss_sums(model, part)] if has else [] for part, has in zip(parts, has_loss, strict=True)]
        losses = [means_of(each, task) for each in sums]
        predictions = self.predictions(rows) if self._predicts(generate) else []
        if not rows.parts:
            return self._scores(losses[0], predictions, rows, generate), predictions
        scores = self._scores(means_of([*chain(*sums)], task), predictions, rows, generate)
        for label, part, span, loss in zip(rows.labels, parts, rows.spans, losses, strict=True):
            own = self._scores(loss, predictions[span], part, generate)
            scores |= {f"{label}_{name}": value for name, value in own.items()}
        return scores, predictions

    def _scores(self, loss: dict[str, float], predictions: list[Any], rows: Rows, generate: bool) -> dict[str, float]:
        task, scores = self.job.task, dict(loss)
        if predictions:
            scores |= self.job.world.on_main(
                lambda: task.score(predictions, rows) | task.custom_scores(predictions, rows)
            )
        if self.job.settings.prediction_loss_only and not generate:
            scores = {name: value for name, value in scores.items() if name == "loss"}
        counts = {"rows_with_loss": int((rows.column("items") > 0).sum())} if "loss" in scores else {}
        if predictions and task.generates:
            counts["rows_with_answer"] = sum(reference is not None for reference in rows.values("reference"))
        # A score that passes over some rows says how many it is of.
        return scores | {name: count for name, count in counts.items() if 0 < count < len(rows)} | {"rows": len(rows)}


def _standing_alone(sequences: Sequence[Any]) -> list[Any]:
    """A part of a micro-batch, whose first sequence has none before it to share a prefix with."""
    first = [each | {"shared": 0} if isinstance(each, dict) and "shared" in each else each for each in sequences[:1]]
    return [*first, *sequences[1:]]


def _largest(rounds: list[list[int]], lengths: NDArray[np.int64]) -> list[list[int]]:
    """The round with the longest row, and the one with the most tokens once it is padded, if that is another."""
    longest = max(rounds, key=lambda indices: lengths[indices[0]])
    fullest = max(rounds, key=lambda indices: len(indices) * lengths[indices[0]])
    return [longest] if fullest is longest else [longest, fullest]
