"""`checkpoint-N` folders: the Trainer's own, plus a manifest that is written last and says what run they continue."""

import json
import shutil
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState

from ds_toolkit.errors import UserError
from ds_toolkit.files import write_json
from ds_toolkit.world import World

MANIFEST = "checkpoint.json"
FORMAT_VERSION = 1


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = [path for path in folder.glob("checkpoint-*") if path.name.removeprefix("checkpoint-").isdigit()]
    return sorted(numbered, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def read_manifest(checkpoint: Path) -> dict[str, Any] | None:
    """None unless every file that it lists is there at its size."""
    try:
        manifest: dict[str, Any] = json.loads((checkpoint / MANIFEST).read_text())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UserError(f"{checkpoint} was written by a newer ds_toolkit. Upgrade to read it.")
        is_whole = all((checkpoint / name).stat().st_size == size for name, size in manifest["files"].items())
    except (OSError, ValueError, KeyError):
        return None
    return manifest if is_whole else None


def find_checkpoint(request: str, output_dir: Path, notify: Callable[[str], None]) -> Path | None:
    if request != "latest":
        if read_manifest(Path(request)) is None:
            raise UserError(f"{request} is not a whole checkpoint. Name a checkpoint-N folder, or give 'latest'.")
        return Path(request)
    for checkpoint in reversed(checkpoints_in(output_dir)):
        if read_manifest(checkpoint):
            return checkpoint
        notify(f"Passing over {checkpoint}, which is incomplete or damaged.")
    notify(f"There is no checkpoint in {output_dir}, so training starts afresh.")
    return None


def step_of(checkpoint: Path) -> int:
    return int((read_manifest(checkpoint) or {})["step"])


def set_aside_incomplete(output_dir: Path, notify: Callable[[str], None]) -> None:
    """The run will write folders of these names. They may be another program's checkpoints, so they are kept."""
    for checkpoint in checkpoints_in(output_dir):
        if read_manifest(checkpoint) is None:
            names = (checkpoint.with_name(f"set-aside-{number}-{checkpoint.name}") for number in count(1))
            notify(f"Moved {checkpoint} to {checkpoint.rename(next(name for name in names if not name.exists()))}.")


def require_same_run(checkpoint: Path, run: dict[str, Any]) -> None:
    manifest = read_manifest(checkpoint)
    assert manifest
    if not manifest["resumable"]:
        raise UserError(
            f"{checkpoint} holds weights only, as --save_only_model and NVMe offload write them. To train on with a "
            "new optimizer, give it as --model_name_or_path."
        )
    changes = [
        "the training rows or their tokens differ" if key == "rows" else f"{key} was {before}, and is {run.get(key)}"
        for key, before in manifest["run"].items()
        if before != run.get(key)
    ]
    if changes:
        raise UserError(
            f"{checkpoint} cannot continue this run: {'; '.join(changes)}. Restore those, or start a new run with the "
            "checkpoint as --model_name_or_path."
        )


class CheckpointSealer(TrainerCallback):
    """Writes the manifest once every rank has saved, and only then removes older checkpoints."""

    def __init__(self, world: World, run: dict[str, Any], limit: int | None) -> None:
        self.world, self.run, self.limit = world, run, limit

    def on_save(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.world.gather(None)
        self.world.on_main(lambda: self._seal(Path(args.output_dir), state, resumable=not args.save_only_model))

    def _seal(self, output_dir: Path, state: TrainerState, resumable: bool) -> None:
        checkpoint = output_dir / f"checkpoint-{state.global_step}"
        paths = sorted(path for path in checkpoint.rglob("*") if path.is_file() and path.name != MANIFEST)
        manifest = {
            "format_version": FORMAT_VERSION,
            "step": state.global_step,
            "resumable": resumable,
            "run": self.run,
            "files": {str(path.relative_to(checkpoint)): path.stat().st_size for path in paths},
        }
        write_json(checkpoint / MANIFEST, manifest)
        if self.limit and self.limit > 0:
            whole = [path for path in checkpoints_in(output_dir) if read_manifest(path)]
            for old in whole[: -self.limit]:
                if old.name != f"checkpoint-{state.best_global_step}":
                    shutil.rmtree(old)
