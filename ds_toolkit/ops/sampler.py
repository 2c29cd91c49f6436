"""Sampling groups of completions with transformers' `generate`, each from a random stream of its own.

A prompt is read once, and its cache copied to the group. `generate` then runs in rounds, between which finished
completions leave the batch.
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

# A round ends once this share of the batch has finished, since leaving it costs a copy of the cache.
_FINISHED_SHARE = 1 / 16
# The positions by which a layer's cache grows at a time.
SPARE_POSITIONS = 64


def stream_seed(*key: int) -> int:
    """The seed of the random stream that these numbers name."""
    return int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])


class OwnStreams(transformers.LogitsProcessor):
    """Samples each row from its own generator, as the maximum that greedy search then takes.

    p / E with E exponential is largest at a token with probability p. Unlike a search in cumulative sums, that picks
    another token under rounding only when the two largest are within the rounding of each other.
    """

    def __init__(self, warpers: Any, seeds: Sequence[int], device: torch.device) -> None:
        self.warpers = warpers
        self.streams = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # A last row may be there only to keep up with other ranks.
        noise: Tensor = torch.full_like(scores, 0.5)
        for row, stream in zip(noise, self.streams, strict=False):
            row.uniform_(generator=stream)
        # A draw of exactly 0 would rule a token out, even the only one that is left.
        return self.warpers(input_ids, scores) - noise.clamp_(min=1e-20).log_().neg_().log_()


class Group(NamedTuple):
    """A prompt, and a seed for each completion that is wanted of it."""

    prompt: list[int]
    seeds: list[int]


class Completion(NamedTuple):
    """Sampled tokens, with the end token if they came to one."""

    tokens: list[int]
    is_truncated: bool
    # Summed over its tokens, at the temperature and before `top_p` cuts the distribution.
    log_probability: float
    entropy: float


@dataclass(frozen=True)
class Sampler:
    """Draws completions from a model. A completion depends on its prompt and its seed, and on nothing beside it."""

    model: Any
    device: torch.device
    ends: Collection[int]
    max_length: int
    temperature: float
    top_p: float

    def sample(self, groups: Sequence[Group]) -> list[Completion]:
        """The completions of these groups, in their order, as one batch."""
        # The model's own config may have penalties or a top_k, with which samples would not follow the policy.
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
        places = torch.tensor([at for at, group in enumerate(groups) for _ in group.seeds], device=self.device)
        draws = _Draws(self, [seed for group in groups for seed in group.seeds])
        made = draws(None, read.logits[0][places]).argmax(dim=1, keepdim=True)
        live, done = list(range(len(places))), dict[int, Completion]()
        while True:
            for number, new, figures in zip(live, made.tolist(), draws.figures(), strict=True):
                end = next((at + 1 for at, token in enumerate(new) if token in self.ends), None)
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
            # Given a mask that is longer than its tokens, `generate` takes those for all that the cache lacks.
            seen = pad(mask, (0, length), value=1)
            with continuing(base_model(self.model)):
                more = self._generate(made[:, -1:], seen, self.max_length - length, cache=cache, **options)
            made = torch.cat([made, more.sequences[:, 1:]], dim=1)

    def _generate(self, tokens: Tensor, mask: Tensor, count: int, **options: Any) -> Any:
        # Without an end token of its own, `generate` stops only where it is told to.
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


class _Draws(OwnStreams):
    """Samples the next tokens, and notes their log-probabilities and the entropy of what they were drawn from."""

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
        """Both figures of all tokens so far, as (row, token, 2)."""
        self._figures = [torch.cat(self._figures, dim=1)]
        return self._figures[0].cpu().double().numpy()

    def keep(self, stays: list[bool]) -> None:
        self.streams = list(compress(self.streams, stays))
        self._figures = [each[stays] for each in self._figures]


class _SomeFinished(transformers.StoppingCriteria):
    """Ends a round for all rows once enough of them have come to an end token."""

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
            layer.__class__ = _RoomyLayer
    return cache


class _RoomyLayer(DynamicLayer):
    """A layer's keys and values with room for more. transformers' own copies them all for each new token."""

    _rooms: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        if not self._rooms or end > self._rooms[0].shape[-2]:
            self._move(None, end)
        for room, states in zip(self._rooms, (key_states, value_states), strict=True):
            room[:, :, start:end] = states
        self.keys, self.values = (room[:, :, :end] for room in self._rooms)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        self._move(beam_idx, self.get_seq_length())

    def _move(self, rows: Tensor | None, length: int) -> None:
        """Copy these rows, or all, to where they have more than this length."""
        assert self.keys is not None and self.values is not None
        rooms, filled = [], self.get_seq_length()
        for states in (self.keys, self.values):
            count, heads, _, width = states.shape
            # Under autocast keys come in fp32, and attention would round them to the values' type each time.
            rooms.append(
                self.values.new_empty(count if rows is None else len(rows), heads, length + SPARE_POSITIONS, width)
            )
            rooms[-1][:, :, :filled] = states if rows is None else states[rows]
        self._rooms = tuple(rooms)
        self.keys, self.values = (room[:, :, :filled] for room in rooms)
