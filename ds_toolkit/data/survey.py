"""What all rows of a file look like. Shapes and tasks are chosen from this, so the order of the rows decides nothing.

It takes one pass over the file, whose result is cached for a long one.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash
from filelock import FileLock

from ds_toolkit.data.fields import MOST_COLUMNS, Fields, is_blank, number_of, plain_name, structured
from ds_toolkit.data.names import ANY_SIDE
from ds_toolkit.data.records import Record, Source
from ds_toolkit.data.schemas.chats import holds_turns, outer_roles
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import package_checksum, write_whole

# A file of fewer rows is surveyed again at each start, so that a folder of documents leaves no cache file for each.
_CACHED_FROM_ROWS = 1000
_EMPTY, _NUMBER, _TEXT = "empty", "number", "text"


@dataclass(frozen=True)
class Survey:
    """The columns of a file's readable rows."""

    rows: int
    # Every column that any row has, with a value of the kind that is most common in it.
    fields: Fields
    # That kind, by the column's plain name.
    kinds: dict[str, str]


# By a source's `scan`, since a start asks several times.
_surveys: WeakKeyDictionary[Callable[[], Iterator[Record]], Survey] = WeakKeyDictionary()


def filled_files(source: Source) -> list[Source]:
    """The files of a source that have records, or else the source itself."""
    return [file for file in source.parts if next(file.scan(), None)] or [source]


def typical_record(source: Source) -> Record:
    """A record that stands for all rows of a file. Of several files, it stands for the one with most rows."""
    largest = max(map(survey_of, filled_files(source)), key=lambda survey: (survey.rows, sorted(survey.kinds.items())))
    return Record("a typical row", dict(largest.fields))


def survey_of(file: Source) -> Survey:
    """Survey a file, and refuse it if it has no readable row."""
    if file.scan not in _surveys:
        records = file.scan()
        survey = _surveyed(islice(records, _CACHED_FROM_ROWS), file.name)
        _surveys[file.scan] = survey if next(records, None) is None else _cached_survey(file)
    if _surveys[file.scan].rows:
        return _surveys[file.scan]
    if (bad := next(file.scan(), None)) is None:
        raise UserError(f"{file.name} has no rows. Add some, or name another file.")
    if file.skips_bad_rows:
        raise UserError(f"Every row of {file.name} is bad. The first, {bad.place}: {bad.problem}.")
    raise file.refusal(bad.place, bad.problem)


def _cached_survey(file: Source) -> Survey:
    """Of several ranks, one reads the file while the others wait."""
    key = xxhash.xxh3_128_hexdigest(f"{file.digest()} {file.encodings()} {package_checksum()}".encode())
    path = cache_folder("rows") / f"{key}.survey"
    with explaining_os_errors(f"Cannot write to the cache in {path.parent}", "Make room, or set HF_DATASETS_CACHE."):
        path.parent.mkdir(parents=True, exist_ok=True)
        if survey := _stored(path):
            return survey
        with FileLock(path.with_suffix(".lock")):
            if survey := _stored(path):
                return survey
            text = json.dumps(asdict(_surveyed(file.scan(), file.name)), default=_as_json)
            write_whole(path, text)
    return Survey(**json.loads(text))


def _stored(path: Path) -> Survey | None:
    """The survey in a cache file, or None if that is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Survey(**json.loads(path.read_bytes()))
    return None


def _as_json(value: object) -> object:
    """A value that JSON has no type for. Bytes become an object, which looks like an image as they do."""
    return {"bytes": len(value)} if isinstance(value, bytes) else str(value)


def _surveyed(records: Iterable[Record], source: str) -> Survey:
    """Count the kinds of value in each column. A kind's example is from the row with the least hash that has it."""
    counts: dict[str, Counter[str]] = {}
    examples: dict[tuple[str, str], tuple[tuple[bool, int], int, str, Any]] = {}
    rows = 0
    # Encoding names a bad row.
    for record in (record for record in records if record.problem is None):
        rows += 1
        row_hash = xxhash.xxh3_64_intdigest(repr(record.fields).encode(errors="replace"))
        for position, (name, value) in enumerate(record.fields.items()):
            column = plain_name(str(name))
            kind = _kind(value)
            if kind == _TEXT and column in ANY_SIDE and _sides_begin_alike(record.fields):
                kind = "text that begins with the prompt"
            if column not in counts:
                counts[column] = Counter()
            counts[column][kind] += 1
            # One fraction shows that a column of numbers holds no classes.
            rank = (kind == _NUMBER and not (number_of(value) or 0) % 1, row_hash)
            if (column, kind) not in examples or rank < examples[column, kind][0]:
                examples[column, kind] = (rank, position, str(name), value)
        if len(counts) > MOST_COLUMNS:
            raise UserError(
                f"{source}, {record.place}: the rows have more than {MOST_COLUMNS:,} columns. Give them the same ones."
            )
    kinds = {column: _most_common(counted) for column, counted in counts.items()}
    chosen = sorted((examples[column, kind][1:] for column, kind in kinds.items()), key=lambda example: example[:2])
    return Survey(rows, {name: value for _, name, value in chosen}, kinds)


def _most_common(counts: Counter[str]) -> str:
    """The most common kind among a column's filled cells."""
    return max(counts, key=lambda kind: (kind != _EMPTY, counts[kind], kind))


def _kind(value: Any) -> str:
    """What a cell is, as far as that may decide a shape."""
    if is_blank(value):
        return _EMPTY
    if isinstance(parsed := structured(value), list | dict):
        if holds_turns(parsed):
            return "turns from {} to {}".format(*outer_roles(parsed))
        return type(parsed).__name__ if parsed else _EMPTY
    if isinstance(value, bool) or (isinstance(value, str) and value[:9].strip().lower() in ("true", "false")):
        return "true or false"
    if number_of(value) is not None:
        return _NUMBER
    return _TEXT if isinstance(value, str) else type(value).__name__


def _sides_begin_alike(fields: Fields) -> bool:
    sides = (value for name, value in fields.items() if plain_name(str(name)) in ANY_SIDE)
    return len({tuple(str(side).split(maxsplit=2)[:2]) for side in sides}) == 1
