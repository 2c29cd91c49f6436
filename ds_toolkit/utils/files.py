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
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import xxhash

from ds_toolkit.errors import UserError, explaining_os_errors, first_line

logger = logging.getLogger(__name__)

COMPRESSIONS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FENCE = r" *```\w* *\n"
# A byte that is not UTF-8, as `surrogateescape` keeps it.
_UNDECODED = "[\udc80-\udcff]"
# In chunks of 2**20 characters. A stretch this long in which no line or object ends is past the limit of any row.
_LONGEST_ROW = 128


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


def package_checksum(*folders: str) -> str:
    """A checksum of the code in these folders of the package, so that no cache outlives the code that filled it."""
    paths = (path for folder in folders for path in sorted((Path(__file__).parents[1] / folder).rglob("*.py")))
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


def encoding_of(path: str | Path, may_guess: bool = False) -> str:
    """Find a file's encoding.

    Unicode's encodings show in the bytes. Others do not, so Excel's usual one is assumed only aloud.
    """
    with _open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding != "utf-8":
        return encoding
    first_odd, odd_count, valid_count, is_western, lines = None, 0, 0, True, 1
    unbroken = 0
    with _open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        for chunk in iter(lambda: text.read(2**20), ""):
            is_plain = chunk.isascii()
            odd = [] if is_plain else re.findall(_UNDECODED, chunk)
            if odd and first_odd is None:
                at = chunk.index(odd[0])
                words = chunk[max(0, at - 20) : at].rpartition("\n")[2] + chunk[at : at + 20].partition("\n")[0]
                first_odd = (lines + chunk.count("\n", 0, at), words.encode(errors="surrogateescape"))
            odd_count += len(odd)
            valid_count += 0 if is_plain else len(chunk) - len(chunk.encode("ascii", "ignore")) - len(odd)
            # Its accents stand alone or in twos. Cyrillic and Chinese come in runs.
            is_western &= not (odd and re.search(f"{_UNDECODED}{{4}}|[\udc81\udc8d\udc8f\udc90\udc9d]", chunk))
            lines += chunk.count("\n")
            unbroken = 0 if "\n" in chunk or "}" in chunk else unbroken + 1
            if unbroken > _LONGEST_ROW:
                break
    if first_odd is None:
        return encoding
    # A few of its pairs of bytes are UTF-8 by chance. Many mean that two files were joined.
    if not may_guess or 2 * valid_count > odd_count or not is_western:
        remedy = "Save it as UTF-8" + ", or name its --encoding, such as cp1252, cp1251 or gb18030" * may_guess
        raise UserError(f"{path}, line {first_odd[0]}: not UTF-8 text. {remedy}.")
    logger.info(
        f"{path} is not UTF-8, and is read as Windows-1252. Line {first_odd[0]} then has "
        f"{first_odd[1].decode('cp1252', 'replace')!r}. If that is wrong, name its --encoding."
    )
    return "cp1252"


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
        raise UserError(f"{path} is not {encoding} text throughout. Save it as UTF-8.") from None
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
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write a file's new content to, so that readers see the old content or the new, never a part."""
    yield (partial := path.with_name(f".{path.name}.partial"))
    partial.replace(path)
