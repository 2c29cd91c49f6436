"""Manage a run's `checkpoint-N` folders: find the latest, rename damaged checkpoints, and delete old checkpoints."""

import shutil
from pathlib import Path

from ds_toolkit.checkpoints.store import Checkpoint, partial_path, set_aside
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.utils.notices import notify

# Temporary folders that a killed run may have been writing or deleting.
_LEFTOVERS = (".checkpoint-*.partial", ".weights", ".weights.partial", ".model.partial")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def steps_in(folder: Path) -> list[int]:
    """Return the step numbers of the folder's checkpoints, oldest first."""
    numbers = (path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*"))
    return sorted(int(number) for number in numbers if number.isdecimal() and number == str(int(number)))


def complete_steps_in(folder: Path) -> list[int]:
    """Return the step numbers of the folder's checkpoints that have all their files, oldest first.

    Only the files' sizes are checked, not their checksums.
    """
    return [step for step in steps_in(folder) if not Checkpoint(path_of(folder, step)).damage()]


def open_verified(path: Path, world: World) -> Checkpoint:
    """Open a checkpoint, and refuse it if a file is missing or fails its checksum. All ranks call this."""
    checkpoint = Checkpoint(path)
    if damage := checkpoint.find_damage(world):
        raise UserError(f"{path} is not a whole checkpoint: {damage}. Name another checkpoint-N folder.")
    return checkpoint


def find_latest(folder: Path, world: World) -> Checkpoint | None:
    """Return the newest undamaged checkpoint in the folder, or None. All ranks call this."""
    for step in reversed(world.on_main(lambda: steps_in(folder))):
        checkpoint = Checkpoint(path_of(folder, step))
        if not (damage := checkpoint.find_damage(world)):
            return checkpoint
        notify(f"Passing over {checkpoint.path}: {damage}.")
    notify(f"There is no checkpoint in {folder}, so training starts afresh.")
    return None


def set_aside_later_checkpoints(folder: Path, resumed_step: int) -> None:
    """Clean up the output folder before training continues from `resumed_step`.

    Temporary folders that a killed run left behind are deleted. Checkpoints of later steps, which were found damaged,
    are renamed, because the resumed run will write new checkpoints under their names.
    """
    for pattern in _LEFTOVERS:
        for path in folder.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)
    for path in (path_of(folder, step) for step in steps_in(folder) if step > resumed_step):
        notify(f"Moved {path} to {set_aside(path)}.")


def prune(folder: Path, limit: int | None, best_step: int | None) -> None:
    """Delete all but the newest `limit` complete checkpoints. The checkpoint of `best_step` is always kept."""
    if limit is None or limit <= 0:
        return
    for step in complete_steps_in(folder)[:-limit]:
        if step != best_step:
            # Rename before deleting, so that no half-deleted checkpoint is ever visible. Errors are ignored, because
            # NFS cannot delete a file that is open elsewhere.
            path = path_of(folder, step)
            shutil.rmtree(path.rename(partial_path(path)), ignore_errors=True)
