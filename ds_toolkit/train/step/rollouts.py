"""Sample episodes from the model that is being trained. The ranks divide the work, and then all-gather the results."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from statistics import fmean
from typing import Any

from ds_toolkit.batching.padded_batches import joined_batches, padded_batches
from ds_toolkit.compat.deepspeed.zero3 import stays_whole, whole_model
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import NotFiniteError
from ds_toolkit.models.experts import fused_experts
from ds_toolkit.ops.decoding.draws import stream_seed
from ds_toolkit.ops.decoding.in_step import in_step_with_other_ranks
from ds_toolkit.ops.decoding.padded import PaddedSampler
from ds_toolkit.ops.decoding.requests import Sampler
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler
from ds_toolkit.rl.episodes import Episode, Start
from ds_toolkit.rl.sampling import Sampling
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.utils.out_of_memory import BatchSplitter


@dataclass(frozen=True)
class Sampled:
    """One prompt, with the group of episodes that were sampled for it."""

    # The row's name for messages, and its data.
    place: str
    record: dict[str, Any]
    episodes: list[Episode]


@dataclass(frozen=True)
class Rollouts:
    """Samples groups of episodes with a rank's model."""

    model: RankModel
    sampling: Sampling
    splitter: BatchSplitter

    def gathered(self) -> AbstractContextManager[None]:
        """Return a context in which ZeRO-3 keeps all weights gathered, so that sampling needs no all-gather.

        With --ds3_gather_for_generation, the weights are always gathered. Without that flag, they are gathered only if
        the model is within `stage3_max_live_parameters`. Enter this context inside `RankModel.inferring`, and then call
        `sample`.
        """
        return whole_model(self.model.engine) if self._gathers else nullcontext()

    @property
    def _gathers(self) -> bool:
        return bool(self.model.job.settings.value("ds3_gather_for_generation")) or stays_whole(self.model.engine)

    def sample(
        self, rows: Rows, indices: Sequence[int], size: int, step: int, is_greedy: bool = False
    ) -> list[Sampled]:
        """Sample `size` episodes for each of the rows at `indices`.

        The random seeds depend on `step`, which is the training step's number, or 0 in an evaluation.
        """
        seen, starts = Counter[int](), []
        for index, row in zip(indices, rows.take(indices), strict=True):
            # Source weights may put a row into a step several times. Each time it gets other seeds.
            seed = partial(stream_seed, self.model.job.settings.seed, step, index)
            seeds = [seed(seen[index] + member) for member in range(size)]
            seen[index] += size
            starts.append(Start(rows.place_of(index), json.loads(row["record"]), row["input_ids"], seeds, seeds[0]))
        world = self.model.job.world
        shares = world.on_every_rank(lambda: self._own_episodes(starts, is_greedy))
        found = {key: episode for share in shares for key, episode in share.items()}
        if not all(math.isfinite(episode.log_probability) for episode in found.values()):
            or_else = ", or train without --fp16" if self.model.job.settings.fp16 else ""
            raise NotFiniteError(
                f"The model's logits stopped being finite, so it cannot sample. Lower --learning_rate{or_else}."
            )
        return [
            Sampled(start.place, start.record, [found[group, member] for member in range(size)])
            for group, start in enumerate(starts)
        ]

    def _own_episodes(self, starts: list[Start], is_greedy: bool) -> dict[tuple[int, int], Episode]:
        """Sample this rank's share of the episodes. Return them by their group and their number within it."""
        job, found = self.model.job, dict[tuple[int, int], Episode]()
        share = share_of([len(start.prompt) for start in starts], len(starts[0].seeds), job.world.rank, job.world.size)
        batch_count = math.ceil(len(share) / job.settings.per_device_eval_batch_size)
        lengths = [len(starts[group].prompt) for group in share]
        spans = padded_batches(lengths, math.ceil(len(share) / max(1, batch_count)), job.prompt_budget)
        # If ZeRO-3 all-gathers the weights in every pass, the ranks must run their passes together.
        is_alone = self._gathers or job.world.size == 1
        splitter = self.splitter if self._gathers else BatchSplitter(may_split=False)
        in_step = in_step_with_other_ranks(job.loaded.module, job.world.device, starts[0].prompt[0])
        with nullcontext() if is_alone else in_step:
            for batches in joined_batches([list(share)[span] for span in spans]):
                groups = list(chain(*batches))
                own = [
                    starts[group]._replace(seeds=[starts[group].seeds[member] for member in share[group]])
                    for group in groups
                ]
                slots = max(sum(len(share[group]) for group in batch) for batch in batches)
                episodes = splitter.run(partial(self.sampling.play, self._sampler(slots, is_greedy)), own)
                members = [(group, member) for group in groups for member in share[group]]
                found.update(zip(members, chain(*episodes), strict=True))
        return found

    def _sampler(self, slots: int, is_greedy: bool) -> Sampler:
        job, compiled = self.model.job, self.model.kernels.compiled
        module, device = job.loaded.module, job.world.device
        rules = self.sampling.rules(module, is_greedy)
        if not job.loaded.paths.shares_cache:
            return PaddedSampler(module, device, rules, slots)
        # A CUDA graph can hold neither ZeRO-3's gathers nor the routing to experts, which waits for the device.
        is_compiled_dense = bool(compiled) and device.type == "cuda" and not fused_experts(module)
        replays = self._gathers and (job.can_replay_decoding or is_compiled_dense)
        return SharedCacheSampler(module, device, rules, slots, compiled, replays)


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


def episodes_of(groups: Sequence[Sampled]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def episode_statistics(groups: Sequence[Sampled]) -> dict[str, float]:
    """Return the length, entropy and tool metrics of these episodes, under TRL's names."""
    episodes = episodes_of(groups)
    tokens = sum(len(episode.tokens) for episode in episodes)
    figures = {
        "completions/mean_length": tokens / len(episodes),
        "completions/clipped_ratio": fmean(episode.is_truncated for episode in episodes),
        "entropy": sum(episode.entropy for episode in episodes) / tokens,
    }
    if transcripts := [episode.transcript for episode in episodes if episode.transcript]:
        calls = sum(transcript.calls for transcript in transcripts)
        figures["tools/call_frequency"] = calls / len(episodes)
        figures["tools/failure_frequency"] = sum(transcript.failures for transcript in transcripts) / max(1, calls)
    return figures


def episode_line(group: Sampled, index: int, step: int) -> dict[str, Any]:
    """Return an episode's entry in completions.jsonl, without any rewards."""
    episode = group.episodes[index]
    line = {"step": step, "row": group.place, "index": index, "prompt": group.record["prompt"]}
    line |= {"completion": episode.answer, "is_truncated": episode.is_truncated, "completion_ids": episode.tokens}
    if transcript := episode.transcript:
        line["messages"] = transcript.prompt + transcript.messages
        line["sequences"] = [{"input_ids": text.tokens, "labels": text.labels} for text in episode.texts]
    return line
