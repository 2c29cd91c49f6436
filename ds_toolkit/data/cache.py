"""Encoding a source once, on all cores, into an Arrow file. What is in memory at a time does not depend on its size."""

import json
import logging
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import datasets
import pyarrow
from filelock import FileLock

from ds_toolkit.data import images
from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError, Fields
from ds_toolkit.data.records import Record, Source
from ds_toolkit.distributed.signals import after_parent
from ds_toolkit.errors import ToolkitError, UserError, explaining_os_errors
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import checksum, write_json

logger = logging.getLogger(__name__)

# A record's rows: one, unless it is split.
Encode = Callable[[Fields], Sequence[Any]]
Chunk = list[tuple[int, Record]]
_TOKENS = pyarrow.list_(pyarrow.int32())
_SCHEMA = pyarrow.schema(
    dict.fromkeys(("input_ids", "labels", "segments", "branches", "prompt_end"), _TOKENS)
    | dict.fromkeys(("source_size", "target_size", "items", "learnt", "prompt_size", "tokens_cut"), pyarrow.int32())
    | dict.fromkeys(("reference", "remark", "system", "lost", "unknown"), pyarrow.string())
    | {"score": pyarrow.float64()}
    | {"checksum": pyarrow.int64(), "record": pyarrow.large_string(), "images": images.COLUMN}
    # Where the row came from: in words, among the source's records, and as a checksum of its record.
    | {"place": pyarrow.string(), "number": pyarrow.int64(), "raw": pyarrow.int64()}
)
_CHUNK_ROWS, _CHUNK_CHARACTERS = 1000, 2**20
_NAMED_ROWS = 3
# A forked worker finds its function here, which need not be one that can be pickled.
_work: Callable[[Chunk], Any] | None = None


@dataclass
class Skipped:
    """The bad rows that were left out."""

    count: int = 0
    # The first few, each with its place.
    problems: list[str] = field(default_factory=list)


def encoded(
    source: Source, digest: str, encode: Encode, key: str, limit: int | None, workers: int
) -> tuple[datasets.Dataset, Skipped]:
    """Encode a source that had this digest when `key` was made of it, or map its cached table.

    Of several ranks, one encodes while the others wait. The file gets its name once it is whole.
    """
    path = cache_folder("rows") / f"{key}.arrow"
    partial, notes = path.with_suffix(".partial"), path.with_suffix(".json")
    failure = f"Cannot write the tokenised rows to {path.parent}"
    with explaining_os_errors(failure, "Make room, or set HF_DATASETS_CACHE."):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Ranks that find it whole need not take turns.
        if (skipped := _verified(path, notes)) is None:
            with FileLock(path.with_suffix(".lock")):
                if (skipped := _verified(path, notes)) is None:
                    if path.exists():
                        logger.info(
                            f"The cached tokens of {source.name} are damaged, or an image has changed, so it is "
                            "tokenised again."
                        )
                    try:
                        skipped, left_out = _write(partial, source, encode, limit, workers)
                        if source.digest() != digest:
                            raise UserError(f"{source.name} changed while it was read. Start again once it is whole.")
                        facts = {"skipped": asdict(skipped), "images_left_out": left_out}
                        write_json(notes, facts | {"checksum": checksum(partial)})
                        partial.replace(path)
                    finally:
                        partial.unlink(missing_ok=True)
    return datasets.Dataset.from_file(str(path)), skipped


def _verified(path: Path, notes: Path) -> Skipped | None:
    """The rows that a cached table left out, or None if the table is missing, damaged or out of date."""
    try:
        facts = json.loads(notes.read_bytes())
        is_current = checksum(path) == facts["checksum"] and images.are_unchanged(path, facts["images_left_out"])
        return Skipped(**facts["skipped"]) if is_current else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _write(
    path: Path, source: Source, encode: Encode, limit: int | None, workers: int
) -> tuple[Skipped, dict[str, str]]:
    """Write the table. Return its bad rows, and the stamps of images that it lacks: those of bad rows, or cut off."""

    def work(chunk: Chunk) -> tuple[Any, list[Record], dict[str, str]]:
        rows, bad = [], []
        with images.noting_files() as stamps:
            for number, record in chunk:
                try:
                    if record.problem:
                        raise BadRowError(record.problem)
                    raw = signed_checksum(json.dumps(record.fields, default=repr).encode())
                    origin = {"place": record.place, "number": number, "raw": raw}
                    usual = {"segments": [], "branches": [], "images": [], "tokens_cut": 0, "checksum": 0}
                    rows += [usual | {"learnt": row["items"]} | row | origin for row in encode(record.fields)]
                except BadRowError as problem:
                    bad.append(Record(record.place, {}, str(problem)))
        kept = {image["path"] for row in rows for image in row["images"]}
        return (
            pyarrow.RecordBatch.from_pylist(rows, _SCHEMA),
            bad,
            {each: stamps[each] for each in stamps.keys() - kept},
        )

    skipped, left_out = Skipped(), dict[str, str]()
    with path.open("wb") as file:
        with pyarrow.ipc.new_stream(file, _SCHEMA) as writer:
            for batch, bad, stamps in _mapped(work, _chunks(islice(enumerate(source.scan()), limit)), workers):
                if bad and not source.skips_bad_rows:
                    raise source.refusal(bad[0].place, bad[0].problem)
                room = _NAMED_ROWS - len(skipped.problems)
                skipped.problems += [f"{each.place}: {each.problem}" for each in bad[:room]]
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
    for entry in records:
        chunk.append(entry)
        size += sum(len(value) if isinstance(value, str) else len(str(value)) for value in entry[1].fields.values())
        if len(chunk) == _CHUNK_ROWS or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _mapped(work: Callable[[Chunk], Any], chunks: Iterator[Chunk], workers: int) -> Iterator[Any]:
    """Process chunks in order, with two in flight for each worker. A small source is not worth starting any."""
    global _work
    first = list(islice(chunks, 4))
    if workers == 1 or len(first) < 4 or multiprocessing.current_process().daemon:
        yield from map(work, chain(first, chunks))
        return
    _work, pending = work, deque[Future[Any]]()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow_parent)
    try:
        for chunk in chain(first, chunks):
            pending.append(pool.submit(_do, chunk))
            if len(pending) >= 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    except BrokenProcessPool:
        raise ToolkitError("A process that tokenises rows was killed. Lower --preprocessing_num_workers.") from None
    finally:
        pool.shutdown(cancel_futures=True)
        _work = None


def _do(chunk: Chunk) -> Any:
    assert _work is not None
    return _work(chunk)


def _follow_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    after_parent(lambda: os._exit(1))
