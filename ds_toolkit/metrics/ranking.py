"""The scores of a ranking of one query's candidates: nDCG@10, the reciprocal rank, and the average precision."""

import numpy as np
from numpy.typing import NDArray

NAMES = ("ndcg_at_10", "mrr_at_10", "map")
_DEPTH = 10


def ranking_scores(
    logits: NDArray[np.float64], relevance: NDArray[np.float64], is_positive: NDArray[np.bool_]
) -> list[float]:
    """Return one query's scores, in the order of `NAMES`. At least one candidate must be a positive.

    Of candidates with equal logits, the less relevant one ranks first. Otherwise a model that gives every candidate the
    same logit would look perfect on a file that lists the positives first.
    """
    order = np.lexsort((relevance, -logits))
    discounts = 1 / np.log2(np.arange(min(len(order), _DEPTH)) + 2)
    ndcg = relevance[order][:_DEPTH] @ discounts / (np.sort(relevance)[::-1][:_DEPTH] @ discounts)
    ranks = np.flatnonzero(is_positive[order]) + 1
    return [
        float(ndcg),
        float(1 / ranks[0]) if ranks[0] <= _DEPTH else 0.0,
        float(np.mean(np.arange(1, len(ranks) + 1) / ranks)),
    ]
