"""Finds the data files that a flag names: a file, a folder, a glob pattern, or two files that are aligned by line."""

import re
from pathlib import Path
from typing import NamedTuple

from ds_toolkit.data.audio import SUFFIXES as AUDIO_SUFFIXES
from ds_toolkit.data.images import SUFFIXES as IMAGE_SUFFIXES
from ds_toolkit.data.records import Reading
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import COMPRESSIONS, existing_paths, local_copy
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import first_few

FORMATS = {
    **dict.fromkeys((".jsonl", ".json", ".ndjson"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".npy", ".npz"), "tokens"),
    **dict.fromkeys((".conll", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".txt", ".text"), "text"),
    **dict.fromkeys((".md", ".markdown"), "markdown"),
}
TEXTS = ("text", "markdown")
_SIDES = ((".source", ".target"), (".src", ".tgt"), (".src", ".trg"))
_LANGUAGE = re.compile(r"\.(?!py|sh|md|js)[a-z]{2}([_-][A-Za-z]{2,4})?")
_SPLITS = {"train": "train|training", "validation": "val|valid|validation|dev|eval", "test": "test"}
_NOT_DATA = re.compile(r"[._].*|(readme|license|sources|requirements|dataset_infos?|metadata)(\..*)?", re.IGNORECASE)
# Files that mark a run's output folder or a model folder. Such a folder is skipped, because its metrics, predictions
# and vocabulary would be mistaken for data.
_OUTPUT_MARKERS = ("run.json", "metrics.jsonl", "tokenizer_config.json", "trainer_state.json")
Languages = tuple[str | None, str | None]


class DataFile(NamedTuple):
    """The path of one data file, and its format, such as "csv"."""

    path: Path
    format: str
    # For the "aligned" format, the file that holds the target of each line.
    target: Path | None = None


def _suffix(path: Path) -> str:
    """Return a file's suffix, ignoring a compression suffix such as .gz."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix


def _with_suffix(path: Path, suffix: str) -> Path:
    """Return the path with its suffix replaced. A compression suffix is kept."""
    stem, _, packing = path.name.rpartition(_suffix(path))
    return path.with_name(stem + suffix + packing)


def is_saved_dataset(path: Path) -> bool:
    return any((path / marker).exists() for marker in ("dataset_dict.json", "state.json"))


def _data_file(path: Path, languages: Languages) -> DataFile | None:
    """Return a path as a `DataFile`, or None if its suffix is not that of a known format."""
    suffix = _suffix(path)
    if suffix.lower() in FORMATS:
        return DataFile(path, FORMATS[suffix.lower()])
    source, target = languages
    # An mBART code such as en_XX also matches a file that ends in .en.
    named = [(f".{source}", f".{target}"), (f".{source}"[:3], f".{target}"[:3])] if source and target else []
    sides = [[_with_suffix(path, side) for side in pair] for pair in (*_SIDES, *named) if suffix in pair]
    for first, second in sorted(sides, key=lambda pair: not pair[1].is_file()):
        if first.is_file():
            return DataFile(first, "aligned", second if second.is_file() else None)
    if not _LANGUAGE.fullmatch(suffix) or named:
        return None
    siblings = {other for other in path.parent.iterdir() if _LANGUAGE.fullmatch(_suffix(other))} - {path}
    if found := sorted(_suffix(other)[1:] for other in siblings if other == _with_suffix(path, _suffix(other))):
        raise UserError(
            f"{path} could be translated into {' or '.join(found)}, or from that. Choose with --source_lang and "
            "--target_lang."
        )
    return None


def _candidate_files(folder: Path) -> list[Path]:
    """Return the files below a folder that may be data, sorted with numbers in numeric order."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    outputs = {path.parent for path in files if path.name in _OUTPUT_MARKERS} - {folder}

    def is_data(path: Path) -> bool:
        return outputs.isdisjoint(path.parents) and not any(map(_NOT_DATA.fullmatch, path.relative_to(folder).parts))

    found = [*filter(is_data, files)]
    suffixes = {_suffix(path).lower() for path in found}
    if suffixes & {*IMAGE_SUFFIXES, *AUDIO_SUFFIXES} and not suffixes & FORMATS.keys() - {".md"}:
        # This is a folder of images or clips, whose rows are in its metadata file.
        found = [path for path in files if path.stem == "metadata"] or found
    return sorted(found, key=_natural_sort_key)


def _natural_sort_key(path: Path) -> list[object]:
    return [
        int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", str(path), flags=re.ASCII))
    ]


def _is_markdown(path: Path) -> bool:
    return FORMATS.get(_suffix(path).lower()) == "markdown"


def _without_markdown(paths: list[Path], flag: str, reading: Reading) -> list[Path]:
    """Leave out Markdown files if there are other data files, because the Markdown usually only describes them."""
    others = {file.format for path in paths if (file := _data_file(path, reading.languages))} - {"markdown"}
    notes = [path.name for path in paths if _is_markdown(path)]
    if not (notes and others) or (others == {"text"} and reading.document_per):
        return paths
    notify(f"{flag} leaves out the Markdown beside other data: {first_few(notes, 4)}. To learn it, name it too.")
    return [path for path in paths if not _is_markdown(path)]


def _split_of(path: Path, folder: Path) -> str | None:
    """Return the split that a file's path names, or None if it names no split or several."""
    # Ignore a Markdown file's own name: "training.md" is a document about training, and not the train split.
    name = str((path.parent if _is_markdown(path) else path).relative_to(folder)).lower()
    found = [split for split, words in _SPLITS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name)]
    return found[0] if len(found) == 1 else None


def _files(paths: list[Path], name: str, flag: str, languages: Languages) -> list[DataFile]:
    files = list(dict.fromkeys(filter(None, (_data_file(path, languages) for path in paths))))
    if not files:
        remedy = f"Use names that end in {', '.join(FORMATS)}, or .source beside .target"
        if any(path.suffix.lower() in (".xlsx", ".xls", ".ods") for path in paths):
            remedy = 'Save the sheet as "CSV UTF-8"'
        raise UserError(f"{flag}: cannot tell the format of {name}. {remedy}.")
    for file in files:
        if file.path.suffix.lower() in COMPRESSIONS and file.path.with_suffix("") in {other.path for other in files}:
            raise UserError(f"{flag}: {file.path} is there unpacked too, and would count twice. Choose with a pattern.")
    kinds = {file.format: file.path.name for file in files}
    # Mixed formats are suspect in two cases. Names that begin with the same word are probably exports of one dataset,
    # and a .txt file next to tables is seldom data.
    openings = {(re.split(r"[\W_]", file.path.name)[0], file.format) for file in files}
    is_doubtful = len(dict(openings)) < len(openings) or "text" in kinds
    if len(kinds) > 1 and is_doubtful and not kinds.keys() <= {*TEXTS}:
        raise UserError(
            f"{flag}: {name} has files of several formats ({', '.join(kinds.values())}), which may hold the same rows. "
            f"Name the files, or choose with a pattern, such as '*{files[0].path.suffix}'."
        )
    return files


def find_files(name: str, flag: str, split: str | None, reading: Reading) -> list[DataFile]:
    paths = []
    for path in sorted(existing_paths(name, flag), key=_natural_sort_key):
        paths += _files_of_split(path, flag, split, reading) if path.is_dir() else [path]
    return _files(_without_markdown(paths, flag, reading), name, flag, reading.languages)


def _files_of_split(folder: Path, flag: str, split: str | None, reading: Reading) -> list[Path]:
    """Return the files of a folder that belong to one split.

    Files that are named after another split are left out, so that a run never trains on the test rows or validates on
    the training rows by accident.
    """
    candidates = _candidate_files(folder)
    recognised = [path for path in candidates if _data_file(path, reading.languages)]
    inside = _without_markdown(recognised or candidates, flag, reading)
    if any(map(_is_markdown, inside)):
        pages = [path.relative_to(folder) for path in sorted({*folder.rglob("*.md")} - {*inside})]
        if ignored := [str(page) for page in pages if not str(page).startswith(".")]:
            notify(
                f"{flag} leaves out Markdown files that do not look like data: {first_few(ignored, 4)}. To train on "
                "one, name it."
            )
    split_of = {path: _split_of(path, folder) for path in inside}
    kinds = set(split_of.values())
    if len(kinds) < 2 and (kinds <= {split, None} or "train" not in {*kinds, split}):
        return inside
    usable = kinds & {split, None}
    if len(usable) != 1:
        examples = ", ".join({name: path.name for path, name in split_of.items()}.values())
        raise UserError(f"{flag}: it is not clear which files of {folder} are meant ({examples}). Give a pattern.")
    others = [path.name for path in inside if split_of[path] not in usable]
    notify(f"{flag} leaves out what is named after another split: {first_few(others, 4)}.")
    return [path for path in inside if split_of[path] in usable]


def find_splits(name: str, reading: Reading) -> dict[str, list[DataFile]]:
    """Return the data files of --data_dir, by the split that their paths name."""
    folder, languages = local_copy(name), reading.languages
    # The key "" collects the files that are not named after one split.
    by_split: dict[str, list[Path]] = {}
    for path in _without_markdown(_candidate_files(folder), "--data_dir", reading):
        if _data_file(path, languages):
            by_split.setdefault(_split_of(path, folder) or "", []).append(path)
    unnamed = [path.name for path in by_split.pop("", [])]
    if not by_split:
        raise UserError(
            f"--data_dir: {name} has no data files named train, val or test. Rename them, or give them as --train_file."
        )
    if unnamed:
        notify(f"--data_dir leaves out what is not named after one split: {first_few(unnamed, 4)}.")
    return {split: _files(paths, name, "--data_dir", languages) for split, paths in by_split.items()}
