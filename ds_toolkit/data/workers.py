"""Tokenise chunks of records into Arrow batches, in worker processes and on all ranks."""

import json
import multiprocessing
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import pyarrow

from ds_toolkit.data import audio, images, media
from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Record
from ds_toolkit.distributed import signals
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError

# Tokenises one record. It returns one row, or several if the record is split.
Encode = Callable[[Fields], Sequence[Any]]
# Records, each with its index in the source.
Chunk = list[tuple[int, Record]]
_TOKENS = pyarrow.list_(pyarrow.int32())
SCHEMA = pyarrow.schema(
    dict.fromkeys(("input_ids", "labels", "segments", "branches", "prompt_end"), _TOKENS)
    | dict.fromkeys(("source_size", "target_size", "items", "learnt", "prompt_size", "tokens_cut"), pyarrow.int32())
    | dict.fromkeys(("reference", "remark", "system", "lost", "unknown"), pyarrow.string())
    | {"score": pyarrow.float64()}
    | {"checksum": pyarrow.int64(), "record": pyarrow.large_string(), "images": images.COLUMN, "clips": audio.COLUMN}
    # The origin of the row: its line or row number for messages, its record's index in the source, and that record's
    # checksum.
    | {"place": pyarrow.string(), "number": pyarrow.int64(), "raw": pyarrow.int64()}
)
# The values of the columns that an encoder may leave out.
_DEFAULTS: Fields = {"segments": [], "branches": [], "images": [], "clips": [], "tokens_cut": 0, "checksum": 0}
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 2**20
_PROBLEMS_REPORTED = 3
# Set in each forked worker. A worker inherits this function through the fork, so it need not be picklable.
_encode: Encode


class EncodedChunk(NamedTuple):
    rows: pyarrow.RecordBatch
    # The records that gave no row, each with its problem.
    bad: list[Record]
    # The stamps of the images and clips that were opened but are in no row, because their row was bad or truncated.
    files_left_out: dict[str, str]


@dataclass
class Skipped:
    """The number of bad rows that --skip_bad_rows left out, and what is wrong with the first few."""

    count: int = 0
    # The problems of the first few bad rows, each with its line or row number.
    problems: list[str] = field(default_factory=list)

    def add(self, bad: list[Record]) -> None:
        room = _PROBLEMS_REPORTED - len(self.problems)
        self.problems += [f"{record.place}: {record.problem}" for record in bad[:room]]
        self.count += len(bad)


def characters_of(record: Record) -> int:
    return sum(len(str(value)) for value in record.fields.values())


def chunks_of(records: Iterable[tuple[int, Record]], characters: int = _CHUNK_CHARACTERS) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for number, record in records:
        chunk.append((number, record))
        size += characters_of(record)
        if len(chunk) == _CHUNK_ROWS or size > characters:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _encode_chunk(encode: Encode, chunk: Chunk) -> EncodedChunk:
    rows, bad = [], []
    with media.recording_stamps() as stamps:
        for number, record in chunk:
            try:
                if record.problem:
                    raise BadRowError(record.problem)
                raw = signed_checksum(json.dumps(record.fields, default=repr).encode())
                origin = {"place": record.place, "number": number, "raw": raw}
                rows += [_DEFAULTS | {"learnt": row["items"]} | row | origin for row in encode(record.fields)]
            except BadRowError as problem:
                bad.append(Record(record.place, {}, str(problem)))
    kept = {file["path"] for row in rows for column in media.COLUMNS for file in row[column]}
    left_out = {file: stamps[file] for file in stamps.keys() - kept}
    return EncodedChunk(pyarrow.RecordBatch.from_pylist(rows, SCHEMA), bad, left_out)


class Workers:
    """Processes that tokenise chunks in the background. They are forked here, and live until `close` is called."""

    def __init__(self, encode: Encode, count: int) -> None:
        self._pool: Executor
        if multiprocessing.current_process().daemon:
            # Such a process may have no children.
            self._pool, self._work = ThreadPoolExecutor(1), partial(_encode_chunk, encode)
        else:
            self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _init_worker, (encode,))
            self._work = partial(_encode_in_worker)
        # A pool forks when it gets its first task.
        self.submit([])

    def submit(self, chunk: Chunk) -> Future[EncodedChunk]:
        with _explaining_kills():
            return self._pool.submit(self._work, chunk)

    def result(self, submitted: Future[EncodedChunk]) -> EncodedChunk:
        with _explaining_kills():
            return submitted.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


@contextmanager
def _explaining_kills() -> Iterator[None]:
    try:
        yield
    except BrokenExecutor:
        raise ToolkitError("A process that tokenises rows was killed. Lower --preprocessing_num_workers.") from None


def _encode_in_worker(chunk: Chunk) -> EncodedChunk:
    return _encode_chunk(_encode, chunk)


def _init_worker(encode: Encode) -> None:
    """Set up a tokenising process, which ignores the job's stop signals and exits when its parent does."""
    global _encode
    _encode = encode
    signals.shield_loader_worker(0)
    signals.on_parent_exit(lambda: os._exit(1))


def encode_alone(encode: Encode, chunks: Iterator[Chunk], count: int) -> Iterator[EncodedChunk]:
    """Yield the tokenised chunks in order, with at most two in flight for each of `count` worker processes.

    Fewer than four chunks are tokenised in this process, because starting workers would cost more.
    """
    first = list(islice(chunks, 4))
    if count == 1 or len(first) < 4:
        yield from map(partial(_encode_chunk, encode), chain(first, chunks))
        return
    workers, pending = Workers(encode, count), deque[Future[EncodedChunk]]()
    try:
        for chunk in chain(first, chunks):
            pending.append(workers.submit(chunk))
            if len(pending) >= 2 * count:
                yield workers.result(pending.popleft())
        yield from map(workers.result, pending)
    finally:
        workers.close()


def encode_together(encode: Encode, chunks: Iterator[Chunk], count: int, world: World) -> Iterator[EncodedChunk]:
    """Yield every tokenised chunk in order, on every rank. All ranks call this with the same chunks, and take turns."""
    own = encode_alone(encode, islice(chunks, world.rank, None, world.size), count)
    while True:
        found = world.on_every_rank(lambda: next(own, None))
        yield from filter(None, found)
        if found[-1] is None:
            return
