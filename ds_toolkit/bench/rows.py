"""Generate random tokenised rows, for benchmarks that have no tokenizer or data."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ds_toolkit.data.examples import IGNORED
from ds_toolkit.tasks.registry import task_class
from ds_toolkit.utils.text import json_line

# The length of a row's prompt or source, and the length of its answer or target.
Lengths = tuple[int, int]


def uneven_lengths(count: int, limits: Lengths) -> list[Lengths]:
    """Draw `count` random pairs of a prompt length and an answer length, each at most its value in `limits`.

    The lengths are log-normal, as in real data. The median is a third of the limit, and a few lengths reach the limit.
    """
    # RandomState, because numpy promises never to change its streams.
    drawn = np.random.RandomState(0).lognormal(np.log(np.array(limits) / 3), 0.7, (count, 2))
    return [(source, target) for source, target in np.clip(drawn, 1, limits).astype(int).tolist()]


def write_rows(
    path: Path, lengths: Sequence[Lengths], vocabulary: int, is_encoder_decoder: bool, task: str | None = None
) -> str:
    """Write random tokenised rows to a JSON Lines file in the format of `task`, and return the file's path.

    Tokens follow a Zipf distribution, so that the model has something to learn. The loss then falls during training,
    and a wrong weight update changes the loss.
    """
    generator = np.random.RandomState(0)
    is_paired = task is not None and task_class(task).sequences_per_row > 1

    def tokens(count: int) -> list[int]:
        # Use the middle half of the vocabulary, because special tokens are at either end.
        return (vocabulary // 4 + generator.zipf(1.3, count) % (vocabulary // 2)).tolist()  # type: ignore[no-any-return]

    with path.open("w") as file:
        for number, pair in enumerate(lengths):
            source, target = map(tokens, pair)
            row: dict[str, object] = {"input_ids": source, "labels": target}
            if is_paired:
                # The rejected answer starts with a token that the chosen answer never has, so the two always differ.
                rejected = [vocabulary // 4 - 1, *tokens(lengths[number - 1][1] - 1)]
                row = {"prompt_ids": source, "chosen_ids": target, "rejected_ids": rejected}
            elif not is_encoder_decoder:
                row = {"input_ids": source + target, "labels": [IGNORED] * len(source) + target}
            file.write(json_line(row | ({"label": number % 2} if task == "kto" else {})))
    return str(path)
