"""Compute a checksum over every byte of a model's weights. A large file's checksum is cached until the file changes."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import xxhash
from filelock import FileLock

from ds_toolkit.utils import words
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import checksum, explaining_unreadable, write_atomically
from ds_toolkit.utils.notices import notify

_SMALLEST_CACHED_BYTES, _ANNOUNCED_BYTES = 2**24, 2**32
# Filesystem timestamps are coarse, so a file newer than this could change again and keep the same timestamps.
_SETTLING_SECONDS = 2
_READERS = 8


def folder_checksum(folder: Path, patterns: Iterable[str] = ()) -> str:
    """Return a checksum of a folder's weights and of its files that match `patterns`.

    Moving or copying the folder does not change the checksum.
    """
    weights = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*_model*.bin"))
    files = [*weights, *(path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file())]
    with explaining_unreadable(folder), ThreadPoolExecutor(_READERS) as readers:
        unread = sum(path.stat().st_size for path in files if not _cached(_entry_for(path)))
        if unread > _ANNOUNCED_BYTES:
            notify(f"Reading {words.size(unread)} of {folder} for its checksum, which later runs reuse.")
        return xxhash.xxh3_128_hexdigest(" ".join(readers.map(_file_checksum, files)).encode())


def _file_checksum(path: Path) -> str:
    entry = _entry_for(path)
    if entry is None:
        return checksum(path)
    with ExitStack() as held:
        # With the lock, one rank reads the file while the others wait. Errors are ignored, because an unwritable cache
        # only means that the file is read again.
        with suppress(OSError):
            entry.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
        if not (found := _cached(entry)):
            found = checksum(path)
            with suppress(OSError):
                write_atomically(entry, found)
        return found


def _entry_for(path: Path) -> Path | None:
    """Return the path of the cache file for this file's checksum, or None if the file is too small or too new to cache.

    The cache file's name depends on the file's size and timestamps, so a changed file gets a new name.
    """
    status = path.stat()
    if status.st_size < _SMALLEST_CACHED_BYTES or abs(time.time() - status.st_ctime) < _SETTLING_SECONDS:
        return None
    # Include ctime: a program can set mtime back, but not ctime.
    stamp = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return cache_folder("checksums") / xxhash.xxh3_128_hexdigest(repr(stamp).encode())


def _cached(entry: Path | None) -> str | None:
    with suppress(OSError, ValueError):
        if entry and len(found := entry.read_text()) == 32:
            return found
    return None
