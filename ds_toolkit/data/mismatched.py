"""Pairs each row's prompt with another row's completion, for KTO's KL estimate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.rows import Rows
from ds_toolkit.data.shuffle import seeded_permutation

# Multiplies the first of two checksums, so that swapping the two gives a different sum. It is odd, so the product loses
# no bits.
_MIXER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class MismatchedRows(Rows):
    """Rows that each join one row's prompt to another row's completion, for KTO's KL estimate.

    The Arrow table stores only their sizes and checksums. `take` builds their tokens on demand.
    """

    matched: Rows
    partners: NDArray[np.int64]
    max_length: int

    @classmethod
    def of(cls, rows: Rows, seed: int, max_length: int) -> "MismatchedRows":
        """Return rows that keep their own prompt, but have the completion of another row from the same source.

        Each source's rows are shuffled into a cycle, and each row takes the completion of the next row in the cycle.
        """
        partners, has_items = np.arange(len(rows)), rows.column("items") > 0
        for span in rows.spans:
            members = span.start + np.flatnonzero(has_items[span])
            cycle = members[seeded_permutation(len(members), seed, "mismatched")]
            partners[cycle] = np.roll(cycle, -1)
        prompts, checksums = rows.column("prompt_size"), rows.column("checksum")
        lengths = np.minimum(prompts + (rows.column("source_size") - prompts)[partners], max_length)
        table = datasets.Dataset.from_dict(
            {
                "source_size": lengths,
                "target_size": 0 * lengths,
                "items": rows.column("items"),
                "checksum": checksums * _MIXER + checksums[partners] + max_length,
            }
        )
        return cls(rows.source, rows.schema, rows.fingerprint, table, rows, partners, max_length)

    def take(self, indices: Sequence[int]) -> list[Any]:
        originals, partners = self.matched.take(indices), self.matched.take(self.partners[list(indices)].tolist())
        taken = super().take(indices)
        for mismatched, row, partner in zip(taken, originals, partners, strict=True):
            for key in ("input_ids", "labels"):
                prompt, completion = row[key][: row["prompt_size"]], partner[key][partner["prompt_size"] :]
                mismatched[key] = (prompt + completion)[: self.max_length]
        return taken
