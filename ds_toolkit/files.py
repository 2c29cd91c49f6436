"""Reading text as people save it, and writing files whole."""

import codecs
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ds_toolkit.errors import UserError


def require_file(path: str, flag: str) -> None:
    if Path(path).is_dir():
        raise UserError(f"{flag}: {path} is a folder. Name one file.")
    if not Path(path).is_file():
        raise UserError(f"{flag}: there is no file {path}. Check the path; relative ones start at {Path.cwd()}.")


@contextmanager
def open_text(path: str | Path) -> Iterator[TextIO]:
    """Open UTF-8, or UTF-16 with a byte-order mark. Other encodings cannot be told apart, so they are refused.

    Line ends become "\\n", inside quoted cells too, so that a file gives the same tokens from Windows.
    """
    try:
        with open(path, "rb") as raw:
            start = raw.read(1024)
        is_utf16 = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if b"\0" in start and not is_utf16:
            raise UnicodeError
        with open(path, encoding="utf-16" if is_utf16 else "utf-8-sig") as text:
            yield text
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None


def write_new(path: str, text: str) -> None:
    """For --output_file, which never overwrites."""
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another --output_file.") from None


def write_json(path: Path, content: Any) -> None:
    write_whole(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_whole(path: Path, text: str) -> None:
    """Readers see the old content or the new, never a part."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
