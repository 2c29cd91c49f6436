"""Reads CSV and TSV files. The separator, the header line and the meaning of quotes are inferred from the file."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from ds_toolkit.data.fields import MOST_CHARACTERS, MOST_COLUMNS, TOO_LONG, plain_name
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.records import Record
from ds_toolkit.errors import UserError, shortened
from ds_toolkit.utils.notices import notify

_SEPARATORS = (",", "\t", ";", "|")
# The separator for a table with only one column, whose cells may contain any of the usual separators.
_NO_SEPARATOR = "\x1f"
_HEAD_LINES, _TITLE_LINES = 200, 20
_QUOTED = re.compile(r' *+"(?:[^"]++|"")*+" *')


class _Candidate(NamedTuple):
    """A guess at which line of a table is the header, and which separator it uses.

    Candidates are compared as tuples, field by field, and the largest is the best guess.
    """

    known_names: int
    is_table: bool
    # The number of later rows that have as many cells as this line.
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
    # Whether the header has a space after its separators. If so, such spaces are stripped from all cells.
    is_spaced: bool

    @classmethod
    def of(cls, file: TextFile, usual_separator: str) -> "Table | None":
        """Find a file's separator and header line. Return None if the file has no text."""
        head = list(_head(file))
        filled = [index for index, line in enumerate(head) if line.strip(' \t\n,;|"')][:_TITLE_LINES]
        if filled and (stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n?', head[filled[0]], re.IGNORECASE)):
            separators, filled = [stated[1]], filled[1:]
        else:
            separators = list(_SEPARATORS)
        candidates = chain.from_iterable(_candidates(head, filled, mark, usual_separator, file) for mark in separators)
        if (best := max(candidates, default=None)) is None:
            return None
        line, separator = -best.earliness, best.separator
        if len(best.names) == 1:
            lacks_a_name = any(_is_always_split(file, line, mark) for mark in separators)
            separator = usual_separator if lacks_a_name else _NO_SEPARATOR
        return cls(file, separator, line + 1, best.names, f"{separator} " in head[line])

    def is_certain(self) -> bool:
        """Return whether the file is surely a table, rather than plain text.

        It counts as a table if its header has known column names, and its rows have as many cells as the header.
        """
        known = len(_known(self.names, self.file))
        if known < (1 if self.separator == "\t" and len(self.names) > 1 else 2):
            return False
        rows = _rows(_below(self.file, self.header_line - 1), self.separator)
        is_as_wide = Counter(len(cells) == len(self.names) for cells in rows)
        return is_as_wide[True] >= is_as_wide[False] if known > 1 else not is_as_wide[False]

    def announce(self) -> None:
        """Check the header, and tell the user if any lines above it are ignored.

        Raise `UserError` if the header has too many columns or a repeated name.
        """
        above = islice(self.file.unfenced_lines(), self.header_line - 1)
        if any(line and line.strip(' \t\n,;|"') and not line.lower().startswith("sep=") for line in above):
            notify(f"The header of {self.file.path} is line {self.header_line}. What is above it is left out.")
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
        """Return whether the file's double quotes are ordinary text, rather than CSV quoting.

        Many TSV files use no quoting. If a quote in such a file were read as opening a cell, that cell would swallow
        the following rows.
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
        """Classify a TSV line by its number of cells and by where its quotes are."""
        cells = line.removesuffix("\n").split("\t")
        if len(cells) != len(self.names):
            return "other width"
        bare = [cell.replace('""', "") for cell in cells if '"' in cell and not _QUOTED.fullmatch(cell)]
        if any('"' in cell[1:-1] for cell in bare):
            return "inner quote"
        if '""' in line.replace('\t""', ""):
            return "doubled quote"
        return "open quote" if bare else "plain"

    def records(self, has_bare_quotes: bool) -> Iterator[Record]:
        csv.field_size_limit(MOST_CHARACTERS)
        size = 0

        def measured() -> Iterator[str]:
            """Yield the lines below the header to `csv.reader`. Raise `UserError` if the current row grows too long.

            `csv` itself limits only the size of a cell. That is not enough, because one row can span any number of
            lines.
            """
            nonlocal size
            for line in self._body():
                if (size := size + len(line)) > MOST_CHARACTERS:
                    raise UserError(f"{self.file.path}, {place}: {TOO_LONG}, or close the quote that opens here.")
                yield line

        rows = csv.reader(
            measured(),
            delimiter=self.separator,
            skipinitialspace=self.is_spaced,
            quoting=csv.QUOTE_NONE if has_bare_quotes else csv.QUOTE_MINIMAL,
            strict=True,
        )
        while True:
            first, size = rows.line_num + 1, 0
            place = f"line {self.header_line + first}"
            try:
                cells = next(rows)
            except StopIteration:
                return
            except csv.Error as error:
                problem = f"{error}. Put the cell in double quotes, and double those inside it"
                if rows.line_num > first:
                    # The start of the next row is unknown, so --skip_bad_rows cannot skip this one.
                    raise UserError(f"{self.file.path}, {place}: a quote opens here, and then: {problem}.") from None
                yield Record(place, {}, problem)
                continue
            # Skip blank rows, and the repeated headers of a file that was concatenated from several files.
            if any(map(str.strip, cells)) and (len(cells) == 1 or list(map(str.strip, cells)) != self.names):
                yield self._record(place, cells)

    def _record(self, place: str, cells: list[str]) -> Record:
        width = len(self.names)
        # A trailing separator in the header creates an unnamed last column, which every row must leave empty.
        usable_width = width if self.names[-1] else width - 1
        if any(self.names[len(cells) :]) or any(map(str.strip, cells[usable_width:])):
            remedy = f"A cell that holds {self.separator!r} or a line break needs double quotes around it"
            return Record(place, {}, f"{len(cells)} cells under a header of {width}. {remedy}")
        return Record(place, {name: cell for name, cell in zip(self.names, cells, strict=False) if name})


def _head(file: TextFile) -> Iterator[str]:
    """Yield a file's first lines, from which its header and separator are inferred.

    Stop early if the lines are long, to limit memory use.
    """
    size = 0
    for line in islice(file.unfenced_lines(), _HEAD_LINES):
        yield line or "\n"
        if (size := size + len(line or "")) > MOST_CHARACTERS:
            return


def _below(file: TextFile, index: int) -> Iterator[str]:
    """Yield all lines after the line with this index."""
    return (line or "\n" for line in islice(file.unfenced_lines(), index + 1, None))


def _rows(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    """Parse lines as CSV and yield the non-empty rows. Stop at the first row that cannot be parsed."""
    csv.field_size_limit(MOST_CHARACTERS)
    with suppress(csv.Error):
        yield from filter(any, csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _is_always_split(file: TextFile, header_index: int, separator: str) -> bool:
    """Return whether `separator` splits every row below the header into the same number of cells, at least two.

    This recognises a table with several columns whose header names only one of them. The answer is False if a space
    ever follows the separator, because that suggests prose.
    """
    widths = Counter[int]()
    for cells in _rows(_below(file, header_index), separator):
        widths[len(cells)] += 1
        if len(cells) == 1 or len(widths) > 1:
            return False
    # A single column of prose has a comma in only some rows, or has a space after the comma.
    return widths.total() > 2 and not any(f"{separator} " in line for line in _below(file, header_index))


def _known(names: list[str], file: TextFile) -> set[str]:
    return {plain_name(name) for name in names} & file.reading.columns


def _candidates(head: list[str], filled: list[int], separator: str, usual: str, file: TextFile) -> Iterator[_Candidate]:
    """Yield a scored guess for each line that could be the table's header, if cells are separated by `separator`.

    `head` holds the file's first lines, and `filled` holds the indices of the non-empty lines to try. `usual` is the
    separator that the file's suffix suggests.
    """
    # Among the lines so far: the most non-empty cells in any line, and the most in a line of known names only.
    widest, all_known = 0, 0
    for index in filled:
        names = [
            cell.strip() for cells in _rows(head[index : index + 1], separator) for cell in cells[: MOST_COLUMNS + 1]
        ]
        named = sum(map(bool, names))
        known = len(_known(names, file))
        # A title line has fewer cells than the header. A data row may have a cell that looks like a column name.
        follows_title = known == 1 and named == widest and (named == 1 or index - 1 not in filled)
        is_row = known <= all_known and all_known > 0 and index - 1 in filled
        if not is_row and (named > widest or known > 1 or follows_title):
            agreeing = sum(len(cells) == len(names) for cells in _rows(head[index + 1 :], separator))
            is_table = named > 1 and (agreeing > 0 or index == filled[-1])
            # A line without a known name can be the header only if no earlier line has several cells.
            if known or widest <= 1:
                yield _Candidate(known, is_table, agreeing, separator == usual, -index, separator, names)
        widest = max(widest, named)
        if known == named:
            all_known = max(all_known, known)
