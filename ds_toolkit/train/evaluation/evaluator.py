"""Run a model on a set of rows without gradients, to compute the loss, the predictions and the scores.

The ranks divide the rows among them, and each row counts exactly once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from ds_toolkit.batching.batches import Batch, with_terms
from ds_toolkit.batching.padded_batches import padded_batches
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.data.rows import Rows
from ds_toolkit.tasks.parts.objective import Loss, StepContext
from ds_toolkit.train.evaluation.metric_sums import MetricSums, means_of
from ds_toolkit.train.job import Job
from ds_toolkit.utils.out_of_memory import BatchSplitter

# Yields the positions of a loop, and shows its progress under the given description.
Tracker = Callable[[range, str], Iterable[int]]
# If rows share prefixes, this many batches are scheduled together, so that more rows can share one.
_BATCHES_SHARING = 8


class ForwardBatches:
    """Builds this rank's micro-batches of `rows`, for forward passes without gradients.

    `training` selects whether a micro-batch has the token limit of training or of evaluation.
    """

    def __init__(
        self, job: Job, rows: Rows, training: bool, collate: Callable[[list[Any]], Batch] | None = None
    ) -> None:
        budget = job.most_tokens(rows, training=True) if training else job.evaluation_budget(rows)
        self.rows, self.layout = rows, job.layout(budget, training=False)
        self.builder = StepBuilder(rows, collate or job.collate, lambda: self.layout, job.dims.replica)
        usual = job.settings.per_device_eval_batch_size * job.dims.data
        self.stride = job.step_order().global_batch_size if training else usual

    def of(self, indices: NDArray[np.int64]) -> list[Batch]:
        return self.builder[indices]["micro_batches"]

    def through(self, indices: NDArray[np.int64], track: Tracker, description: str) -> Iterator[Batch]:
        """Yield this rank's micro-batches of the rows at `indices`, building only a few batches at a time."""
        # Rows with a common prefix tend to be neighbours in the file, so sorting by length would separate them.
        order, stride = indices, _BATCHES_SHARING * self.stride
        if not self.layout.shares:
            order, stride = indices[np.argsort(-self.rows.sizes()[indices].sum(axis=1), kind="stable")], self.stride
        for start in track(range(0, len(order), stride), description):
            yield from self.of(order[start : start + stride])


@dataclass(frozen=True)
class Evaluator:
    """Computes a job's loss, predictions and scores on any rows."""

    job: Job
    track: Tracker
    splitter: BatchSplitter

    @property
    def synced_gpus(self) -> bool:
        """Whether all ranks must run each forward pass together. That is so if parameters or experts are sharded."""
        strategy = self.job.strategy
        return (strategy.shards_parameters or strategy.shards_experts) and self.job.world.size > 1

    def loss_terms(self, rows: Rows, indices: NDArray[np.int64]) -> Batch:
        """Return the values that a loss takes from all of these rows together, such as KTO's baseline."""
        job = self.job

        def batches_of(rows: Rows) -> Iterable[Batch]:
            return ForwardBatches(job, rows, training=False).through(indices, self.track, "evaluating")

        return job.task.objective.step_terms(job.loaded, StepContext(job.world, rows, indices, nullcontext, batches_of))

    def loss_sums(
        self, model: nn.Module, rows: Rows, indices: NDArray[np.int64] | None = None, terms: Batch | None = None
    ) -> dict[str, Any]:
        """Sum the loss and its metrics over the rows at `indices`, or over all rows if `indices` is None.

        The result has "sums", which maps each name to its sum, and "items", the number of target tokens or rows summed.
        If the rows are a part of a larger set, pass that set's `loss_terms`.
        """
        job, indices = self.job, np.arange(len(rows)) if indices is None else indices
        terms = self.loss_terms(rows, indices) if terms is None else terms
        sums = MetricSums(int(rows.column("items")[indices].sum()))

        def loss_of(sequences: Sequence[Any]) -> Loss:
            batch = with_terms(job.collate(_standing_alone(sequences)), terms)
            return job.task.objective.loss(job.loaded, model, batch, training=False)

        listed = ForwardBatches(job, rows, training=False, collate=lambda sequences: {"sequences": sequences})
        for batch in listed.through(indices, self.track, "evaluating"):
            for loss in self.splitter.run(loss_of, batch["sequences"], job.task.sequences_per_row):
                sums.add({"loss": loss.total, **loss.metrics}, loss.counts)
        return sums.totals(job)

    def predictions(self, rows: Rows, beams: int | None = None) -> list[Any]:
        """Return one prediction per row, in the rows' order, on every rank."""
        local = self._local_predictions(rows, self._prediction_rounds(rows), beams)
        by_index = {index: found for share in self.job.world.gather(local) for index, found in share.items()}
        return [by_index[index] for index in range(len(rows))]

    def _prediction_lengths(self, rows: Rows) -> NDArray[np.int64]:
        return rows.column("prompt_size") if self.job.task.generates else rows.sizes().sum(axis=1)

    def _prediction_rounds(self, rows: Rows) -> list[list[int]]:
        """Group the row indices for prediction, longest rows first.

        The data-parallel replicas process one group at a time, and each takes one batch of the group's rows.
        """
        job, lengths = self.job, self._prediction_lengths(rows)
        is_alone = rows.sizes().max(axis=1) > (job.loaded.paths.isolation_length or np.inf)
        if job.task.generates:
            is_alone |= lengths > job.task.generator.longest_independent_prompt()
        alone = self._rounds(np.flatnonzero(is_alone), lengths, 1, None)
        batch_size = job.settings.per_device_eval_batch_size
        return alone + self._rounds(np.flatnonzero(~is_alone), lengths, batch_size, job.prompt_budget)

    def _rounds(
        self, indices: NDArray[np.int64], lengths: NDArray[np.int64], most_rows: int, token_budget: int | None
    ) -> list[list[int]]:
        order = indices[np.argsort(-lengths[indices], kind="stable")]
        spans = padded_batches(lengths[order].tolist(), most_rows, token_budget, self.job.dims.data)
        return [order[span].tolist() for span in spans]

    def _local_predictions(self, rows: Rows, rounds: list[list[int]], beams: int | None = None) -> dict[int, Any]:
        job = self.job
        local: dict[int, Any] = {}

        def predict(taken: Sequence[Any]) -> list[Any]:
            return job.task.predictor.predict(job.loaded, list(taken), self.synced_gpus, beams)

        for number in self.track(range(len(rounds)), "generating" if job.task.generates else "predicting"):
            indices = rounds[number][job.dims.replica :: job.dims.data]
            if indices or self.synced_gpus:
                # A rank without rows must still join the collectives, so it runs a row and drops the result.
                found = self.splitter.run(predict, rows.take(indices or rounds[-1][-1:]))
                local.update(zip(indices, chain(*found), strict=False))
        return local

    def _predicts(self, generate: bool) -> bool:
        task = self.job.task
        return generate or bool((task.score_names or task.custom_metrics) and not task.generates)

    def try_largest(self, model: nn.Module, rows: Rows, generate: bool) -> None:
        """Run only the largest batches of an evaluation, to find out early whether it would run out of memory.

        These are the batch with the longest row, and the batch with the most tokens.
        """
        job, quiet = self.job, replace(self, track=lambda positions, _: positions)
        for part in rows.each_source:
            if job.task.has_loss_pass and part.column("items").any():
                lengths, batch_size = part.sizes().sum(axis=1), job.settings.per_device_eval_batch_size
                budget = None if job.prompt_budget is None else job.evaluation_budget(part)
                for indices in _largest(self._rounds(np.arange(len(part)), lengths, batch_size, budget), lengths):
                    quiet.loss_sums(model, part, np.array(indices))
        if self._predicts(generate):
            quiet._local_predictions(rows, _largest(self._prediction_rounds(rows), self._prediction_lengths(rows)))

    def assess(self, model: nn.Module, rows: Rows, generate: bool) -> tuple[dict[str, float], list[Any]]:
        """Evaluate the model on `rows`, and return the scores by name and the list of predictions.

        A task that generates text makes predictions only if `generate` is true. If the rows come from several datasets,
        each dataset also gets its own scores. For a dataset named "wiki", these have names such as "wiki_loss".
        """
        task, parts = self.job.task, rows.each_source
        sums = [
            self.loss_sums(model, part)
            if task.has_loss_pass and part.column("items").any()
            else {"items": 0, "sums": {}}
            for part in parts
        ]
        predictions = self.predictions(rows) if self._predicts(generate) else []
        scores = self._scores(means_of(sums, task), predictions, rows, generate)
        task.predictor.note_confusions(predictions, rows)
        if rows.parts:
            for label, part, span, part_sums in zip(rows.labels, parts, rows.spans, sums, strict=True):
                of_source = self._scores(means_of([part_sums], task), predictions[span], part, generate)
                scores |= {f"{label}_{name}": value for name, value in of_source.items()}
        return scores, predictions

    def _scores(self, loss: dict[str, float], predictions: list[Any], rows: Rows, generate: bool) -> dict[str, float]:
        task, scores = self.job.task, dict(loss)
        if predictions:
            scores |= self.job.world.on_main(lambda: task.score(predictions, rows))
        if self.job.settings.prediction_loss_only and not generate:
            scores = {name: value for name, value in scores.items() if name == "loss"}
        counts = {"rows_with_loss": int((rows.column("items") > 0).sum())} if "loss" in scores else {}
        if predictions and task.generates:
            counts["rows_with_answer"] = sum(reference is not None for reference in rows.values("reference"))
        # If the loss or the scores cover only some of the rows, report how many they cover.
        return scores | {name: count for name, count in counts.items() if 0 < count < len(rows)} | {"rows": len(rows)}


def _standing_alone(sequences: Sequence[Any]) -> list[Any]:
    """Make a slice of a micro-batch's sequences usable as a batch by itself.

    A sequence may be marked as reusing the prefix of the sequence before it. The first sequence loses that mark,
    because the sequence before it is not in the slice.
    """
    if sequences and isinstance(sequences[0], dict) and "shared" in sequences[0]:
        return [sequences[0] | {"shared": 0}, *sequences[1:]]
    return list(sequences)


def _largest(rounds: list[list[int]], lengths: NDArray[np.int64]) -> list[list[int]]:
    """Return the one or two groups of row indices in `rounds` that may need the most memory.

    These are the group with the longest row, and the group with the most tokens after padding. Each group must list its
    longest row first.
    """
    longest = max(rounds, key=lambda indices: lengths[indices[0]])
    most_tokens = max(rounds, key=lambda indices: len(indices) * lengths[indices[0]])
    return [longest] if most_tokens is longest else [longest, most_tokens]
