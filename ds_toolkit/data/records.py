"""What readers yield, and what they need to know."""

import codecs
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ds_toolkit.config.groups import DataSettings, Document
from ds_toolkit.data.fields import Fields, plain_name
from ds_toolkit.data.names import KNOWN
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.utils.text import first_few

SKIP_BAD_ROWS = "To leave out every bad row, add --skip_bad_rows."


class Record(NamedTuple):
    """One row as a reader found it."""

    # "line 12" or "row 12", for messages.
    place: str
    fields: Fields
    # Why the row could not be read, with the remedy. The rows after it can.
    problem: str | None = None


@dataclass(frozen=True)
class Reading:
    """The options for reading files."""

    encoding: str | None = None
    # Names that mark a header.
    columns: frozenset[str] = KNOWN
    languages: tuple[str | None, str | None] = (None, None)
    # Of the rows that a stream of tokens is cut into.
    block_length: int = 1024
    # Whether a table's cells may be quoted. None leaves it to the file.
    quoting: bool | None = None
    skips_bad_rows: bool = False
    # None leaves it to the file's name and content.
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
        columns = sorted(self.columns - KNOWN)
        return self.encoding, columns, self.languages, self.block_length, self.quoting, self.document_per


@dataclass(frozen=True)
class Source:
    """Records that can be read any number of times."""

    name: str
    # Every record, with those that have a problem.
    scan: Callable[[], Iterator[Record]]
    # Changes whenever the records do.
    digest: Callable[[], str]
    skips_bad_rows: bool = False
    # The files or sources that it joins, each of which may have columns of its own.
    parts: tuple["Source", ...] = ()
    # That of its file.
    folder: Path = Path()
    # The encodings that its text files are read in.
    encodings: Callable[[], tuple[str, ...]] = tuple

    @classmethod
    def joined(cls, parts: Sequence["Source"], name: str | None = None) -> "Source":
        """One source with the records of several, whose places then name the part."""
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
        files = tuple(chain.from_iterable(part.files for part in parts))
        return cls(name, scan, digest, parts[0].skips_bad_rows, files, encodings=encodings)

    @property
    def files(self) -> tuple["Source", ...]:
        return self.parts or (self,)

    def other_encodings(self) -> list[str]:
        """The encodings of its files, other than UTF-8."""
        return sorted({name for name in self.encodings() if not codecs.lookup(name).name.startswith("utf-8")})

    def read(self) -> Iterator[Record]:
        for record in self.scan():
            if record.problem is None:
                yield record
            elif not self.skips_bad_rows:
                raise self.refusal(record.place, record.problem)

    def refusal(self, place: str, problem: object) -> UserError:
        return UserError(f"{self.name}, {place}: {problem}. {SKIP_BAD_ROWS}")


def columns_of(source: str, fields: Fields) -> str:
    return f"{source} has the columns {first_few([repr(str(name)[:40]) for name in fields], 20)}"


def require_column(name: str, flag: str, columns: Fields, found: str) -> None:
    if name not in columns:
        raise UserError(f"{found}, and {flag} {name!r} is not among them.{suggestion(name, columns)}")
