"""Defines `Sampling`, which holds GRPO's settings for sampling and rewarding completions, and GRPO's batch type."""

from dataclasses import dataclass
from typing import Any, NotRequired

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_toolkit.batching.batches import AnswerBatch
from ds_toolkit.data.rollouts import completed
from ds_toolkit.data.rows import Rows
from ds_toolkit.ops.sampler import Completion, Sampler
from ds_toolkit.rl.rewards import Rewards
from ds_toolkit.tokenize.decoder import end_tokens
from ds_toolkit.tokenize.encoder import Encoder


class KeptLogs:
    """A mutable holder in which the GRPO loss stores a micro-batch's token log-probabilities.

    Later steps on the same completions use them as the old policy's log-probabilities.
    """

    logs: Tensor


class RolloutBatch(AnswerBatch):
    """A GRPO micro-batch of prompts with their sampled completions. `train/step/grpo.py` adds the optional keys."""

    # For each row, the number of its completion within the step.
    members: list[Any]
    # (rows,): each completion's advantage, and the weight of each of its tokens in the step's loss.
    advantages: NotRequired[Tensor]
    weights: NotRequired[Tensor]
    # One over the step's count of learnt tokens.
    per_token: NotRequired[float]
    # (learnt tokens,): log-probabilities under the reference model, and under the model that sampled. `old` is absent
    # while the model has not changed since it sampled.
    reference: NotRequired[Tensor]
    old: NotRequired[Tensor]
    kept: NotRequired[KeptLogs]


@dataclass(frozen=True)
class Sampling:
    """Holds what GRPO needs to sample and reward completions: the encoder, the rewards and the length limit."""

    encoder: Encoder
    rewards: Rewards
    completion_length: int

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("reward", *(f"rewards/{name}/mean" for name in self.rewards.names))

    def sampler(self, model: Any, device: torch.device) -> Sampler:
        ends, settings = frozenset(end_tokens(model.generation_config)), self.encoder.settings
        return Sampler(
            model, device, ends, self.completion_length, settings.value("temperature"), settings.value("top_p")
        )

    def text_of(self, completion: Completion) -> str:
        """Decode a completion for the reward functions. Special tokens are kept, except the end token and padding."""
        tokens = completion.tokens if completion.is_truncated else completion.tokens[:-1]
        if self.encoder.source.tokenizer is None:
            return self.encoder.decode(tokens)
        return self.encoder.spell([token for token in tokens if token != self.encoder.tokenizer.pad_token_id])

    def token_weights(self, lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return, for each completion of a step, the weight that each of its tokens has in the loss under --loss_type.

        `lengths` gives each completion's number of tokens that count in the loss.
        """
        counts = {
            "dapo": np.full(len(lengths), lengths.sum()),
            "grpo": lengths * len(lengths),
            "dr_grpo": np.full(len(lengths), len(lengths) * self.completion_length),
        }
        return np.asarray((lengths > 0) / counts[str(self.encoder.settings.value("loss_type"))].clip(min=1))

    def worst_case_rows(self, rows: Rows, count: int) -> Rows:
        """Return made-up training rows that are as large as any that sampling could produce.

        The rows use the `count` longest prompts. Each prompt gets --num_generations completions of the maximum length.
        These completions start with different tokens, so that they cannot save memory by sharing a prefix.
        """
        longest = np.resize(np.argsort(-rows.column("source_size"), kind="stable")[:count], count).tolist()
        encoder, size = self.encoder, self.encoder.settings.value("num_generations")
        usual = encoder.usual_length - self.completion_length
        prompts = [
            row["input_ids"] if rows.sequences.has_tokens else encoder.probe_tokens(usual, seed)
            for seed, row in enumerate(rows.take(longest))
        ]
        completions = [np.full(self.completion_length, member % encoder.vocabulary) for member in range(size)]
        return completed(rows, [prompt for prompt in prompts for _ in range(size)], completions * count, together=size)

    def facts(self) -> dict[str, str]:
        settings, rewards = self.encoder.settings, zip(self.rewards.names, self.rewards.weights, strict=True)
        top_p = f" and top_p {settings.value('top_p'):g}" if settings.value("top_p") < 1 else ""
        repeats = f", for {settings.value('num_iterations')} steps each" if settings.value("num_iterations") > 1 else ""
        return {
            "sampling": f"{settings.value('num_generations')} completions of at most {self.completion_length} tokens "
            f"for each prompt, at temperature {settings.value('temperature'):g}{top_p}{repeats}",
            "reward": " + ".join(name if weight == 1 else f"{weight:g} x {name}" for name, weight in rewards),
        }
