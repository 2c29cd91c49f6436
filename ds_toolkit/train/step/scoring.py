"""Run GRPO's reward functions on sampled episodes, and summarise the rewards."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np

from ds_toolkit.data.rollouts import Floats, advantages, spread, weighted_rewards
from ds_toolkit.distributed.world import World
from ds_toolkit.rl.rewards import RewardInput, Verdict
from ds_toolkit.rl.sampling import RewardedSampling
from ds_toolkit.train.step.rollouts import Sampled, episode_line, episode_statistics


@dataclass(frozen=True)
class Scored(Sampled):
    """One prompt and its sampled episodes, with the rewards that the episodes got."""

    verdict: Verdict


def score(groups: Sequence[Sampled], sampling: RewardedSampling, world: World, trainer_state: Any) -> list[Scored]:
    """Run the reward functions on each group of episodes, and return all groups with their rewards.

    The ranks divide the groups round-robin. If a reward function fails on one rank, all ranks raise the error.
    """
    local = [
        RewardInput(
            group.place,
            group.record,
            [episode.answer for episode in group.episodes],
            [episode.tokens for episode in group.episodes],
            [episode.transcript for episode in group.episodes if episode.transcript],
        )
        for group in groups[world.rank :: world.size]
    ]
    shares = world.on_every_rank(lambda: sampling.rewards.score(local, trainer_state))
    return [
        Scored(**vars(group), verdict=shares[index % world.size][index // world.size])
        for index, group in enumerate(groups)
    ]


def rewards_of(groups: Sequence[Scored], sampling: RewardedSampling) -> Floats:
    """Return each episode's weighted sum of rewards, as an array of shape (prompts, episodes per prompt)."""
    return weighted_rewards(np.array([group.verdict.rewards for group in groups]), sampling.rewards.weights)


def advantages_of(groups: Sequence[Scored], sampling: RewardedSampling) -> Floats:
    return advantages(rewards_of(groups, sampling), sampling.encoder.settings.value("scale_rewards"))


def statistics(groups: Sequence[Scored], sampling: RewardedSampling) -> dict[str, float]:
    """Return the reward, length and entropy metrics of these groups of episodes, under TRL's names.

    A reward function that scored none of the episodes is left out.
    """
    rewards, by_function = rewards_of(groups, sampling), np.array([group.verdict.rewards for group in groups])
    named = {("reward", "reward_std"): rewards} | {
        (f"rewards/{name}/mean", f"rewards/{name}/std"): by_function[..., index]
        for index, name in enumerate(sampling.rewards.names)
    }
    figures: dict[str, float] = {}
    for (mean_name, std_name), values in named.items():
        if not np.isnan(values).all():
            figures |= {mean_name: float(np.nanmean(values)), std_name: spread(values)}
    logged = defaultdict(list)
    for name, value in chain.from_iterable(group.verdict.metrics for group in groups):
        logged[name].append(value)
    figures |= {"frac_reward_zero_std": fmean(not spread(group) for group in rewards)} | episode_statistics(groups)
    return figures | {name: fmean(values) for name, values in logged.items() if name not in figures}


def scored_lines(groups: Sequence[Scored], sampling: RewardedSampling, step: int) -> list[list[dict[str, Any]]]:
    """Return a step's entries for completions.jsonl: for each prompt, a list with one dict for each episode."""
    rewards, gains = rewards_of(groups, sampling).tolist(), advantages_of(groups, sampling).tolist()
    return [
        [
            episode_line(group, index, step)
            | {
                "reward": _none_if_nan(rewards[number][index]),
                "advantage": gains[number][index],
                "rewards": dict(zip(sampling.rewards.names, map(_none_if_nan, by_function), strict=True)),
                "extra": {name: values[index] for name, values in group.verdict.columns.items() if index < len(values)},
            }
            for index, by_function in enumerate(group.verdict.rewards)
        ]
        for number, group in enumerate(groups)
    ]


def _none_if_nan(value: float) -> float | None:
    return None if math.isnan(value) else value
