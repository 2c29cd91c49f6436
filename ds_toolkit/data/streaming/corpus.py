"""Cut a corpus into windows of records, in an order that depends only on its files and the seed.

Each epoch shuffles the files, and deals them out to a few lanes. A window takes an equal amount of text from each lane,
so it mixes several files. The lanes' places are all that a resumed run needs to find a window again.

The constants in this file decide which rows form a step. Changing one changes every streamed run.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import NamedTuple

import xxhash

from ds_toolkit.data.records import Reading, Record, Source
from ds_toolkit.data.shuffle import seeded_permutation
from ds_toolkit.data.streaming.shards import Shard
from ds_toolkit.data.workers import characters_of

WINDOW_CHARACTERS, _LANES = 2**23, 4
# Each record counts as this many more characters, which bounds the memory of a window of very short records.
_RECORD_OVERHEAD = 200


class Cursor(NamedTuple):
    """Where a window starts."""

    epoch: int = 0
    # The number of windows before it in the epoch.
    window: int = 0
    # For each lane: the number of its files that are finished, and of the records read from the next. It is empty at
    # the start of an epoch.
    lanes: tuple[tuple[int, int], ...] = ()


class RawWindow(NamedTuple):
    """The records between two cursors, each with the name of its file. `end` is in the next epoch after the last."""

    start: Cursor
    end: Cursor
    records: list[tuple[str, Record]]


@dataclass(frozen=True)
class Corpus:
    """The files that a run streams. `seed` is None to keep the files and the rows in their order."""

    name: str
    shards: list[Shard]
    reading: Reading
    seed: int | None

    def digest(self, with_sizes: bool = True) -> str:
        """Return a checksum of the files' names and sizes. It stays the same when the corpus is moved."""
        files = [(shard.file.path.name, shard.size if with_sizes else None) for shard in self.shards]
        return xxhash.xxh3_128_hexdigest(repr(files).encode())

    def shuffled(self, size: int, purpose: str, number: int) -> list[int]:
        return [*range(size)] if self.seed is None else seeded_permutation(size, self.seed, purpose, number).tolist()

    def epochs_at(self, cursor: Cursor) -> float:
        """Return the number of epochs before a cursor. The fraction is the share of the files that are finished."""
        return cursor.epoch + sum(files for files, _ in cursor.lanes) / len(self.shards)

    def windows(self, cursor: Cursor) -> Generator[RawWindow]:
        """Yield the windows from `cursor` on, through any number of epochs. Finished files are not opened."""
        while True:
            shards = [self.shards[index] for index in self.shuffled(len(self.shards), "files", cursor.epoch)]
            count, epoch = 1 if self.seed is None else min(_LANES, len(shards)), cursor.epoch
            with ExitStack() as opened:
                lanes = [
                    _Lane(opened.enter_context(closing(self._entries(shards[lane::count], *place))))
                    for lane, place in enumerate(cursor.lanes or [(0, 0)] * count)
                ]
                while cursor.epoch == epoch:
                    share = WINDOW_CHARACTERS // max(1, sum(not lane.is_finished for lane in lanes))
                    records = [record for lane in lanes for record in lane.take(share)]
                    end = Cursor(epoch, cursor.window + 1, tuple(lane.next.place for lane in lanes))
                    end = Cursor(epoch + 1) if all(lane.is_finished for lane in lanes) else end
                    yield RawWindow(cursor, end, records)
                    cursor = end

    def _entries(self, shards: list[Shard], files_done: int, records_done: int) -> Generator["_Entry"]:
        for index in range(files_done, len(shards)):
            name, records = shards[index].name, enumerate(shards[index].records(self.reading))
            for number, record in islice(records, records_done if index == files_done else 0, None):
                yield _Entry((index, number), name, record)
        yield _Entry((len(shards), 0), "", None)

    def source_of(self, window: RawWindow) -> Source:
        """Return a window's records as a data source, with one part for each file."""
        parts = []
        for name, entries in groupby(window.records, lambda entry: entry[0]):
            records = [record for _, record in entries]
            parts.append(Source(name, partial(iter, records), partial(_digest, records), self.reading.skips_bad_rows))
        return Source.joined(parts, self.name) if parts else Source(self.name, partial(iter, ()), str)


def _digest(records: list[Record]) -> str:
    digest = xxhash.xxh3_128()
    for record in records:
        digest.update(repr(record).encode(errors="backslashreplace"))
    return digest.hexdigest()


class _Entry(NamedTuple):
    place: tuple[int, int]
    file_name: str
    # None after a lane's last record.
    record: Record | None


class _Lane:
    """Reads some of the files one after another. It looks one record ahead, so that it knows when it is finished."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries, self.next = entries, next(entries)

    @property
    def is_finished(self) -> bool:
        return self.next.record is None

    def take(self, characters: int) -> Iterator[tuple[str, Record]]:
        while characters > 0 and (record := self.next.record) is not None:
            yield self.next.file_name, record
            characters -= characters_of(record) + _RECORD_OVERHEAD
            self.next = next(self._entries)
