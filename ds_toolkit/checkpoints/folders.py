"""Manage a run's `checkpoint-N` folders: find the latest, rename damaged checkpoints, and delete old checkpoints."""

import re

from ds_toolkit.checkpoints.storage import Storage, set_aside
from ds_toolkit.checkpoints.store import Checkpoint, is_unfinished
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.urls import Location, matching


def path_of(folder: Location, step: int) -> Location:
    return folder / f"checkpoint-{step}"


def step_of(path: Location) -> int:
    """Return the N of a folder called checkpoint-N, or -1 for any other name."""
    found = re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name)
    return int(found[1]) if found else -1


def steps_in(folder: Location) -> list[int]:
    """Return the step numbers of the folder's checkpoints, oldest first."""
    with explaining_os_errors(f"Cannot list {folder}", "Check its disk or its store, and your permissions."):
        return sorted({step_of(path) for path in matching(folder, "checkpoint-*") if not is_unfinished(path)} - {-1})


def complete_steps_in(folder: Location) -> list[int]:
    """Return the step numbers of the folder's checkpoints that have all their files, oldest first.

    Only the files' sizes are checked, not their checksums.
    """
    return [step for step in steps_in(folder) if not Checkpoint(path_of(folder, step)).damage()]


def open_verified(path: Location, world: World) -> Checkpoint:
    """Open a checkpoint, and refuse it if a file is missing or fails its checksum. All ranks call this."""
    checkpoint = Checkpoint(path)
    if damage := checkpoint.find_damage(world):
        raise UserError(f"{path} is not a whole checkpoint: {damage}. Name another checkpoint-N folder.")
    return checkpoint


def find_latest(folder: Location, world: World) -> Checkpoint | None:
    """Return the newest undamaged checkpoint in the folder, or None. All ranks call this."""
    for step in reversed(world.on_main(lambda: steps_in(folder))):
        checkpoint = Checkpoint(path_of(folder, step))
        if not (damage := checkpoint.find_damage(world)):
            return checkpoint
        notify(f"Passing over {checkpoint.path}: {damage}.")
    notify(f"There is no checkpoint in {folder}, so training starts afresh.")
    return None


def set_aside_later_checkpoints(storage: Storage, resumed_step: int) -> None:
    """Clean up the output folder before training continues from `resumed_step`.

    Temporary folders that a killed run left behind are deleted. Checkpoints of later steps, which were found damaged,
    are renamed, because the resumed run will write new checkpoints under their names.
    """
    storage.delete_leftovers()
    for path in (path_of(storage.root, step) for step in steps_in(storage.root) if step > resumed_step):
        notify(f"Moved {path} to {set_aside(storage, path)}.")


def prune(storage: Storage, limit: int | None, best_step: int | None, superseded: int | None) -> None:
    """Delete all but the newest `limit` complete checkpoints. The checkpoint of `best_step` is always kept.

    `superseded` is the step of a checkpoint that was saved only by the clock, and is deleted whatever the limit.
    """
    count = max(0, limit or 0)
    steps = complete_steps_in(storage.root) if count or superseded else []
    others = [step for step in steps if step != superseded]
    kept = {best_step, *(others[-count:] if count else others)}
    for step in steps:
        if step not in kept:
            storage.delete(path_of(storage.root, step))
