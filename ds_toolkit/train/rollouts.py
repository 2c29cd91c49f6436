"""Sampling and scoring a group for each prompt, spread over the ranks. All ranks end up with all of it."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, groupby
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ds_toolkit.batching.padded_batches import padded_batches
from ds_toolkit.compat.deepspeed.zero3 import stays_whole, whole_model
from ds_toolkit.data.rollouts import Floats, advantages, spread, weighted_rewards
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import NotFiniteError
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.sampler import Completion, Group, stream_seed
from ds_toolkit.rl.rewards import RewardInput, Verdict
from ds_toolkit.rl.sampling import SampledTask
from ds_toolkit.train.job import Job
from ds_toolkit.utils.out_of_memory import Splitter


@dataclass(frozen=True)
class Sampled:
    """A prompt's group of completions."""

    judged: RewardInput
    prompt: list[int]
    completions: list[Completion]


@dataclass(frozen=True)
class Scored(Sampled):
    """A group with its rewards."""

    verdict: Verdict


@dataclass(frozen=True)
class Rollouts:
    """Makes the groups of a job."""

    job: Job
    task: SampledTask
    engine: Any
    splitter: Splitter

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Within the trainer's `inferring`, a context for `sample`, in which ZeRO-3 gathers once if it may."""
        if self._gathers:
            with whole_model(self.engine):
                yield
        else:
            yield

    @property
    def _gathers(self) -> bool:
        return bool(self.job.settings.ds3_gather_for_generation) or stays_whole(self.engine)

    def sample(self, rows: Rows, indices: Sequence[int], size: int, step: int) -> list[Sampled]:
        """Sample `size` completions for each of these rows. An evaluation's `step` is 0."""
        taken, seen, wanted = rows.take(indices), Counter[int](), []
        for index, row in zip(indices, taken, strict=True):
            # Weights may put a row into a step several times.
            seeds = [stream_seed(self.job.settings.seed, step, index, seen[index] + at) for at in range(size)]
            seen[index] += size
            wanted.append(Group(row["input_ids"], seeds))
        groups = []
        for index, row, completions in zip(indices, taken, self._completions(wanted), strict=True):
            texts = [self.task.text_of(each) for each in completions]
            judged = RewardInput(
                rows.place_of(index), json.loads(row["record"]), texts, [each.tokens for each in completions]
            )
            groups.append(Sampled(judged, row["input_ids"], completions))
        return groups

    def score(self, groups: list[Sampled], trainer_state: Any) -> list[Scored]:
        """Have the ranks score whole groups in turn. If a function fails on one rank, all raise its error."""
        world = self.job.world
        own = [each.judged for each in groups[world.rank :: world.size]]
        shares = world.on_every_rank(lambda: self.task.rewards.score(own, trainer_state))
        return [
            Scored(**vars(each), verdict=shares[at % world.size][at // world.size]) for at, each in enumerate(groups)
        ]

    def _completions(self, wanted: list[Group]) -> list[list[Completion]]:
        world, sampler, own = self.job.world, self.task.sampler(), dict[tuple[int, int], Completion]()
        share = share_of([len(each.prompt) for each in wanted], len(wanted[0].seeds), world.rank, world.size)
        count = -(-len(share) // self.job.settings.per_device_eval_batch_size)
        lengths = [len(wanted[at].prompt) for at in share]
        spans = padded_batches(lengths, -(-len(share) // max(1, count)), self.job.prompt_budget)
        splitter = self.splitter if self._gathers else Splitter(may_split=False)
        with self._in_step_with_other_ranks():
            for batch in (list(share)[span] for span in spans):
                members = [(group, member) for group in batch for member in share[group]]
                groups = [Group(wanted[at].prompt, [wanted[at].seeds[each] for each in share[at]]) for at in batch]
                own.update(zip(members, chain(*splitter.run(sampler.sample, groups)), strict=True))
        everyone = {key: each for part in world.gather(own) for key, each in part.items()}
        if not all(np.isfinite(each.log_probability) for each in everyone.values()):
            advice = (
                "Lower --learning_rate, or train without --fp16" if self.job.settings.fp16 else "Lower --learning_rate"
            )
            raise NotFiniteError(f"The model's logits stopped being finite, so it cannot sample. {advice}.")
        return [[everyone[at, member] for member in range(len(each.seeds))] for at, each in enumerate(wanted)]

    @contextmanager
    def _in_step_with_other_ranks(self) -> Iterator[None]:
        """Where each forward pass gathers weights, have a rank that has finished run idle ones until all have."""
        world, model = self.job.world, base_model(self.task.model)
        if self._gathers or world.size == 1:
            yield
            return

        def announce(*_: Any) -> None:
            world.maximum(1)

        with model.register_forward_pre_hook(announce, prepend=True):
            yield
        while world.maximum(0):
            model(input_ids=torch.tensor([self.task.probe_tokens(1, seed=0)], device=world.device), use_cache=False)


def share_of(lengths: list[int], size: int, rank: int, ranks: int) -> dict[int, list[int]]:
    """The members that a rank samples, by group, longest prompt first.

    Every rank gets as many completions, to within one, and prompts of all lengths. Few groups are divided.
    """
    by_length = sorted(range(len(lengths)), key=lambda at: -lengths[at])
    dealt = [(group, member) for first in range(ranks) for group in by_length[first::ranks] for member in range(size)]
    own = sorted(
        dealt[len(dealt) * rank // ranks : len(dealt) * (rank + 1) // ranks], key=lambda m: (-lengths[m[0]], m)
    )
    return {group: [member for _, member in members] for group, members in groupby(own, lambda each: each[0])}


def rewards_of(groups: Sequence[Scored], task: SampledTask) -> Floats:
    """The weighted rewards, as (group, member)."""
    return weighted_rewards(np.array([each.verdict.rewards for each in groups]), task.rewards.weights)


def advantages_of(groups: Sequence[Scored], task: SampledTask) -> Floats:
    return advantages(rewards_of(groups, task), task.settings.scale_rewards)


def statistics(groups: Sequence[Scored], task: SampledTask) -> dict[str, float]:
    """The figures of some groups, under TRL's names. Those of a reward that applies to no row are left out."""
    rewards, by_function = rewards_of(groups, task), np.array([each.verdict.rewards for each in groups])
    named = {("reward", "reward_std"): rewards} | {
        (f"rewards/{name}/mean", f"rewards/{name}/std"): by_function[..., at]
        for at, name in enumerate(task.rewards.names)
    }
    figures: dict[str, float] = {}
    for names, values in named.items():
        figures.update(
            () if np.isnan(values).all() else zip(names, (float(np.nanmean(values)), spread(values)), strict=True)
        )
    completions = [each for group in groups for each in group.completions]
    tokens, logged = sum(len(each.tokens) for each in completions), defaultdict(list)
    for name, value in (each for group in groups for each in group.verdict.metrics):
        logged[name].append(value)
    figures |= {
        "frac_reward_zero_std": fmean(not spread(group) for group in rewards),
        "completions/mean_length": tokens / len(completions),
        "completions/clipped_ratio": fmean(each.is_truncated for each in completions),
        "entropy": sum(each.entropy for each in completions) / tokens,
    }
    return figures | {name: fmean(values) for name, values in logged.items() if name not in figures}
