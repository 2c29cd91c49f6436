"""Tokenises a source once, on all cores, into a cached Arrow file.

Records are streamed in chunks, so memory use does not grow with the size of the source.
"""

import json
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import datasets
import pyarrow
from filelock import FileLock

from ds_toolkit.data import images
from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Record, Source
from ds_toolkit.distributed.signals import on_parent_exit
from ds_toolkit.errors import ToolkitError, UserError, explaining_os_errors
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import checksum, write_json
from ds_toolkit.utils.notices import notify

T = TypeVar("T")
# Tokenises one record. It returns one row, or several if the record is split.
Encode = Callable[[Fields], Sequence[Any]]
Chunk = list[tuple[int, Record]]
_TOKENS = pyarrow.list_(pyarrow.int32())
_SCHEMA = pyarrow.schema(
    dict.fromkeys(("input_ids", "labels", "segments", "branches", "prompt_end"), _TOKENS)
    | dict.fromkeys(("source_size", "target_size", "items", "learnt", "prompt_size", "tokens_cut"), pyarrow.int32())
    | dict.fromkeys(("reference", "remark", "system", "lost", "unknown"), pyarrow.string())
    | {"score": pyarrow.float64()}
    | {"checksum": pyarrow.int64(), "record": pyarrow.large_string(), "images": images.COLUMN}
    # The origin of the row: its line or row number for messages, its record's index in the source, and that record's
    # checksum.
    | {"place": pyarrow.string(), "number": pyarrow.int64(), "raw": pyarrow.int64()}
)
# The values of the columns that an encoder may leave out.
_DEFAULTS: Fields = {"segments": [], "branches": [], "images": [], "tokens_cut": 0, "checksum": 0}
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 2**20
_PROBLEMS_REPORTED = 3
# Set in each forked worker. A worker inherits this function through the fork, so it need not be picklable.
_work: Callable[[Chunk], Any]


@dataclass
class Skipped:
    """The number of bad rows that --skip_bad_rows left out, and what is wrong with the first few."""

    count: int = 0
    # The problems of the first few bad rows, each with its line or row number.
    problems: list[str] = field(default_factory=list)


def read_or_build(path: Path, read: Callable[[], T | None], build: Callable[[], T], failure: str) -> T:
    """Return a value from the cache file `path` by calling `read`. If `read` returns None, return `build()` instead.

    `build` must write the cache file. A file lock lets only one rank build, while the other ranks wait and then read.
    If an OSError occurs, raise a `UserError` whose message begins with the text `failure`.
    """
    with explaining_os_errors(failure, "Make room, or set HF_DATASETS_CACHE."):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Read before taking the lock, so that ranks do not queue for a cache file that is already valid.
        if cached := read():
            return cached
        with FileLock(path.with_suffix(".lock")):
            return read() or build()


def encoded(
    source: Source, digest: str, encode: Encode, key: str, limit: int | None, workers: int
) -> tuple[datasets.Dataset, Skipped]:
    """Tokenise a data source, or load its tokens from the cache. Return the Arrow table and a summary of skipped rows.

    `key` is the name of the cache file. One rank writes that file while the other ranks wait. The file gets its final
    name only once it is complete.

    `digest` is a checksum of the source, taken before this call. If the checksum is different after tokenising, the
    source has changed meanwhile, and `UserError` is raised.
    """
    path = cache_folder("rows") / f"{key}.arrow"
    partial, metadata_path = path.with_suffix(".partial"), path.with_suffix(".json")

    def build() -> Skipped:
        if path.exists():
            notify(
                f"The cached tokens of {source.name} are damaged, or an image has changed, so it is tokenised again."
            )
        try:
            skipped, left_out = _write(partial, source, encode, limit, workers)
            if source.digest() != digest:
                raise UserError(f"{source.name} changed while it was read. Start again once it is complete.")
            write_json(
                metadata_path, {"skipped": asdict(skipped), "images_left_out": left_out, "checksum": checksum(partial)}
            )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return skipped

    skipped = read_or_build(
        path, lambda: _skipped_if_valid(path, metadata_path), build, f"Cannot write the tokenised rows to {path.parent}"
    )
    return datasets.Dataset.from_file(str(path)), skipped


def _skipped_if_valid(path: Path, metadata_path: Path) -> Skipped | None:
    """Validate a cached table of tokens, and return the summary of the bad rows that were left out of it.

    Return None if the table is missing, damaged or out of date.
    """
    try:
        metadata = json.loads(metadata_path.read_bytes())
        is_current = checksum(path) == metadata["checksum"] and images.are_unchanged(path, metadata["images_left_out"])
        return Skipped(**metadata["skipped"]) if is_current else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _write(
    path: Path, source: Source, encode: Encode, limit: int | None, workers: int
) -> tuple[Skipped, dict[str, str]]:
    """Tokenise a data source into the Arrow file `path`.

    Return two values:

    - a summary of the bad rows that were skipped;
    - the images that were opened but are not in the Arrow file, because their row was bad or truncated. This is a dict
      from each image's path to its file size and modification times.
    """

    def work(chunk: Chunk) -> tuple[Any, list[Record], dict[str, str]]:
        rows, bad = [], []
        with images.recording_stamps() as stamps:
            for number, record in chunk:
                try:
                    if record.problem:
                        raise BadRowError(record.problem)
                    raw = signed_checksum(json.dumps(record.fields, default=repr).encode())
                    origin = {"place": record.place, "number": number, "raw": raw}
                    rows += [_DEFAULTS | {"learnt": row["items"]} | row | origin for row in encode(record.fields)]
                except BadRowError as problem:
                    bad.append(Record(record.place, {}, str(problem)))
        kept = {image["path"] for row in rows for image in row["images"]}
        return (
            pyarrow.RecordBatch.from_pylist(rows, _SCHEMA),
            bad,
            {file: stamps[file] for file in stamps.keys() - kept},
        )

    skipped, left_out = Skipped(), dict[str, str]()
    with path.open("wb") as file:
        with pyarrow.ipc.new_stream(file, _SCHEMA) as writer:
            for batch, bad, stamps in _parallel_map(work, _chunks(islice(enumerate(source.scan()), limit)), workers):
                if bad and not source.skips_bad_rows:
                    raise source.refusal(bad[0].place, bad[0].problem)
                room = _PROBLEMS_REPORTED - len(skipped.problems)
                skipped.problems += [f"{record.place}: {record.problem}" for record in bad[:room]]
                skipped.count += len(bad)
                left_out |= stamps
                if batch.num_rows:
                    writer.write_batch(batch)
        file.flush()
        os.fsync(file.fileno())
    return skipped, left_out


def _chunks(records: Iterable[tuple[int, Record]]) -> Iterator[Chunk]:
    chunk: Chunk = []
    size = 0
    for number, record in records:
        chunk.append((number, record))
        size += sum(len(str(value)) for value in record.fields.values())
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _parallel_map(work: Callable[[Chunk], Any], chunks: Iterator[Chunk], workers: int) -> Iterator[Any]:
    """Yield `work(chunk)` for each chunk in order, with at most two chunks in flight for each worker process.

    A source of fewer than four chunks is processed in this process, because starting workers would cost more.
    """
    first = list(islice(chunks, 4))
    if workers == 1 or len(first) < 4 or multiprocessing.current_process().daemon:
        yield from map(work, chain(first, chunks))
        return
    pending = deque[Future[Any]]()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _init_worker, (work,))
    try:
        for chunk in chain(first, chunks):
            pending.append(pool.submit(_run_in_worker, chunk))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenExecutor:
        raise ToolkitError("A process that tokenises rows was killed. Lower --preprocessing_num_workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _run_in_worker(chunk: Chunk) -> Any:
    return _work(chunk)


def _init_worker(work: Callable[[Chunk], Any]) -> None:
    """Set up a tokenising process: store the function `work`, ignore Ctrl-C, and exit when the parent process exits."""
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    on_parent_exit(lambda: os._exit(1))
