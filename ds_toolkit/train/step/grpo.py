"""Make the training rows of each GRPO step, by sampling episodes from the step's prompts and scoring them."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from transformers import TrainerState

from ds_toolkit.batching.batches import Batch, with_terms
from ds_toolkit.batching.steps import Step
from ds_toolkit.compat.deepspeed.zero3 import outside_training, own_part
from ds_toolkit.data.rollouts import SampledText, completed
from ds_toolkit.data.rows import Rows
from ds_toolkit.rl.sampling import KeptLogs, RewardedSampling
from ds_toolkit.tasks.parts.generated import Generated
from ds_toolkit.train.evaluation.evaluator import Evaluator
from ds_toolkit.train.evaluation.metric_sums import MetricSums
from ds_toolkit.train.step.on_policy import OnPolicySource
from ds_toolkit.train.step.rollouts import Sampled, episodes_of
from ds_toolkit.train.step.scoring import Scored, advantages_of, score, scored_lines, statistics
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.swapped_data import swapped_data

# After this many consecutive rollouts in which every advantage is zero or masked, the user gets a notice.
_IDLE_ROLLOUTS = 10


@dataclass
class Experience:
    """One rollout: the sampled and scored completions that --num_iterations consecutive steps train on.

    A checkpoint that is saved between two of those steps stores the rollout, so that a resumed run can finish it.
    """

    # Each of these four lists has one entry for each row. An episode is one row, unless the template rewrites turns.
    prompts: list[list[int]]
    completions: list[list[int]]
    advantages: list[float]
    is_learnt: list[bool]
    # The rollout's metrics for the log.
    figures: dict[str, float]
    # Token log-probabilities under the "old" policy and the "reference", by the row's index as a string.
    logs: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    # Only with tools: the number of each row's episode, and which tokens of its completion were sampled.
    episodes: list[int] | None = None
    is_sampled: list[list[bool]] | None = None

    def texts(self) -> list[SampledText]:
        masks = self.is_sampled or [[True] * len(completion) for completion in self.completions]
        return [*map(SampledText, self.prompts, self.completions, masks)]

    def by_episode(self, values: Any) -> Any:
        """Sum one value for each row over each episode's rows."""
        return np.bincount(self.owners, values)

    @property
    def owners(self) -> Any:
        """The number of each row's episode."""
        return np.array(self.episodes or range(len(self.completions)))

    def log_probabilities(self, members: list[int]) -> dict[str, Tensor]:
        """Return the stored token log-probabilities of the rows whose indices are in `members`.

        The key "old" has the values under the policy that sampled the completions. If the loss has a KL term, the key
        "reference" has the values under the reference model. Each tensor concatenates all of these rows.
        """
        return {
            name: torch.tensor([value for member in members for value in stored[str(member)]])
            for name, stored in self.logs.items()
        }


class RolloutSource(OnPolicySource):
    """Provides GRPO's micro-batches: sampled episodes with their advantages."""

    experience: Experience | None = None
    # For the KL term: a copy of this rank's shard of each trained weight, from before the first step.
    _reference_weights: dict[Tensor, Tensor] | None = None
    _idle_rollouts = 0

    @property
    def sampling(self) -> RewardedSampling:
        assert self.model.job.task.rewarded
        return self.model.job.task.rewarded

    def begin(self) -> None:
        super().begin()
        job = self.model.job
        if job.settings.value("beta") and self._reference_weights is None:
            shards = (own_part(parameter) for parameter in self.model.network.parameters() if parameter.requires_grad)
            self._reference_weights = {shard: shard.detach().clone() for shard in shards}
        self.experience = Experience(**job.resumed.state["rollout"]) if job.resumed and self.position.repeat else None

    def next_step(self, loaded: Step, state: TrainerState) -> Step:
        self.lines = []
        if self.experience is None or not self.position.repeat:
            with self._timing():
                self.experience = self._roll_out(loaded["indices"], state)
        self._figures = self.experience.figures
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

    def record(self) -> dict[str, Any]:
        rollout = {"rollout": asdict(self.experience)} if self.experience and self.position.repeat else {}
        return super().record() | rollout

    def _roll_out(self, indices: list[int], state: TrainerState) -> Experience:
        """Sample and score a group of episodes for each of these prompts."""
        job, sampling = self.model.job, self.sampling
        groups = score(self._sample(indices, state), sampling, job.world, state)
        self.lines, episodes = scored_lines(groups, sampling, state.global_step + 1), episodes_of(groups)
        owners = [number for number, episode in enumerate(episodes) for _ in episode.texts]
        texts = [text for episode in episodes for text in episode.texts]
        masks_truncated = job.settings.value("mask_truncated_completions")
        experience = Experience(
            [text.prompt for text in texts],
            [text.completion for text in texts],
            advantages_of(groups, sampling).flatten()[owners].tolist(),
            [not (masks_truncated and episodes[owner].is_truncated) for owner in owners],
            statistics(groups, sampling),
        )
        if sampling.tools:
            experience.episodes, experience.is_sampled = owners, [text.is_sampled for text in texts]
        self._notice_idle_rollouts(experience, total=state.max_steps // job.settings.value("num_iterations"))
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
        rows = completed(job.rows, experience.texts())
        lengths = np.where(experience.is_learnt, rows.column("items"), 0)
        # A completion whose advantage is zero contributes only to the KL term.
        needed = np.flatnonzero(lengths if job.settings.value("beta") else np.where(advantages != 0, lengths, 0))
        if job.settings.router_aux_loss_coef:
            # The routers' balance is over all tokens, whatever their rewards.
            needed = np.arange(len(rows))
        elif not len(needed):
            # The optimizer must step even on a zero gradient, and the engine needs a pass for that. Take a short row.
            needed = rows.column("source_size").argsort()[:1]
        step = self._built(rows, needed)
        weights = self.sampling.token_weights(experience.by_episode(lengths))[experience.owners]
        terms = {"advantages": advantages, "weights": weights}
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
            batches = self._with_episode_ratios(step, experience)
            return [with_terms(batch, experience.log_probabilities(batch["members"])) for batch in batches]
        if self._reference_weights:
            # Leaving this context makes ZeRO-3 release all gathered weights, even the small ones that it usually keeps.
            with outside_training(model.engine):
                pass
            # Swap in the reference weights. The engine's own buffers are not touched.
            with swapped_data(self._reference_weights):
                self._reference_logs = self._forward_only(step)
            batches = [with_terms(batch, {"reference": logs}) for batch, logs in self._reference_logs]
        # In a rollout's first step, the policy is the old policy, so the loss's own pass gives the old values for free.
        self._kept = [(batch, KeptLogs()) for batch in batches]
        return [with_terms(batch, {"kept": kept}) for batch, kept in self._kept]

    def _forward_only(self, step: Step) -> list[tuple[Batch, Tensor]]:
        """Return each micro-batch with its tokens' log-probabilities, computed without gradients."""
        model, job = self.model, self.model.job
        with model.with_prefixes_cached(step.get("prefixes")), model.inferring():
            placed = ((batch, send_to_device(batch, job.world.device, True)) for batch in step["micro_batches"])
            return [(batch, job.task.objective.outputs(job.loaded, model.network, own)) for batch, own in placed]

    def _with_episode_ratios(self, step: Step, experience: Experience) -> list[Batch]:
        """For sequence-level ratios, add each episode's mean log-ratio if the loss cannot compute it from one row.

        An episode's rows may be in different micro-batches, so this costs a forward pass.
        """
        owners, batches = experience.owners, step["micro_batches"]
        if self.model.job.settings.value("importance_sampling_level") == "token" or owners[-1] + 1 == len(owners):
            return batches
        sums = np.zeros(len(owners))
        for member, logs in self._gather(self._forward_only(step), experience).items():
            sums[int(member)] = sum(logs) - sum(experience.logs["old"][member])
        lengths = experience.by_episode([sum(text.is_sampled) for text in experience.texts()])
        means = torch.tensor((experience.by_episode(sums) / lengths)[owners], dtype=torch.float32)
        return [with_terms(batch, {"episode_log_ratios": means[batch["members"]]}) for batch in batches]

    def _gather(self, parts: list[tuple[Batch, Tensor]], experience: Experience) -> dict[str, list[float]]:
        """Split each micro-batch's log-probabilities by row, and all-gather them."""
        local, counts = dict[str, list[float]](), [sum(text.is_sampled) for text in experience.texts()]
        for batch, log_probabilities in parts:
            values = iter(log_probabilities.tolist())
            local |= {str(member): [*islice(values, counts[member])] for member in batch["members"]}
        return {member: values for share in self.model.job.world.gather(local) for member, values in share.items()}

    def predictions(self, evaluator: Evaluator, rows: Rows) -> list[Any]:
        if not self.sampling.tools:
            return super().predictions(evaluator, rows)
        return answers_of(self.sample_all(evaluator, rows, 1, is_greedy=True))

    def score_all(self, evaluator: Evaluator, groups: list[Sampled], state: TrainerState) -> list[Scored]:
        job = self.model.job
        stride = job.settings.per_device_eval_batch_size * job.world.size
        starts = evaluator.track(range(0, len(groups), stride), "scoring")
        parts = [score(groups[start : start + stride], self.sampling, job.world, state) for start in starts]
        return [group for part in parts for group in part]

    def _judge(
        self, evaluator: Evaluator, groups: list[Sampled], state: TrainerState
    ) -> Callable[[slice], dict[str, float]]:
        scored = self.score_all(evaluator, groups, state)
        return lambda span: statistics(scored[span], self.sampling)


def answers_of(groups: list[Sampled]) -> list[Generated]:
    """Return each episode's last turn as a prediction."""
    episodes = episodes_of(groups)
    return [Generated(episode.answer.strip(), "length" if episode.is_truncated else "stop") for episode in episodes]
