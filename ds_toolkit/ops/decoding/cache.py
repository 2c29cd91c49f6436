"""A key-value cache that stores once what several completions share, and the attention that reads it.

A completion's keys lie in three stores: the prefix that all prompts have in common, the rest of its group's prompt, and
its own tokens. In a decoding step, all queries that read one stored text attend to it in one matrix product. The three
results are then merged by their log-sum-exps, which gives exactly the softmax over all keys.

Layers are told apart by the order in which a forward pass calls them.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ds_toolkit.compat.torch.private import cpu_flash_attention
from ds_toolkit.ops.attention import varlen
from ds_toolkit.ops.attention.pack import Tree

# Added to a hidden key's score. It is finite, even in fp16, because a completion may see no key of a store at all.
_HIDDEN = -3e4


class Store:
    """The keys and values of `places` texts of up to `length` tokens. Each tensor is (place, head, token, width)."""

    def __init__(self, places: int, length: int) -> None:
        self.places, self.length = places, length
        self._layers: list[list[Tensor]] = []

    def of_layer(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Return a layer's keys and values. The first call allocates them, with the arguments' heads and widths."""
        while len(self._layers) <= layer:
            self._layers.append([])
        if not self._layers[layer]:
            # A hidden key gets the weight 0, which would still turn a NaN of uninitialised memory into a NaN.
            self._layers[layer] = [
                states.new_zeros(self.places, states.shape[1], self.length, states.shape[2]) for states in (key, value)
            ]
        return self._layers[layer]

    def resize(self, length: int, kept: NDArray[np.int64] | None = None) -> None:
        """Make room for `length` tokens in each place, and keep only the places `kept`. Copy a tensor at a time."""
        filled = min(length, self.length)
        self.places, self.length = self.places if kept is None else len(kept), length
        for layer in self._layers:
            for index, old in enumerate(layer):
                layer[index] = old.new_zeros(self.places, old.shape[1], length, old.shape[3])
                layer[index][:, :, :filled] = old[slice(None) if kept is None else kept, :, :filled]


class Span(NamedTuple):
    """Consecutive tokens of one place of a store."""

    store: Store
    place: int
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Piece(NamedTuple):
    """Tokens for a prefill to read. They follow the cached tokens `earlier`, and their keys go to `target`."""

    tokens: list[int]
    earlier: list[Span]
    target: Span


def _indices(spans: Sequence[Span], device: torch.device) -> dict[Store, Tensor]:
    """For each store, return (3, tokens): each token's index in the concatenated `spans`, its place and its offset."""
    found: dict[Store, list[NDArray[np.int64]]] = {}
    for span, first in zip(spans, accumulate((span.size for span in spans), initial=0), strict=False):
        steps = np.arange(span.size)
        found.setdefault(span.store, []).append(np.stack([first + steps, span.place + 0 * steps, span.start + steps]))
    return {store: torch.from_numpy(np.concatenate(parts, axis=1)).to(device) for store, parts in found.items()}


class Prefill:
    """A forward pass that reads pieces of text as one packed sequence, and stores their keys and values."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        ends = [*accumulate((len(piece.tokens) for piece in pieces), initial=0)]
        read = list(dict.fromkeys(span for piece in pieces for span in piece.earlier if span.size))
        # The cached keys follow the pass's own keys.
        starts = dict(zip(read, accumulate((span.size for span in read), initial=ends[-1]), strict=False))
        paths = [
            np.concatenate([*(starts.get(span, 0) + np.arange(span.size) for span in piece.earlier), np.arange(*own)])
            for piece, own in zip(pieces, pairwise(ends), strict=True)
        ]
        positions = [np.arange(len(path))[-len(piece.tokens) :] for piece, path in zip(pieces, paths, strict=True)]
        self.tokens = torch.tensor([token for piece in pieces for token in piece.tokens], device=device)
        self.positions = torch.from_numpy(np.concatenate(positions)).to(device)
        bounds = torch.tensor([ends, [*accumulate(map(len, paths), initial=0)]], dtype=torch.int32)
        self._rows = bounds, bounds.to(device), torch.from_numpy(np.concatenate(paths)).to(device)
        self._written, self._read = _indices([piece.target for piece in pieces], device), _indices(read, device)
        self._cached = sum(span.size for span in read)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None) -> Tensor:
        """Cache a layer's keys and values, and return its attention output. Each tensor is (token, head, width)."""
        states = [torch.cat([new, new.new_empty(self._cached, *new.shape[1:])]) for new in (key, value)]
        for store, indices in self._read.items():
            tokens, places, offsets = indices.to(key.device)
            for joined, stored in zip(states, store.of_layer(layer, key, value), strict=True):
                joined[len(key) + tokens] = stored[places, :, offsets]
        for store, indices in self._written.items():
            tokens, places, offsets = indices.to(key.device)
            for new, stored in zip((key, value), store.of_layer(layer, key, value), strict=True):
                stored[places, :, offsets] = new[tokens]
        tree = Tree(*self._rows, window, scale)
        if varlen.kernel_disabled_reason(varlen.capability_of(key.device), key.dtype, key.shape[2], value.shape[2]):
            return _attend_by_row(query, states[0], states[1], tree)
        return varlen.attend(query, states[0], states[1], tree)[0]


def _attend_by_row(query: Tensor, key: Tensor, value: Tensor, tree: Tree) -> Tensor:
    """Compute what `varlen.attend` does, where that has no kernel."""
    outputs, repeats = [], query.shape[1] // key.shape[1]
    for (start, stop), (first, last) in zip(*map(pairwise, tree.bounds.tolist()), strict=True):
        path, before = tree.paths[first:last].to(key.device), (last - first) - (stop - start)
        mask = torch.ones(stop - start, last - first, dtype=torch.bool, device=key.device).tril_(before)
        if tree.window:
            mask.triu_(before - tree.window + 1)
        states = query[start:stop], *(tensor[path].repeat_interleave(repeats, dim=1) for tensor in (key, value))
        queries, keys, values = (tensor.transpose(0, 1)[None] for tensor in states)
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask, scale=tree.scale)[0].transpose(0, 1))
    return torch.cat(outputs)


class Readers(NamedTuple):
    """Which slots read which place of a shared store. A slot holds one completion that is being decoded."""

    store: Store
    # The position in a text of the store's first token.
    first_position: int
    # (places, seats): the slots that read each place. Spare seats name any slot.
    members: Tensor
    # (slots,): each slot's place and seat.
    places: Tensor
    seats: Tensor


class DecodingStep:
    """A forward pass on one new token for each slot.

    A slot reads its first `shared` positions from the stores of `readers`, and the later ones from its place in `own`.
    No slot has more than `span` tokens there. Nothing here reads a tensor's values on the host.
    """

    def __init__(
        self, tokens: Tensor, positions: Tensor, shared: Tensor, own: Store, span: int, readers: Sequence[Readers]
    ) -> None:
        self.tokens, self.positions = tokens, positions
        self._shared, self._own, self._span, self._readers = shared, own, span, readers
        self._slots, self._offsets = torch.arange(len(tokens), device=tokens.device), positions - shared
        self._biases: dict[tuple[Any, ...], list[Tensor]] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None) -> Tensor:
        """Cache a layer's keys and values, and return its attention output. Each tensor is (slot, head, width)."""
        device, (keys, values) = key.device, self._own.of_layer(layer, key, value)
        for cached, new in ((keys, key), (values, value)):
            cached[self._slots.to(device), :, self._offsets.to(device)] = new
        # The query heads that share a key head count as several queries of that head.
        query = query.unflatten(1, (key.shape[1], -1))
        if (kind := (window, query.shape[2], query.dtype, device)) not in self._biases:
            self._biases[kind] = [bias.to(device, query.dtype) for bias in self._masks(window, query.shape[2])]
        own_bias, *biases = self._biases[kind]
        output, log_sums = _attention(query, keys[:, :, : self._span], values[:, :, : self._span], own_bias, scale)
        for (store, _, *seating), bias in zip(self._readers, biases, strict=True):
            members, places, seats = (indices.to(device) for indices in seating)
            queries = query[members].transpose(1, 2).flatten(2, 3)
            keys, values = store.of_layer(layer, key, value)
            found = _attention(queries, keys, values, bias, scale)
            part, part_sums = (tensor.unflatten(2, (members.shape[1], -1))[places, :, seats] for tensor in found)
            output = output.float().lerp_(part.float(), (part_sums - log_sums).sigmoid_()[..., None])
            log_sums = log_sums.logaddexp(part_sums)
        return output.flatten(1, 2).to(query.dtype, memory_format=torch.contiguous_format)

    def _masks(self, window: int, query_heads: int) -> list[Tensor]:
        """Return what to add to the scores in the own store, and then in each shared store."""
        now, shared = self.positions[:, None], self._shared[:, None]

        def bias(first: Tensor | int, length: int, end: Tensor) -> Tensor:
            positions = first + torch.arange(length, device=now.device)
            is_hidden = (positions >= end) | (positions <= now - window) if window else positions >= end
            return is_hidden * _HIDDEN

        masks = [bias(shared, self._span, now + 1)[:, None, None]]
        for store, first_position, members, _, _ in self._readers:
            masks.append(bias(first_position, store.length, shared)[members].repeat_interleave(query_heads, 1)[:, None])
        return masks


def _attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """Attend with (place, head, token, width) tensors. Return the output, and each query's log-sum-exp."""
    if query.is_cpu and key.shape[-1] == value.shape[-1]:
        return cpu_flash_attention(query, key, value, attn_mask=bias, scale=scale)  # type: ignore[no-any-return]
    return attention_by_products(query, key, value, bias, query.shape[-1] ** -0.5 if scale is None else scale)


def attention_by_products(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    factors = query.flatten(0, 1), key.flatten(0, 1).mT
    # The scores must be fp32, as in the fused kernels. Some models' scores are in the thousands.
    if query.is_cuda and query.dtype != torch.float32:
        products = torch.bmm(*factors, out_dtype=torch.float32)
    else:
        products = torch.bmm(factors[0].float(), factors[1].float())
    scores = torch.add(bias, products.unflatten(0, query.shape[:2]), alpha=scale)
    return scores.softmax(dim=-1).to(value.dtype) @ value, scores.logsumexp(dim=-1)
