"""Summarises the columns of each data file, recognises what they mean, and groups files that have the same layout.

A file's summary (`Survey`) lists its columns, with the most common kind of value in each, such as text or number. The
summary decides how the file is read and which task is chosen. It is made from all rows, so that the order of the rows
cannot change those decisions. A long file's summary is cached, because making it means reading the whole file.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import xxhash

from ds_toolkit.data.cache import read_or_build
from ds_toolkit.data.examples import Example, RowSchema
from ds_toolkit.data.fields import MOST_COLUMNS, BadRowError, Fields, is_blank, number_of, plain_name, structured
from ds_toolkit.data.names import ANY_SIDE
from ds_toolkit.data.records import Record, Source, columns_of
from ds_toolkit.data.schemas.chats import holds_turns, outer_roles
from ds_toolkit.errors import UserError
from ds_toolkit.utils.cache_folder import cache_folder
from ds_toolkit.utils.files import package_checksum, write_atomically

# A file with fewer rows is surveyed again at every start, so that a folder of documents does not get one cache file for
# each document.
_CACHED_FROM_ROWS = 1000
_EMPTY, _NUMBER, _TEXT = "empty", "number", "text"


@dataclass(frozen=True)
class Survey:
    """A summary of a data file's readable rows: their columns, and the most common kind of value in each column."""

    rows: int
    # Every column that any row has, with an example value of the column's most common kind.
    fields: Fields
    # The most common kind of value in each column, by the column's normalised name.
    kinds: dict[str, str]


# Surveys by the `scan` function of their source, because start-up asks for the same survey several times.
_surveys: WeakKeyDictionary[Callable[[], Iterator[Record]], Survey] = WeakKeyDictionary()


def nonempty_files(source: Source) -> list[Source]:
    """Return the files of a data source that have at least one row, or just `[source]` if there are no such files."""
    return [file for file in source.parts if next(file.scan(), None)] or [source]


def typical_rows(splits: Mapping[str, Source]) -> list[Fields]:
    """Return a typical row, with normalised column names, of each file of the split that decides a run's task."""
    rows = splits.get("train") or splits.get("validation") or splits.get("test")
    surveys = map(survey_of, nonempty_files(rows) if rows else [])
    return [{plain_name(str(name)): value for name, value in survey.fields.items()} for survey in surveys]


def typical_record(source: Source) -> Record:
    """Return a made-up row that has every column of a data source, each with a typical value.

    If the source has several files, the columns and values come from the file with the most rows.
    """
    largest = max(
        map(survey_of, nonempty_files(source)), key=lambda survey: (survey.rows, sorted(survey.kinds.items()))
    )
    return Record("a typical row", dict(largest.fields))


def survey_of(file: Source) -> Survey:
    """Return a summary of a file's columns and the kinds of value in them. Raise `UserError` if no row is readable."""
    if file.scan not in _surveys:
        records = file.scan()
        survey = _compute_survey(islice(records, _CACHED_FROM_ROWS), file.name)
        _surveys[file.scan] = survey if next(records, None) is None else _cached_survey(file)
    if _surveys[file.scan].rows:
        return _surveys[file.scan]
    if (bad := next(file.scan(), None)) is None:
        raise UserError(f"{file.name} has no rows. Add some, or name another file.")
    if file.skips_bad_rows:
        raise UserError(f"Every row of {file.name} is bad. The first, {bad.place}: {bad.problem}.")
    raise file.refusal(bad.place, bad.problem)


def _cached_survey(file: Source) -> Survey:
    """Return the summary of a file's columns from the disk cache.

    If the summary is not cached yet, one rank computes it while the other ranks wait.
    """
    key = xxhash.xxh3_128_hexdigest(f"{file.digest()} {file.encodings()} {package_checksum()}".encode())
    path = cache_folder("rows") / f"{key}.survey"

    def build() -> Survey:
        text = json.dumps(asdict(_compute_survey(file.scan(), file.name)), default=_as_json)
        write_atomically(path, text)
        # Parse the text, so that this rank gets exactly what the other ranks read from the cache.
        return Survey(**json.loads(text))

    return read_or_build(path, lambda: _read_cache(path), build, f"Cannot write to the cache in {path.parent}")


def _read_cache(path: Path) -> Survey | None:
    """Return the summary of a data file's columns that is cached at `path`, or None if it is missing or damaged."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return Survey(**json.loads(path.read_bytes()))
    return None


def _as_json(value: object) -> object:
    """Convert a cell value that JSON cannot store, for the cached summary of a file's columns.

    Bytes become `{"bytes": <length>}`, so that the column is still recognised as holding images. Any other value
    becomes a string.
    """
    return {"bytes": len(value)} if isinstance(value, bytes) else str(value)


def _compute_survey(records: Iterable[Record], source: str) -> Survey:
    """Find the most common kind of value in each column, such as text or number, and an example value of that kind.

    The example comes from the row with the smallest hash, so that it does not depend on the order of the rows.
    """
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    examples: dict[tuple[str, str], tuple[tuple[bool, int], int, str, Any]] = {}
    rows = 0
    # Bad rows are ignored here. Tokenising reports them later.
    for record in (record for record in records if record.problem is None):
        rows += 1
        row_hash = xxhash.xxh3_64_intdigest(repr(record.fields).encode(errors="replace"))
        for position, (name, value) in enumerate(record.fields.items()):
            column = plain_name(str(name))
            kind = _kind(value)
            if kind == _TEXT and column in ANY_SIDE and _sides_begin_alike(record.fields):
                kind = "text that begins with the prompt"
            counts[column][kind] += 1
            # Prefer a fraction as the example, because a single fraction shows that a column's numbers are not class
            # labels.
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
    """Return a column's most common kind of value, given each kind's count. "empty" is chosen only as a last resort."""
    return max(counts, key=lambda kind: (kind != _EMPTY, counts[kind], kind))


def _kind(value: Any) -> str:
    """Return the kind of a value in a data file, such as "text", "number" or "turns from user to assistant"."""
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
    """Return whether the chosen and the rejected text of a preference pair begin with the same two words."""
    sides = (value for name, value in fields.items() if plain_name(str(name)) in ANY_SIDE)
    return len({tuple(str(side).split(maxsplit=2)[:2]) for side in sides}) == 1


def group_by_schema(
    source: Source, recognise: Callable[[Fields, str], RowSchema]
) -> list[tuple[Source, RowSchema, Fields]]:
    """Group a data source's consecutive files that have the same layout, so that each group makes one token table.

    Otherwise a folder with thousands of documents would make thousands of tables. For each group, return the joined
    files (a `Source`), the `RowSchema` that reads their rows, and the names of all their columns.
    """
    # Files with the same columns and kinds of value are recognised only once, so that a notice is not repeated.
    schemas: dict[tuple[tuple[str, str], ...], RowSchema] = {}
    found = []
    for file in nonempty_files(source):
        survey = survey_of(file)
        column_kinds = tuple(sorted(survey.kinds.items()))
        try:
            schemas[column_kinds] = schemas.get(column_kinds) or recognise(dict(survey.fields), file.name)
        except BadRowError as problem:
            raise UserError(f"In a row of {file.name}, {problem}.") from None
        schema = schemas[column_kinds]
        found.append((file, schema.in_folder(file.folder.absolute()) if schema.in_folder else schema, survey.fields))
    groups = [list(group) for _, group in groupby(found, lambda entry: _grouping_key(entry[1]))]
    name = source.name if len(groups) == 1 else None
    return [
        (
            Source.joined([file for file, _, _ in group], name),
            _with_layout_check(group[0][1]),
            dict.fromkeys(column for _, _, columns in group for column in columns),
        )
        for group in groups
    ]


def _grouping_key(schema: RowSchema) -> object:
    """Return a key that is equal for two `RowSchema` objects if they read every row in the same way.

    The key usually includes the columns that the schema reads. They are left out for GRPO's schema
    (`takes_stored_names`), because it reads all columns of a row, whatever they are.
    """
    return schema.description, schema.folder, () if schema.takes_stored_names else schema.columns


def _with_layout_check(schema: RowSchema) -> RowSchema:
    """Wrap a schema so that a row that has none of the expected columns gets an error that lists the row's columns.

    Without the wrapper, such a row would be reported as having a missing value.
    """

    def build(fields: Fields) -> Example:
        try:
            return schema.build(fields)
        except BadRowError:
            filled = {plain_name(str(name)): value for name, value in fields.items() if value is not None}
            if not filled.keys() - {"system", "id", "idx"} or (filled.keys() - {"system"}) & set(schema.columns):
                raise
            raise BadRowError(
                f"{columns_of('it', filled)}, and the file is read as {schema.description}. Give the rows of each "
                "layout a file of their own"
            ) from None

    return replace(schema, build=build)
