"""Tokenised rows, in an Arrow cache that is filled once and mapped by every rank."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, compress, islice, pairwise
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import datasets
import numpy as np
import pyarrow.compute
import xxhash
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from ds_toolkit.compat.arrow import column_of
from ds_toolkit.data.cache import Skipped, encoded
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import Fields, plain_name
from ds_toolkit.data.file_schemas import runs_of_one_shape
from ds_toolkit.data.images import RowImage
from ds_toolkit.data.records import Record, Source
from ds_toolkit.data.sequences import Sequences
from ds_toolkit.errors import UserError
from ds_toolkit.utils import words
from ds_toolkit.utils.files import package_checksum
from ds_toolkit.utils.text import first_few, numbered_repeats


class Row(TypedDict):
    """One tokenised row."""

    input_ids: list[int]
    # Classes, or tokens to predict. A piece of a longer row has one more: the next piece's first token.
    labels: list[int]
    score: NotRequired[float | None]
    # For a classifier each token's type, and for embeddings each text's length, for a pair each side's learnt tokens.
    segments: NotRequired[list[int]]
    # Of a row with several sequences, their lengths. They lie end to end: first a whole chat, or a chosen answer.
    branches: NotRequired[list[int]]
    images: NotRequired[list[RowImage]]
    # Tokens that the model reads, in its first stack and (for an encoder-decoder) in its second.
    source_size: int
    target_size: int
    # Terms that the row adds to the loss.
    items: int
    # Positions at which the head predicts a token, where those are not the items.
    learnt: NotRequired[int]
    # Of the tokens and labels of a row that is held against a reference model.
    checksum: NotRequired[int]
    # Of a prompt to sample from: `Prompted.record`. Of texts to embed: what sets the row apart from a plain triplet.
    record: NotRequired[str | None]
    # Leading `input_ids` that generation starts from, and the text that it should produce.
    prompt_size: int
    reference: str | None
    # Tokens that truncation took away, and the last of those that were the prompt's, which generation still reads.
    tokens_cut: NotRequired[int]
    prompt_end: NotRequired[list[int] | None]
    # The text of a chat's system turn.
    system: NotRequired[str | None]
    # The characters of its texts that the tokens do not give back, and those that its answers learn as unknown.
    lost: NotRequired[str | None]
    unknown: NotRequired[str | None]
    # A notice about such rows, in which {rows} stands for their count and places.
    remark: NotRequired[str | None]
    # Set by the scheduler: the first tokens, which are computed with the row before it in the micro-batch.
    shared: NotRequired[int]


@dataclass(frozen=True)
class Rows:
    """A split's tokenised rows, with where they came from."""

    source: Source
    schema: RowSchema
    fingerprint: str
    table: datasets.Dataset
    skipped: Skipped = field(default_factory=Skipped, kw_only=True)
    unread_columns: tuple[str, ...] = field(default=(), kw_only=True)
    # The rows that were left out as too long, and in words which of the source's records were taken, if not all.
    too_long: int = field(default=0, kw_only=True)
    taken: str | None = field(default=None, kw_only=True)
    # Over these rows in an epoch.
    passes: float = field(default=1.0, kw_only=True)
    # Where it joins several sources, or files of several shapes, each one's rows. The table has them in this order.
    parts: tuple["Rows", ...] = field(default=(), kw_only=True)

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        parts = [each for part in parts for each in part.each_source]
        if len(parts) == 1:
            return parts[0]
        problems = [problem for part in parts for problem in part.skipped.problems]
        return Rows(
            Source.joined([part.source for part in parts]),
            next((part.schema for part in parts if part.schema.is_chat), parts[0].schema),
            Hasher.hash([part.fingerprint for part in parts]),
            datasets.concatenate_datasets([part.table for part in parts]),
            skipped=Skipped(sum(part.skipped.count for part in parts), problems),
            too_long=sum(part.too_long for part in parts),
            parts=tuple(parts),
        )

    @property
    def each_source(self) -> tuple["Rows", ...]:
        return self.parts or (self,)

    @property
    def labels(self) -> list[str]:
        """A short name for each source, for the names of its scores."""
        paths = [Path(part.source.name.partition(" (")[0]) for part in self.each_source]
        names = [re.sub(r"\W+", "_", path.name.partition(".")[0]).strip("_") or "source" for path in paths]
        return numbered_repeats(names)

    @property
    def spans(self) -> list[slice]:
        """Where each source's rows lie in the table."""
        return [slice(*ends) for ends in pairwise(accumulate(map(len, self.each_source), initial=0))]

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: Sequence[int]) -> list[Any]:
        columns = self.table[[int(index) for index in indices]]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def records(self) -> Iterator[Record]:
        """The records that the rows were made from."""
        if self.parts:
            return chain.from_iterable(part.records() for part in self.parts)
        numbers = self.column("number")
        wanted = np.zeros(numbers.max() + 1, dtype=bool)
        wanted[numbers] = True
        return compress(islice(self.source.scan(), len(wanted)), wanted)

    def place_of(self, index: int) -> str:
        """Where a row came from, for messages."""
        part = next(part for part, span in zip(self.each_source, self.spans, strict=True) if index < span.stop)
        return f"{part.source.name}, {self.table[int(index)]['place']}"

    def counted_at(self, chosen: NDArray[np.bool_], which: str = "") -> str:
        """Count the records that these rows were made from, and name the first few."""
        indices = np.flatnonzero(chosen)
        firsts = indices[np.unique(self.column("number")[indices], return_index=True)[1]]
        places = first_few(self.table[firsts[:4].tolist()]["place"], 3, "; ")
        return f"{words.counted(len(firsts), 'row')} of {self.source.name}{which} ({places})"

    def values(self, name: str) -> list[Any]:
        return list(column_of(self.table, name).to_pylist())

    def distinct(self, name: str) -> list[Any]:
        """A column's distinct values, without making a Python object of each row's."""
        return list(column_of(self.table, name).unique().to_pylist())

    def column(self, name: str) -> NDArray[np.int64]:
        return np.array(column_of(self.table, name).to_numpy(), dtype=np.int64)

    def remarks(self) -> dict[str, NDArray[np.bool_]]:
        """Each notice that encoding left, with the rows that it is about."""
        texts = column_of(self.table, "remark")
        return {
            remark: pyarrow.compute.equal(texts, remark).fill_null(False).to_numpy()
            for remark in filter(None, texts.unique().to_pylist())
        }

    def learnt(self) -> NDArray[np.int64]:
        """For each row, the positions at which the head is asked for a prediction."""
        return self.column("learnt" if "learnt" in self.table.column_names else "items")

    def learnt_by_sequence(self) -> NDArray[np.int64]:
        """Estimate each sequence's learnt positions: those of its row, shared out by length."""
        index = self.sequences
        shares = np.add(*index.sizes.T) / index.row_tokens[index.rows]
        return np.asarray((self.learnt()[index.rows] * shares).round(), np.int64)

    def sizes(self) -> NDArray[np.int64]:
        return np.stack([self.column("source_size"), self.column("target_size")], axis=1)

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences(self.table, self.sizes())

    def longest(self) -> tuple[int, int]:
        """The most tokens that a sequence has in the model's first stack, and in its second."""
        source, target = (int(stack.max()) for stack in self.sequences.sizes.T)
        return source, target

    def digest(self) -> str:
        """A checksum of what is learnt alone. Unlike `fingerprint`, it outlasts a moved file or an upgrade."""
        columns = ("input_ids", "labels")
        parts = {(column, part): xxhash.xxh3_128() for column in columns for part in ("value_lengths", "flatten")}
        extras = []
        for batch in (
            self.table.select_columns([*columns, "segments", "score", "record"]).with_format("arrow").iter(1000)
        ):
            if records := batch["record"].drop_null().to_pylist():
                extras.append(xxhash.xxh3_128_digest("".join(records).encode()))
            for extra in (batch["segments"].combine_chunks().flatten(), batch["score"].drop_null()):
                extras += [xxhash.xxh3_128_digest(extra.to_numpy().tobytes())] if len(extra) else []
            for (column, part), digest in parts.items():
                digest.update(getattr(batch[column].combine_chunks(), part)().to_numpy().astype("<i4", copy=False))
        extras += [self.sequences.images.checksums.tobytes()] if len(self.sequences.images) else []
        if any(part.passes != 1 for part in self.each_source):
            extras.append(repr([(len(part), part.passes) for part in self.each_source]).encode())
        return xxhash.xxh3_128_hexdigest(b"".join([*(digest.digest() for digest in parts.values()), *extras]))

    def raw_digest(self) -> str:
        """A checksum of the records that the rows were made from, which no change of their encoding alters."""
        if "raw" not in self.table.column_names:
            return self.fingerprint
        weights = repr([part.passes for part in self.each_source]).encode()
        return xxhash.xxh3_128_hexdigest(self.column("raw").astype("<i8").tobytes() + weights)

    def select(self, indices: NDArray[np.int64]) -> "Rows":
        """The rows with these indices, in this order within each source."""
        if not self.parts:
            return replace(self, table=self.table.select(indices, keep_in_memory=True))
        shares = [indices[(span.start <= indices) & (indices < span.stop)] - span.start for span in self.spans]
        return Rows.joined([part.select(own) for part, own in zip(self.parts, shares, strict=True) if len(own)])


def _rows_of(schema: RowSchema, encode: Callable[[Example], Sequence[Row]], fields: Fields) -> Sequence[Row]:
    return encode(schema.example(fields))


def load_rows(
    source: Source,
    recognise: Callable[[Fields, str], RowSchema],
    encode: Callable[[Example], Sequence[Row]],
    encoder_identity: Callable[[], object],
    *,
    limit: int | None = None,
    workers: int = 1,
) -> Rows:
    """Tokenise the first `limit` records of a source, each file by its own schema."""
    parts, runs = [], runs_of_one_shape(source, recognise)
    # Only now, since recognising a chat may give the tokenizer a template.
    identity = encoder_identity()
    for run, schema, columns in runs:
        if limit is None or limit > 0:
            digest = run.digest()
            fingerprint = Hasher.hash((digest, schema.description, limit, run.skips_bad_rows, identity))
            key = Hasher.hash(
                (
                    fingerprint,
                    run.name * bool(run.parts),
                    schema.folder,
                    run.encodings(),
                    package_checksum(),
                )
            )
            table, skipped = encoded(run, digest, partial(_rows_of, schema, encode), key, limit, workers)
            if not len(table):
                raise UserError(f"Every row of {run.name} is bad. The first, {skipped.problems[0]}.")
            unread = tuple(str(name) for name in columns if plain_name(str(name)) not in schema.columns)
            parts.append(Rows(run, schema, fingerprint, table, skipped=skipped, unread_columns=unread))
            limit = limit and limit - len(np.unique(parts[-1].column("number"))) - skipped.count
    return Rows.joined(parts)
