"""Attention for a tile of queries as plain matrix products, for CPUs that multiply bf16 natively.

On such a CPU, torch's fused attention kernel reaches about a tenth of the speed of a bf16 matrix product.

A product returns bf16, and a score of 20 that is rounded to bf16 changes its probability by up to 6%. The softmax does
not change if a query's scores are all shifted, and `baddbmm` adds a shift before it rounds. So the scores are shifted
until those with a large probability are near zero, where bf16 is precise.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_toolkit.compat.torch.private import softmax_backward

# The most queries in a tile. Small tiles skip most of what a causal mask hides. For a row with fewer than `TILE**2`
# scores for each head, the fused kernel is faster.
TILE = 128
# Queries and keys are padded to multiples of these, because oneDNN compiles and keeps a kernel for every new shape.
_QUERY_MULTIPLE, _KEY_MULTIPLE = 16, 32
# A larger shift is itself rounded by more than 1, so it would not bring the scores near zero. Some models have such
# scores in their first layer, and those are computed in fp32.
_LARGEST_SHIFT = 256


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return the attention output and the log-sum-exps, both in fp32. Each tensor is (head, token, width).

    `mask` is added to the scores, which are (head, query, key). The log-sum-exps have the width 1.
    """
    largest = torch.baddbmm(mask, query, key.mT, alpha=scale).amax(dim=2, keepdim=True)
    if _needs_fp32(largest):
        return _attend(query.float(), key.float(), value.float(), mask.float(), scale)
    weights = (mask - largest).baddbmm_(query, key.mT, alpha=scale).exp_()
    sums = weights.sum(dim=2, keepdim=True, dtype=torch.float32)
    return weights.bmm(value) / sums, sums.log() + largest


def _needs_fp32(shift: Tensor) -> bool:
    return shift.dtype != torch.float32 and bool(shift.abs().amax() > _LARGEST_SHIFT)


class ProductCall(NamedTuple):
    """Attention of a row's consecutive `queries` to `keys`, with an additive `mask` of shape (query, key).

    The methods take and return the tensors of `varlen.packed_attention`, cut down to these queries and keys.
    """

    queries: slice
    keys: Tensor | slice
    mask: Tensor
    scale: float

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        count, heads = len(query), key.shape[1]
        query, key, value = _by_key_head(query, heads), _padded_keys(key), _padded_keys(value)
        output, log_sums = _attend(query, key, value, self._mask_for(query), self.scale)
        return _by_token(output, count), _by_token(log_sums, count)[..., 0].T

    def backward(
        self, gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        count, (length, heads, _) = len(query), key.shape
        shift = _by_key_head(log_sums.T[..., None].to(query.dtype), heads)
        if _needs_fp32(shift):
            return self.backward(gradient.float(), query.float(), key.float(), value.float(), output.float(), log_sums)
        # The softmax's backward pass ignores a shift of its incoming gradient too. This is that gradient's mean.
        mean = _by_key_head((gradient * output).sum(dim=2, keepdim=True), heads)
        gradient, query = _by_key_head(gradient, heads), _by_key_head(query, heads)
        key, value = _padded_keys(key), _padded_keys(value)
        weights = (self._mask_for(query) - shift).baddbmm_(query, key.mT, alpha=self.scale).softmax(dim=2)
        scores_grad = softmax_backward(torch.baddbmm(-mean, gradient, value.mT), weights, 2, weights.dtype)
        query_grad = torch.baddbmm(query, scores_grad, key, beta=0, alpha=self.scale)
        key_grad = torch.baddbmm(key, scores_grad.mT, query, beta=0, alpha=self.scale)
        value_grad = weights.mT.bmm(gradient)
        return _by_token(query_grad, count), key_grad.transpose(0, 1)[:length], value_grad.transpose(0, 1)[:length]

    def _mask_for(self, query: Tensor) -> Tensor:
        """Return the mask for a result of `_by_key_head`. It hides padding keys. A padding query sees all keys."""
        queries, keys = self.mask.shape
        mask = pad(pad(self.mask, (0, -keys % _KEY_MULTIPLE), value=-torch.inf), (0, 0, 0, -queries % _QUERY_MULTIPLE))
        return mask.repeat_interleave(query.shape[1] // len(mask), dim=0)


def _by_key_head(states: Tensor, heads: int) -> Tensor:
    """Turn (token, head, width) into (key head, padded token and head of the group, width)."""
    grouped = states.unflatten(1, (heads, -1)).transpose(0, 1)
    return pad(grouped, (0, 0, 0, 0, 0, -len(states) % _QUERY_MULTIPLE)).flatten(1, 2)


def _by_token(states: Tensor, count: int) -> Tensor:
    """Undo `_by_key_head`, for `count` tokens."""
    grouped = torch.unflatten(states, 1, (count + -count % _QUERY_MULTIPLE, -1))
    return grouped[:, :count].transpose(0, 1).flatten(1, 2)


def _padded_keys(states: Tensor) -> Tensor:
    """Turn (token, head, width) into (head, padded token, width)."""
    return pad(states.transpose(0, 1), (0, 0, 0, -len(states) % _KEY_MULTIPLE)).contiguous()
