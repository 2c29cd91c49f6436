"""Sample with transformers' `generate`, for a model that cannot use the shared cache, such as a hybrid.

Each prompt is prefilled once, and its cache is copied for every completion of its group. `generate` then runs in
rounds, and finished completions leave the batch between rounds. The tokens are those that `SharedCacheSampler` draws.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import DynamicLayer

from ds_toolkit.compat.patching import patched
from ds_toolkit.compat.transformers.generation import continuing
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import base_model
from ds_toolkit.ops.cast_weights import weights_cast_once
from ds_toolkit.ops.decoding.draws import SeededSampling
from ds_toolkit.ops.decoding.requests import Completion, Dialogue, Group, Rules

# A round ends only when this share of the batch has finished, because removing rows copies the KV cache.
_FINISHED_SHARE = 1 / 16
# The number of positions by which a layer's KV cache grows at a time.
SPARE_POSITIONS = 64


@dataclass(frozen=True)
class PaddedSampler:
    """Samples completions in padded batches of about `slots` rows. The rules' processors get no text."""

    model: Any
    device: torch.device
    rules: Rules
    slots: int

    def sample(self, groups: Sequence[Group], dialogue: Dialogue | None = None) -> list[Completion]:
        numbers, finished = list(range(sum(len(group.seeds) for group in groups))), dict[int, Completion]()
        # The model's generation config may set penalties or top_k, and then the samples would not follow the policy.
        plain_config = patched(base_model(self.model), "generation_config", transformers.GenerationConfig())
        with plain_config, weights_cast_once(self.model):
            # Each pass of this loop samples one turn of every episode that has not ended.
            while groups:
                waiting = []
                for index, completion in self._in_batches(groups):
                    finished[numbers[index]] = completion
                    if dialogue and dialogue.reply_to(numbers[index], completion):
                        waiting.append(numbers[index])
                turns = {number: turn for number in waiting if dialogue and (turn := dialogue.next_turn(number))}
                numbers, groups = list(turns), list(turns.values())
        return [finished[number] for number in range(len(finished))]

    def _in_batches(self, groups: Sequence[Group]) -> Iterator[tuple[int, Completion]]:
        """Yield each completion as soon as it has ended, with its index."""
        batch, first, count = list[Group](), 0, 0
        for number, group in enumerate(groups, start=1):
            batch.append(group)
            count += len(group.seeds)
            if count >= self.slots or number == len(groups):
                yield from ((first + index, completion) for index, completion in self._sample(batch))
                batch, first, count = [], first + count, 0

    def _sample(self, groups: Sequence[Group]) -> Iterator[tuple[int, Completion]]:
        prompts, ends = [torch.tensor(group.prompt) for group in groups], self.rules.ends
        tokens, mask = (
            pad_sequence(rows, batch_first=True, padding_side="left").to(self.device)
            for rows in (prompts, [*map(torch.ones_like, prompts)])
        )
        read = self._generate(tokens, mask, 1, output_logits=True)
        cache = _with_room(read.cache)
        # For each completion in the batch, its row in the cache.
        places = torch.tensor([index for index, group in enumerate(groups) for _ in group.seeds], device=self.device)
        limits = {index: groups[place].max_length for index, place in enumerate(places.tolist())}
        draws = SeededSampling(self.rules, [seed for group in groups for seed in group.seeds])
        made = draws(None, read.logits[0][places]).argmax(dim=1, keepdim=True)
        while True:
            stays = []
            for (index, limit), new, figures in zip(limits.items(), made.tolist(), draws.figures(), strict=True):
                end = next((count for count, token in enumerate(new, start=1) if token in ends), None)
                stays.append(not end and len(new) < limit)
                if not stays[-1]:
                    yield index, Completion(new[:end], end is None, *figures[:end].sum(axis=0).tolist())
            if not (limits := dict(compress(limits.items(), stays))):
                return
            made, mask = made[stays], mask[places[stays]]
            cache.reorder_cache(places[stays])
            draws.keep(stays)
            places, length = torch.arange(len(limits), device=self.device), made.shape[1]
            options = {"logits_processor": [draws], "stopping_criteria": [_SomeFinished(ends, made)]}
            # If the mask is longer than the input ids, `generate` treats the ids as the tokens that are not yet cached.
            seen = pad(mask, (0, length), value=1)
            with continuing(base_model(self.model)):
                more = self._generate(made[:, -1:], seen, min(limits.values()) - length, cache=cache, **options)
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
