"""Check paths, read text files in any encoding or compression, and write files atomically."""

import bz2
import glob
import gzip
import hashlib
import io
import json
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import IO, Any, TextIO, cast

import chardet
import xxhash

from ds_toolkit.errors import UserError, explaining_os_errors, first_line
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.urls import Location, download, is_url, refuse_credentials

COMPRESSIONS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
FENCE = r" *```\w* *\n"
# DOS and IBM code pages are left out, because with them chardet misreads more short files in Western languages.
_ERAS = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC
# Encoding detection reads at most this many blocks, so that an endless file soon reaches the limit on row length.
_BLOCK_SIZE, _MAX_BLOCKS = 2**20, 256
_LONG_ASCII = re.compile(rb"(?<![\x01-\x7f])([\x01-\x7f]{32})([\x01-\x7f]{32,})")
# Matches a byte that could not be decoded, in the form that `surrogateescape` gives it.
_UNDECODED = re.compile("[\udc80-\udcff]")


def require_file(path: str, flag: str) -> None:
    """Raise a `UserError` unless `path` is a regular file. The message names `flag`, the flag that gave the path."""
    # Use `os.path`, because for a name that is too long it returns False where `Path` would raise.
    if os.path.isdir(path or "."):
        raise UserError(f"{flag}: {path} is a folder. Name one file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"{flag}: {path} is a pipe or a device. Save it as a file.")
    if not os.path.isfile(path):
        raise UserError(f"{flag}: there is no file {path}. Check the path; relative ones start at {Path.cwd()}.")


def expanded(name: str | os.PathLike[str]) -> Path:
    """Expand a leading ~ in a path to the home folder.

    As in a shell, ~name stays unchanged if there is no such user. `Path.expanduser` would raise an error instead.
    A URL is refused, because it would become a local folder called "s3:".
    """
    if is_url(name):
        refuse_credentials(name, "A path")
        raise UserError(
            f"{name} is a URL, which works only for data files, the input of `export`, and the --output_dir and "
            "--resume_from_checkpoint of `train`. Give a local path here."
        )
    return Path(os.path.expanduser(name))


def local_copy(name: str) -> Path:
    """Return the path of a data file or folder. If `name` is a URL, the path is that of a downloaded copy.

    The path need not exist, because `name` may be a pattern.
    """
    return existing_paths(name, "")[0] if is_url(name) and not glob.has_magic(name) else Path(os.path.expanduser(name))


def existing_paths(name: str, flag: str) -> list[Path]:
    """Return the existing paths that `name` matches, and raise a `UserError` if there are none.

    `name` may be a file, a folder or a glob pattern. It may also be a file name without its suffix: "train" matches
    train.source and train.target. What a URL names is downloaded.
    """
    if is_url(name):
        # Imported here, because it imports `datasets`.
        from ds_toolkit.utils.cache_folder import cache_folder

        refuse_credentials(name, flag)
        return download(name, cache_folder("downloads"))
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


def checksum(path: Location) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(cast(io.BufferedReader, file), xxhash.xxh3_128).hexdigest()


@cache
def package_checksum() -> str:
    """Return a checksum of the toolkit's source code.

    Cache keys include it, so that new code never uses an old cache.
    """
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in paths))


@contextmanager
def _open_bytes(path: str | Path) -> Iterator[IO[bytes]]:
    opener: Any = COMPRESSIONS.get(Path(path).suffix.lower(), open)
    with explaining_unreadable(path), opener(path, "rb") as file:
        try:
            yield file
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            # gzip and bz2 report damaged data as an OSError without an errno.
            if isinstance(error, OSError) and (error.errno or opener is open):
                raise
            raise UserError(f"Cannot unpack {path}: {first_line(error)}. Copy or compress it again.") from None


def encoding_of(path: str | Path, remedy: str = "save it as UTF-8") -> str:
    """Detect a file's encoding with chardet. `remedy` tells the user what to do if the detected encoding is wrong."""
    found = chardet.detect(_sample(path), encoding_era=_ERAS, prefer_superset=True, compat_names=False)["encoding"]
    # chardet finds no encoding for binary data. Reading that as UTF-8 then fails with the usual message.
    encoding = found or "utf-8"
    if not encoding.startswith("utf"):
        _refuse_damaged_utf8(path)
        notify(f"{path} is not UTF-8, and is read as {encoding}. If it is in another encoding, {remedy}.")
    return encoding


def _sample(path: str | Path) -> bytes:
    """Return a sample of the file's bytes, from which chardet detects the encoding.

    Long runs of plain ASCII are shortened, so that the non-ASCII bytes fall within the limited length that chardet
    reads.
    """

    def shortened(run: re.Match[bytes]) -> bytes:
        # Remove an even number of bytes, so that UTF-16 characters stay aligned.
        return run[1] + run[2][-32 - len(run[2]) % 2 :]

    sample = b""
    with _open_bytes(path) as file:
        for block in islice(iter(partial(file.read, _BLOCK_SIZE), b""), _MAX_BLOCKS):
            # English text in UTF-16 passes `isascii`, but every other byte of it is zero.
            if sample or not block.isascii() or 0 in block[:2]:
                sample = _LONG_ASCII.sub(shortened, sample + block)
            if len(sample) > chardet.DEFAULT_MAX_BYTES:
                break
    return sample


def _refuse_damaged_utf8(path: str | Path) -> None:
    """Raise a `UserError` if a file is mostly UTF-8 but has some invalid bytes.

    Otherwise one stray byte would make chardet choose another encoding, which would garble the rest of the file.

    A file counts as mostly UTF-8 if over a quarter of its non-ASCII words are valid UTF-8. A file in another encoding
    stays below that share, because few of its words are valid UTF-8 by chance.
    """
    words, undecoded = 0, 0
    for block in islice(_escaped_blocks(path, "utf-8"), _MAX_BLOCKS):
        found = re.findall(r"[^\x00-\x7f]+", block)
        words += len(found)
        undecoded += sum(1 for word in found if _UNDECODED.search(word))
    if 0 < undecoded < 0.75 * words:
        raise UserError(
            f"{_first_undecoded(path, 'utf-8')}: not UTF-8 text, unlike other parts of the file. Correct it, or save "
            "each part as UTF-8 before joining them."
        )


def _escaped_blocks(path: str | Path, encoding: str) -> Iterator[str]:
    with _open_bytes(path) as file, io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
        yield from iter(partial(text.read, _BLOCK_SIZE), "")


def _first_undecoded(path: str | Path, encoding: str) -> str:
    """Return the location of the file's first byte that cannot be decoded, as "PATH, line N".

    Return only the path if the line cannot be found.
    """
    line = 1
    # Ignore errors, because `surrogateescape` cannot represent every invalid byte in UTF-16.
    with suppress(UnicodeError):
        for block in _escaped_blocks(path, encoding):
            if found := _UNDECODED.search(block):
                line += block.count("\n", 0, found.start())
                return f"{path}, line {line}"
            line += block.count("\n")
    return str(path)


@contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, which may be compressed. The encoding is detected unless `encoding` is given.

    All line ends are read as "\\n", even inside a CSV file's quoted cells, so that a file gives the same tokens whether
    or not it was written on Windows.
    """
    encoding = encoding or encoding_of(path)
    try:
        with _open_bytes(path) as file, io.TextIOWrapper(file, encoding) as text:
            yield text
    except UnicodeError:
        raise UserError(f"{_first_undecoded(path, encoding)}: not {encoding} text. Save the file as UTF-8.") from None
    except (KeyError, IndexError):
        raise
    except LookupError:
        raise UserError(f"There is no --encoding {encoding}. Give one such as utf-8, cp1252 or gb18030.") from None


def read_settings_text(path: str, max_bytes: int) -> str:
    """Return the text of a settings file.

    If the whole text is inside a Markdown code fence, the fence is removed. A blank line replaces the opening fence, so
    that line numbers still match the file.
    """
    with _open_bytes(path) as content:
        if len(content.read(max_bytes + 1)) > max_bytes:
            raise UserError(f"{path} has more than {max_bytes:,} bytes, too many for settings. Name the right file.")
    with open_text(path) as file:
        text = file.read()
    fenced = re.fullmatch(rf"(\s*+){FENCE}(.*\n)[^\S\n]*+```\s*+", text, re.DOTALL)
    return f"{fenced[1].rstrip(' ')}\n{fenced[2]}" if fenced else text


def write_new(path: str, text: str) -> None:
    """Write text to the file that --output_file names, and raise a `UserError` if that file exists already."""
    remedy = "Choose another --output_file."
    with explaining_os_errors(f"Cannot write {path}", remedy), expanded(path).open("xb") as file:
        file.write(text.encode())


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_atomically(path: Path, text: str) -> None:
    """Write a UTF-8 text file under a temporary name and then rename it, so that readers never see a partial file."""
    with replacing(path) as unfinished:
        unfinished.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename that file to `path` when the `with` block ends.

    Readers of `path` therefore never see a partial file.
    """
    yield (unfinished := path.with_name(f".{path.name}.partial"))
    unfinished.replace(path)
