"""Tokenised rows, in an Arrow cache that is filled once and mapped by every rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import datasets
import numpy as np
import xxhash
from datasets.exceptions import DatasetGenerationError
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from ds_toolkit.data.fields import BadRowError, Fields, by_plain_name
from ds_toolkit.data.readers import Record, Source
from ds_toolkit.data.shapes import Example, Shape
from ds_toolkit.errors import UserError


class Row(TypedDict):
    input_ids: list[int]
    # Tokens to predict, or classes.
    labels: list[int]
    score: NotRequired[float | None]
    # For a classifier each token's type, and for embeddings each text's length.
    segments: NotRequired[list[int]]
    # Tokens that the model reads, in its first stack and (for an encoder-decoder) in its second.
    source_size: int
    target_size: int
    # Terms that the row adds to the loss.
    items: int
    # Leading `input_ids` that generation starts from, and the text that it should produce.
    prompt_size: int
    reference: str | None
    is_cut: bool


_TOKENS = datasets.List(datasets.Value("int32"))
_FEATURES = datasets.Features(
    input_ids=_TOKENS,
    labels=_TOKENS,
    score=datasets.Value("float64"),
    segments=_TOKENS,
    **dict.fromkeys(("source_size", "target_size", "items", "prompt_size"), datasets.Value("int32")),
    reference=datasets.Value("string"),
    is_cut=datasets.Value("bool"),
    place=datasets.Value("string"),
)


@dataclass(frozen=True)
class Rows:
    source: Source
    shape: Shape
    fingerprint: str
    table: datasets.Dataset

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: Sequence[int]) -> list[Any]:
        columns = self.table[[int(index) for index in indices]]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def records(self) -> Iterator[Record]:
        """What the rows were made from."""
        return islice(self.source.read(), len(self))

    def values(self, name: str) -> list[Any]:
        return list(self.table.select_columns(name)[:][name])

    def column(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self.table.select_columns(name).with_format("numpy")[:][name], dtype=np.int64)

    def sizes(self) -> NDArray[np.int64]:
        return np.stack([self.column("source_size"), self.column("target_size")], axis=1)

    def digest(self) -> str:
        """Of the tokens alone, so that it outlasts a moved file or an upgrade, which `fingerprint` need not."""
        columns = ("input_ids", "labels")
        parts = {(column, part): xxhash.xxh3_128() for column in columns for part in ("value_lengths", "flatten")}
        extras = []
        for batch in self.table.select_columns([*columns, "segments", "score"]).with_format("arrow").iter(10_000):
            for extra in (batch["segments"].combine_chunks().flatten(), batch["score"].drop_null()):
                extras += [xxhash.xxh3_128_digest(extra.to_numpy().tobytes())] if len(extra) else []
            for (column, part), digest in parts.items():
                digest.update(getattr(batch[column].combine_chunks(), part)().to_numpy().astype("<i4"))
        return xxhash.xxh3_128_hexdigest(b"".join([*(digest.digest() for digest in parts.values()), *extras]))

    def select(self, indices: NDArray[np.int64]) -> "Rows":
        return replace(self, table=self.table.select(indices, keep_in_memory=True))


def first_record(source: Source) -> Record:
    first = next(source.read(), None)
    if first is None:
        raise UserError(f"{source.name} has no rows. Add some, or name another file.")
    try:
        by_plain_name(first.fields)
    except BadRowError as problem:
        raise UserError(f"{source.name}, {first.place}: {problem}.") from None
    return first


def load_rows(
    source: Source,
    recognise: Callable[[Fields], Shape],
    encode: Callable[[Example], Row],
    encoder_identity: object,
    *,
    limit: int | None = None,
) -> Rows:
    """`datasets` locks its cache, so of several ranks one tokenises while the rest wait."""
    first = first_record(source)
    try:
        shape = recognise(first.fields)
    except BadRowError as problem:
        raise UserError(f"{source.name}, {first.place}: {problem}.") from None

    def encoded() -> Iterator[dict[str, object]]:
        for record in islice(source.read(), limit):
            try:
                yield {"score": None, "segments": [], **encode(shape.example(record.fields)), "place": record.place}
            except BadRowError as problem:
                raise UserError(f"{source.name}, {record.place}: {problem}.") from None

    fingerprint = Hasher.hash((source.digest(), shape.description, limit, encoder_identity))
    try:
        table = datasets.Dataset.from_generator(encoded, _FEATURES, fingerprint=Hasher.hash((fingerprint, _code())))
    except DatasetGenerationError as error:
        raise error.__cause__ if isinstance(error.__cause__, UserError) else error from None
    return Rows(source, shape, fingerprint, table)


def _code() -> list[bytes]:
    """The code that makes rows, so that an upgrade never trains on an older version's tokens."""
    package = Path(__file__).parents[1]
    return [path.read_bytes() for folder in ("data", "tasks") for path in sorted((package / folder).glob("*.py"))]
