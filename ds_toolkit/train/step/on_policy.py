"""Make each step's training rows by sampling completions of the step's prompts from the model that is being trained."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

from ds_toolkit.batching.padded_batches import JOINED_BATCHES
from ds_toolkit.batching.steps import Step, StepBuilder
from ds_toolkit.data.rollouts import completed
from ds_toolkit.data.rows import Rows
from ds_toolkit.train import verification
from ds_toolkit.train.evaluation.evaluator import Evaluator
from ds_toolkit.train.evaluation.metric_sums import MetricSums, means_of
from ds_toolkit.train.step.rollouts import Rollouts, Sampled, episode_line, episode_statistics, episodes_of
from ds_toolkit.train.step.source import StepSource, seed_step
from ds_toolkit.utils.out_of_memory import BatchSplitter


class _PromptIndices:
    """The dataset for the dataloader. An item holds only the row indices of a step's prompts.

    The dataloader cannot sample the completions in advance, because sampling must wait for the previous step's update.
    """

    def __getitem__(self, indices: Any) -> dict[str, list[int]]:
        return {"indices": indices.tolist()}


class OnPolicySource(StepSource):
    """Provides micro-batches of the model's own samples, on which the task's loss is computed as on any other rows."""

    # The last step's entries for completions.jsonl, by prompt. It is empty if that step sampled nothing.
    lines: list[list[dict[str, Any]]]
    # The same as text, until it has been written. If writing fails, the checkpoint keeps the text, because a resumed
    # run does not sample that step again.
    unwritten_completions = ""
    # The metrics of the samples that the current step trains on.
    _figures: dict[str, float]
    _sampling_seconds = 0.0

    def replan(self) -> None:
        worst_case = self.model.job.with_training_rows()
        self._budget = worst_case.token_budget(worst_case.rows)
        self.builder, self._forward_batches = _PromptIndices(), None

    def begin(self) -> None:
        if resumed := self.model.job.resumed:
            self.unwritten_completions = resumed.state.get("unwritten_completions", "")

    def next_step(self, loaded: Step, state: TrainerState) -> Step:
        with self._timing():
            groups = self._sample(loaded["indices"], state)
        self.lines = [[episode_line(group, 0, state.global_step + 1)] for group in groups]
        self._figures = episode_statistics(groups)
        return self._built(self._rows_of(groups), np.arange(len(groups))) | {"indices": loaded["indices"]}

    def advance(self, step: Step, metrics: MetricSums) -> None:
        super().advance(step, metrics)
        if self.model.job.world.is_main:
            figures = {name: torch.tensor(value, dtype=torch.float64) for name, value in self._figures.items()}
            metrics.add(figures, dict.fromkeys(figures, torch.tensor(1)))

    def take_log(self, seconds: float) -> dict[str, float]:
        sampling, self._sampling_seconds = self._sampling_seconds, 0.0
        return {"sampling_seconds": sampling, "training_seconds": max(0, seconds - sampling)}

    def record(self) -> dict[str, Any]:
        return super().record() | {"unwritten_completions": self.unwritten_completions}

    @contextmanager
    def _timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._sampling_seconds += time.perf_counter() - started

    @cached_property
    def _splitter(self) -> BatchSplitter:
        return BatchSplitter(may_split=True)

    def _rollouts(self) -> Rollouts:
        assert self.model.job.task.sampling
        return Rollouts(self.model, self.model.job.task.sampling, self._splitter)

    def _sample(self, indices: list[int], state: TrainerState) -> list[Sampled]:
        """Sample a group of episodes for each of these training rows."""
        job, rollouts = self.model.job, self._rollouts()
        # The sampler has seeds of its own. Seed for reward functions, so that their random numbers depend neither on
        # what callbacks have drawn nor on an earlier attempt at this step that ran out of memory.
        seed_step(job, state.global_step)
        with self.model.during("evaluation"), self.model.inferring(), rollouts.gathered():
            return rollouts.sample(job.rows, indices, rollouts.sampling.group_size, state.global_step + 1)

    def _rows_of(self, groups: list[Sampled]) -> Rows:
        return completed(self.model.job.rows, [text for episode in episodes_of(groups) for text in episode.texts])

    def _built(self, rows: Rows, indices: Any) -> Step:
        job = self.model.job
        return StepBuilder(rows, job.collate, lambda: job.layout(self._budget), job.dims.replica)[indices]

    def verify_lengths(self, *splits: Rows | None) -> None:
        """Run the start-up length checks on the longest rows that sampling could make from these prompts."""
        for rows in splits:
            if rows is not None:
                worst_case = replace(self.model.job, train=rows, resumed=None).with_training_rows()
                with self.model.inferring():
                    verification.verify_lengths(worst_case, [worst_case.rows])

    def sample_all(self, evaluator: Evaluator, rows: Rows, size: int, is_greedy: bool = False) -> list[Sampled]:
        """Sample `size` episodes for every row, with the same seeds in every evaluation. Call this while inferring."""
        job, rollouts = self.model.job, self._rollouts()
        order = np.argsort(-rows.column("source_size"), kind="stable").tolist()
        stride = JOINED_BATCHES * job.settings.per_device_eval_batch_size * job.world.size
        with rollouts.gathered():
            longest_first = [
                group
                for start in evaluator.track(range(0, len(order), stride), "sampling")
                for group in rollouts.sample(rows, order[start : start + stride], size, 0, is_greedy)
            ]
        return [longest_first[index] for index in np.argsort(order)]

    def predictions(self, evaluator: Evaluator, rows: Rows) -> list[Any]:
        """Return each row's greedy answer. Call this while inferring."""
        return evaluator.predictions(rows)

    def assess(
        self, evaluator: Evaluator, rows: Rows, generate: bool, state: TrainerState
    ) -> tuple[dict[str, float], list[Any]]:
        """Evaluate the model on these prompts, and return the metrics and the predictions.

        Without `generate`, the metrics are those of sampled episodes, and there are no predictions. With `generate`,
        the predictions are greedy answers, and the only metric is the number of rows.
        """
        self.verify_lengths(rows)
        job = self.model.job
        # Each round of sampling ends in an all-gather of the episodes.
        with self._evaluating(job.ranks_share_passes or not generate or job.settings.has_tools):
            if generate:
                return {"rows": len(rows)}, self.predictions(evaluator, rows)
            size = job.settings.value("num_generations_eval") or self._rollouts().sampling.group_size
            groups = self.sample_all(evaluator, rows, size)
        metrics_of = self._judge(evaluator, groups, state)
        scores = metrics_of(slice(None)) | {"rows": len(rows)}
        if rows.parts:
            for label, span in zip(rows.labels, rows.spans, strict=True):
                of_source = metrics_of(span) | {"rows": len(groups[span])}
                scores |= {f"{label}_{name}": value for name, value in of_source.items()}
        return scores, []

    def _judge(
        self, evaluator: Evaluator, groups: list[Sampled], state: TrainerState
    ) -> Callable[[slice], dict[str, float]]:
        """Return a function that gives the metrics of a span of the evaluation's `groups`."""

        def metrics_of(span: slice) -> dict[str, float]:
            with self._evaluating(self.model.job.ranks_share_passes):
                sums = evaluator.loss_sums(self.model.network, self._rows_of(groups[span]))
            return means_of([sums], self.model.job.task) | episode_statistics(groups[span])

        return metrics_of
