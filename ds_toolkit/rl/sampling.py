"""Defines how a task samples its training rows from the model, and GRPO's batch type."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NotRequired

import numpy as np
import transformers
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.batching.batches import AnswerBatch
from ds_toolkit.data.rollouts import SampledText, completed
from ds_toolkit.data.rows import Rows
from ds_toolkit.ops.decoding.requests import Completion, Group, Rules, Sampler
from ds_toolkit.rl.episodes import Episode, Start
from ds_toolkit.rl.rewards import Rewards
from ds_toolkit.rl.tools.chat import ToolChat
from ds_toolkit.rl.tools.dialogue import Limits, ToolDialogue
from ds_toolkit.rl.tools.toolbox import Toolbox
from ds_toolkit.tokenize.decoder import DecoderEncoder, end_tokens


class KeptLogs:
    """A mutable holder in which the GRPO loss stores a micro-batch's token log-probabilities.

    Later steps on the same completions use them as the old policy's log-probabilities.
    """

    logs: Tensor


class RolloutBatch(AnswerBatch):
    """A GRPO micro-batch of prompts with their sampled completions. `train/step/grpo.py` adds the optional keys."""

    # For each row, its number within the step.
    members: list[Any]
    # (rows,): the advantage of each row's episode, and the weight of each of its tokens in the step's loss.
    advantages: NotRequired[Tensor]
    weights: NotRequired[Tensor]
    # One over the step's count of learnt tokens.
    per_token: NotRequired[float]
    # (learnt tokens,): log-probabilities under the reference model, and under the model that sampled. `old` is absent
    # while the model has not changed since it sampled.
    reference: NotRequired[Tensor]
    old: NotRequired[Tensor]
    kept: NotRequired[KeptLogs]
    # (rows,): the mean log-ratio of each row's episode. It is given only if some episode has several rows.
    episode_log_ratios: NotRequired[Tensor]


@dataclass(frozen=True)
class Sampling:
    """Samples one completion for each prompt, as on-policy distillation does."""

    encoder: DecoderEncoder
    completion_length: int

    @property
    def group_size(self) -> int:
        """The number of episodes that a training step samples for each prompt."""
        return 1

    def rules(self, model: Any, is_greedy: bool = False) -> Rules:
        temperature, top_p = map(self.encoder.settings.value, ("temperature", "top_p"))
        processors = [transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []
        return Rules(frozenset(end_tokens(model.generation_config)), temperature, processors, is_greedy)

    def play(self, sampler: Sampler, starts: Sequence[Start]) -> list[Episode]:
        """Sample one episode for each seed of each start, and return them in order."""
        completions = sampler.sample([Group(start.prompt, start.seeds, self.completion_length) for start in starts])
        prompts, episodes = [start.prompt for start in starts for _ in start.seeds], [Episode() for _ in completions]
        for episode, prompt, completion in zip(episodes, prompts, completions, strict=True):
            episode.add(prompt, completion, self.text_of(completion))
        return episodes

    def text_of(self, completion: Completion) -> str:
        """Decode a completion. Special tokens are kept, except the end token and padding."""
        tokens = completion.tokens if completion.is_truncated else completion.tokens[:-1]
        if self.encoder.source.tokenizer is None:
            return self.encoder.decode(tokens)
        return self.encoder.spell([token for token in tokens if token != self.encoder.tokenizer.pad_token_id])

    def worst_case_rows(self, rows: Rows, count: int) -> Rows:
        """Return made-up training rows that are as large as any that sampling could produce.

        The rows use the `count` longest prompts. Each prompt gets a group of completions of the maximum length. These
        completions start with different tokens, so that they cannot save memory by sharing a prefix.
        """
        longest = np.resize(np.argsort(-rows.column("source_size"), kind="stable")[:count], count).tolist()
        encoder, length = self.encoder, self.completion_length
        prompts = [
            row["input_ids"] if rows.sequences.has_tokens else encoder.probe_tokens(encoder.usual_length - length, seed)
            for seed, row in enumerate(rows.take(longest))
        ]
        completions = [[member % encoder.vocabulary] * length for member in range(self.group_size)]
        texts = [SampledText(prompt, completion, [True] * length) for prompt in prompts for completion in completions]
        return completed(rows, texts, together=self.group_size)

    def facts(self) -> dict[str, str]:
        settings = self.encoder.settings
        count = f"{self.group_size} completions" if self.group_size > 1 else "one completion"
        top_p = f" and top_p {settings.value('top_p'):g}" if settings.value("top_p") < 1 else ""
        repeats = f", for {settings.value('num_iterations')} steps each" if settings.value("num_iterations") > 1 else ""
        return {
            "sampling": f"{count} of at most {self.completion_length} tokens for each prompt, at temperature "
            f"{settings.value('temperature'):g}{top_p}{repeats}"
        }


@dataclass(frozen=True)
class RewardedSampling(Sampling):
    """Samples GRPO's groups of episodes, which may call tools, and holds the reward functions that judge them."""

    rewards: Rewards
    tools: tuple[Toolbox, ToolChat] | None = None

    @property
    def group_size(self) -> int:
        return int(self.encoder.settings.value("num_generations"))

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("reward", *(f"rewards/{name}/mean" for name in self.rewards.names))

    def play(self, sampler: Sampler, starts: Sequence[Start]) -> list[Episode]:
        if not self.tools:
            return super().play(sampler, starts)
        limits = Limits(self.completion_length, self.encoder.settings.value("max_tool_calling_iterations") or inf)
        return ToolDialogue(*self.tools, limits, frozenset(sampler.rules.ends), self.text_of).play(sampler, starts)

    def token_weights(self, lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return, for each episode of a step, the weight that each of its tokens has in the loss under --loss_type.

        `lengths` gives each episode's number of tokens that count in the loss.
        """
        counts = {
            "dapo": np.full(len(lengths), lengths.sum()),
            "grpo": lengths * len(lengths),
            "dr_grpo": np.full(len(lengths), len(lengths) * self.completion_length),
        }
        return np.asarray((lengths > 0) / counts[str(self.encoder.settings.value("loss_type"))].clip(min=1))

    def facts(self) -> dict[str, str]:
        rewards = zip(self.rewards.names, self.rewards.weights, strict=True)
        terms = [name if weight == 1 else f"{weight:g} x {name}" for name, weight in rewards]
        tools = {"tools": ", ".join(self.tools[0].names)} if self.tools else {}
        return super().facts() | tools | {"reward": " + ".join(terms)}
