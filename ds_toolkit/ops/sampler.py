"""Sample groups of completions with transformers' `generate`, with a separate random generator per completion.

Each prompt is prefilled once, and its KV cache is copied for every completion of its group. `generate` then runs in
rounds, and finished completions leave the batch between rounds.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.transformers.generation import continuing
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.cast_experts import experts_cast_once

# A round ends only when this share of the batch has finished, because removing rows copies the KV cache.
_FINISHED_SHARE = 1 / 16
# The number of positions by which a layer's KV cache grows at a time.
SPARE_POSITIONS = 64


def stream_seed(*key: int) -> int:
    """Derive a generator's seed from a tuple of integers."""
    return int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])


class SeededSampling(transformers.LogitsProcessor):
    """A logits processor that turns greedy search into sampling, with a separate random generator for each row.

    The processor adds Gumbel noise to the scores. Taking the argmax of the noisy scores is equivalent to sampling from
    their original softmax (the Gumbel-max trick). This method is less sensitive to rounding than sampling from
    cumulative sums, because rounding changes the token only if the two largest noisy scores are nearly equal.
    """

    def __init__(self, warpers: Any, seeds: Sequence[int], device: torch.device) -> None:
        self.warpers = warpers
        self.streams = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # The last row may be a dummy that keeps this rank in step with the others. It has no generator.
        noise: Tensor = torch.full_like(scores, 0.5)
        for row, stream in zip(noise, self.streams, strict=False):
            row.uniform_(generator=stream)
        # Clamp the noise, because a draw of exactly 0 would rule a token out, even if it is the only token left.
        return self.warpers(input_ids, scores) - noise.clamp_(min=1e-20).log_().neg_().log_()


class Group(NamedTuple):
    """A prompt, and one seed for each completion to sample from it."""

    prompt: list[int]
    seeds: list[int]


class Completion(NamedTuple):
    """One sampled completion. Its `tokens` include the end token if one was sampled."""

    tokens: list[int]
    is_truncated: bool
    # Both are sums over the tokens, computed after the temperature is applied and before `top_p` is.
    log_probability: float
    entropy: float


@dataclass(frozen=True)
class Sampler:
    """Samples completions from a model.

    A completion depends on its prompt and its seed, never on the rest of the batch.
    """

    model: Any
    device: torch.device
    ends: Collection[int]
    max_length: int
    temperature: float
    top_p: float

    def sample(self, groups: Sequence[Group]) -> list[Completion]:
        """Sample one completion for each seed of each prompt in `groups`, in one batch. Return them in order."""
        # The model's generation config may set penalties or top_k, and then the samples would not follow the policy.
        plain_config = patched(base_model(self.model), "generation_config", transformers.GenerationConfig())
        with plain_config, experts_cast_once(self.model):
            return self._sample(groups)

    def _sample(self, groups: Sequence[Group]) -> list[Completion]:
        prompts = [torch.tensor(group.prompt) for group in groups]
        tokens, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(self.device)
            for rows in (prompts, [*map(torch.ones_like, prompts)])
        )
        read = self._generate(tokens, mask, 1, output_logits=True)
        cache = _with_room(read.cache)
        # For each completion in the batch, its row in the cache.
        places = torch.tensor([index for index, group in enumerate(groups) for _ in group.seeds], device=self.device)
        draws = _Draws(self, [seed for group in groups for seed in group.seeds])
        made = draws(None, read.logits[0][places]).argmax(dim=1, keepdim=True)
        live, done = list(range(len(places))), dict[int, Completion]()
        while True:
            for number, new, figures in zip(live, made.tolist(), draws.figures(), strict=True):
                end = next((index + 1 for index, token in enumerate(new) if token in self.ends), None)
                if end or len(new) == self.max_length:
                    done[number] = Completion(new[:end], end is None, *figures[:end].sum(axis=0).tolist())
            stays = [number not in done for number in live]
            if not (live := list(compress(live, stays))):
                return [done[number] for number in sorted(done)]
            made, mask = made[stays], mask[places[stays]]
            cache.reorder_cache(places[stays])
            draws.keep(stays)
            places, length = torch.arange(len(live), device=self.device), made.shape[1]
            options = {"logits_processor": [draws], "stopping_criteria": [_SomeFinished(self.ends, made)]}
            # If the mask is longer than the input ids, `generate` treats the ids as the tokens that are not yet cached.
            seen = pad(mask, (0, length), value=1)
            with continuing(base_model(self.model)):
                more = self._generate(made[:, -1:], seen, self.max_length - length, cache=cache, **options)
            made = torch.cat([made, more.sequences[:, 1:]], dim=1)

    def _generate(self, tokens: Tensor, mask: Tensor, count: int, **options: Any) -> Any:
        # No end token is set, so `generate` stops only at `count` tokens or by the stopping criteria.
        return self.model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=count,
            do_sample=False,
            use_cache=True,
            return_dict_in_generate=True,
            synced_gpus=False,
            **options,
        )


class _Draws(SeededSampling):
    """Samples the next tokens, and records each token's log-probability and the entropy of its distribution."""

    def __init__(self, sampler: Sampler, seeds: list[int]) -> None:
        warpers = [transformers.TopPLogitsWarper(sampler.top_p)] if sampler.top_p < 1 else []
        super().__init__(transformers.LogitsProcessorList(warpers), seeds, sampler.device)
        self.temperature = sampler.temperature
        self._figures: list[Tensor] = []

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        logs = (scores / self.temperature).log_softmax(dim=1)
        perturbed = super().__call__(input_ids, logs)
        # A token that the model rules out adds nothing to the entropy.
        entropies = -(logs.exp() * logs.clamp(min=-1e4)).sum(dim=1, keepdim=True)
        self._figures.append(torch.stack([logs.gather(1, perturbed.argmax(dim=1, keepdim=True)), entropies], dim=2))
        return perturbed

    def figures(self) -> NDArray[np.float64]:
        """Return the log-probability and the entropy at each token sampled so far, with shape (rows, tokens, 2)."""
        self._figures = [torch.cat(self._figures, dim=1)]
        return self._figures[0].cpu().double().numpy()

    def keep(self, stays: list[bool]) -> None:
        self.streams = list(compress(self.streams, stays))
        self._figures = [history[stays] for history in self._figures]


class _SomeFinished(transformers.StoppingCriteria):
    """Stops `generate` for all rows once the fraction `_FINISHED_SHARE` of the rows have sampled an end token."""

    def __init__(self, ends: Collection[int], tokens: Tensor) -> None:
        self.ends = tokens.new_tensor(list(ends))
        self.finished = tokens.new_zeros(len(tokens), dtype=torch.bool)

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        self.finished |= torch.isin(input_ids[:, -1], self.ends)
        return (self.finished.sum() >= _FINISHED_SHARE * len(input_ids)).expand(len(input_ids))


def _with_room(cache: Any) -> Any:
    if not isinstance(cache, transformers.Cache):
        raise UserError("This model keeps no cache that a group of completions could share. Use another model.")
    for layer in cache.layers:
        if type(layer) is DynamicLayer and layer.get_seq_length():
            layer.__class__ = _PreallocatedLayer
    return cache


class _PreallocatedLayer(DynamicLayer):
    """A layer's KV cache that allocates room for future tokens in advance.

    It replaces transformers' `DynamicLayer`, because that class copies the whole cache for each new token.
    """

    _buffers: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self._buffers or end > self._buffers[0].shape[-2]:
            self._move(None, end)
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = states
        self.keys, self.values = (buffer[:, :, :end] for buffer in self._buffers)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        self._move(beam_idx, self.get_seq_length())

    def _move(self, rows: Tensor | None, length: int) -> None:
        """Copy this layer's cached keys and values into new buffers with room for `length` + `SPARE_POSITIONS` tokens.

        `rows` has the indices of the batch rows to copy. If it is None, all rows are copied.
        """
        assert self.keys is not None and self.values is not None
        buffers, filled = [], self.get_seq_length()
        for states in (self.keys, self.values):
            count, heads, _, width = states.shape
            # Store keys in the values' dtype. Under autocast they arrive in fp32, and attention would cast them every
            # time.
            buffers.append(
                self.values.new_empty(count if rows is None else len(rows), heads, length + SPARE_POSITIONS, width)
            )
            buffers[-1][:, :, :filled] = states if rows is None else states[rows]
        self._buffers = tuple(buffers)
        self.keys, self.values = (buffer[:, :, :filled] for buffer in buffers)
