"""Defines a raw row of a data file (`Record`), a re-readable stream of such rows (`Source`), and reading options."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ds_toolkit.config.groups import DataSettings, Document
from ds_toolkit.data.fields import Fields, plain_name
from ds_toolkit.data.names import KNOWN
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.utils.text import first_few

SKIP_BAD_ROWS = "To leave out every bad row, add --skip_bad_rows."


class Record(NamedTuple):
    """One row as it was read from a file, before its columns are interpreted."""

    # "line 12" or "row 12", for messages.
    place: str
    fields: Fields
    # Why the row could not be read, with the remedy. Later rows can still be read.
    problem: str | None = None


@dataclass(frozen=True)
class Reading:
    """The options that say how data files are parsed, such as their text encoding and their CSV quoting."""

    encoding: str | None = None
    # The column names by which a line is recognised as a header.
    columns: frozenset[str] = KNOWN
    languages: tuple[str | None, str | None] = (None, None)
    # The length of the rows into which a flat array of tokens is cut.
    block_length: int = 1024
    # Whether quotes in a CSV or TSV file delimit cells. None: infer it from the file.
    quoting: bool | None = None
    skips_bad_rows: bool = False
    # Whether a text file has one document per line, paragraph or file. None: infer it from the name and content.
    document_per: Document | None = None

    @classmethod
    def of(cls, settings: DataSettings) -> "Reading":
        languages = (settings.source_lang, settings.target_lang)
        named = (settings.source_column, settings.target_column, *(settings.text_columns or ()), *languages)
        columns = KNOWN | {plain_name(name) for name in (*named, settings.dataset_text_field) if name}
        return cls(
            settings.encoding,
            columns,
            languages,
            quoting=settings.quoting,
            skips_bad_rows=settings.skip_bad_rows,
            document_per=settings.document_per,
        )

    def identity(self) -> object:
        """Return the options that affect which rows are read from a file, for use in the file's checksum."""
        columns = sorted(self.columns - KNOWN)
        return self.encoding, columns, self.languages, self.block_length, self.quoting, self.document_per


@dataclass(frozen=True)
class Source:
    """A file, a dataset or a Python list that supplies raw rows. The rows can be read any number of times."""

    name: str
    # Yields every record, including the records that have a problem.
    scan: Callable[[], Iterator[Record]]
    # Returns a digest that changes whenever the records change.
    digest: Callable[[], str]
    skips_bad_rows: bool = False
    # For a joined source, its files or datasets. Each of them may have different columns.
    parts: tuple["Source", ...] = ()
    # The folder of the source's file.
    folder: Path = Path()
    # Returns the encodings in which the source's text files are read.
    encodings: Callable[[], tuple[str, ...]] = tuple

    @classmethod
    def joined(cls, parts: Sequence["Source"], name: str | None = None) -> "Source":
        """Return one source that yields the rows of all `parts` in turn.

        Each row's location gets the name of its part, so that a message says "a.csv, line 12" and not just "line 12".
        """
        if len(parts) == 1:
            return parts[0]

        def scan() -> Iterator[Record]:
            for part in parts:
                yield from (record._replace(place=f"{part.name}, {record.place}") for record in part.scan())

        def digest() -> str:
            return " ".join(part.digest() for part in parts)

        def encodings() -> tuple[str, ...]:
            return tuple(encoding for part in parts for encoding in part.encodings())

        name = name or first_few([part.name for part in parts], 4)
        files = tuple(file for part in parts for file in part.files)
        return cls(name, scan, digest, parts[0].skips_bad_rows, files, encodings=encodings)

    @property
    def files(self) -> tuple["Source", ...]:
        return self.parts or (self,)

    def other_encodings(self) -> list[str]:
        """Return the encodings of the source's files, leaving out UTF-8."""
        return sorted({name for name in self.encodings() if not codecs.lookup(name).name.startswith("utf-8")})

    def read(self) -> Iterator[Record]:
        """Yield the rows that can be parsed. Any other row raises `UserError`, or is skipped under --skip_bad_rows."""
        for record in self.scan():
            if record.problem is None:
                yield record
            elif not self.skips_bad_rows:
                raise self.refusal(record.place, record.problem)

    def refusal(self, place: str, problem: object) -> UserError:
        return UserError(f"{self.name}, {place}: {problem}. {SKIP_BAD_ROWS}")


def columns_of(source: str, fields: Fields) -> str:
    """Return the clause "<source> has the columns ...", with which error messages begin."""
    return f"{source} has the columns {first_few([repr(str(name)[:40]) for name in fields], 20)}"


def require_column(name: str, flag: str, columns: Fields, found: str) -> None:
    """Raise `UserError` if the column `name`, which the user gave with `flag`, is not among a file's `columns`.

    The message begins with `found`, a clause that lists the file's columns.
    """
    if name not in columns:
        raise UserError(f"{found}, and {flag} {name!r} is not among them.{suggestion(name, columns)}")
