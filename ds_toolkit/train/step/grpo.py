"""Make the training rows of each GRPO step, by sampling completions of the step's prompts and scoring them."""

import time
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import TrainerState

from ds_toolkit.batching.batches import Batch, with_terms
from ds_toolkit.batching.steps import Step, StepBuilder
from ds_toolkit.compat.deepspeed.zero3 import outside_training, own_part
from ds_toolkit.data.rollouts import completed
from ds_toolkit.data.rows import Rows
from ds_toolkit.rl.sampling import KeptLogs, Sampling
from ds_toolkit.train import verification
from ds_toolkit.train.evaluation.evaluator import Evaluator
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.step.rollouts import Rollouts, Scored, advantages_of, statistics
from ds_toolkit.train.step.source import StepSource, seed_step
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.out_of_memory import BatchSplitter
from ds_toolkit.utils.swapped_data import swapped_data

# After this many consecutive rollouts in which every advantage is zero or masked, the user gets a notice.
_IDLE_ROLLOUTS = 10


@dataclass
class Experience:
    """One rollout: the sampled and scored completions that --num_iterations consecutive steps train on.

    A checkpoint that is saved between two of those steps stores the rollout, so that a resumed run can finish it.
    """

    # Each of these four lists has one entry for each completion.
    prompts: list[list[int]]
    completions: list[list[int]]
    advantages: list[float]
    is_learnt: list[bool]
    # The rollout's metrics for the log.
    figures: dict[str, float]
    # Token log-probabilities under the "old" policy and the "reference", by the completion's index as a string.
    logs: dict[str, dict[str, list[float]]] = field(default_factory=dict)

    def log_probabilities(self, members: list[int]) -> dict[str, Tensor]:
        """Return the stored token log-probabilities of the completions whose indices are in `members`.

        The key "old" has the values under the policy that sampled the completions. If the loss has a KL term, the key
        "reference" has the values under the reference model. Each tensor concatenates all of these completions.
        """
        return {
            name: torch.tensor([value for member in members for value in stored[str(member)]])
            for name, stored in self.logs.items()
        }


class _PromptIndices:
    """GRPO's dataset for the dataloader. An item holds only the row indices of a step's prompts.

    The dataloader cannot sample the completions in advance, because sampling must wait for the previous step's update.
    """

    def __getitem__(self, indices: Any) -> dict[str, list[int]]:
        return {"indices": indices.tolist()}


class RolloutSource(StepSource):
    """Provides GRPO's micro-batches, which hold completions that are sampled from the model during training."""

    experience: Experience | None = None
    # The groups that the last step sampled. None if that step reused an earlier rollout.
    groups: list[Scored] | None = None
    # The last step's lines for completions.jsonl, until they have been written. If writing fails, the checkpoint keeps
    # the lines, because a resumed run does not sample that step again.
    unwritten_completions = ""
    # For the KL term: a copy of this rank's shard of each trained weight, from before the first step.
    _reference_weights: dict[Tensor, Tensor] | None = None
    _idle_rollouts = 0
    _sampling_seconds = 0.0

    @property
    def sampling(self) -> Sampling:
        assert self.model.job.task.sampling
        return self.model.job.task.sampling

    def replan(self) -> None:
        worst_case = self.model.job.with_training_rows()
        self._budget = worst_case.token_budget(worst_case.rows)
        self.builder, self._forward_batches = _PromptIndices(), None

    def begin(self) -> None:
        job = self.model.job
        if job.settings.value("beta") and self._reference_weights is None:
            shards = (own_part(parameter) for parameter in self.model.network.parameters() if parameter.requires_grad)
            self._reference_weights = {shard: shard.detach().clone() for shard in shards}
        self.experience = Experience(**job.resumed.state["rollout"]) if job.resumed and self.position.repeat else None
        if job.resumed:
            self.unwritten_completions = job.resumed.state.get("unwritten_completions", "")

    def next_step(self, loaded: Step, state: TrainerState) -> Step:
        started, self.groups = time.perf_counter(), None
        if self.experience is None or not self.position.repeat:
            self.experience = self._roll_out(loaded["indices"], state)
        self._sampling_seconds += time.perf_counter() - started
        step = self._schedule(self.experience, loaded["indices"])
        # The reference log-probabilities that this step computes, by micro-batch. Later steps on the rollout need them.
        self._reference_logs: list[tuple[Batch, Tensor]] = []
        return step | {"micro_batches": self._with_log_probabilities(step, self.experience)}

    def advance(self, step: Step, metrics: MetricSums) -> None:
        super().advance(step, metrics)
        assert self.experience
        if self.position.repeat == 1:
            computed = {"old": [(batch, kept.logs) for batch, kept in self._kept], "reference": self._reference_logs}
            self.experience.logs = {
                name: self._gather(parts, self.experience) for name, parts in computed.items() if parts
            }
        if self.model.job.world.is_main:
            figures = {
                name: torch.tensor(value, dtype=torch.float64) for name, value in self.experience.figures.items()
            }
            metrics.add(figures, dict.fromkeys(figures, torch.tensor(1)))

    def take_log(self, seconds: float) -> dict[str, float]:
        sampling, self._sampling_seconds = self._sampling_seconds, 0.0
        return {"sampling_seconds": sampling, "training_seconds": max(0, seconds - sampling)}

    def record(self) -> dict[str, Any]:
        rollout = {"rollout": asdict(self.experience)} if self.experience and self.position.repeat else {}
        return super().record() | rollout | {"unwritten_completions": self.unwritten_completions}

    @cached_property
    def _splitter(self) -> BatchSplitter:
        return BatchSplitter(may_split=True)

    def _rollouts(self) -> Rollouts:
        return Rollouts(self.model.job, self.sampling, self.model.engine, self._splitter)

    def _roll_out(self, indices: list[int], state: TrainerState) -> Experience:
        """Sample and score a group of completions for each of these prompts."""
        job, settings, rollouts = self.model.job, self.model.job.settings, self._rollouts()
        # The sampler has seeds of its own. Seed for reward functions, so that their random numbers depend neither on
        # what callbacks have drawn nor on an earlier attempt at this step that ran out of memory.
        seed_step(job, state.global_step)
        with self.model.during("evaluation"), self.model.inferring(), rollouts.gathered():
            sampled = rollouts.sample(job.rows, indices, settings.value("num_generations"), state.global_step + 1)
        self.groups = groups = rollouts.score(sampled, state)
        completions = [completion for group in groups for completion in group.completions]
        masks_truncated = settings.value("mask_truncated_completions")
        experience = Experience(
            [group.prompt for group in groups for _ in group.completions],
            [completion.tokens for completion in completions],
            advantages_of(groups, self.sampling).flatten().tolist(),
            [not (masks_truncated and completion.is_truncated) for completion in completions],
            statistics(groups, self.sampling),
        )
        self._notice_idle_rollouts(experience, total=state.max_steps // settings.value("num_iterations"))
        return experience

    def _notice_idle_rollouts(self, experience: Experience, total: int) -> None:
        """Warn the user if the rewards have given no gradient for several rollouts in a row.

        The rewards give no gradient if every advantage is zero or masked. The warning comes after `_IDLE_ROLLOUTS` such
        rollouts. `total` is the number of rollouts in the whole run, and a shorter run is warned after that many.
        """
        has_advantage = np.any(np.multiply(experience.advantages, experience.is_learnt))
        self._idle_rollouts = 0 if has_advantage else self._idle_rollouts + 1
        if self._idle_rollouts == min(_IDLE_ROLLOUTS, total):
            why = "every group's completions had one reward, or none. Check --reward_funcs against completions.jsonl"
            if any(experience.advantages):
                why = "the completions that stood out were cut off, and so masked. Raise --max_completion_length"
            notify(f"The rewards have taught nothing for {self._idle_rollouts} rollouts: {why}.")

    def _schedule(self, experience: Experience, indices: list[int]) -> Step:
        """Build micro-batches of the completions that contribute to the loss."""
        job, advantages = self.model.job, np.array(experience.advantages)
        rows = completed(job.rows, experience.prompts, experience.completions)
        lengths = np.where(experience.is_learnt, rows.column("items"), 0)
        # A completion whose advantage is zero contributes only to the KL term.
        needed = np.flatnonzero(lengths if job.settings.value("beta") else np.where(advantages != 0, lengths, 0))
        if not len(needed):
            # The optimizer must step even on a zero gradient, and the engine needs a pass for that. Take a short row.
            needed = rows.column("source_size").argsort()[:1]
        step = StepBuilder(rows, job.collate, lambda: job.layout(self._budget), job.dims.replica)[needed]
        terms = {"advantages": advantages, "weights": self.sampling.token_weights(lengths)}
        batches = [
            with_terms(
                batch,
                {name: torch.tensor(term[batch["members"]], dtype=torch.float32) for name, term in terms.items()}
                | {"per_token": 1 / max(1, int(lengths.sum()))},
            )
            for batch in step["micro_batches"]
        ]
        # The token weights already normalise the loss, so the runner divides it by 1.
        return step | {"micro_batches": batches, "rows": len(indices), "indices": indices, "items": 1}

    def _with_log_probabilities(self, step: Step, experience: Experience) -> list[Batch]:
        """Add the log-probabilities under the reference and the old policy to the step's micro-batches."""
        model, batches = self.model, step["micro_batches"]
        if experience.logs:
            return [with_terms(batch, experience.log_probabilities(batch["members"])) for batch in batches]
        if self._reference_weights:
            # Leaving this context makes ZeRO-3 release all gathered weights, even the small ones that it usually keeps.
            with outside_training(model.engine):
                pass
            # Swap in the reference weights. The engine's own buffers are not touched.
            with (
                swapped_data(self._reference_weights),
                model.with_prefixes_cached(step.get("prefixes")),
                model.inferring(),
            ):
                for batch in batches:
                    placed = send_to_device(batch, model.job.world.device, non_blocking=True)
                    logs = model.job.task.objective.outputs(model.job.loaded, model.network, placed)
                    self._reference_logs.append((batch, logs))
            batches = [with_terms(batch, {"reference": logs}) for batch, logs in self._reference_logs]
        # In a rollout's first step, the policy is the old policy, so the loss's own pass gives the old values for free.
        self._kept = [(batch, KeptLogs()) for batch in batches]
        return [with_terms(batch, {"kept": kept}) for batch, kept in self._kept]

    def _gather(self, parts: list[tuple[Batch, Tensor]], experience: Experience) -> dict[str, list[float]]:
        """Split each micro-batch's log-probabilities by completion, and all-gather them."""
        local: dict[str, list[float]] = {}
        for batch, log_probabilities in parts:
            values = iter(log_probabilities.tolist())
            local |= {
                str(member): [*islice(values, len(experience.completions[member]))] for member in batch["members"]
            }
        return {member: values for share in self.model.job.world.gather(local) for member, values in share.items()}

    def verify_lengths(self, *splits: Rows | None) -> None:
        """Run the start-up length checks on the longest rows that sampling could make from these prompts."""
        for rows in splits:
            if rows is not None:
                worst_case = replace(self.model.job, train=rows, resumed=None).with_training_rows()
                with self.model.inferring():
                    verification.verify_lengths(worst_case, [worst_case.rows])

    def assess(
        self, evaluator: Evaluator, rows: Rows, generate: bool, state: TrainerState
    ) -> tuple[dict[str, float], list[Any]]:
        """Evaluate the model on these prompts, and return the metrics and the predictions.

        Without `generate`, the metrics are the rewards of sampled completions, and there are no predictions. Every
        evaluation samples with the same seeds. With `generate`, the predictions are greedy completions, and the only
        metric is the number of rows.
        """
        self.verify_lengths(rows)
        job, rollouts = self.model.job, self._rollouts()
        size = job.settings.value("num_generations_eval") or job.settings.value("num_generations")
        order = np.argsort(-rows.column("source_size"), kind="stable").tolist()
        stride = job.settings.per_device_eval_batch_size * job.world.size
        # Each round of sampling ends in an all-gather of the completions.
        with self._evaluating(rounds_have_collectives=job.ranks_share_passes or not generate):
            if generate:
                return {"rows": len(rows)}, evaluator.predictions(rows)
            with rollouts.gathered():
                starts = evaluator.track(range(0, len(order), stride), "sampling")
                batches = [rollouts.sample(rows, order[start : start + stride], size, step=0) for start in starts]
        numbers = evaluator.track(range(len(batches)), "scoring")
        longest_first = [group for number in numbers for group in rollouts.score(batches[number], state)]
        groups = [longest_first[index] for index in np.argsort(order)]
        scores = statistics(groups, self.sampling) | {"rows": len(rows)}
        if rows.parts:
            for label, span in zip(rows.labels, rows.spans, strict=True):
                of_source = statistics(groups[span], self.sampling) | {"rows": len(groups[span])}
                scores |= {f"{label}_{name}": value for name, value in of_source.items()}
        return scores, []
