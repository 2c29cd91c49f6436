"""Opens files, `datasets` datasets and Python lists as a `Source`: a stream of raw rows that can be read again."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets.fingerprint import Hasher

from ds_toolkit.compat.arrow import fingerprint_of
from ds_toolkit.data.class_names import with_class_names
from ds_toolkit.data.fields import plain_name
from ds_toolkit.data.formats import binary, conll, lines
from ds_toolkit.data.formats.json_rows import numbered, read_json
from ds_toolkit.data.formats.tables import Table
from ds_toolkit.data.records import Reading, Record, Source
from ds_toolkit.data.sources.locate import TEXTS, DataFile, find_files, find_splits, is_saved_dataset
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils.files import checksum, explaining_unreadable, local_copy
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.urls import is_url

Scan = Callable[[], Iterator[Record]]
_VALIDATION_NAMES = ("validation", "valid", "val", "dev", "eval")
# The number of lines in which to look for an opening bracket before trying JSON, so that a plain text file is not
# parsed as JSON in full.
_GLANCED_LINES = 200


def file_source(name: str, flag: str, reading: Reading | None = None, split: str | None = None) -> Source:
    reading = reading or Reading()
    if is_saved_dataset(local_copy(name)):
        splits = dataset_sources(name, None, reading)
        if len(splits) > 1 and split not in splits:
            raise UserError(f"{flag}: {name} has the splits {', '.join(splits)}. Name one of their folders.")
        return splits.get(str(split)) or next(iter(splits.values()))
    return _files_source(find_files(name, flag, split, reading), name, reading)


def folder_sources(name: str, reading: Reading) -> dict[str, Source]:
    if is_saved_dataset(local_copy(name)):
        return dataset_sources(name, None, reading)
    return {split: _files_source(files, name, reading) for split, files in find_splits(name, reading).items()}


def _files_source(files: list[DataFile], name: str, reading: Reading) -> Source:
    if reading.document_per and not any(file.format in TEXTS for file in files):
        notify(f"--document_per applies to .txt and .md files, and {name} has none.")
    source = Source.joined([source_of_file(file, reading) for file in files], f"{name} ({len(files)} files)")
    # Show the URL, and not the path of the downloaded copy.
    return replace(source, name=name) if is_url(name) and len(files) == 1 else source


def source_of_file(file: DataFile, reading: Reading) -> Source:
    scans: list[Scan] = []
    paths = () if file.format in ("parquet", "tokens") else (file.path, file.target)
    texts = [lines.TextFile(path, reading) for path in paths if path]

    def scan() -> Iterator[Record]:
        # Detect the file's layout only once, when it is first read. `functools.cache` would not do, because the Python
        # API pickles this function to send it to the ranks.
        if not scans:
            scans.append(_open(file, texts, reading))
        return scans[0]()

    def digest() -> str:
        contents = (file.format, _checksum(file.path), file.target and _checksum(file.target))
        return str(Hasher.hash((contents, reading.identity())))

    def encodings() -> tuple[str, ...]:
        return tuple(text.encoding for text in texts)

    name = str(file.path) + (f" with {file.target.name}" if file.target else "")
    return Source(name, scan, digest, reading.skips_bad_rows, folder=file.path.parent, encodings=encodings)


def _checksum(path: Path) -> str:
    with explaining_unreadable(path):
        return checksum(path)


def _open(file: DataFile, texts: list[lines.TextFile], reading: Reading) -> Scan:
    """Work out how to parse a data file, such as a table's separator, and return a function that yields its rows."""
    if file.format == "parquet":
        return partial(binary.read_parquet, file.path)
    if file.format == "tokens":
        return partial(binary.read_tokens, file.path, reading.block_length)
    text = texts[0]
    by_line = partial(lines.read_lines, {"text": text})
    if file.format in TEXTS and (unit := reading.document_per or ("file" if file.format == "markdown" else None)):
        return by_line if unit == "line" else partial(lines.read_documents, text, unit == "paragraph")
    if file.format == "aligned":
        if file.target:
            lines.require_aligned(*texts)
        return partial(lines.read_lines, dict(zip(("source", "target"), texts, strict=False)))
    if file.format == "conll" or (file.format in ("text", "tsv") and conll.holds_tags(text)):
        return partial(conll.read_sentences, text)
    if file.format == "json" or (file.format == "text" and _holds_json(text)):
        return partial(read_json, text)
    table = Table.of(text, "," if file.format == "csv" else "\t")
    if table is None or (file.format == "text" and not table.is_certain()):
        return by_line if file.format == "text" else lambda: iter(())
    table.announce()
    return partial(table.records, table.has_bare_quotes())


def _holds_json(text: lines.TextFile) -> bool:
    """Return whether a .txt file contains JSON in which most rows have a recognised column name, such as "text"."""
    starts = [line.lstrip()[0] for line in islice(text.lines(), _GLANCED_LINES) if line and line.strip()]
    if not starts or not (starts[0] in "{[" or 2 * starts.count("{") > len(starts)):
        return False
    has_known_column = Counter[bool]()
    # The error can be ignored here: if the rows before it show that the file is JSON, reading the file later raises it
    # again.
    with suppress(UserError):
        for record in read_json(text):
            has_known_column[not text.reading.columns.isdisjoint(map(plain_name, record.fields))] += 1
    return has_known_column[True] > has_known_column[False]


def dataset_sources(
    name: str, configuration: str | None, reading: Reading | None = None, named: Mapping[str, str] | None = None
) -> dict[str, Source]:
    """Load a dataset by its `datasets` name or from a saved folder, and return a `Source` of rows for each split.

    `named` overrides which rows are used for "train", "validation" or "test". Its values are split names or slices,
    such as "train[:20%]".
    """
    path = local_copy(name)
    try:
        loaded = (
            datasets.load_from_disk(str(path)) if is_saved_dataset(path) else datasets.load_dataset(name, configuration)
        )
    except Exception as error:
        raise UserError(f"Cannot load the dataset {name}: {first_line(error)}. Check --dataset_name.") from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    held_out = next((split for split in _VALIDATION_NAMES if split in splits), None)
    chosen = {"validation" if split == held_out else str(split): (str(split), rows) for split, rows in splits.items()}
    for split_name, expression in (named or {}).items():
        chosen[split_name] = expression, _sliced(splits, expression, name)
    return {
        split_name: dataset_source(f"{name} ({expression})", rows, reading)
        for split_name, (expression, rows) in chosen.items()
    }


def _sliced(splits: dict[str, datasets.Dataset], expression: str, name: str) -> datasets.Dataset:
    """Return the rows that a `datasets` split expression selects, such as train[:20%]."""
    try:
        slices = datasets.ReadInstruction.from_spec(expression).to_absolute(
            {key: len(rows) for key, rows in splits.items()}
        )
    except (ValueError, AssertionError) as error:
        raise UserError(f"Cannot take {expression} of {name}: {first_line(error)}. Name one of its splits.") from None
    return datasets.concatenate_datasets([splits[part.splitname].select(range(part.from_, part.to)) for part in slices])


def dataset_source(name: str, rows: datasets.Dataset, reading: Reading | None = None) -> Source:
    scan = partial(_with_class_names, _undecoded(rows.with_format(None)))
    return Source(name, scan, partial(str, fingerprint_of(rows)), bool(reading and reading.skips_bad_rows))


def _undecoded(rows: datasets.Dataset) -> datasets.Dataset:
    """Turn off decoding, so that the dataset yields each image or audio clip as its stored bytes or path."""

    def plain(feature: Any) -> Any:
        if isinstance(feature, datasets.List):
            return replace(feature, feature=plain(feature.feature))
        if isinstance(feature, datasets.Audio):
            return datasets.Audio(decode=False)
        return datasets.Image(decode=False) if isinstance(feature, datasets.Image) else feature

    for name, feature in rows.features.items():
        if plain(feature) != feature:
            rows = rows.cast_column(name, plain(feature))
    return rows


def listed_source(name: str, rows: list[Any], reading: Reading | None = None) -> Source:
    return Source(name, partial(numbered, rows), partial(Hasher.hash, rows), bool(reading and reading.skips_bad_rows))


def _with_class_names(rows: datasets.Dataset) -> Iterator[Record]:
    return with_class_names(numbered(map(binary.as_written, rows)), rows.features.to_dict())
