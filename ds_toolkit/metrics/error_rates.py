"""The word and character error rates of transcripts, which jiwer counts."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from ds_toolkit.metrics.scorer import Scorer, ratio_scorer

NAMES = ("wer", "cer")


def normalised(text: str) -> str:
    """Return a transcript in lower case, without punctuation, and with single spaces."""
    kept = (char for char in unicodedata.normalize("NFKC", text).lower() if unicodedata.category(char)[0] != "P")
    return " ".join("".join(kept).split())


def error_scorer(predictions: Sequence[str | None], references: Sequence[str | None]) -> Scorer:
    """Return a scorer that divides all the edits by the length of all the references. A row with a None is left out."""
    import jiwer

    # For each row, and for words and characters: the number of edits, and the length of the reference.
    counts = np.zeros((len(references), len(NAMES), 2), np.int64)
    for index, (prediction, reference) in enumerate(zip(predictions, references, strict=True)):
        if prediction is not None and reference is not None:
            texts = normalised(reference), normalised(prediction)
            alignments: list[Any] = [jiwer.process_words(*texts), jiwer.process_characters(*texts)]
            for unit, found in enumerate(alignments):
                missed = found.substitutions + found.deletions
                counts[index, unit] = missed + found.insertions, missed + found.hits

    return ratio_scorer({name: (counts[:, unit, 0], counts[:, unit, 1]) for unit, name in enumerate(NAMES)})
