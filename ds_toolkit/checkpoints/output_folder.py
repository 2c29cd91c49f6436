"""Manage a run's output folder: define its file names, lock it, and refuse it if the run would overwrite files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.urls import Location, matching

RUNS = Path("runs")
CHOOSE_ANOTHER = "Choose another --output_dir."
# How long to wait for the lock, since the ranks of a run that was just killed may still be exiting.
_LOCK_SECONDS = 3

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
METRICS = "metrics.jsonl"
EVALUATIONS = "evaluations.jsonl"
RUN = "run.json"
LOSS_CURVE = "loss.png"
EVALUATION = "eval_results.json"
PREDICTIONS = "predictions.jsonl"
# The file that records the settings that an unfinished run has changed to recover from running out of memory.
RECOVERIES = ".recoveries.json"
COMPLETIONS = "completions.jsonl"

MODEL_FILES = (
    CONFIG,
    ADAPTER_CONFIG,
    "quantization_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "model*.safetensors",
    "adapter_model.safetensors",
    "pytorch_model*.bin",
    "tokenizer.json",
    "chat_template.jinja",
    "modules.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
AUXILIARY_MODEL_FILES = (
    *PROCESSOR_FILES,
    *("model.safetensors.index.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "*.spm", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("softmax_head.*", *(f"[0-9]_{layer}" for layer in ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"))),
)
# RESULTS are written when a run finishes, and PROGRESS while it trains.
RESULTS = (RUN, *MODEL_FILES, LOSS_CURVE, EVALUATION, PREDICTIONS)
PROGRESS = (METRICS, EVALUATIONS, COMPLETIONS, "checkpoint-*")


def signed(card: str) -> str:
    """Return a model card's text with a checksum of that text appended.

    While the checksum still matches, the toolkit knows that nobody has edited the card, and may overwrite it.
    """
    return f"{card}<!-- Written by ds_toolkit: {xxhash.xxh3_64_hexdigest(card.encode())} -->\n"


def is_generated_card(path: Path) -> bool:
    """Return whether the file is a model card that the toolkit wrote and that nobody has edited since."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text == signed(text.rpartition("<!--")[0])


def card_names() -> Iterator[str]:
    """Yield the file names for a model card, in order of preference."""
    return chain(("README.md", "model_card.md"), (f"model_card-{number}.md" for number in count(2)))


def card_path(folder: Path) -> Path:
    """Return the path at which to write a model card without overwriting a user's file.

    It is the first of README.md, model_card.md and so on that is missing or is an unedited card from the toolkit.
    """
    return next(path for name in card_names() if not os.path.lexists(path := folder / name) or is_generated_card(path))


def new_folder(label: str) -> Path:
    """Create and return runs/LABEL-N, with the lowest N that is unused."""
    for number in count(1):
        folder = RUNS / f"{label}-{number}"
        with explaining_os_errors(f"Cannot create {folder}", "Name an --output_dir."), suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


def refuse_overwrite(folder: Location, patterns: tuple[str, ...], remedy: str) -> None:
    """Refuse an output folder that is not writable, or that has a file matching one of the globs in `patterns`.

    The folder need not exist, and this function does not create it.
    """
    if found := [path.name for pattern in patterns for path in matching(folder, pattern)]:
        raise UserError(f"{folder} already holds a run or a model ({found[0]}), which stays untouched. {remedy}")
    if not isinstance(folder, Path):
        return
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with explaining_os_errors(f"Cannot write to {folder}", CHOOSE_ANOTHER):
        tempfile.TemporaryFile(dir=existing).close()


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Create an output folder, and lock it against other runs for the `with` block.

    The lock is released when the block ends or the process is killed. If this function created the folder or its
    parents, and they are still empty when the block ends, they are removed.
    """
    refuse_overwrite(folder, (), CHOOSE_ANOTHER)
    with ExitStack() as undo:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            undo.callback(remove_if_empty, missing)
        undo.enter_context(locked(folder, folder, "--output_dir"))
        undo.callback((folder / ".lock").unlink, missing_ok=True)
        yield


def locked(folder: Path, written: Path, flag: str) -> AbstractContextManager[object]:
    """Lock `folder` against other runs, and return a context manager that releases the lock.

    `written` and `flag` are only for error messages. `written` is the path that the run writes, and `flag` is the
    command-line flag that gave that path.
    """
    with explaining_os_errors(f"Cannot lock {folder}", f"Choose another {flag}."):
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout):
            return FileLock(folder / ".lock").acquire(_LOCK_SECONDS)
    raise UserError(
        f"Another run is writing to {written}. Wait for it, or choose another {flag}. If no run is active, this "
        f"filesystem does not release a killed run's lock: delete {folder / '.lock'}."
    )


def swap_folder(parent: Path) -> str:
    """Create a new folder for DeepSpeed's NVMe swap files inside `parent`, and return its path."""
    with explaining_os_errors(f"Cannot write to {parent}", "Choose a folder with --nvme_path."):
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="nvme-swap-", dir=parent)
