"""Tokenised rows that need no tokenizer and no data."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ds_toolkit.data.examples import IGNORED

# Prompt or source tokens, and answer or target tokens.
Lengths = tuple[int, int]


def uneven_lengths(count: int, limits: Lengths) -> list[Lengths]:
    """Draw log-normal row lengths, as in real data: the typical row is a third of the limit, and a few reach it."""
    # RandomState, because numpy promises never to change its streams.
    drawn = np.random.RandomState(0).lognormal(np.log(np.array(limits) / 3), 0.7, (count, 2))
    return [(source, target) for source, target in np.clip(drawn, 1, limits).astype(int).tolist()]


def write_rows(path: Path, lengths: Iterable[Lengths], vocabulary: int, is_encoder_decoder: bool) -> str:
    """Write random tokenised rows.

    Some tokens are far commoner than others, so that the loss falls and a wrong update shows in it.
    """
    generator = np.random.RandomState(0)
    with path.open("w") as file:
        for pair in lengths:
            # Special tokens sit at either end of a vocabulary.
            source, target = ((vocabulary // 4 + generator.zipf(1.3, n) % (vocabulary // 2)).tolist() for n in pair)
            if not is_encoder_decoder:
                source, target = source + target, [IGNORED] * len(source) + target
            print(json.dumps({"input_ids": source, "labels": target}), file=file)
    return str(path)
