"""A run's `checkpoint-N` folders: finding the one to resume from, and clearing the others away."""

import logging
import shutil
from pathlib import Path

from ds_toolkit.checkpoints.store import Checkpoint, partial_path, set_aside
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError

logger = logging.getLogger(__name__)

# What a run that was killed may have been writing or deleting.
_LEFTOVERS = (".checkpoint-*.partial", ".weights", ".weights.partial", ".model.partial")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def steps_in(folder: Path) -> list[int]:
    """The steps of the folder's checkpoints, oldest first."""
    numbers = (path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*"))
    return sorted(int(number) for number in numbers if number.isdecimal() and number == str(int(number)))


def whole_steps_in(folder: Path) -> list[int]:
    """The steps of the checkpoints that are whole, going by their files' sizes alone."""
    return [step for step in steps_in(folder) if not Checkpoint(path_of(folder, step)).damage()]


def open_whole(path: Path, world: World) -> Checkpoint:
    checkpoint = Checkpoint(path)
    if damage := checkpoint.damage_seen_by(world):
        raise UserError(f"{path} is not a whole checkpoint: {damage}. Name another checkpoint-N folder.")
    return checkpoint


def find_latest(folder: Path, world: World) -> Checkpoint | None:
    for step in reversed(world.on_main(lambda: steps_in(folder))):
        checkpoint = Checkpoint(path_of(folder, step))
        if not (damage := checkpoint.damage_seen_by(world)):
            return checkpoint
        logger.info(f"Passing over {checkpoint.path}: {damage}.")
    logger.info(f"There is no checkpoint in {folder}, so training starts afresh.")
    return None


def set_aside_later_checkpoints(folder: Path, resumed_step: int) -> None:
    """Move aside the checkpoints beyond the resumed one. They were found damaged, and the run will want their names."""
    for pattern in _LEFTOVERS:
        for path in folder.glob(pattern):
            shutil.rmtree(path, ignore_errors=True)
    for path in (path_of(folder, step) for step in steps_in(folder) if step > resumed_step):
        logger.info(f"Moved {path} to {set_aside(path)}.")


def prune(folder: Path, limit: int | None, best_step: int | None) -> None:
    for step in whole_steps_in(folder)[:-limit] if limit and limit > 0 else []:
        if step != best_step:
            # Renamed first, so that no checkpoint is ever half there. NFS keeps a file that is open elsewhere.
            path = path_of(folder, step)
            shutil.rmtree(path.rename(partial_path(path)), ignore_errors=True)
