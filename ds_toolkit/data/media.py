"""Finds the image and audio files that rows refer to, and notices when such a file changes.

A tokenised row stores a file's path and its *stamp*: a string with the file's size and modification times.
"""

import base64
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal

import pyarrow
import xxhash

from ds_toolkit.data.checksums import signed_checksum
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.cache_folder import cache_folder

Kind = Literal["image", "clip"]
# The columns of a tokenised row that list files.
COLUMNS = ("images", "clips")
URL = re.compile(r"[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_recorded_stamps: ContextVar[dict[str, str] | None] = ContextVar("recorded", default=None)


def path_of(value: Any, folder: Path, kind: Kind) -> str:
    """Return the path of a file that a cell gives as a path, as bytes, as a `data:` URL or as a `datasets` dict."""
    one = "an image" if kind == "image" else "a clip"
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str) and value.startswith("data:"):
        try:
            value = base64.b64decode(value.partition(",")[2])
        except ValueError:
            raise BadRowError(f"{one}'s data: address is not in Base64. Write it again") from None
    if isinstance(value, bytes):
        return cached_file(value, kind)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or "\0" in value:
        raise BadRowError(f"{one} is {str(value)[:40]!r}. Give its path, or its bytes in Parquet")
    if URL.match(value := value.removeprefix("file://")):
        raise BadRowError(
            f"the {kind} {value[:80]} is an address, and nothing is downloaded. Save it, and give its path"
        )
    # A CSV cell may have spaces around the path, and macOS stores an accent separately from its letter.
    spellings = (value, *(unicodedata.normalize(form, value.strip()) for form in ("NFC", "NFD")))
    return str(
        next((folder / spelling for spelling in spellings if os.path.exists(folder / spelling)), folder / value.strip())
    )


def cached_file(data: bytes, kind: Kind) -> str:
    """Write a file that a dataset stores as bytes to the cache, and return its path.

    The file is needed again when its batch is built. Fetching it from the dataset then would be slow, because a
    dataset's rows are read only in order.
    """
    name = xxhash.xxh3_128_hexdigest(data)
    path = cache_folder("images" if kind == "image" else "clips") / name[:2] / name
    if not (path.exists() and path.read_bytes() == data):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Several workers may write the same file at once, so each writes to a temporary file of its own.
        (partial := path.with_suffix(f".{os.getpid()}")).write_bytes(data)
        partial.replace(path)
    return str(path)


def stamp_of(path: str) -> str:
    """Return a file's stamp, or an empty string if the file is missing."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ""
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@contextmanager
def recording_stamps() -> Iterator[dict[str, str]]:
    """Yield a dict that gets the stamp of each file for which `recorded_stamp` is called within this block."""
    token = _recorded_stamps.set(stamps := dict[str, str]())
    try:
        yield stamps
    finally:
        _recorded_stamps.reset(token)


def recorded_stamp(path: str) -> str:
    """Return the stamp of a file that is about to be validated. The token cache then depends on that file."""
    stamp = stamp_of(path)
    if (recorded := _recorded_stamps.get()) is not None:
        # A missing file may be restored under either Unicode form of its name, so record both forms.
        spellings = [] if stamp else [unicodedata.normalize(form, path) for form in ("NFC", "NFD")]
        recorded |= {spelling: stamp_of(spelling) for spelling in spellings} | {path: stamp}
    return stamp


def unchanged_bytes(path: str, checksum: int, noun: str) -> bytes:
    """Read a row's file, and raise `UserError` unless it still has this checksum. `noun` names it in the message."""
    remedy = "Restore it, and resume."
    with explaining_os_errors(f"Cannot read the {noun} {path}", remedy):
        data = Path(path).read_bytes()
    if signed_checksum(data) != checksum:
        raise UserError(f"The {noun} {path} has changed since the run began. {remedy}")
    return data


def are_unchanged(table: Path, left_out: Mapping[str, str]) -> bool:
    """Return whether the files of a cached table of rows have the stamps that they had when the table was written.

    `left_out` has the stamps of files that are not in the table, such as those of bad rows.
    """
    for batch in pyarrow.ipc.open_stream(pyarrow.memory_map(str(table))):
        for column in COLUMNS:
            paths, stamps = (batch[column].values.field(name).to_pylist() for name in ("path", "stamp"))
            if not all(stamp_of(path) == stamp for path, stamp in zip(paths, stamps, strict=True)):
                return False
    return all(stamp_of(path) == stamp for path, stamp in left_out.items())
