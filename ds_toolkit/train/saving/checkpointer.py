"""Save checkpoints and the final model, and resume from a checkpoint, in the same way under every strategy."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainingArguments

from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.model import adapter_files, model_files
from ds_toolkit.checkpoints.model.read_back import WrongWeightsError
from ds_toolkit.checkpoints.store import Checkpoint, staging, write_checkpoint, writing
from ds_toolkit.distributed import signals
from ds_toolkit.errors import NotFiniteError, StoppedError, ToolkitError, UserError, is_shared
from ds_toolkit.train.engine.rank_model import RankModel
from ds_toolkit.train.engine.tensors import Catalogue, RankTensors
from ds_toolkit.train.step.progress import Progress
from ds_toolkit.train.step.stopping import CollectiveCallback
from ds_toolkit.utils import hardware


class Checkpointer(CollectiveCallback):
    """Saves and restores a run's weights, optimizer state and progress. All ranks call each method together.

    As a callback, it writes a checkpoint whenever the Trainer's schedule or another callback asks for one.
    """

    def __init__(self, model: RankModel, progress: Progress, folder: Path) -> None:
        self.model, self.progress, self.folder = model, progress, folder
        # A checkpoint in `folder` that has the model's current weights, if there is one.
        self.current: Checkpoint | None = None
        self._has_starting_weights = True
        # If set, the starting weights are saved here before they change, for `with_starting_weights`.
        self.start_path: Path | None = None

    def on_save(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self.save(with_optimizer=not args.save_only_model)

    def save(self, with_optimizer: bool) -> Checkpoint:
        """Write a checkpoint of the current step, unless one exists already, and return it.

        After writing, old checkpoints beyond --save_total_limit are deleted.
        """
        job, state = self.model.job, self.progress.state
        path = folders.path_of(self.folder, state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        if self.current and (self.current.state["resumable"] or not with_optimizer):
            return self.current
        with signals.saving:
            self.current = self._write(path, with_optimizer)
        limit = job.settings.forwarded.get("save_total_limit")
        job.world.on_main(lambda: folders.prune(self.folder, limit, state.best_global_step))
        return self.current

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

    def _write(self, path: Path, with_optimizer: bool) -> Checkpoint:
        model, job = self.model, self.model.job
        self.progress.require_finite_loss()
        tensors = RankTensors(model)
        # An update can overflow even though the step's loss and gradient were finite.
        self.progress.require_finite(tensors.are_finite(), "The weights")
        tensors.share_out_writing()
        state = {
            "step": self.progress.state.global_step,
            "resumable": with_optimizer,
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
            "tied": tensors.tied,
        }

        def describe(folder: Path, catalogues: list[Catalogue]) -> dict[str, Any]:
            whole = state | {
                "tensors": {name: kinds for listed in catalogues for name, kinds in listed.tensors.items()},
                "optimizer": {name: scalars for listed in catalogues for name, scalars in listed.scalars.items()},
            }
            with model.whole_network():
                model_files.write_model_metadata(folder, model.network, job.source)
                if (folder / model_files.ADAPTER_CONFIG).exists():
                    # Also write the adapter in peft's format, so that peft can open the checkpoint. It is small.
                    weights = adapter_files.weights_of(Checkpoint.unfinished(folder, whole), model.network)
                    adapter_files.write_adapter(folder, model.network, weights)
            return whole

        return write_checkpoint(path, job.world, lambda folder: tensors.write(folder, with_optimizer), describe)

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
        if is_continued and job.world.on_main(lambda: checkpoint.path.resolve().parent == self.folder.resolve()):
            self.current = checkpoint

    def load_weights(self, path: Path) -> None:
        """Load only the weights of the checkpoint at `path`."""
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
        source = self.current or self._write(self.folder / ".weights", with_optimizer=False)
        try:
            yield source
        finally:
            if source is not self.current and self.model.job.world.is_main and source.path.exists():
                shutil.rmtree(source.path)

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
        model, world = self.model, self.model.job.world
        # Where the weights are kept if saving fails. A resume never looks for this name, because these weights come
        # without optimizer state.
        rescue_path = self.folder / f"weights-{self.progress.state.global_step}"

        def join(source: Checkpoint) -> list[Path]:
            with writing("the model", self.folder), staging(self.folder / ".model.partial") as staged:
                with model.whole_network():
                    model_files.unpack(source, model.network, staged, model.job.saved_dtype)
                files = [path.relative_to(staged) for path in sorted(staged.rglob("*")) if path.is_file()]
                model_files.move_staged_model(staged, self.folder)
            return files

        with self.weights() as source:
            if different := RankTensors(model).differences_from(source):
                self._write(rescue_path, with_optimizer=False)
                raise _not_saved(f"{different[0]} was not written with its trained values", rescue_path)
            try:
                return world.on_main(lambda: join(source))
            except WrongWeightsError as error:
                kept = source.path if source is self.current else world.on_main(lambda: source.move_to(rescue_path))
                raise _not_saved(str(error), kept) from error


def _not_saved(cause: str, kept: Path) -> ToolkitError:
    return ToolkitError(
        f"The model was not saved, since {cause}. The trained weights are in {kept}, which `ds-toolkit export` and "
        "--model_name_or_path take. Check the disk, and if it is sound, please report this fault."
    )
