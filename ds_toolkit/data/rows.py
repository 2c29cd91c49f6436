"""Defines tokenised rows, and loads them through an Arrow cache that is written once and mapped by every rank."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate, chain, compress, islice, pairwise, repeat
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import datasets
import numpy as np
import pyarrow.compute
import xxhash
from datasets.fingerprint import Hasher
from numpy.typing import NDArray

from ds_toolkit.compat.arrow import column_of
from ds_toolkit.data.audio import Clip
from ds_toolkit.data.cache import encoded
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import Fields, plain_name
from ds_toolkit.data.images import RowImage
from ds_toolkit.data.records import Record, Source
from ds_toolkit.data.sequences import Sequences
from ds_toolkit.data.survey import group_by_schema
from ds_toolkit.data.workers import Skipped
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.utils import words
from ds_toolkit.utils.files import package_checksum
from ds_toolkit.utils.text import first_few, numbered_repeats


class Row(TypedDict):
    """One tokenised row."""

    input_ids: list[int]
    # Class indices, or the tokens to predict. If a long text was split into several rows, a row has one extra label:
    # the next row's first token.
    labels: list[int]
    score: NotRequired[float | None]
    # For a classifier, the token type ids. For an embedding model, the length of each text. For a preference pair, the
    # number of supervised tokens in each answer.
    segments: NotRequired[list[int]]
    # If the row has several sequences, their lengths. The sequences are concatenated in `input_ids`, beginning with the
    # whole chat or the chosen answer.
    branches: NotRequired[list[int]]
    images: NotRequired[list[RowImage]]
    clips: NotRequired[list[Clip]]
    # The number of input tokens of the model (or of its encoder), and the number of decoder tokens of an
    # encoder-decoder.
    source_size: int
    target_size: int
    # The number of terms that the row adds to the loss.
    items: int
    # The number of positions at which the output head predicts a token, if that differs from `items`.
    learnt: NotRequired[int]
    # A checksum of the tokens and labels, by which the reference model's values for this row are looked up.
    checksum: NotRequired[int]
    # For a prompt to sample from, `Prompted.record`. For an embedding model, JSON with any details in which the row
    # differs from a plain triplet of anchor, positive and negative. Any other task may keep its own JSON here.
    record: NotRequired[str | None]
    # The number of leading `input_ids` that form the prompt for generation, and the text that the model should
    # generate.
    prompt_size: int
    reference: str | None
    # The number of tokens that truncation removed, and the end of the prompt if it was removed, because generation
    # still needs it.
    tokens_cut: NotRequired[int]
    prompt_end: NotRequired[list[int] | None]
    # The text of a chat's system turn.
    system: NotRequired[str | None]
    # The row's characters that do not survive tokenising and decoding, and the characters of its answers that become
    # the unknown token.
    lost: NotRequired[str | None]
    unknown: NotRequired[str | None]
    # A notice for the user about this row. Rows with the same notice are reported together, with their count and places
    # filled in for {rows}.
    remark: NotRequired[str | None]
    # Set by the scheduler: the number of leading tokens that are shared with the previous row in the micro-batch, and
    # computed only once.
    shared: NotRequired[int]
    # Set by a collator on the dummy row of a rank that has no rows.
    is_idle: NotRequired[bool]


@dataclass(frozen=True)
class Rows:
    """The tokenised rows of one split as an Arrow table, with the data source and the columns that they came from."""

    source: Source
    schema: RowSchema
    fingerprint: str
    table: datasets.Dataset
    skipped: Skipped = field(default_factory=Skipped, kw_only=True)
    unread_columns: tuple[str, ...] = field(default=(), kw_only=True)
    # The number of rows that were left out as too long. If only some of the source's records were used, `taken` says
    # which, in words.
    too_long: int = field(default=0, kw_only=True)
    taken: str | None = field(default=None, kw_only=True)
    # How many passes one epoch makes over these rows.
    passes: float = field(default=1.0, kw_only=True)
    # If these rows join several sources, or files with different schemas, the rows of each part, in table order.
    parts: tuple["Rows", ...] = field(default=(), kw_only=True)

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        parts = [rows for part in parts for rows in part.each_source]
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
        """A short, unique name for each data source of these rows. The names of per-source metrics include it."""
        paths = [Path(part.source.name.partition(" (")[0]) for part in self.each_source]
        names = [re.sub(r"\W+", "_", path.name.partition(".")[0]).strip("_") or "source" for path in paths]
        return numbered_repeats(names)

    @property
    def spans(self) -> list[slice]:
        """The slice of the table that holds each source's rows."""
        return [slice(*ends) for ends in pairwise(accumulate(map(len, self.each_source), initial=0))]

    def __len__(self) -> int:
        return len(self.table)

    def take(self, indices: Sequence[int]) -> list[Any]:
        columns = self.table[[int(index) for index in indices]]
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def records(self) -> Iterator[Record]:
        """Yield the raw rows of the data source from which these tokenised rows were made."""
        if self.parts:
            return chain.from_iterable(part.records() for part in self.parts)
        is_used = np.bincount(self.column("number")) > 0
        return compress(islice(self.source.scan(), len(is_used)), is_used)

    def raw_examples(self) -> Iterator[tuple[Fields, Example]]:
        """Yield each row's raw columns, and the example that they give. The pieces of a document yield the same."""
        for part in self.each_source:
            repeats = np.unique(part.column("number"), return_counts=True)[1]
            for record, count in zip(part.records(), repeats, strict=True):
                yield from repeat((record.fields, part.schema.example(record.fields)), count)

    def place_of(self, index: int) -> str:
        """Return where a row came from, for messages: the name of its data source, and its line or row number."""
        part = next(part for part, span in zip(self.each_source, self.spans, strict=True) if index < span.stop)
        return f"{part.source.name}, {self.table[int(index)]['place']}"

    def counted_at(self, chosen: NDArray[np.bool_], qualifier: str = "") -> str:
        """Describe the rows in the mask `chosen` for a message, as in "5 rows of train.csv (line 2; line 7; ...)".

        A long document that was split into several rows counts once. The text `qualifier`, such as " with nothing left
        to learn", is inserted before the parentheses.
        """
        indices = np.flatnonzero(chosen)
        firsts = indices[np.unique(self.column("number")[indices], return_index=True)[1]]
        places = first_few(self.table[firsts[:4].tolist()]["place"], 3, "; ")
        return f"{words.counted(len(firsts), 'row')} of {self.source.name}{qualifier} ({places})"

    def values(self, name: str) -> list[Any]:
        return list(column_of(self.table, name).to_pylist())

    def distinct(self, name: str) -> list[Any]:
        """Return a column's distinct values, without creating a Python object for every row."""
        return list(column_of(self.table, name).unique().to_pylist())

    def column(self, name: str) -> NDArray[np.int64]:
        return np.array(column_of(self.table, name).to_numpy(), dtype=np.int64)

    def remarks(self) -> dict[str, NDArray[np.bool_]]:
        """Map each notice that tokenising produced to a mask of the rows that have it."""
        texts = column_of(self.table, "remark")
        return {
            remark: pyarrow.compute.equal(texts, remark).fill_null(False).to_numpy()
            for remark in filter(None, texts.unique().to_pylist())
        }

    def learnt(self) -> NDArray[np.int64]:
        """Return the number of target tokens in each row: the positions at which the output head computes logits."""
        return self.column("learnt" if "learnt" in self.table.column_names else "items")

    def learnt_by_sequence(self) -> NDArray[np.int64]:
        """Estimate the number of target tokens in each token sequence.

        Only each row's total is stored, and a row such as a preference pair has several sequences. So the row's total
        is divided among its sequences in proportion to their lengths.
        """
        sequences = self.sequences
        shares = np.add(*sequences.sizes.T) / sequences.row_tokens[sequences.rows]
        return np.asarray((self.learnt()[sequences.rows] * shares).round(), np.int64)

    def sizes(self) -> NDArray[np.int64]:
        """Return each row's number of input tokens and number of decoder tokens, as an array of the shape (rows, 2).

        The decoder tokens (`Row.target_size`) are the target sequence of an encoder-decoder model.
        """
        return np.stack([self.column("source_size"), self.column("target_size")], axis=1)

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences(self.table, self.sizes())

    def longest(self) -> tuple[int, int]:
        """Return the most input tokens (`source_size`) and the most decoder tokens (`target_size`) of any sequence."""
        sizes = self.sequences.sizes
        return int(sizes[:, 0].max()), int(sizes[:, 1].max())

    def digest(self) -> str:
        """Return a checksum of the training content only: tokens, labels, scores, media and source weights.

        Unlike `fingerprint`, it stays the same when a file is moved or the toolkit is upgraded.
        """
        columns = ("input_ids", "labels")
        parts = {(column, part): xxhash.xxh3_128() for column in columns for part in ("value_lengths", "flatten")}
        extras = []
        for batch in (
            self.table.select_columns([*columns, "segments", "score", "record"]).with_format("arrow").iter(1000)
        ):
            if records := batch["record"].drop_null().to_pylist():
                extras.append(xxhash.xxh3_128_digest("".join(records).encode()))
            for extra in (batch["segments"].combine_chunks().flatten(), batch["score"].drop_null()):
                if len(extra):
                    extras.append(xxhash.xxh3_128_digest(extra.to_numpy().tobytes()))
            for (column, part), digest in parts.items():
                digest.update(getattr(batch[column].combine_chunks(), part)().to_numpy().astype("<i4", copy=False))
        # For rows without images or clips, these add no bytes to the digest.
        extras.append(self.sequences.images.checksums.tobytes())
        extras.append(column_of(self.table, "clips").combine_chunks().flatten().field("checksum").to_numpy().tobytes())
        if any(part.passes != 1 for part in self.each_source):
            extras.append(repr([(len(part), part.passes) for part in self.each_source]).encode())
        return xxhash.xxh3_128_hexdigest(b"".join([*(digest.digest() for digest in parts.values()), *extras]))

    def raw_digest(self) -> str:
        """Return a checksum of these rows as the data files store them. It does not depend on the tokenizer."""
        if "raw" not in self.table.column_names:
            return self.fingerprint
        weights = repr([part.passes for part in self.each_source]).encode()
        return xxhash.xxh3_128_hexdigest(self.column("raw").astype("<i8").tobytes() + weights)

    def select(self, indices: NDArray[np.int64]) -> "Rows":
        """Return the rows with these indices.

        Rows of the same data source stay together. Within each source, the rows follow the order of `indices`.
        """
        if not self.parts:
            return replace(self, table=self.table.select(indices, keep_in_memory=True))
        by_part = [indices[(span.start <= indices) & (indices < span.stop)] - span.start for span in self.spans]
        return Rows.joined([part.select(kept) for part, kept in zip(self.parts, by_part, strict=True) if len(kept)])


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
    world: World | None = None,
) -> Rows:
    """Tokenise a data source, or only its first `limit` rows. The source's files may have different columns.

    If `world` is given, all its ranks must call this together, and they share the work.
    """
    parts, groups = [], group_by_schema(source, recognise)
    # This must follow recognising the schemas, because recognising a chat may give the tokenizer a chat template.
    identity = encoder_identity()
    for group, schema, columns in groups:
        if limit is None or limit > 0:
            digest = group.digest()
            fingerprint = Hasher.hash((digest, schema.description, limit, group.skips_bad_rows, identity))
            # The cache key of a joined source includes its name, because each cached row's `place` contains a file
            # name.
            name = group.name if group.parts else ""
            key = Hasher.hash((fingerprint, name, schema.folder, group.encodings(), package_checksum()))
            table, skipped = encoded(group, digest, partial(_rows_of, schema, encode), key, limit, workers, world)
            if not len(table):
                raise UserError(f"Every row of {group.name} is bad. The first, {skipped.problems[0]}.")
            unread = tuple(str(name) for name in columns if plain_name(str(name)) not in schema.columns)
            parts.append(Rows(group, schema, fingerprint, table, skipped=skipped, unread_columns=unread))
            limit = limit and limit - len(np.unique(parts[-1].column("number"))) - skipped.count
    return Rows.joined(parts)
