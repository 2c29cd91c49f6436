"""Tokenises a source once, on all ranks and cores, into a cached Arrow file.

Records are streamed in chunks, so memory use does not grow with the size of the source.
"""

import json
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TypeVar

import datasets
import pyarrow
from filelock import FileLock

from ds_toolkit.data import media
from ds_toolkit.data.records import Source
from ds_toolkit.data.workers import SCHEMA, Encode, EncodedChunk, Skipped, chunks_of, encode_alone, encode_together
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import checksum, write_json
from ds_toolkit.utils.notices import notify

T = TypeVar("T")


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
    source: Source, digest: str, encode: Encode, key: str, limit: int | None, workers: int, world: World | None
) -> tuple[datasets.Dataset, Skipped]:
    """Tokenise a data source, or load its tokens from the cache. Return the Arrow table and a summary of skipped rows.

    `key` is the name of the cache file, which gets that name only once it is complete. `workers` is the number of
    processes for one machine. If `world` is given, all its ranks must call this together, and they share the work.

    `digest` is a checksum of the source, taken before this call. If the checksum is different after tokenising, the
    source has changed meanwhile, and `UserError` is raised.
    """
    path = cache_folder("rows") / f"{key}.arrow"
    partial, metadata_path = path.with_suffix(".partial"), path.with_suffix(".json")

    def read() -> Skipped | None:
        return _skipped_if_valid(path, metadata_path)

    def build(chunks: Iterator[EncodedChunk]) -> Skipped:
        if path.exists():
            notify(
                f"The cached tokens of {source.name} are damaged, or an image or a clip has changed, so it is "
                "tokenised again."
            )
        try:
            skipped, left_out = _write(partial, chunks)
            if source.digest() != digest:
                raise UserError(f"{source.name} changed while it was read. Start again once it is complete.")
            write_json(
                metadata_path, {"skipped": asdict(skipped), "files_left_out": left_out, "checksum": checksum(partial)}
            )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        return skipped

    def tokenised(team: World | None) -> Iterator[EncodedChunk]:
        chunks = chunks_of(islice(enumerate(source.scan()), limit))
        if team:
            found = encode_together(encode, chunks, max(1, workers // team.local_size), team)
        else:
            found = encode_alone(encode, chunks, workers)
        for chunk in found:
            if chunk.bad and not source.skips_bad_rows:
                raise source.refusal(chunk.bad[0].place, chunk.bad[0].problem)
            yield chunk

    skipped = _built_together(path, read, build, tokenised(world), world) if world and world.size > 1 else None
    failure = f"Cannot write the tokenised rows to {path.parent}"
    skipped = skipped or read_or_build(path, read, lambda: build(tokenised(None)), failure)
    return datasets.Dataset.from_file(str(path)), skipped


def _built_together(
    path: Path,
    read: Callable[[], Skipped | None],
    build: Callable[[Iterator[EncodedChunk]], Skipped],
    chunks: Iterator[EncodedChunk],
    world: World,
) -> Skipped | None:
    """Run the collective iterator `chunks` on all ranks, if any rank's cache lacks the file `path`.

    For each cache folder, the rank that gets the file's lock writes the file. Return None if this rank neither found
    nor wrote it. The caller then waits for the lock, and reports any error of the disk.
    """
    cached, is_writer = None, False
    with ExitStack() as lock:
        # A lock that is taken raises `TimeoutError`, which is an `OSError`.
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not (cached := read()):
                lock.enter_context(FileLock(path.with_suffix(".lock"), timeout=0))
                is_writer = True
        names, writers = zip(*world.gather((path.name, is_writer)), strict=True)
        # The names differ if the machines have the data at different paths.
        if any(writers) and len(set(names)) == 1:
            with suppress(OSError):
                cached = build(chunks) if is_writer else cached
            deque(chunks, maxlen=0)
    return cached


def _skipped_if_valid(path: Path, metadata_path: Path) -> Skipped | None:
    """Validate a cached table of tokens, and return the summary of the bad rows that were left out of it.

    Return None if the table is missing, damaged or out of date.
    """
    try:
        metadata = json.loads(metadata_path.read_bytes())
        is_current = checksum(path) == metadata["checksum"] and media.are_unchanged(path, metadata["files_left_out"])
        return Skipped(**metadata["skipped"]) if is_current else None
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _write(path: Path, chunks: Iterator[EncodedChunk]) -> tuple[Skipped, dict[str, str]]:
    """Write tokenised chunks to the Arrow file `path`. Return their bad rows' summary and their `files_left_out`."""
    skipped, left_out = Skipped(), dict[str, str]()
    with path.open("wb") as file:
        with pyarrow.ipc.new_stream(file, SCHEMA) as writer:
            for chunk in chunks:
                skipped.add(chunk.bad)
                left_out |= chunk.files_left_out
                if chunk.rows.num_rows:
                    writer.write_batch(chunk.rows)
        file.flush()
        os.fsync(file.fileno())
    return skipped, left_out
