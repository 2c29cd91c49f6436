"""CSV and TSV. The separator, the header's line and the meaning of quotes are read off the file."""

import csv
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from ds_toolkit.data.fields import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, plain_name
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.records import Record
from ds_toolkit.errors import UserError, shortened

logger = logging.getLogger(__name__)

_SEPARATORS = (",", "\t", ";", "|")
# Of a table with one column, whose cells may hold any of the others.
_NO_SEPARATOR = "\x1f"
_HEAD_LINES, _TITLE_LINES = 200, 20
_QUOTED = re.compile(r' *+"(?:[^"]++|"")*+" *')


class _Candidate(NamedTuple):
    """A line as the header, under one separator. The best compares largest."""

    known_names: int
    is_table: bool
    # The rows below with as many cells.
    agreeing: int
    is_usual: bool
    earliness: int
    separator: str
    names: list[str]


@dataclass(frozen=True)
class Table:
    """A CSV or TSV file with its separator and header."""

    file: TextFile
    separator: str
    header_line: int
    names: list[str]
    # Spaces after the header's separators show that they belong to the layout, not to the cells.
    is_spaced: bool

    @classmethod
    def of(cls, file: TextFile, usual_separator: str) -> "Table | None":
        """Find a file's separator and header. None for a file without text."""
        head = list(_head(file))
        filled = [at for at, line in enumerate(head) if line.strip(' \t\n,;|"')][:_TITLE_LINES]
        if filled and (stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n?', head[filled[0]], re.IGNORECASE)):
            separators, filled = [stated[1]], filled[1:]
        else:
            separators = list(_SEPARATORS)
        candidates = [each for mark in separators for each in _candidates(head, filled, mark, usual_separator, file)]
        if not candidates:
            return None
        best = max(candidates)
        line = -best.earliness
        is_column = len(best.names) == 1
        if is_column and any(_is_always_split(_below(file, line), mark) for mark in separators):
            is_column, best = False, best._replace(separator=usual_separator)
        separator = _NO_SEPARATOR if is_column else best.separator
        return cls(file, separator, line + 1, best.names, f"{separator} " in head[line])

    def is_certain(self) -> bool:
        """Whether the header is surely one: it has known names, and the rows below have as many cells."""
        known = len(_known(self.names, self.file))
        if known < (1 if self.separator == "\t" and len(self.names) > 1 else 2):
            return False
        rows = _rows(_below(self.file, self.header_line - 1), self.separator)
        is_as_wide = Counter(len(cells) == len(self.names) for cells in rows)
        return is_as_wide[True] >= is_as_wide[False] if known > 1 else not is_as_wide[False]

    def announce(self) -> None:
        above = islice(self.file.unfenced_lines(), self.header_line - 1)
        if any(line and line.strip(' \t\n,;|"') and not line.lower().startswith("sep=") for line in above):
            logger.info(f"The header of {self.file.path} is line {self.header_line}. What is above it is left out.")
        place = f"{self.file.path}, line {self.header_line}"
        if len(self.names) > MOST_COLUMNS:
            raise UserError(f"{place}: the header has more than {MOST_COLUMNS:,} columns. Give each row a line.")
        if repeated := [name for name, count in Counter(filter(None, self.names)).items() if count > 1]:
            raise UserError(f"{place}: two columns are named {shortened(repr(repeated[0]))}. Rename one.")

    def _body(self) -> Iterator[str]:
        for number, line in islice(enumerate(self.file.unfenced_lines(), 1), self.header_line, None):
            if line is None:
                raise UserError(f"{self.file.path}, line {number}: {TOO_LONG}.")
            yield line

    def has_bare_quotes(self) -> bool:
        """Whether quotes in the file are plain text.

        Many TSV files quote nothing, and a quote in them that was read as an opening one would swallow rows.
        """
        if self.file.reading.quoting is not None or self.separator != "\t":
            return self.file.reading.quoting is False
        lines = Counter(map(self._kind_of_line, filter(str.strip, self._body())))
        if not (lines["inner quote"] or lines["open quote"]):
            return False
        try:
            is_valid = all(record.problem is None for record in self.records(has_bare_quotes=False))
        except UserError:
            is_valid = False
        if not is_valid:
            return lines["inner quote"] + lines["open quote"] > lines["other width"]
        if lines["other width"] or lines["doubled quote"] or lines["inner quote"]:
            return not (lines["other width"] or lines["doubled quote"])
        raise UserError(
            f"In {self.file.path} a quote opens in one line and closes in a later one. That could be one cell of "
            "several lines (add --quoting true), or quotes that are text (add --quoting false)."
        )

    def _kind_of_line(self, line: str) -> str:
        cells = line.removesuffix("\n").split("\t")
        if len(cells) != len(self.names):
            return "other width"
        bare = [cell.replace('""', "") for cell in cells if '"' in cell and not _QUOTED.fullmatch(cell)]
        if any('"' in cell[1:-1] for cell in bare):
            return "inner quote"
        return "doubled quote" if '""' in line.replace('\t""', "") else "open quote" if bare else "plain"

    def records(self, has_bare_quotes: bool) -> Iterator[Record]:
        csv.field_size_limit(MOST_CHARACTERS)
        quoting: Any = csv.QUOTE_NONE if has_bare_quotes else csv.QUOTE_MINIMAL
        size = 0

        def measured() -> Iterator[str]:
            """The lines. `csv` bounds a cell, but not a row, which quotes may spread over any number of lines."""
            nonlocal size
            for line in self._body():
                if (size := size + len(line)) > MOST_CHARACTERS:
                    raise UserError(f"{self.file.path}, {place}: {TOO_LONG}, or close the quote that opens here.")
                yield line

        rows = csv.reader(
            measured(), delimiter=self.separator, skipinitialspace=self.is_spaced, quoting=quoting, strict=True
        )
        while True:
            first, size = rows.line_num + 1, 0
            place = f"line {self.header_line + first}"
            try:
                cells = next(rows, None)
            except csv.Error as error:
                problem = f"{error}. Put the cell in double quotes, and double those inside it"
                if rows.line_num > first:
                    # Where the next row starts cannot be told, so this is no row to skip.
                    raise UserError(f"{self.file.path}, {place}: a quote opens here, and then: {problem}.") from None
                yield Record(place, {}, problem)
                continue
            if cells is None:
                return
            # Files that were joined repeat their header.
            if any(map(str.strip, cells)) and (len(cells) == 1 or list(map(str.strip, cells)) != self.names):
                yield self._record(place, cells)

    def _record(self, place: str, cells: list[str]) -> Record:
        width = len(self.names)
        if any(self.names[len(cells) :]) or any(map(str.strip, cells[width:])) or self._overflows(cells):
            remedy = f"A cell that holds {self.separator!r} or a line break needs double quotes around it"
            return Record(place, {}, f"{len(cells)} cells under a header of {width}. {remedy}")
        return Record(place, {name: cell for name, cell in zip(self.names, cells, strict=False) if name})

    def _overflows(self, cells: list[str]) -> bool:
        """Whether a row reaches into the empty column that a separator at the end of each line makes."""
        return not self.names[-1] and len(cells) >= len(self.names) and bool(cells[len(self.names) - 1].strip())


def _head(file: TextFile) -> Iterator[str]:
    """The first lines, which show the layout. They are held together, so there are fewer where they are long."""
    size = 0
    for line in islice(file.unfenced_lines(), _HEAD_LINES):
        yield line or "\n"
        if (size := size + len(line or "")) > MOST_CHARACTERS:
            return


def _below(file: TextFile, index: int) -> Iterator[str]:
    """All lines after the one with this index."""
    return (line or "\n" for line in islice(file.unfenced_lines(), index + 1, None))


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """The rows that are not empty, up to the first that cannot be read."""
    csv.field_size_limit(MOST_CHARACTERS)
    with suppress(csv.Error):
        yield from filter(any, csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _is_always_split(lines: Iterable[str], separator: str) -> bool:
    """Whether every row has an extra cell, so that the header has lost a name.

    Prose has a comma in some rows, and a space after it.
    """
    is_prose, widths = False, Counter[int]()

    def watched() -> Iterator[str]:
        nonlocal is_prose
        for line in lines:
            is_prose |= f"{separator} " in line
            yield line

    for cells in _rows(watched(), separator):
        widths[len(cells)] += 1
        if is_prose or len(cells) == 1 or len(widths) > 1:
            return False
    return widths.total() > 2


def _known(names: list[str], file: TextFile) -> set[str]:
    return {plain_name(name) for name in names} & file.reading.columns


def _candidates(head: list[str], filled: list[int], separator: str, usual: str, file: TextFile) -> Iterator[_Candidate]:
    # Of the lines so far, the most names that one has, and that one has whose names are all known.
    widest, all_known = 0, 0
    for at in filled:
        names = [cell.strip() for cells in _rows(head[at : at + 1], separator) for cell in cells[: MOST_COLUMNS + 1]]
        named = sum(map(bool, names))
        known = len(_known(names, file))
        # A title has fewer cells than the header. A row below the header may have one that reads like a name.
        follows_title = known == 1 and named == widest and (named == 1 or at - 1 not in filled)
        is_row = known <= all_known and all_known > 0 and at - 1 in filled
        if not is_row and (named > widest or known > 1 or follows_title):
            agreeing = sum(len(cells) == len(names) for cells in _rows(head[at + 1 :], separator))
            is_table = named > 1 and (agreeing > 0 or at == filled[-1])
            # Without a known name, nothing says that a full line above was no header.
            if known or widest <= 1:
                yield _Candidate(known, is_table, agreeing, separator == usual, -at, separator, names)
        widest = max(widest, named)
        if known == named:
            all_known = max(all_known, known)
