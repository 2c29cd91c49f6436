"""Sample and score GRPO's groups of completions. The ranks divide the work, and then all-gather the results."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
from ds_toolkit.rl.sampling import Sampling
from ds_toolkit.train.job import Job
from ds_toolkit.utils.out_of_memory import BatchSplitter


@dataclass(frozen=True)
class Sampled:
    """One prompt, with the group of completions that were sampled for it."""

    # What the reward functions are given.
    judged: RewardInput
    prompt: list[int]
    completions: list[Completion]


@dataclass(frozen=True)
class Scored(Sampled):
    """One prompt and its sampled completions, with the rewards that the completions got."""

    verdict: Verdict


@dataclass(frozen=True)
class Rollouts:
    """Samples and scores groups of completions with a job's model and reward functions."""

    job: Job
    sampling: Sampling
    engine: Any
    splitter: BatchSplitter

    def gathered(self) -> AbstractContextManager[None]:
        """Return a context in which ZeRO-3 keeps all weights gathered, so that sampling needs no all-gather.

        With --ds3_gather_for_generation, the weights are always gathered. Without that flag, they are gathered only if
        the model is within `stage3_max_live_parameters`. Enter this context inside `RankModel.inferring`, and then call
        `sample`.
        """
        return whole_model(self.engine) if self._gathers else nullcontext()

    @property
    def _gathers(self) -> bool:
        return bool(self.job.settings.value("ds3_gather_for_generation")) or stays_whole(self.engine)

    def sample(self, rows: Rows, indices: Sequence[int], size: int, step: int) -> list[Sampled]:
        """Sample `size` completions for each of the rows at `indices`.

        The random seeds depend on `step`, which is the training step's number, or 0 in an evaluation.
        """
        taken, seen, requests = rows.take(indices), Counter[int](), []
        for index, row in zip(indices, taken, strict=True):
            # Source weights may put a row into a step several times. Each time it gets other seeds.
            seeds = [stream_seed(self.job.settings.seed, step, index, seen[index] + member) for member in range(size)]
            seen[index] += size
            requests.append(Group(row["input_ids"], seeds))
        groups = []
        for index, row, completions in zip(indices, taken, self._completions(requests), strict=True):
            texts = [self.sampling.text_of(completion) for completion in completions]
            tokens = [completion.tokens for completion in completions]
            judged = RewardInput(rows.place_of(index), json.loads(row["record"]), texts, tokens)
            groups.append(Sampled(judged, row["input_ids"], completions))
        return groups

    def score(self, groups: list[Sampled], trainer_state: Any) -> list[Scored]:
        """Run the reward functions on each group of completions, and return all groups with their rewards.

        The ranks divide the groups round-robin. If a reward function fails on one rank, all ranks raise the error.
        """
        world = self.job.world
        local = [group.judged for group in groups[world.rank :: world.size]]
        shares = world.on_every_rank(lambda: self.sampling.rewards.score(local, trainer_state))
        return [
            Scored(**vars(group), verdict=shares[index % world.size][index // world.size])
            for index, group in enumerate(groups)
        ]

    def _completions(self, requests: list[Group]) -> list[list[Completion]]:
        """Return the completions of every request. Each rank samples a part of them, and the parts are all-gathered."""
        world, local = self.job.world, dict[tuple[int, int], Completion]()
        sampler = self.sampling.sampler(self.job.loaded.module, world.device)
        share = share_of([len(request.prompt) for request in requests], len(requests[0].seeds), world.rank, world.size)
        batch_count = math.ceil(len(share) / self.job.settings.per_device_eval_batch_size)
        lengths = [len(requests[group].prompt) for group in share]
        spans = padded_batches(lengths, math.ceil(len(share) / max(1, batch_count)), self.job.prompt_budget)
        splitter = self.splitter if self._gathers else BatchSplitter(may_split=False)
        with self._in_step_with_other_ranks():
            for batch in (list(share)[span] for span in spans):
                members = [(group, member) for group in batch for member in share[group]]
                groups = [
                    Group(requests[group].prompt, [requests[group].seeds[member] for member in share[group]])
                    for group in batch
                ]
                local.update(zip(members, chain(*splitter.run(sampler.sample, groups)), strict=True))
        found = {key: completion for part in world.gather(local) for key, completion in part.items()}
        if not all(np.isfinite(completion.log_probability) for completion in found.values()):
            or_else = ", or train without --fp16" if self.job.settings.fp16 else ""
            raise NotFiniteError(
                f"The model's logits stopped being finite, so it cannot sample. Lower --learning_rate{or_else}."
            )
        return [
            [found[group, member] for member in range(len(request.seeds))] for group, request in enumerate(requests)
        ]

    @contextmanager
    def _in_step_with_other_ranks(self) -> Iterator[None]:
        """Make all ranks run the same number of forward passes in the `with` block.

        This is needed only if ZeRO-3 all-gathers the weights in every pass. A rank that finishes sampling early then
        runs dummy passes until all ranks have finished. Otherwise the other ranks would hang in an all-gather.
        """
        world, model = self.job.world, base_model(self.job.loaded.module)
        if self._gathers or world.size == 1:
            yield
            return

        def announce(*_: Any) -> None:
            world.maximum(1)

        with model.register_forward_pre_hook(announce, prepend=True):
            yield
        while world.maximum(0):
            model(
                input_ids=torch.tensor([self.job.task.encoder.probe_tokens(1, seed=0)], device=world.device),
                use_cache=False,
            )


def share_of(lengths: list[int], size: int, rank: int, ranks: int) -> dict[int, list[int]]:
    """Return which completions this rank must sample, when each prompt needs `size` completions.

    `lengths` are the prompts' lengths. The result maps a prompt's index to a list of completion numbers. For example,
    `{2: [0, 1]}` means the first two completions of prompt 2. The longest prompt comes first.

    The ranks' numbers of completions differ by at most one, and each rank gets both long and short prompts. Most
    prompts have all their completions on one rank.
    """
    by_length = sorted(range(len(lengths)), key=lambda group: -lengths[group])
    dealt = [(group, member) for first in range(ranks) for group in by_length[first::ranks] for member in range(size)]
    local = dealt[len(dealt) * rank // ranks : len(dealt) * (rank + 1) // ranks]
    local.sort(key=lambda pair: (-lengths[pair[0]], pair))
    return {group: [member for _, member in pairs] for group, pairs in groupby(local, lambda pair: pair[0])}


def rewards_of(groups: Sequence[Scored], sampling: Sampling) -> Floats:
    """Return each completion's weighted sum of rewards, as an array of shape (prompts, completions per prompt)."""
    return weighted_rewards(np.array([group.verdict.rewards for group in groups]), sampling.rewards.weights)


def advantages_of(groups: Sequence[Scored], sampling: Sampling) -> Floats:
    return advantages(rewards_of(groups, sampling), sampling.encoder.settings.value("scale_rewards"))


def statistics(groups: Sequence[Scored], sampling: Sampling) -> dict[str, float]:
    """Return the reward, length and entropy metrics of these groups of completions, under TRL's names.

    A reward function that scored none of the completions is left out.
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
    completions = [completion for group in groups for completion in group.completions]
    tokens, logged = sum(len(completion.tokens) for completion in completions), defaultdict(list)
    for name, value in chain.from_iterable(group.verdict.metrics for group in groups):
        logged[name].append(value)
    figures |= {
        "frac_reward_zero_std": fmean(not spread(group) for group in rewards),
        "completions/mean_length": tokens / len(completions),
        "completions/clipped_ratio": fmean(completion.is_truncated for completion in completions),
        "entropy": sum(completion.entropy for completion in completions) / tokens,
    }
    return figures | {name: fmean(values) for name, values in logged.items() if name not in figures}
