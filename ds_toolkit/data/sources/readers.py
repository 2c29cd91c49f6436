"""Files, datasets and lists as sources of records."""

import logging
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
from ds_toolkit.data.formats import binary, lines
from ds_toolkit.data.formats.json_rows import numbered, read_json
from ds_toolkit.data.formats.lines import TextFile
from ds_toolkit.data.formats.tables import Table
from ds_toolkit.data.records import Reading, Record, Source
from ds_toolkit.data.sources.locate import TEXTS, DataFile, find_files, find_splits, is_saved_dataset
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils.files import checksum, expanded, explaining_unreadable

logger = logging.getLogger(__name__)

Scan = Callable[[], Iterator[Record]]
_VALIDATION_NAMES = ("validation", "valid", "val", "dev", "eval")
# Plain text shows in this many lines that it is no JSON, which spares it a pass.
_GLANCED_LINES = 200


def file_source(name: str, flag: str, reading: Reading | None = None, split: str | None = None) -> Source:
    reading = reading or Reading()
    if is_saved_dataset(expanded(name)):
        splits = dataset_sources(name, None, reading)
        if len(splits) > 1 and split not in splits:
            raise UserError(f"{flag}: {name} has the splits {', '.join(splits)}. Name one of their folders.")
        return splits.get(str(split)) or next(iter(splits.values()))
    return _files_source(find_files(name, flag, split, reading), name, reading)


def folder_sources(name: str, reading: Reading) -> dict[str, Source]:
    if is_saved_dataset(expanded(name)):
        return dataset_sources(name, None, reading)
    return {split: _files_source(files, name, reading) for split, files in find_splits(name, reading).items()}


def _files_source(files: list[DataFile], name: str, reading: Reading) -> Source:
    if reading.document_per and not any(file.format in TEXTS for file in files):
        logger.info(f"--document_per applies to .txt and .md files, and {name} has none.")
    return Source.joined([_file_source(file, reading) for file in files], f"{name} ({len(files)} files)")


def _file_source(file: DataFile, reading: Reading) -> Source:
    scans: list[Scan] = []
    paths = () if file.format in ("parquet", "tokens") else (file.path, file.target)
    texts = [TextFile(path, reading) for path in paths if path]

    def scan() -> Iterator[Record]:
        # A file is looked over once, when it is first read.
        scans[:] = scans or [_open(file, texts, reading)]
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


def _open(file: DataFile, texts: list[TextFile], reading: Reading) -> Scan:
    if file.format == "parquet":
        return partial(binary.read_parquet, file.path)
    if file.format == "tokens":
        return partial(binary.read_tokens, file.path, reading.block_length)
    text = texts[0]
    if file.format in TEXTS and (unit := reading.document_per or ("file" if file.format == "markdown" else None)):
        by_line = partial(lines.read_plain_text, text)
        return by_line if unit == "line" else partial(lines.read_documents, text, unit == "paragraph")
    if file.format == "aligned":
        target = texts[1] if file.target else None
        if target:
            lines.require_aligned(text, target)
        return partial(lines.read_aligned, text, target)
    if file.format == "json" or (file.format == "text" and _holds_json(text)):
        return partial(read_json, text)
    table = Table.of(text, "," if file.format == "csv" else "\t")
    if table is None or (file.format == "text" and not table.is_certain()):
        return partial(lines.read_plain_text, text) if file.format == "text" else lambda: iter(())
    table.announce()
    return partial(table.records, table.has_bare_quotes())


def _holds_json(text: TextFile) -> bool:
    """Whether a .txt file is JSON, most of whose rows have known columns."""
    starts = [line.lstrip()[0] for line in islice(text.lines(), _GLANCED_LINES) if line and line.strip()]
    if not starts or not (starts[0] in "{[" or 2 * starts.count("{") > len(starts)):
        return False
    has_known_column = Counter[bool]()
    # Reading the file gives this error again, if its rows so far show that it is JSON.
    with suppress(UserError):
        for record in read_json(text):
            has_known_column[not text.reading.columns.isdisjoint(map(plain_name, record.fields))] += 1
    return has_known_column[True] > has_known_column[False]


def dataset_sources(
    name: str, configuration: str | None, reading: Reading | None = None, named: Mapping[str, str] | None = None
) -> dict[str, Source]:
    """The splits of a `datasets` name or folder. `named` says which of them, or what slice, stands for ours."""
    path = expanded(name)
    try:
        loaded = (
            datasets.load_from_disk(str(path)) if is_saved_dataset(path) else datasets.load_dataset(name, configuration)
        )
    except Exception as error:
        raise UserError(f"Cannot load the dataset {name}: {first_line(error)}. Check --dataset_name.") from error
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    held_out = next((split for split in _VALIDATION_NAMES if split in splits), None)
    chosen = {"validation" if split == held_out else str(split): (str(split), rows) for split, rows in splits.items()}
    for ours, theirs in (named or {}).items():
        chosen[ours] = theirs, _sliced(splits, theirs, name)
    return {ours: dataset_source(f"{name} ({theirs})", rows, reading) for ours, (theirs, rows) in chosen.items()}


def _sliced(splits: dict[str, datasets.Dataset], wanted: str, name: str) -> datasets.Dataset:
    """The rows that an expression of `datasets` selects, such as train[:20%]."""
    try:
        slices = datasets.ReadInstruction.from_spec(wanted).to_absolute({key: len(v) for key, v in splits.items()})
    except (ValueError, AssertionError) as error:
        raise UserError(f"Cannot take {wanted} of {name}: {first_line(error)}. Name one of its splits.") from None
    return datasets.concatenate_datasets([splits[each.splitname].select(range(each.from_, each.to)) for each in slices])


def dataset_source(name: str, rows: datasets.Dataset, reading: Reading | None = None) -> Source:
    scan = partial(_with_class_names, _undecoded(rows.with_format(None)))
    return Source(name, scan, partial(str, fingerprint_of(rows)), bool(reading and reading.skips_bad_rows))


def _undecoded(rows: datasets.Dataset) -> datasets.Dataset:
    """The rows with each image as it is stored: its bytes, or its path."""

    def plain(kind: Any) -> Any:
        if isinstance(kind, datasets.List):
            return replace(kind, feature=plain(kind.feature))
        return datasets.Image(decode=False) if isinstance(kind, datasets.Image) else kind

    for name, kind in rows.features.items():
        rows = rows if plain(kind) == kind else rows.cast_column(name, plain(kind))
    return rows


def listed_source(name: str, rows: list[Any], reading: Reading | None = None) -> Source:
    return Source(name, partial(numbered, rows), partial(Hasher.hash, rows), bool(reading and reading.skips_bad_rows))


def _with_class_names(rows: datasets.Dataset) -> Iterator[Record]:
    return with_class_names(numbered(map(binary.as_written, rows)), rows.features.to_dict())
