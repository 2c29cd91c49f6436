"""Draw tokens with random numbers that depend only on a completion's seed and on how many tokens it already has.

The numbers are hashes (SplitMix64) of those two values, so all rows are drawn at once, there is no generator state, and
a seed gives the same numbers on every device.

A token wins a race: its probability is divided by an exponentially distributed number, and the largest quotient wins.
This is the Gumbel-max trick. Unlike a search in cumulative sums, it gives another token only if rounding swaps two
nearly equal quotients. One race chooses a block of the vocabulary, and a second race a token of that block, so a row
needs a few hundred random numbers instead of one for each token.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from ds_toolkit.ops.decoding.requests import Rules

_BLOCK = 256
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
# exp() of this is 0. Unlike minus infinity, it can be multiplied by that 0.
_LOWEST_LOG = -1e4


def stream_seed(*key: int) -> int:
    """Derive a completion's seed from a tuple of integers."""
    return int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])


def _split_mix(seeds: NDArray[np.uint64], indices: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the outputs with these indices of the SplitMix64 generators with these seeds."""
    state = seeds + (indices.astype(np.uint64) + np.uint64(1)) * _GOLDEN_RATIO
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def race_times(seeds: NDArray[np.uint64], drawn: NDArray[np.int64], vocabulary: int) -> Tensor:
    """Return each row's exponential numbers for its next token: one for each block, then one for each place in a block.

    `drawn` is the number of tokens that each row already has.
    """
    bits = _split_mix(_split_mix(seeds, drawn)[:, None], np.arange(-(-vocabulary // _BLOCK) + _BLOCK))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
    return torch.from_numpy(-np.log(uniform)).float()


def _winners(weights: Tensor, times: Tensor) -> Tensor:
    """Draw a token for each row of `weights`, which are proportional to probabilities."""
    if missing := -weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, missing))
    blocks, times = weights.view(len(weights), -1, _BLOCK), times.to(weights.device)
    block = (blocks.sum(dim=2) / times[:, :-_BLOCK]).argmax(dim=1)
    chosen = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * _BLOCK + (chosen / times[:, -_BLOCK:]).argmax(dim=1)


def choose(
    rules: Rules, logits: Tensor, texts: Any, seeds: NDArray[np.uint64], drawn: NDArray[np.int64]
) -> tuple[Tensor, Tensor]:
    """Choose each row's next token. Return the tokens, and (rows, 2): their log-probabilities and the entropies.

    `texts` has each row's tokens so far, for the processors that read them.
    """
    # A GPU is still running the forward pass while the host computes these.
    times = None if rules.is_greedy else race_times(seeds, drawn, logits.shape[1])
    scores = logits.float() if rules.temperature == 1 else logits.float() / rules.temperature
    processed = transformers.LogitsProcessorList(rules.processors)(texts, scores.clone()) if rules.processors else None
    # On a CPU, a second softmax is faster than `logs.exp()`.
    logs, weights = scores.log_softmax(dim=1).clamp_(min=_LOWEST_LOG), scores.softmax(dim=1)
    if times is None:
        tokens = (scores if processed is None else processed).max(dim=1).indices
    else:
        tokens = _winners(weights if processed is None else processed.softmax(dim=1), times)
    log_probabilities, entropies = logs.gather(1, tokens[:, None])[:, 0], -weights.mul_(logs).sum(dim=1)
    return tokens, torch.stack([log_probabilities, entropies], dim=1)


class SeededSampling(transformers.LogitsProcessor):
    """A logits processor that makes the greedy search of `generate` take the tokens that `choose` gives."""

    def __init__(self, rules: Rules, seeds: Sequence[int]) -> None:
        self._rules, self._seeds, self._drawn = rules, np.array(seeds, np.uint64), 0
        self._figures: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # The last row may be a dummy that keeps this rank in step with the others. Any seed will do for it.
        seeds = np.resize(self._seeds, len(scores))
        tokens, figures = choose(self._rules, scores, input_ids, seeds, np.array([self._drawn]))
        self._drawn += 1
        self._figures.append(figures[:, None])
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)

    def figures(self) -> NDArray[np.float64]:
        """Return the log-probability and the entropy at each token sampled so far, with shape (rows, tokens, 2)."""
        self._figures = [torch.cat(self._figures, dim=1)]
        return self._figures[0].cpu().double().numpy()

    def keep(self, stays: list[bool]) -> None:
        self._seeds, self._figures = self._seeds[stays], [history[stays] for history in self._figures]
