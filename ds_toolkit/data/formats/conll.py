"""Reads CoNLL files: a line for each word, with its tag in the last column, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice

from ds_toolkit.data.fields import MOST_CHARACTERS, TOO_LONG
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.records import Record
from ds_toolkit.data.tags import OUTSIDE, is_entity_tag
from ds_toolkit.errors import UserError
from ds_toolkit.utils.words import counted

_GLANCED_LINES = 1000
# A file with a longer line holds documents. A comment may quote a whole sentence.
_LONGEST_LINE = 5000
# A line that is no word: CoNLL-2003's start of a document, or a comment such as "# sent_id = 1".
_NO_WORD = re.compile(r"\s*(-DOCSTART-|# .*=|# id )")
_HEADER = re.compile(r"(?i)(words?|tokens?)\s(.*\s)?(tags?|labels?|ner|ner_tags?)")
# A line's number and its cells. A line that is too long has no cells.
_Line = tuple[int, list[str]]


def _sentences(file: TextFile, most_lines: int | None = None) -> Iterator[Iterator[_Line]]:
    lines = enumerate(islice(file.unfenced_lines(), most_lines), 1)
    words = ((number, line) for number, line in lines if not (line and _is_no_word(line, number)))
    for is_gap, run in groupby(words, lambda entry: entry[1] is not None and not entry[1].strip()):
        if not is_gap:
            yield ((number, _cells(line or "")) for number, line in run)


def _is_no_word(line: str, number: int) -> bool:
    return bool(_NO_WORD.match(line) or (number == 1 and _HEADER.fullmatch(line.strip())))


def _cells(line: str) -> list[str]:
    """Split a line at its tabs, so that a word may have a space, or else at its spaces."""
    return [
        cell.strip(" ") for cell in re.split("\t+" if "\t" in line.strip() else " +", line.strip(" \t\r\n")) if cell
    ]


def holds_tags(file: TextFile) -> bool:
    """Whether a .txt or .tsv file is a CoNLL file: nine in ten of its first lines end in a tag such as O or B-PER."""
    if any(line is None or len(line) > _LONGEST_LINE for line in islice(file.lines(), _GLANCED_LINES)):
        return False
    lines = [cells for sentence in _sentences(file, _GLANCED_LINES) for _, cells in sentence]
    tags = [cells[-1] for cells in lines if 1 < len(cells) <= 10 and is_entity_tag(cells[-1])]
    return OUTSIDE in tags and len(tags) >= 0.9 * len(lines)


def read_sentences(file: TextFile) -> Iterator[Record]:
    """Yield each sentence as a row of `tokens` and `ner_tags`. A file with one column has no tags."""
    first = [[cells for _, cells in sentence] for sentence in _sentences(file, _GLANCED_LINES)]
    is_numbered = any(len(lines) > 1 for lines in first) and all(
        cells[:1] == [str(number)] for lines in first for number, cells in enumerate(lines, 1)
    )
    width = Counter(len(cells) for lines in first for cells in lines).most_common(1)[0][0] if first else 0
    if is_numbered and width > 3:
        raise UserError(
            f"{file.path} numbers its words, and any of its {width} columns could be the tag. "
            "Keep the word and its tag."
        )
    skipped = int(is_numbered and width == 3)
    for sentence in _sentences(file):
        yield _record(sentence, width, skipped)


def _record(sentence: Iterator[_Line], width: int, skipped: int) -> Record:
    words, tags, size, place = list[str](), list[str](), 0, ""
    for number, cells in sentence:
        place, size = place or f"line {number}", size + sum(map(len, cells))
        if not cells or size > MOST_CHARACTERS:
            return Record(place, {}, TOO_LONG)
        if len(cells) != width:
            remedy = "Give each line one word and its tag"
            return Record(
                f"line {number}", {}, f"it has {counted(len(cells), 'column')}, and most lines have {width}. {remedy}"
            )
        words.append(cells[skipped])
        tags.append(cells[-1])
    return Record(place, {"tokens": words} | ({"ner_tags": tags} if width > 1 else {}))
