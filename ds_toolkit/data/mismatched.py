"""Each row's prompt with another row's answer, from which KTO estimates its baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np
from numpy.typing import NDArray

from ds_toolkit.data.rows import Rows
from ds_toolkit.data.shuffle import drawn_order

# Odd, so that a pair of checksums and the same two the other way round give different ones.
_MIXER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class MismatchedRows(Rows):
    """Rows that are put together as they are taken. The table has only their sizes and checksums."""

    matched: Rows
    partners: NDArray[np.int64]
    max_length: int

    @classmethod
    def of(cls, rows: Rows, seed: int, max_length: int) -> "MismatchedRows":
        """Draw a circle through each source's rows, and give each row the answer of the next."""
        partners, has_items = np.arange(len(rows)), rows.column("items") > 0
        for span in rows.spans:
            members = span.start + np.flatnonzero(has_items[span])
            circle = members[drawn_order(len(members), seed, "mismatched")]
            partners[circle] = np.roll(circle, -1)
        prompts, checksums = rows.column("prompt_size"), rows.column("checksum")
        lengths = np.minimum(prompts + (rows.column("source_size") - prompts)[partners], max_length)
        columns = {"source_size": lengths, "target_size": 0 * lengths, "items": rows.column("items")}
        table = datasets.Dataset.from_dict(
            columns | {"checksum": checksums * _MIXER + checksums[partners] + max_length}
        )
        return cls(rows.source, rows.schema, rows.fingerprint, table, rows, partners, max_length)

    def take(self, indices: Sequence[int]) -> list[Any]:
        own, partners = self.matched.take(indices), self.matched.take(self.partners[list(indices)].tolist())
        taken = super().take(indices)
        for made, row, other in zip(taken, own, partners, strict=True):
            for key in ("input_ids", "labels"):
                made[key] = (row[key][: row["prompt_size"]] + other[key][other["prompt_size"] :])[: self.max_length]
        return taken
