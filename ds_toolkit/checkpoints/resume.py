"""Choose and lock a run's output folder, and find the checkpoint that the run resumes from."""

import os
import socket
import tempfile
import time
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypeVar

from ds_toolkit.checkpoints import folders, output_folder
from ds_toolkit.checkpoints.launches import LAUNCHES, launches_by, torchrun_agents
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, CHOOSE_ANOTHER, CONFIG, PROGRESS, RECOVERIES, RESULTS
from ds_toolkit.checkpoints.storage import Disk, Storage
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.restart import restarted_folder
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, explaining_os_errors
from ds_toolkit.utils.files import expanded
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.urls import CHECK_ACCESS, Location, at_url, is_url, matching

# A network filesystem may take a moment to show a new file on another machine.
_PROBE_SECONDS = 5
# The files of an unfinished run that tell its next launch about the earlier ones.
RESTART_LOGS = (LAUNCHES, RECOVERIES)
_CARDS = ("README.md", "model_card*.md")
T = TypeVar("T")


def prepare_output_dir(
    settings: Settings, world: World, cleanup: ExitStack, takes_url: bool = False
) -> tuple[Storage, Checkpoint | None]:
    """Lock the output folder, and return the folder and the checkpoint to resume from (or None). All ranks call this.

    A folder in which the run would overwrite anything is refused. The lock is released when the `ExitStack` named
    `cleanup` closes, so the caller must keep that stack open until the run ends. A caller that sets `takes_url` must
    call `Storage.push` after it has written files.
    """
    if not settings.writes_files:
        return Disk(Path(cleanup.enter_context(tempfile.TemporaryDirectory()))), None
    agents = torchrun_agents(world)
    if takes_url and settings.do_train and is_url(settings.output_dir):
        # Imported here, because it imports fsspec's libraries.
        from ds_toolkit.checkpoints.object_store.bucket import Bucket

        bucket = Bucket.open(str(settings.output_dir), world, agents, bool(restarted_folder()), cleanup)
        return bucket, _find_checkpoint(bucket, settings, world, agents)

    folder = world.on_main(lambda: _choose_and_lock_folder(settings, agents, cleanup))
    if not settings.do_train:
        written = (output_folder.EVALUATION, *([output_folder.PREDICTIONS] if settings.do_predict else []))
        world.on_main(lambda: _require_folder_for_evaluation(folder, written))
        return Disk(folder), None
    require_shared_folder(folder, world, "--output_dir", ", or an s3:// URL" if takes_url else "")
    return Disk(folder), _find_checkpoint(Disk(folder), settings, world, agents)


def _find_checkpoint(storage: Storage, settings: Settings, world: World, agents: set[str]) -> Checkpoint | None:
    """Return the checkpoint to resume from, and refuse a folder in which training would overwrite anything."""
    root, request = storage.root, settings.resume_from_checkpoint

    def on_main(work: Callable[[], T]) -> T:
        remedy = "Check its disk and permissions." if isinstance(root, Path) else CHECK_ACCESS
        return world.on_main(explaining_os_errors(f"Cannot use {root}", remedy)(work))

    on_main(lambda: storage.pull((*RESTART_LOGS, *_CARDS)))
    if by_torchrun := on_main(lambda: launches_by(storage.local, agents)):
        notify("torchrun has restarted the ranks.")
    if by_torchrun or restarted_folder():
        request = "latest" if not request or on_main(lambda: folders.complete_steps_in(root)) else request
    if settings.replace_run and not request:
        on_main(lambda: _set_run_aside(storage, settings))
    checkpoint = None
    if request == "latest":
        checkpoint = folders.find_latest(root, world)
    elif request:
        checkpoint = folders.open_verified(at_url(request) if is_url(request) else expanded(request), world)
    on_main(lambda: _require_folder_for_training(root, request, checkpoint))
    if not request:
        on_main(lambda: delete_restart_logs(storage))
    on_main(lambda: storage.pull((output_folder.COMPLETIONS,)))
    return checkpoint


def delete_restart_logs(storage: Storage) -> None:
    for name in RESTART_LOGS:
        (storage.local / name).unlink(missing_ok=True)
    storage.push()


def with_first_global_batch(settings: Settings, storage: Storage, world: World) -> Settings:
    """If torchrun has restarted a run that has no checkpoint yet, return the settings with its first global batch size.

    The default depends on the number of ranks, which may have changed. All ranks call this.
    """
    agents = torchrun_agents(world)
    earlier = world.on_main(lambda: launches_by(storage.local, agents))
    # A launch records its batch size in rows, so --packing must not convert it again.
    return replace(settings, global_batch_size=earlier[0].global_batch_size, packing=False) if earlier else settings


def _set_run_aside(storage: Storage, settings: Settings) -> None:
    """Move an earlier run's files into a new subfolder, for --replace_run. Other files, such as data, are not moved."""
    run_files = (output_folder.RUN, *PROGRESS, "*.safetensors", "pytorch_model*.bin")
    if any(path for pattern in run_files for path in matching(storage.root, pattern)):
        notify(f"Moved the earlier run to {_move_aside(storage, settings, (*RESULTS, *PROGRESS))}.")


def set_results_aside(storage: Storage, settings: Settings) -> None:
    """Move a finished run's model and results into a subfolder, so that further training does not overwrite them.

    The run's checkpoints are not moved.
    """
    if (storage.root / output_folder.RUN).exists():
        notify(f"Moved the finished run's model and results to {_move_aside(storage, settings, RESULTS)}.")


def _move_aside(storage: Storage, settings: Settings, patterns: tuple[str, ...]) -> Location:
    """Move an earlier run's files into a new subfolder named replaced-N, and return that subfolder.

    This moves the files that match `patterns`, the model's auxiliary files such as its vocabulary, and the model card.
    A file stays in place if it is an input of the current run, such as its --train_file.
    """
    values = (item for value in settings.as_dict().values() for item in (value if isinstance(value, list) else [value]))
    named = (value for value in values if isinstance(value, str) and (is_url(value) or os.path.exists(value)))
    inputs = set(map(os.path.realpath, named))
    folder, card = storage.root, output_folder.card_path(storage.local)
    found = {
        path for pattern in (*patterns, *output_folder.AUXILIARY_MODEL_FILES) for path in matching(folder, pattern)
    }
    earlier = {path for path in found if path.is_dir() or os.path.realpath(str(path)) not in inputs}
    if card.exists():
        earlier.add(folder / card.name)
    model = Path(settings.model_name).resolve()
    moved = (path.resolve() for path in earlier if isinstance(path, Path))
    if model == storage.local.resolve() or any(map(model.is_relative_to, moved)):
        raise UserError(f"The model to train is part of the run in {folder} that would be replaced. {CHOOSE_ANOTHER}")
    aside = next(path for number in count(1) if not (path := folder / f"replaced-{number}").exists())
    # Move run.json first, so that a folder that still has run.json also has the rest of that run.
    for path in sorted(earlier, key=lambda path: path.name != output_folder.RUN):
        storage.move(path, aside / path.name)
    return aside


def _choose_and_lock_folder(settings: Settings, agents: set[str], cleanup: ExitStack) -> Path:
    """Choose the output folder, and lock it until `cleanup` closes.

    A restarted run keeps its earlier folder. Any other run uses --output_dir, or else a new folder under runs/.
    """
    if inherited := restarted_folder():
        folder = inherited
    elif settings.output_dir:
        folder = expanded(settings.output_dir)
    elif settings.resume_from_checkpoint == "latest":
        raise UserError("--resume_from_checkpoint latest looks in the run's folder. Name it with --output_dir.")
    elif restarted := [path for path in output_folder.RUNS.glob("*") if agents and launches_by(path, agents)]:
        folder = restarted[0]
    else:
        folder = output_folder.new_folder(Path(settings.model_name).resolve().name)
        cleanup.callback(output_folder.remove_if_empty, folder)
    cleanup.enter_context(output_folder.held(folder))
    return folder


def require_shared_folder(folder: Path, world: World, flag: str, alternative: str = "") -> None:
    """Refuse a folder that the ranks on some machine cannot see. All ranks call this."""
    if world.size == world.local_size:
        return
    probe = folder / world.on_main(lambda: f".probe-{uuid.uuid4().hex}")

    def sees_probe() -> bool:
        deadline = time.monotonic() + _PROBE_SECONDS
        # List the folder instead of testing the path: NFS caches a missing name for a minute.
        while not (seen := probe in folder.glob(".probe-*")) and time.monotonic() < deadline:
            time.sleep(0.2)
        return seen

    world.on_main(probe.touch)
    answers = world.gather((sees_probe(), socket.gethostname()))
    world.on_main(probe.unlink)
    for rank, (seen, host) in enumerate(answers):
        if not seen:
            raise UserError(
                f"Rank {rank} on {host} does not see the first rank's {folder}, and every rank must write files "
                f"there. Give an {flag} on a filesystem that all machines share{alternative}."
            )


def _require_folder_for_evaluation(folder: Path, written: tuple[str, ...]) -> None:
    """Refuse a folder that already has evaluation results, or that holds an unfinished training run."""
    output_folder.refuse_overwrite(folder, written, CHOOSE_ANOTHER)
    has_ended = any((folder / name).exists() for name in (output_folder.RUN, CONFIG, ADAPTER_CONFIG))
    if folders.complete_steps_in(folder) and not has_ended:
        raise UserError(
            f"{folder} holds an unfinished run, which would overwrite these scores when it is resumed. {CHOOSE_ANOTHER}"
        )


def _require_folder_for_training(folder: Location, request: str | None, checkpoint: Checkpoint | None) -> None:
    """Refuse a folder in which this run would overwrite an earlier run's results, logs or newer checkpoints."""
    if checkpoint is None and request:
        # An unfinished run that restarts after running out of memory may overwrite its own model, which it may have
        # saved before its final evaluation failed.
        if (folder / output_folder.RUN).exists() or not (folder / RECOVERIES).exists():
            output_folder.refuse_overwrite(folder, RESULTS, CHOOSE_ANOTHER)
    elif checkpoint is None or not checkpoint.is_in(folder):
        remedy = "Choose another --output_dir, or continue that run with --resume_from_checkpoint latest."
        output_folder.refuse_overwrite(folder, RESULTS + PROGRESS, remedy)
    elif request != "latest" and (
        newer := [step for step in folders.complete_steps_in(folder) if step > checkpoint.step]
    ):
        newest = folders.path_of(folder, newer[-1])
        raise UserError(f"Resuming from {checkpoint.path} here would overwrite {newest}. {CHOOSE_ANOTHER}")
