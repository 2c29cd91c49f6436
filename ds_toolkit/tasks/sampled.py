"""What an engine may ask of a task that learns from its own samples."""

from abc import abstractmethod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ds_toolkit.batching.steps import Batch
from ds_toolkit.ops.sampler import Completion, Sampler
from ds_toolkit.tasks.rewards import Rewards
from ds_toolkit.tasks.text import TextTask


class SampledTask(TextTask):
    """A task whose rows are prompts, and whose micro-batches are made of their scored completions."""

    rewards: Rewards
    completion_length: int

    @abstractmethod
    def sampler(self) -> Sampler: ...

    def text_of(self, completion: Completion) -> str:
        """A completion as rewards get it: without its end token and padding, and with any other special tokens."""
        tokens = completion.tokens if completion.is_truncated else completion.tokens[:-1]
        if self.source.tokenizer is None:
            return self.decode(tokens)
        padding = self.tokenizer.pad_token_id
        return self.spell([token for token in tokens if token != padding])

    @abstractmethod
    def token_log_probabilities(self, caller: nn.Module, batch: Batch) -> Tensor:
        """The log-probability of each completion token, at the temperature, row after row."""

    @abstractmethod
    def token_weights(self, lengths: NDArray[np.int64]) -> NDArray[np.float64]:
        """What each token of a completion counts in the step's loss, from the learnt lengths of all its completions."""
