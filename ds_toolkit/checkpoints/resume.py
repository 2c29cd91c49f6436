"""Choose and lock a run's output folder, and find the checkpoint that the run resumes from."""

import os
import socket
import tempfile
import time
import uuid
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import psutil

from ds_toolkit.checkpoints import folders, output_folder
from ds_toolkit.checkpoints.output_folder import ADAPTER_CONFIG, CHOOSE_ANOTHER, CONFIG, PROGRESS, RESULTS
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.restart import restarted_folder
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import expanded
from ds_toolkit.utils.notices import notify

# The file that lists the torchrun agents that have trained in a folder. It is deleted when the run finishes.
LAUNCHES = ".launches"
# A network filesystem may take a moment to show a new file on another machine.
_PROBE_SECONDS = 5


def prepare_output_dir(settings: Settings, world: World, cleanup: ExitStack) -> tuple[Path, Checkpoint | None]:
    """Lock the output folder, and return the folder and the checkpoint to resume from (or None). All ranks call this.

    A folder in which the run would overwrite anything is refused. The lock is released when the `ExitStack` named
    `cleanup` closes, so the caller must keep that stack open until the run ends.
    """
    if not settings.writes_files:
        return Path(cleanup.enter_context(tempfile.TemporaryDirectory())), None
    agents = set(world.gather(_torchrun_agent())) - {""}
    folder = world.on_main(lambda: _choose_and_lock_folder(settings, agents, cleanup))
    if not settings.do_train:
        written = (output_folder.EVALUATION, *([output_folder.PREDICTIONS] if settings.do_predict else []))
        world.on_main(lambda: _require_folder_for_evaluation(folder, written))
        return folder, None

    require_shared_folder(folder, world, "--output_dir")
    request = settings.resume_from_checkpoint
    if by_torchrun := world.on_main(lambda: _has_run_in(folder, agents)):
        notify("torchrun has restarted the ranks.")
    if by_torchrun or restarted_folder():
        request = "latest" if not request or world.on_main(lambda: folders.complete_steps_in(folder)) else request
    if settings.replace_run and not request:
        world.on_main(lambda: _set_run_aside(folder, settings))
    checkpoint = None
    if request == "latest":
        checkpoint = folders.find_latest(folder, world)
    elif request:
        checkpoint = folders.open_verified(expanded(request), world)
    world.on_main(lambda: _require_folder_for_training(folder, request, checkpoint))
    if not request:
        world.on_main(lambda: (folder / output_folder.RECOVERIES).unlink(missing_ok=True))
    return folder, checkpoint


def _set_run_aside(folder: Path, settings: Settings) -> None:
    """Move an earlier run's files into a new subfolder, for --replace_run. Other files, such as data, are not moved."""
    run_files = (output_folder.RUN, *PROGRESS, "*.safetensors", "pytorch_model*.bin")
    if any(path for pattern in run_files for path in folder.glob(pattern)):
        notify(f"Moved the earlier run to {_move_aside(folder, settings, (*RESULTS, *PROGRESS))}.")


def set_results_aside(folder: Path, settings: Settings) -> None:
    """Move a finished run's model and results into a subfolder, so that further training does not overwrite them.

    The run's checkpoints are not moved.
    """
    if (folder / output_folder.RUN).exists():
        notify(f"Moved the finished run's model and results to {_move_aside(folder, settings, RESULTS)}.")


def _move_aside(folder: Path, settings: Settings, patterns: tuple[str, ...]) -> Path:
    """Move an earlier run's files into a new subfolder named replaced-N, and return that subfolder.

    This moves the files that match `patterns`, the model's auxiliary files such as its vocabulary, and the model card.
    A file stays in place if it is an input of the current run, such as its --train_file.
    """
    values = (item for value in settings.as_dict().values() for item in (value if isinstance(value, list) else [value]))
    inputs = {os.path.realpath(value) for value in values if isinstance(value, str) and os.path.exists(value)}
    found = {path for pattern in (*patterns, *output_folder.AUXILIARY_MODEL_FILES) for path in folder.glob(pattern)}
    earlier = {path for path in found if path.is_dir() or os.path.realpath(path) not in inputs}
    if (card := output_folder.card_path(folder)).exists():
        earlier.add(card)
    model = Path(settings.model_name).resolve()
    if model == folder.resolve() or any(model.is_relative_to(path.resolve()) for path in earlier):
        raise UserError(f"The model to train is part of the run in {folder} that would be replaced. {CHOOSE_ANOTHER}")
    aside = next(path for number in count(1) if not (path := folder / f"replaced-{number}").exists())
    aside.mkdir()
    # Move run.json first, so that a folder that still has run.json also has the rest of that run.
    for path in sorted(earlier, key=lambda path: path.name != output_folder.RUN):
        path.rename(aside / path.name)
    return aside


def record_launch(folder: Path, world: World) -> None:
    """Write the ids of this run's torchrun agent processes to a file in the output folder.

    If an agent later restarts its ranks, they find the agent's id in that file, and resume from the latest checkpoint.
    """
    agents = set(world.gather(_torchrun_agent())) - {""}
    if agents and world.is_main:
        with (folder / LAUNCHES).open("a") as file:
            file.writelines(f"{agent}\n" for agent in agents)


def _torchrun_agent() -> str:
    """Return an id of the torchrun agent process that started this rank, or "" if torchrun did not start it.

    A run writes this id to its output folder. A rank that finds the id already there knows that torchrun has restarted
    it. torchrun's own restart count cannot be used for this, because it misses the restarts caused by a machine joining
    or leaving.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return ""
    parents = psutil.Process().parents()
    agent = next((parent for parent in parents if parent.name() in ("pt_elastic", "torchrun")), parents[0])
    return f"{socket.gethostname()}/{agent.pid}/{agent.create_time():.0f}"


def _has_run_in(folder: Path, agents: set[str]) -> bool:
    return (folder / LAUNCHES).exists() and bool(agents.intersection((folder / LAUNCHES).read_text().split()))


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
    elif restarted := [path for path in output_folder.RUNS.glob("*") if agents and _has_run_in(path, agents)]:
        folder = restarted[0]
    else:
        folder = output_folder.new_folder(Path(settings.model_name).resolve().name)
        cleanup.callback(output_folder.remove_if_empty, folder)
    cleanup.enter_context(output_folder.held(folder))
    return folder


def require_shared_folder(folder: Path, world: World, flag: str) -> None:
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
                f"there. Give an {flag} on a filesystem that all machines share."
            )


def _require_folder_for_evaluation(folder: Path, written: tuple[str, ...]) -> None:
    """Refuse a folder that already has evaluation results, or that holds an unfinished training run."""
    output_folder.refuse_overwrite(folder, written, CHOOSE_ANOTHER)
    has_ended = any((folder / name).exists() for name in (output_folder.RUN, CONFIG, ADAPTER_CONFIG))
    if folders.complete_steps_in(folder) and not has_ended:
        raise UserError(
            f"{folder} holds an unfinished run, which would overwrite these scores when it is resumed. {CHOOSE_ANOTHER}"
        )


def _require_folder_for_training(folder: Path, request: str | None, checkpoint: Checkpoint | None) -> None:
    """Refuse a folder in which this run would overwrite an earlier run's results, logs or newer checkpoints."""
    if checkpoint is None and request:
        # An unfinished run that restarts after running out of memory may overwrite its own model, which it may have
        # saved before its final evaluation failed.
        if (folder / output_folder.RUN).exists() or not (folder / output_folder.RECOVERIES).exists():
            output_folder.refuse_overwrite(folder, RESULTS, CHOOSE_ANOTHER)
    elif checkpoint is None or checkpoint.path.resolve().parent != folder.resolve():
        remedy = "Choose another --output_dir, or continue that run with --resume_from_checkpoint latest."
        output_folder.refuse_overwrite(folder, RESULTS + PROGRESS, remedy)
    elif request != "latest" and (
        newer := [step for step in folders.complete_steps_in(folder) if step > checkpoint.step]
    ):
        newest = folders.path_of(folder, newer[-1])
        raise UserError(f"Resuming from {checkpoint.path} here would overwrite {newest}. {CHOOSE_ANOTHER}")
