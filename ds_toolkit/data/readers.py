"""Files and datasets as streams of records. Values stay as they were written: "NA" and "007" are text."""

import csv
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow
import pyarrow.parquet
from datasets.fingerprint import Hasher

from ds_toolkit.errors import UserError, first_line
from ds_toolkit.files import open_text, require_file


class Record(NamedTuple):
    # "line 12" or "row 12", for messages.
    place: str
    fields: dict[str, Any]


@dataclass(frozen=True)
class Source:
    name: str
    read: Callable[[], Iterator[Record]]
    # Changes whenever the content does.
    digest: Callable[[], str]


def file_source(path: str, flag: str) -> Source:
    require_file(path, flag)
    reader = _READERS.get(Path(path).suffix.lower())
    if reader is None:
        raise UserError(f"{flag}: cannot tell the format of {path}. Use a name that ends in {', '.join(_READERS)}.")
    return Source(path, partial(reader, path), partial(_file_digest, path))


def dataset_sources(name: str, configuration: str | None) -> dict[str, Source]:
    """The splits of a `datasets` name or folder."""
    try:
        if any((Path(name) / marker).exists() for marker in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(name)
        else:
            loaded = datasets.load_dataset(name, configuration)
    except Exception as error:
        raise UserError(f"Cannot load the dataset {name}: {first_line(error)}. Check --dataset_name.") from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {split: dataset_source(f"{name} ({split})", rows) for split, rows in splits.items()}


def dataset_source(name: str, rows: datasets.Dataset) -> Source:
    return Source(name, partial(_with_class_names, rows.with_format(None), name), partial(str, rows._fingerprint))


def listed_source(name: str, rows: list[Any]) -> Source:
    return Source(name, partial(_numbered, rows, name), partial(Hasher.hash, rows))


def _with_class_names(rows: datasets.Dataset, name: str) -> Iterator[Record]:
    """`datasets` stores a class as its number, and no class as -1."""
    named = {column: kind.names for column, kind in rows.features.items() if isinstance(kind, datasets.ClassLabel)}
    for place, fields in _numbered(rows, name):
        for column, names in named.items():
            fields[column] = names[fields[column]] if fields[column] not in (None, -1) else None
        yield Record(place, fields)


def _file_digest(path: str) -> str:
    with open(path, "rb") as file:
        return Path(path).suffix + hashlib.file_digest(file, "sha256").hexdigest()


def _record(value: Any, path: str, place: str) -> Record:
    if not isinstance(value, dict):
        raise UserError(f'{path}, {place}: a row must be an object with named fields, such as {{"text": "..."}}.')
    return Record(place, value)


def _numbered(rows: Iterable[Any], path: str) -> Iterator[Record]:
    for number, row in enumerate(rows, 1):
        yield _record(row, path, f"row {number}")


def _lines(path: str) -> Iterator[tuple[int, str]]:
    with open_text(path) as text:
        yield from ((number, line.rstrip("\n")) for number, line in enumerate(text, 1) if line.strip())


def _parse_json(text: str, path: str, first_line_number: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise UserError(
            f"{path}, line {line}: not valid JSON ({error.msg}, column {error.colno}). Write one object per line, "
            "or one array of objects."
        ) from None
    except RecursionError:
        raise UserError(f"{path}, line {first_line_number}: the JSON is nested too deeply. Flatten it.") from None


def _read_json(path: str) -> Iterator[Record]:
    """An array or one object per line, whichever the content is: both go by both names."""
    lines = _lines(path)
    first = next(lines, None)
    if first is None:
        return
    if first[1].lstrip().startswith("["):
        with open_text(path) as text:
            rows = _parse_json(text.read(), path, 1)
        yield from _numbered(rows, path)
    else:
        for number, line in chain([first], lines):
            yield _record(_parse_json(line, path, number), path, f"line {number}")


def _read_text(path: str) -> Iterator[Record]:
    for number, line in _lines(path):
        yield Record(f"line {number}", {"text": line})


def _read_table(path: str, usual_separator: str) -> Iterator[Record]:
    heading = next(_lines(path), (0, ""))[1]
    separator = max((usual_separator, ",", ";", "\t"), key=heading.count)
    csv.field_size_limit(2**31 - 1)
    with open_text(path) as text:
        # A header with spaces after its separators shows that they belong to the layout, not to the cells.
        table = csv.reader(text, delimiter=separator, skipinitialspace=f"{separator} " in heading, strict=True)
        header: list[str] = []
        try:
            for cells in table:
                place = f"line {table.line_num}"
                if not any(cell.strip() for cell in cells):
                    continue
                if not header:
                    header = [cell.strip() for cell in cells]
                    if repeated := [name for name in header if name and header.count(name) > 1]:
                        raise UserError(f"{path}, {place}: two columns are named {repeated[0]!r}. Rename one.")
                elif len(cells) != len(header):
                    raise UserError(
                        f"{path}, {place}: {len(cells)} cells under a header of {len(header)}. The first line must "
                        f"name the columns, and a cell that holds {separator!r} needs double quotes around it."
                    )
                else:
                    yield Record(place, {name: cell for name, cell in zip(header, cells, strict=True) if name})
        except csv.Error as error:
            raise UserError(
                f"{path}, line {table.line_num}: {error}. Put the cell in double quotes, and double those inside it."
            ) from None


def _read_parquet(path: str) -> Iterator[Record]:
    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024)
        yield from _numbered((row for batch in batches for row in batch.to_pylist()), path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}. Export it again.") from None


_READERS: dict[str, Callable[[str], Iterator[Record]]] = {
    ".jsonl": _read_json,
    ".json": _read_json,
    ".csv": partial(_read_table, usual_separator=","),
    ".tsv": partial(_read_table, usual_separator="\t"),
    ".parquet": _read_parquet,
    ".txt": _read_text,
}
