"""Choosing the output folder, and refusing one in which a run would overwrite something."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ds_toolkit.errors import UserError

RUNS = Path("runs")
CHOOSE_ANOTHER = "Choose another --output_dir."
# For the ranks of a run that was just killed to be gone.
_LOCK_SECONDS = 3

METRICS = "metrics.jsonl"
RUN = "run.json"
LOSS_CURVE = "loss.png"
EVALUATION = "eval_results.json"
PREDICTIONS = "predictions.jsonl"

MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "model*.safetensors",
    "adapter_model.safetensors",
    "pytorch_model*.bin",
    "tokenizer.json",
    "chat_template.jinja",
    "modules.json",
)
BESIDE_A_MODEL = (
    *("model.safetensors.index.json", "special_tokens_map.json", "added_tokens.json", "vocab.json", "vocab.txt"),
    *("merges.txt", "*.model", "*.spm", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("softmax_head.*", *(f"[0-9]_{layer}" for layer in ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"))),
)
# Left by a run that finished, and by one that may not have.
RESULTS = (RUN, *MODEL_FILES, LOSS_CURVE, EVALUATION, PREDICTIONS)
PROGRESS = (METRICS, "checkpoint-*")


def new_folder(label: str) -> Path:
    """The first free runs/LABEL-N."""
    for number in count(1):
        folder = RUNS / f"{label}-{number}"
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"Cannot create {folder}: {error.strerror}. Choose a folder with --output_dir.") from None
        break
    return folder


def require_room(folder: Path, patterns: tuple[str, ...], remedy: str) -> None:
    """Refuse a folder that holds any of these, or that cannot be written. Creates nothing."""
    taken = [path.name for pattern in patterns for path in sorted(folder.glob(pattern))]
    if taken:
        raise UserError(f"{folder} already holds a run or a model ({taken[0]}), which stays untouched. {remedy}")
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output_dir.") from None


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def held(folder: Path) -> Iterator[None]:
    """Lock a folder for this process, until it ends in whatever way.

    Folders that this made and that stay empty are removed.
    """
    require_room(folder, (), CHOOSE_ANOTHER)
    with ExitStack() as undo:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            undo.callback(remove_if_empty, missing)
        folder.mkdir(parents=True, exist_ok=True)
        try:
            undo.enter_context(FileLock(folder / ".lock", timeout=_LOCK_SECONDS))
        except Timeout:
            raise UserError(
                f"Another run is writing to {folder}. Wait for it, or choose another --output_dir. If none is, this "
                f"filesystem does not release a killed run's lock: delete {folder / '.lock'}."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot lock {folder}: {error.strerror}. {CHOOSE_ANOTHER}") from None
        undo.callback((folder / ".lock").unlink, missing_ok=True)
        yield


def swap_folder(parent: Path) -> str:
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.mkdtemp(prefix="nvme-swap-", dir=parent)
    except OSError as error:
        raise UserError(f"Cannot write to {parent}: {error.strerror}. Choose a folder with --nvme_path.") from None
