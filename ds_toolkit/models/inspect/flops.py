"""Count the FLOPs that a model needs for some rows, excluding padding, recomputation and unused logits."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ds_toolkit.models.inspect.meta_model import (
    CountedProducts,
    fill_with_zeros,
    fixed_source_length,
    has_second_stack,
    stand_in_inputs,
)

_TRACED_SIZES = ((2, 2), (4, 2), (8, 2), (2, 4), (2, 8), (4, 4))


def forward_flops(meta_model: Any, sizes: NDArray[np.int64], supervised: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return the FLOPs of each row's forward pass.

    `sizes` gives each row's source length and target length. `supervised` gives each row's number of tokens with a
    loss.

    The FLOPs are a quadratic function of the lengths, so they are extrapolated from a few short forward passes. This
    function replaces the parameters of `meta_model` with zeros, so do not use that model afterwards.
    """
    fill_with_zeros(meta_model)
    has_target = has_second_stack(meta_model)
    traced = np.array([size if has_target else (size[0], 0) for size in _TRACED_SIZES[: 6 if has_target else 3]])
    traced[:, 0] = fixed_source_length(meta_model) or traced[:, 0]
    counts = []
    for source, target in traced.tolist():
        with torch.no_grad(), CountedProducts() as products:
            meta_model(**stand_in_inputs(meta_model, source, target))
        counts.append(products.flops)
    coefficients = np.linalg.lstsq(_terms(traced), np.array(counts, dtype=np.float64))[0]
    head = meta_model.get_output_embeddings()
    per_logit_row = 2 * head.weight.numel() if isinstance(head, nn.Linear) else 0
    unread = sizes[:, 1 if has_target else 0] - supervised
    # In a model with one stack, the two texts of a pair each pass through that stack.
    terms = _terms(sizes) if has_target else np.add(*(_terms(np.outer(lengths, (1, 0))) for lengths in sizes.T))
    return np.asarray(terms @ coefficients - per_logit_row * unread)


def _terms(sizes: NDArray[np.int64]) -> NDArray[np.float64]:
    source, target = sizes.astype(np.float64).T
    return np.stack([source, target, source**2, target**2, source * target], axis=1)
