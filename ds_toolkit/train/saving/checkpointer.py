"""Save checkpoints and the final model, and resume from a checkpoint, in the same way under every strategy."""

import copy
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainerControl, TrainerState, TrainingArguments

from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.model import adapter_files, model_files
from ds_toolkit.checkpoints.model.read_back import WrongWeightsError
from ds_toolkit.checkpoints.storage import TEMPORARY_WEIGHTS, Storage, set_aside
from ds_toolkit.checkpoints.store import Checkpoint, staging, writing
from ds_toolkit.checkpoints.writing import Catalogue, Contents, write_checkpoint
from ds_toolkit.distributed import signals
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import NotFiniteError, StoppedError, ToolkitError, UserError, converting_io_errors, is_shared
from ds_toolkit.models.load.build import is_adapter
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.engine.tensors import RankTensors
from ds_toolkit.train.goodput import Goodput
from ds_toolkit.train.saving.background import BackgroundSaver
from ds_toolkit.train.saving.clock import SaveClock, minutes_between_saves
from ds_toolkit.train.step.meter import WARM_UP_STEPS
from ds_toolkit.train.step.progress import Progress
from ds_toolkit.train.step.stopping import CollectiveCallback
from ds_toolkit.utils import hardware
from ds_toolkit.utils.urls import Location


class Checkpointer(CollectiveCallback):
    """Saves and restores a run's weights, optimizer state and progress. All ranks call each method together.

    As a callback, it writes a checkpoint whenever the Trainer's schedule or another callback asks for one.
    """

    def __init__(self, model: RankModel, progress: Progress, goodput: Goodput, storage: Storage) -> None:
        self.model, self.progress, self.goodput, self.storage = model, progress, goodput, storage
        # A checkpoint in `storage` that has the model's current weights, if there is one. A thread may still write it.
        self.current: Checkpoint | None = None
        self._has_starting_weights = True
        # If set, the starting weights are saved here before they change, for `with_starting_weights`.
        self.start_path: Path | None = None
        # Set if another callback reads a checkpoint in its `on_save`, so that the checkpoint must be complete by then.
        self.is_read_on_save = False
        self.clock = SaveClock(minutes_between_saves(model.job.settings))
        self._background = BackgroundSaver(model.job.world)
        # The step of the newest checkpoint, if only the clock asked for it. The next checkpoint replaces it.
        self._clock_step: int | None = None

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if state.global_step == self.model.job.steps_done + WARM_UP_STEPS + 1 and not self.is_read_on_save:
            by_steps = args.save_strategy == "steps" and state.save_steps < state.max_steps
            if by_steps or (args.save_strategy == "epoch" and state.num_train_epochs > 1):
                self.prepare_background(not args.save_only_model)

    def prepare_background(self, with_optimizer: bool) -> None:
        """Reserve the host memory for background saves, unless a save has already done so."""
        if self._can_copy and not self._background.has_memory:
            tensors = RankTensors(self.model)
            tensors.share_out_writing()
            self._background.reserve(sum(file.size for file in tensors.shard_files(with_optimizer, Catalogue())))

    @property
    def _can_copy(self) -> bool:
        # An adapter is small, and peft needs the model to write it. State is on NVMe because the host has no room.
        return not (is_adapter(self.model.network) or self.model.job.strategy.uses_nvme)

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.save(not args.save_only_model, in_background=not (control.should_training_stop or self.is_read_on_save))

    def save_if_due(self, with_optimizer: bool) -> bool:
        """Start a save if --save_minutes asks for one, and return whether it does. Call this after each step."""
        is_due = bool(self.clock.minutes and self.model.job.world.maximum(self.clock.is_due() and not self.current))
        if is_due:
            self.save(with_optimizer, in_background=True, by_clock=True)
        return is_due

    def save(self, with_optimizer: bool, in_background: bool = False, by_clock: bool = False) -> Checkpoint:
        """Write a checkpoint of the current step, unless one exists already, and return it.

        With `in_background`, this may return before the checkpoint is complete: see `wait`. After writing, old
        checkpoints beyond --save_total_limit are deleted.
        """
        job, state = self.model.job, self.progress.state
        step, best_step = state.global_step, state.best_global_step
        path, limit = folders.path_of(self.storage.root, step), job.settings.forwarded.get("save_total_limit")
        if best_step == step:
            state.best_model_checkpoint = str(path)
        self.wait()
        if self.current and (self.current.state["resumable"] or not with_optimizer):
            return self.current

        def write(world: World) -> None:
            write_checkpoint(self.storage, path, world, contents)
            superseded = None if self._clock_step == step else self._clock_step
            self._clock_step = step if by_clock else None
            prune = writing("a checkpoint", self.storage.root)(folders.prune)
            world.on_main(lambda: prune(self.storage, limit, best_step, superseded))
            self.clock.save_ended()

        self.clock.save_started()
        with self.goodput.timing("saving"), signals.saving:
            contents = self._contents(with_optimizer, by_clock)
            may_copy = in_background and self._can_copy
            if may_copy:
                contents = contents._replace(shards=[*contents.shards])
            if may_copy and (copied := self._copied(contents)):
                contents = copied
                self._background.start(write)
            else:
                write(job.world)
        self.current = Checkpoint(path)
        return self.current

    def wait(self) -> None:
        """Wait until a background save is complete, and raise its error if it has failed."""
        if failure := self._end_background_save():
            raise failure

    def wait_after(self, error: Exception) -> None:
        """Let a background save end although `error` ends the run. The ranks need not call this together."""
        if (failure := self._end_background_save()) and str(failure) != str(error):
            error.add_note(str(failure))

    def _end_background_save(self) -> Exception | None:
        with self.goodput.timing("saving"):
            failure = self._background.wait()
        if failure:
            self.current = None
        return failure

    def check(self) -> None:
        """Raise an error, on this rank only, if a background save has failed or the run may no longer write."""
        self.storage.check()
        if self._background.failure:
            raise self._background.failure

    def has_work_to_save(self, error: Exception) -> bool:
        """Return whether a checkpoint should be saved after this error.

        It should if the run has made progress, all ranks raised the error together, and training has not diverged.
        """
        step = self.progress.state.global_step
        if isinstance(error, StoppedError):
            return bool(step)
        # Before its first step, a resumed run may not have loaded its checkpoint yet.
        return step > self.model.job.steps_done and is_shared(error) and not isinstance(error, NotFiniteError)

    def save_after(self, error: Exception) -> Checkpoint | None:
        """Save a checkpoint after an error. If saving fails too, add a note to the error and return None."""
        if self.current and self.current.step != self.progress.state.global_step:
            # Training has ended, and the model has the best checkpoint's weights.
            return self.current
        try:
            return self.save(with_optimizer=True)
        except Exception as failure:
            if isinstance(error, StoppedError) or not (is_shared(failure) or isinstance(failure, NotFiniteError)):
                raise
            if str(failure) != str(error):
                error.add_note(f"The steps since the last checkpoint could not be saved. {failure}")
            return None

    def _write(self, path: Location, with_optimizer: bool) -> Checkpoint:
        return write_checkpoint(self.storage, path, self.model.job.world, self._contents(with_optimizer))

    def _contents(self, with_optimizer: bool, by_clock: bool = False) -> Contents:
        job = self.model.job
        self.progress.require_finite_loss()
        tensors, catalogue = RankTensors(self.model), Catalogue()
        # An update can overflow even though the step's loss and gradient were finite.
        self.progress.require_finite(tensors.are_finite(), "The weights")
        tensors.share_out_writing()
        state = {
            "step": self.progress.state.global_step,
            "resumable": with_optimizer,
            "by_clock": by_clock,
            "run": job.identity,
            "written_by": {
                "strategy": job.strategy.name,
                "world_size": job.world.size,
                "precision": job.settings.precision,
                "versions": hardware.versions(),
            },
            "began": job.began,
            "data": job.data,
            **self.progress.record(),
            "time": self.goodput.record(),
            "tied": tensors.tied,
        }
        return Contents(tensors.shard_files(with_optimizer, catalogue), catalogue, state, self._describe)

    def _describe(self, unfinished: Checkpoint | None) -> dict[str, bytes]:
        """Return the model's config, tokenizer and similar files, by name. An adapter needs the `unfinished` shards."""
        model = self.model
        with tempfile.TemporaryDirectory() as name, model.whole_network():
            model_files.write_model_metadata(folder := Path(name), model.network, model.job.source)
            if unfinished and (folder / model_files.ADAPTER_CONFIG).exists():
                # Also write the adapter in peft's format, so that peft can open the checkpoint. It is small.
                adapter_files.write_adapter(folder, model.network, adapter_files.weights_of(unfinished, model.network))
            return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def _copied(self, contents: Contents) -> Contents | None:
        """Return a copy of `contents` that further training does not change, or None if the host has no room for it."""
        job = self.model.job
        if (shards := self._background.copy([*contents.shards])) is None:
            return None
        description = dict[str, bytes]()
        job.world.on_main(writing("a checkpoint", self.storage.root)(lambda: description.update(self._describe(None))))
        return Contents(shards, contents.catalogue, copy.deepcopy(contents.state), lambda _: description)

    def begin(self) -> None:
        """Load the checkpoint that the job resumes, if any. Call this before the first step.

        If `start_path` is set, the model's initial weights are first saved there.
        """
        if self._has_starting_weights and self.start_path:
            self._write(self.start_path, with_optimizer=False)
        self._has_starting_weights = False
        if checkpoint := self.model.job.resumed:
            self.restore(checkpoint)

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load a checkpoint's weights, optimizer state and progress."""
        job = self.model.job
        RankTensors(self.model).read(checkpoint, with_optimizer=True)
        self.progress.restore(checkpoint)
        is_continued = checkpoint.step != job.began.step
        if is_continued and job.world.on_main(lambda: checkpoint.is_in(self.storage.root)):
            self.current = checkpoint
            self._clock_step = checkpoint.step if checkpoint.state.get("by_clock") else None

    def load_weights(self, path: Location) -> None:
        """Load only the weights of the checkpoint at `path`."""
        self.wait()
        self.current = folders.open_verified(path, self.model.job.world)
        RankTensors(self.model).read(self.current, with_optimizer=False)

    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Overwrite the model's weights with these full tensors, by name. The optimizer's state is not changed."""
        self.current = None
        RankTensors(self.model).assign(weights)

    @contextmanager
    def weights(self) -> Iterator[Checkpoint]:
        """Yield a checkpoint that has the model's current weights.

        If no such checkpoint exists, a temporary one is written, and is deleted after the `with` block.
        """
        self.wait()
        source = self.current or self._write(self.storage.root / TEMPORARY_WEIGHTS, with_optimizer=False)
        try:
            yield source
        finally:
            if source is not self.current and self.model.job.world.is_main:
                # The next launch deletes the folder if this fails.
                with suppress(OSError, ToolkitError), converting_io_errors():
                    self.storage.delete(source.path)

    @contextmanager
    def with_starting_weights(self) -> Iterator[None]:
        """Load the weights that training started from for the `with` block, and restore the current weights after it.

        The optimizer's state is not changed.
        """
        if self._has_starting_weights:
            yield
            return
        assert self.start_path, "the starting weights were not kept"
        with self.weights() as trained:
            RankTensors(self.model).read(Checkpoint(self.start_path), with_optimizer=False)
            try:
                yield
            except (StoppedError, UserError):
                # All ranks raise these errors together. After any other error, the read's collectives could hang.
                RankTensors(self.model).read(trained, with_optimizer=False)
                raise
            RankTensors(self.model).read(trained, with_optimizer=False)
            self.model.job.world.barrier()

    def save_model(self) -> list[Path]:
        """Save the final model in the output folder, and return the paths of its files relative to that folder.

        The ranks first write their shards as a checkpoint. Rank 0 then joins the shards into a model, one layer at a
        time. Both the shards and the model are read back and checked. If a check fails, an error is raised, and a
        checkpoint of the trained weights is kept in the output folder.
        """
        model, world, storage = self.model, self.model.job.world, self.storage
        # Where the weights are kept if saving fails. A resume never looks for this name, because these weights come
        # without optimizer state.
        rescue_path = storage.root / f"weights-{self.progress.state.global_step}"

        def join(source: Checkpoint) -> list[Path]:
            with writing("the model", storage.local), staging(storage.local / ".model.partial") as staged:
                with model.whole_network():
                    model_files.unpack(source, model.network, staged, model.job.saved_dtype)
                files = [path.relative_to(staged) for path in sorted(staged.rglob("*")) if path.is_file()]
                model_files.move_staged_model(staged, storage.local)
            with writing("the model", storage.root):
                storage.push()
            return files

        def rescue(source: Checkpoint) -> Location:
            if rescue_path.exists():
                set_aside(storage, rescue_path)
            storage.move(source.path, rescue_path)
            return rescue_path

        with self.weights() as source:
            if different := RankTensors(model).differences_from(source):
                self._write(rescue_path, with_optimizer=False)
                raise _not_saved(f"{different[0]} was not written with its trained values", rescue_path)
            try:
                return world.on_main(lambda: join(source))
            except WrongWeightsError as error:
                kept = source.path if source is self.current else world.on_main(lambda: rescue(source))
                raise _not_saved(str(error), kept) from error


def _not_saved(cause: str, kept: Location) -> ToolkitError:
    return ToolkitError(
        f"The model was not saved, since {cause}. The trained weights are in {kept}, which `ds-toolkit export` and "
        "--model_name_or_path take. Check the disk, and if it is sound, please report this fault."
    )
