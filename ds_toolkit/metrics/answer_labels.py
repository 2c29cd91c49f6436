"""Scores generated answers as classes, for data whose answers come from a small set of labels, such as intents."""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from ds_toolkit.metrics.scorer import Indices, Scorer

NAMES = ("accuracy", "f1", "no_label")
# Answers count as labels if they are few and short, and if each is the answer of this many rows on average.
MOST_LABELS, _LONGEST_LABEL, _ROWS_PER_LABEL = 500, 80, 3
_SHOWN_CONFUSIONS = 5


def _plain(answer: str) -> str:
    return answer.strip().casefold()


def labels_among(answers: Iterable[str | None], row_count: int) -> list[str]:
    """Return the labels among the distinct `answers` of `row_count` rows, or [] if the answers are free text."""
    labels = sorted({_plain(answer) for answer in answers if answer is not None})
    is_small = 2 <= len(labels) <= min(MOST_LABELS, row_count / _ROWS_PER_LABEL)
    return labels if is_small and max(map(len, labels)) <= _LONGEST_LABEL else []


def mostly_in(references: Sequence[str], labels: Sequence[str]) -> bool:
    known = set(labels)
    return 2 * sum(_plain(reference) in known for reference in references) > len(references)


def label_scorer(predictions: Sequence[str], references: Sequence[str], labels: Sequence[str]) -> Scorer:
    """Return a scorer of the accuracy, the macro-F1, and the share of predictions that are no label.

    Case and outer spaces are ignored. The F1 is the mean over the labels that are a reference or a prediction.
    """
    numbers = {label: number for number, label in enumerate(dict.fromkeys([*labels, *map(_plain, references)]))}
    no_label = len(numbers)
    all_found, all_expected = (
        np.array([numbers.get(_plain(text), no_label) for text in texts]) for texts in (predictions, references)
    )

    def score(indices: Indices) -> dict[str, float]:
        found, expected = all_found[indices], all_expected[indices]
        hits, predicted, actual = (
            np.bincount(classes, minlength=no_label + 1)[:no_label]
            for classes in (found[found == expected], found, expected)
        )
        occurs = predicted + actual > 0
        return {
            "accuracy": float(np.mean(found == expected)),
            "f1": float(np.mean(2 * hits[occurs] / (predicted + actual)[occurs])),
            "no_label": float(np.mean(found == no_label)),
        }

    return score


def confusions(
    predictions: Sequence[str], references: Sequence[str], labels: Sequence[str]
) -> list[tuple[str, str, int]]:
    """Return the commonest cases in which one label was given for another: the right label, the given one, a count."""
    known = {*labels, *map(_plain, references)}
    pairs = zip(map(_plain, references), map(_plain, predictions), strict=True)
    counts = Counter((expected, found) for expected, found in pairs if found != expected and found in known)
    return [(*pair, count) for pair, count in counts.most_common(_SHOWN_CONFUSIONS)]
