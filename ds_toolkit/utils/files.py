"""Reading text as people save it, and writing files whole."""

import bz2
import glob
import gzip
import hashlib
import io
import json
import logging
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO

import chardet
import xxhash

from ds_toolkit.errors import UserError, explaining_os_errors, first_line

logger = logging.getLogger(__name__)

COMPRESSIONS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FENCE = r" *```\w* *\n"
# With DOS's and IBM's code pages among the candidates, chardet misreads more short Western files.
_ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC
# An encoding is judged by at most this many blocks, so that an endless file soon meets the limit on a row's length.
_BLOCK_SIZE, _MOST_BLOCKS = 2**20, 256
_LONG_ASCII = re.compile(rb"(?<![\x01-\x7f])([\x01-\x7f]{32})([\x01-\x7f]{32,})")
# A byte that cannot be decoded, as `surrogateescape` keeps it.
_UNDECODED = re.compile("[\udc80-\udcff]")


def require_file(path: str, flag: str) -> None:
    # Unlike `Path`, `os.path` takes a name that is too long for one that is not there.
    if os.path.isdir(path or "."):
        raise UserError(f"{flag}: {path} is a folder. Name one file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{flag}: {path} is a pipe or a device. Save it as a file.")
    if not os.path.isfile(path):
        raise UserError(f"{flag}: there is no file {path}. Check the path; relative ones start at {Path.cwd()}.")


def expanded(name: str | os.PathLike[str]) -> Path:
    """A path with any ~ written out. As in a shell, and unlike in `Path`, one that names no user stays as it is."""
    return Path(os.path.expanduser(name))


def existing_paths(name: str, flag: str) -> list[Path]:
    """A file or a folder, a pattern's matches, or files that share a name, as train.source and train.target do."""
    path = expanded(name)
    if name and os.path.exists(path):
        if not (path.is_file() or path.is_dir()):
            raise UserError(
                f"{flag}: {name} is a pipe or a device, and rows are read more than once. Save it as a file."
            )
        return [path]
    if name and (found := sorted(map(Path, glob.glob(str(path), recursive=True)))):
        return found
    if path.name and (found := sorted(path.parent.glob(f"{glob.escape(path.name)}.*"))):
        return found
    raise UserError(f"{flag}: there is no file {name}. Check the path; relative ones start at {Path.cwd()}.")


def explaining_unreadable(path: str | Path) -> AbstractContextManager[None]:
    return explaining_os_errors(f"Cannot read {path}", "Check the path and its permissions.")


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@cache
def package_checksum() -> str:
    """A checksum of the package's code, so that no cache outlives the code that filled it."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


@contextmanager
def _open_bytes(path: str | Path) -> Iterator[IO[bytes]]:
    opener: Any = COMPRESSIONS.get(Path(path).suffix.lower(), open)
    with explaining_unreadable(path), opener(path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            # Damaged gzip and bzip2 data is an OSError without a number.
            if isinstance(error, OSError) and (error.errno or opener is open):
                raise
            raise UserError(f"Cannot unpack {path}: {first_line(error)}. Copy or compress it again.") from None


def encoding_of(path: str | Path, remedy: str = "save it as UTF-8") -> str:
    """A file's encoding, as chardet finds it. `remedy` is what the user can do if that is wrong."""
    found = chardet.detect(_sample(path), encoding_era=_ERAS, prefer_superset=True, compat_names=False)["encoding"]
    # It names none for bytes that are no text. Reading those as UTF-8 gives the message.
    encoding = found or "utf-8"
    if not encoding.startswith("utf"):
        _refuse_damaged_utf8(path)
        logger.info(f"{path} is not UTF-8, and is read as {encoding}. If it is in another encoding, {remedy}.")
    return encoding


def _sample(path: str | Path) -> bytes:
    """The bytes to show chardet. It judges by the first thousands, so long runs of plain ASCII are left out."""

    def shortened(run: re.Match[bytes]) -> bytes:
        # By an even number of bytes, which keeps UTF-16 whole.
        return run[1] + run[2][-32 - len(run[2]) % 2 :]

    sample = b""
    with _open_bytes(path) as file:
        for block in islice(iter(partial(file.read, _BLOCK_SIZE), b""), _MOST_BLOCKS):
            # Every other byte of English in UTF-16 is zero, and none is beyond ASCII.
            if sample or not block.isascii() or 0 in block[:2]:
                sample = _LONG_ASCII.sub(shortened, sample + block)
            if len(sample) > chardet.DEFAULT_MAX_BYTES:
                break
    return sample


def _refuse_damaged_utf8(path: str | Path) -> None:
    """One stray byte makes a file of UTF-8 look like another encoding, which would garble all the rest of it.

    In a file that really has another encoding, few words are valid UTF-8 by chance.
    """
    words, undecoded = 0, 0
    for block in islice(_escaped_blocks(path, "utf-8"), _MOST_BLOCKS):
        found = re.findall(r"[^\x00-\x7f]+", block)
        words += len(found)
        undecoded += sum(1 for _ in filter(_UNDECODED.search, found))
    if 0 < undecoded < 0.75 * words:
        raise UserError(
            f"{_first_undecoded(path, 'utf-8')}: not UTF-8 text, unlike other parts of the file. Correct it, or save "
            "each part as UTF-8 before joining them."
        )


def _escaped_blocks(path: str | Path, encoding: str) -> Iterator[str]:
    with _open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        yield from iter(partial(text.read, _BLOCK_SIZE), "")


def _first_undecoded(path: str | Path, encoding: str) -> str:
    """The file with the line of its first byte that cannot be decoded, for messages."""
    line = 1
    # What is wrong in UTF-16 cannot always be escaped.
    with suppress(UnicodeError):
        for block in _escaped_blocks(path, encoding):
            if found := _UNDECODED.search(block):
                line += block.count("\n", 0, found.start())
                return f"{path}, line {line}"
            line += block.count("\n")
    return str(path)


@contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, which may be compressed.

    Line ends become "\\n", inside quoted cells too, so that a file gives the same tokens from Windows.
    """
    encoding = encoding or encoding_of(path)
    try:
        with _open_bytes(path) as file, io.TextIOWrapper(file, encoding) as text:
            yield text
    except UnicodeError:
        raise UserError(f"{_first_undecoded(path, encoding)}: not {encoding} text. Save the file as UTF-8.") from None
    except LookupError as error:
        if isinstance(error, KeyError | IndexError):
            raise
        raise UserError(f"There is no --encoding {encoding}. Give one such as utf-8, cp1252 or gb18030.") from None


def read_settings_text(path: str, most_bytes: int) -> str:
    """Read a file without any code fence around the whole, as from a chat or a README. Line numbers are kept."""
    with _open_bytes(path) as content:
        if len(content.read(most_bytes + 1)) > most_bytes:
            raise UserError(f"{path} has more than {most_bytes:,} bytes, too many for settings. Name the right file.")
    with open_text(path) as file:
        text = file.read()
    fenced = re.fullmatch(rf"(\s*+){FENCE}(.*\n)[^\S\n]*+```\s*+", text, re.DOTALL)
    return f"{fenced[1].rstrip(' ')}\n{fenced[2]}" if fenced else text


def write_new(path: str, text: str) -> None:
    """Write a file that must not exist yet, as --output_file promises."""
    remedy = "Choose another --output_file."
    with explaining_os_errors(f"Cannot write {path}", remedy), expanded(path).open("xb") as file:
        file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file's new content to, so that readers see the old content or the new, never a part."""
    yield (unfinished := path.with_name(f".{path.name}.partial"))
    unfinished.replace(path)
