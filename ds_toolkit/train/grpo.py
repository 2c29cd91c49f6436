"""The trainer whose steps sample their own rows."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch, Step, StepBuilder
from ds_toolkit.compat.deepspeed.zero3 import outside_training, own_part
from ds_toolkit.data.rollouts import completed
from ds_toolkit.data.rows import Rows
from ds_toolkit.rl.sampling import SampledTask
from ds_toolkit.train import verification
from ds_toolkit.train.job import Job
from ds_toolkit.train.rollouts import Rollouts, Scored, advantages_of, statistics
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils.out_of_memory import Splitter
from ds_toolkit.utils.swapped_data import swapped_data

logger = logging.getLogger(__name__)

# Steps in a row without any advantage, after which the user is told.
_IDLE_STEPS = 10


@dataclass
class Experience:
    """What the steps on one rollout learn from. A checkpoint between two of them holds it."""

    # By completion.
    prompts: list[list[int]]
    completions: list[list[int]]
    advantages: list[float]
    is_learnt: list[bool]
    figures: dict[str, float]
    # Under "old" and "reference", each computed completion's log-probabilities, by its number as text.
    logs: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def logs_of(self, members: list[int]) -> dict[str, Tensor]:
        return {name: torch.tensor([x for at in members for x in logs[str(at)]]) for name, logs in self.logs.items()}


class _Indices:
    """Stands in the loader for a step that can be built only once the one before it is done."""

    def __getitem__(self, indices: Any) -> dict[str, list[int]]:
        return {"indices": indices.tolist()}


class GrpoTrainer(StepTrainer):
    """Samples completions, scores them, and trains on them as on any other rows."""

    experience: Experience | None = None
    # The last step's groups, if it sampled any.
    groups: list[Scored] | None = None
    # This rank's share of each trained weight as training found it, for the KL.
    _start: dict[Tensor, Tensor] | None = None
    _idle_steps = 0
    _sampling_seconds = 0.0

    @property
    def task(self) -> SampledTask:
        assert isinstance(self.job.task, SampledTask)
        return self.job.task

    def step_builder(self) -> Any:
        fullest = self.job.as_trained()
        self._budget = fullest.token_budget(fullest.rows)
        return _Indices()

    def verify_lengths(self, *splits: Rows | None) -> None:
        for job in (self._fullest(rows) for rows in splits if rows is not None):
            with self.inferring():
                verification.verify_lengths(job, [job.rows])

    def _fullest(self, rows: Rows) -> Job:
        return replace(self.job, train=rows, resumed=None).as_trained()

    def leave_start(self) -> None:
        if self.job.settings.beta and self._start is None:
            trained = (own_part(each) for each in self.network.parameters() if each.requires_grad)
            self._start = {part: part.detach().clone() for part in trained}
        super().leave_start()
        is_midway = self.job.resumed and self.job.step_order().start.repeat
        self.experience = Experience(**self.job.resumed.state["rollout"]) if self.job.resumed and is_midway else None

    def own_state(self) -> dict[str, Any]:
        return {"rollout": asdict(self.experience)} if self.experience and self.position.repeat else {}

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        started, indices, self.groups = time.perf_counter(), inputs["indices"], None
        if self.experience is None or not self.position.repeat:
            self.experience = self._new_experience(indices)
        experience, sampled = self.experience, time.perf_counter()
        found: dict[str, list[tuple[Batch, Tensor]]] = {"old": [], "reference": []}
        step = self._step_of(experience, indices)
        step["micro_batches"] = self._with_logs(step["micro_batches"], experience, found)
        loss = super().training_step(model, step)
        if self.position.repeat == 1:
            experience.logs = {name: self._by_completion(parts, experience) for name, parts in found.items() if parts}
        if self.job.world.is_main:
            figures = {name: torch.tensor(value, dtype=torch.float64) for name, value in experience.figures.items()}
            self.metric_sums.add(figures, dict.fromkeys(figures, torch.tensor(1)))
        self._sampling_seconds += sampled - started
        return loss

    def log(self, logs: dict[str, Any], start_time: float | None = None) -> None:
        if "loss" in logs:
            sampling, self._sampling_seconds = self._sampling_seconds, 0.0
            logs |= {"sampling_seconds": sampling, "training_seconds": max(0, self.meter.unlogged.seconds - sampling)}
        super().log(logs, start_time)

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(may_split=True)

    def _rollouts(self) -> Rollouts:
        return Rollouts(self.job, self.task, self.model_wrapped, self._splitter)

    def _new_experience(self, indices: list[int]) -> Experience:
        job, settings, rollouts = self.job, self.job.settings, self._rollouts()
        with self.phase.during("evaluation"), self.inferring(), rollouts.sampling():
            sampled = rollouts.sample(job.rows, indices, settings.num_generations, self.state.global_step + 1)
        groups = rollouts.score(sampled, self.state)
        self.groups, completions = groups, [each for group in groups for each in group.completions]
        experience = Experience(
            [group.prompt for group in groups for _ in group.completions],
            [each.tokens for each in completions],
            advantages_of(groups, self.task).flatten().tolist(),
            [not (each.is_truncated and settings.mask_truncated_completions) for each in completions],
            statistics(groups, self.task),
        )
        self._note_idleness(experience)
        return experience

    def _note_idleness(self, experience: Experience) -> None:
        self._idle_steps = (
            0 if np.any(np.multiply(experience.advantages, experience.is_learnt)) else self._idle_steps + 1
        )
        if self._idle_steps == min(_IDLE_STEPS, self.state.max_steps // self.job.settings.num_iterations):
            why = "every group's completions had one reward, or none. Check --reward_funcs against completions.jsonl"
            if any(experience.advantages):
                why = "the completions that stood out were cut off, and so masked. Raise --max_completion_length"
            logger.info(f"The rewards have taught nothing for {self._idle_steps} rollouts: {why}.")

    def _step_of(self, experience: Experience, indices: list[int]) -> Step:
        """Schedule the completions that have a part in the loss."""
        job, rows = self.job, completed(self.job.rows, experience.prompts, experience.completions)
        lengths = rows.column("items") * experience.is_learnt
        needed = np.flatnonzero(lengths * (bool(job.settings.beta) | (np.array(experience.advantages) != 0)))
        # The optimizer steps even on a gradient of zero, and the engines need a pass for that.
        needed = needed if len(needed) else rows.column("source_size").argsort()[:1]
        step = StepBuilder(rows, self.task.collate, lambda: job.layout(self._budget), job.dims.replica)[needed]
        terms = {"advantages": np.array(experience.advantages), "weights": self.task.token_weights(lengths)}
        for batch in step["micro_batches"]:
            batch |= {name: torch.tensor(each[batch["members"]], dtype=torch.float32) for name, each in terms.items()}
            batch["per_token"] = 1 / max(1, int(lengths.sum()))
        # The weights have divided the loss already.
        return step | {"rows": len(indices), "indices": indices, "items": 1}

    def _with_logs(
        self, batches: list[Batch], experience: Experience, found: dict[str, list[tuple[Batch, Tensor]]]
    ) -> list[Batch]:
        """Give the batches the reference's log-probabilities and the old ones. `found` gains those that are new."""
        if experience.logs:
            return [batch | experience.logs_of(batch["members"]) for batch in batches]
        if self._start:
            with self._starting_weights(self._start), self.inferring():
                for batch in batches:
                    placed = send_to_device(batch, self.job.world.device, non_blocking=True)
                    batch["reference"] = self.task.token_log_probabilities(self.network, placed)
                    found["reference"].append((batch, batch["reference"]))
        # The first step's own pass gives the old ones, at no cost.
        return [batch | {"keep": partial(lambda *pair: found["old"].append(pair), batch)} for batch in batches]

    def _by_completion(self, parts: list[tuple[Batch, Tensor]], experience: Experience) -> dict[str, list[float]]:
        own: dict[str, list[float]] = {}
        for batch, logs in parts:
            values = iter(logs.tolist())
            own |= {str(at): [*islice(values, len(experience.completions[at]))] for at in batch["members"]}
        return {member: logs for share in self.job.world.gather(own) for member, logs in share.items()}

    @contextmanager
    def _starting_weights(self, start: dict[Tensor, Tensor]) -> Iterator[None]:
        """Have the model run on other storage for a while. The engine's own buffers stay as they are."""
        # On leaving this, ZeRO-3 has released every whole copy, even of the small weights that it usually keeps.
        with outside_training(self.model_wrapped):
            pass
        with swapped_data(start):
            yield

    def assess(self, rows: Rows, generate: bool) -> tuple[dict[str, float], list[Any]]:
        """The rewards of completions that are sampled with the same seeds each time. Predictions are greedy."""
        self.verify_lengths(rows)
        job, rollouts, groups = self.job, self._rollouts(), list[Scored]()
        size = job.settings.num_generations_eval or job.settings.num_generations
        order = np.argsort(-rows.column("source_size"), kind="stable").tolist()
        stride = job.settings.per_device_eval_batch_size * job.world.size
        # The ranks exchange what they have sampled in each round.
        with self.evaluating(rounds_have_collectives=job.ranks_share_passes or not generate):
            if generate:
                return {"rows": len(rows)}, self.evaluator.predictions(rows)
            with rollouts.sampling():
                starts = self.evaluator.track(range(0, len(order), stride), "sampling")
                batches = [rollouts.sample(rows, order[start : start + stride], size, step=0) for start in starts]
        for at in self.evaluator.track(range(len(batches)), "scoring"):
            groups += rollouts.score(batches[at], self.state)
        groups = [groups[at] for at in np.argsort(order)]
        scores = statistics(groups, self.task) | {"rows": len(rows)}
        for label, span in zip(rows.labels, rows.spans, strict=True) if rows.parts else ():
            own = statistics(groups[span], self.task) | {"rows": len(groups[span])}
            scores |= {f"{label}_{name}": value for name, value in own.items()}
        return scores, []
