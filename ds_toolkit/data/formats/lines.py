"""Reads text files: line by line, as plain documents, or as a source and a target file that are aligned by line."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, zip_longest
from pathlib import Path
from typing import TextIO

from ds_toolkit.data.fields import MOST_CHARACTERS, TOO_LONG
from ds_toolkit.data.records import SKIP_BAD_ROWS, Reading, Record
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import FENCE, encoding_of, open_text

# The most whitespace that may follow a closing code fence. The limit is needed because that whitespace is buffered
# until the end of the file shows that nothing else follows the fence.
_MAX_AFTER_FENCE = 2**16


@dataclass
class TextFile:
    """A text file, with the options that say how to decode it."""

    path: Path
    reading: Reading

    @cached_property
    def encoding(self) -> str:
        return self.reading.encoding or encoding_of(self.path, remedy="name that with --encoding")

    def opened(self) -> AbstractContextManager[TextIO]:
        return open_text(self.path, self.encoding)

    def lines(self) -> Iterator[str | None]:
        """Yield the lines with their line ends. Yield None in place of a line that is too long to hold in memory."""
        with self.opened() as text:
            for number, line in enumerate(iter(partial(text.readline, MOST_CHARACTERS + 1), ""), 1):
                if len(line) <= MOST_CHARACTERS:
                    # A file that was concatenated from several files has a byte-order mark at the start of each.
                    yield line.removeprefix("\ufeff")
                    continue
                yield None
                if not self.reading.skips_bad_rows:
                    # Refuse now, because the line may end gigabytes later, and a caller that reads ahead would wait for
                    # that.
                    raise UserError(f"{self.path}, line {number}: {TOO_LONG}. {SKIP_BAD_ROWS}")
                while line and not line.endswith("\n"):
                    line = text.readline(MOST_CHARACTERS)

    def unfenced_lines(self) -> Iterator[str | None]:
        """Yield the lines, leaving out a Markdown code fence around the whole file, as pasted from a chat or a README.

        The opening fence becomes an empty line, so that line numbers stay right.
        """
        is_fenced, has_begun, held, size = False, False, list[str](), 0
        for line in self.lines():
            if not has_begun and (line is None or line.strip()):
                has_begun, is_fenced = True, bool(line and re.fullmatch(FENCE, line))
                yield "\n" if is_fenced else line
            elif is_fenced and line is not None and line.strip() == ("" if held else "```") and size < _MAX_AFTER_FENCE:
                held.append(line)
                size += len(line)
            else:
                yield from (*held, line)
                held, size = [], 0


def read_documents(file: TextFile, by_paragraph: bool) -> Iterator[Record]:
    """Yield a whole text file as one row or, if `by_paragraph` is true, one row for each run of non-blank lines."""
    numbered = enumerate(file.lines(), 1)
    for is_gap, run in groupby(numbered, lambda entry: by_paragraph and entry[1] is not None and not entry[1].strip()):
        if is_gap:
            continue
        lines, size, first = list[str](), 0, 0
        for number, line in run:
            first, size = first or number, size + (MOST_CHARACTERS + 1 if line is None else len(line))
            if size > MOST_CHARACTERS:
                yield Record(f"line {first}", {}, f"{TOO_LONG}, as --document_per does")
                break
            lines.append(line or "")
        else:
            if (text := "".join(lines)).strip():
                yield Record(f"line {first}", {"text": text.removesuffix("\n") if by_paragraph else text})


def read_lines(files: dict[str, TextFile]) -> Iterator[Record]:
    """Yield one row for each non-blank line. `files` maps each column name to a text file with one value per line."""
    for number, lines in enumerate(zip_longest(*(file.lines() for file in files.values()), fillvalue=""), 1):
        texts = {name: (line or "").removesuffix("\n") for name, line in zip(files, lines, strict=True)}
        blank = [files[name].path.name for name, text in texts.items() if not text.strip()]
        if None in lines:
            yield Record(f"line {number}", {}, TOO_LONG)
        elif not blank:
            yield Record(f"line {number}", texts)
        elif len(blank) < len(files):
            yield Record(f"line {number}", {}, f"it is empty in {blank[0]} alone. Fill it in, or remove it from both")


def require_aligned(source: TextFile, target: TextFile) -> None:
    """Refuse a source and a target file with different numbers of lines.

    Otherwise one missing line would silently pair every later source line with the wrong target line.
    """
    counts = [
        max((number for number, line in enumerate(file.lines(), 1) if line is None or line.strip()), default=0)
        for file in (source, target)
    ]
    if counts[0] != counts[1]:
        raise UserError(
            f"{source.path} has {counts[0]:,} lines and {target.path} has {counts[1]:,}, so they are not aligned. Give "
            "each source one line, and its target the same line of the other file."
        )
