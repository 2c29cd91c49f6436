"""Saving a trainer's run and taking it up again, the same way for every engine."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.model import adapter_files, model_files
from ds_toolkit.checkpoints.model.read_back import WrongWeightsError
from ds_toolkit.checkpoints.store import Checkpoint, set_aside, staging, write_checkpoint, writing
from ds_toolkit.distributed import signals
from ds_toolkit.errors import StoppedError, ToolkitError, UserError
from ds_toolkit.train.earlier_scores import restore_best, scoring_record
from ds_toolkit.train.job import Job
from ds_toolkit.train.meter import Tally
from ds_toolkit.train.metric_sums import MetricSums
from ds_toolkit.train.tensors import Catalogue, RankTensors, names_of
from ds_toolkit.utils import hardware

if TYPE_CHECKING:
    from ds_toolkit.train.trainer import StepTrainer

logger = logging.getLogger(__name__)

_PROGRESS = ("epoch", "log_history", "best_metric", "best_global_step")


class Checkpointer:
    """Saves and restores a trainer's weights, optimizer and progress."""

    def __init__(self, trainer: "StepTrainer") -> None:
        self.trainer, self.folder = trainer, Path(str(trainer.args.output_dir))
        # A checkpoint in this folder of the weights as they are now, if there is one.
        self.current: Checkpoint | None = None
        # Whether the weights are still the first ones, and where to keep those once they are not, if anywhere.
        self.is_at_start = True
        self.start_path: Path | None = None

    @property
    def job(self) -> Job:
        return self.trainer.job

    def _tensors(self) -> tuple[RankTensors, dict[str, str]]:
        with self.trainer.whole_network():
            names, tied = names_of(self.trainer.network, self.trainer.expert_shards)
        return RankTensors(self.trainer.rank_state(), self.job, names), tied

    def save(self, with_optimizer: bool) -> Checkpoint:
        trainer, state = self.trainer, self.trainer.state
        path = folders.path_of(self.folder, state.global_step)
        if state.best_global_step == state.global_step:
            state.best_model_checkpoint = str(path)
        if self.current and (self.current.state["resumable"] or not with_optimizer):
            return self.current
        with signals.saving:
            self.current = self._write(path, with_optimizer)
        limit = trainer.job.settings.forwarded.get("save_total_limit")
        self.job.world.on_main(lambda: folders.prune(self.folder, limit, state.best_global_step))
        return self.current

    def _write(self, path: Path, with_optimizer: bool) -> Checkpoint:
        trainer, job = self.trainer, self.job
        trainer.require_finite()
        tensors, tied = self._tensors()
        tensors.share_out_writing()
        loss_sum, logged_step = trainer.unlogged_loss
        state = {
            "step": trainer.state.global_step,
            "resumable": with_optimizer,
            "run": job.identity,
            "written_by": {
                "strategy": job.strategy.name,
                "world_size": job.world.size,
                "precision": job.settings.precision,
                "versions": hardware.versions(),
            },
            "total_steps": trainer.state.max_steps,
            "began": job.began,
            "data": job.data,
            "position": {name: at for name, at in trainer.position._asdict().items() if at or name != "repeat"},
            "schedule": trainer.schedule.record(),
            "loss_scale": trainer.loss_scale.record() if trainer.loss_scale else None,
            "progress": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "scoring": job.world.on_main(lambda: scoring_record(job)),
            "unlogged": {
                "after_step": logged_step,
                "loss_sums": job.world.gather(loss_sum),
                "tally": asdict(trainer.meter.unlogged),
                "metrics": trainer.metric_sums.totals(job),
            },
            "evaluation_due": trainer.control.should_evaluate,
            "tied": tied,
            **trainer.own_state(),
        }

        def describe(folder: Path, catalogues: list[Catalogue]) -> dict[str, Any]:
            whole = state | {
                "tensors": {name: kinds for each in catalogues for name, kinds in each.tensors.items()},
                "optimizer": {name: scalars for each in catalogues for name, scalars in each.scalars.items()},
            }
            with trainer.whole_network():
                model_files.describe_model(folder, trainer.network, job.source)
                if (folder / model_files.ADAPTER_CONFIG).exists():
                    # An adapter is small, and with this copy peft opens the checkpoint.
                    weights = adapter_files.weights_of(Checkpoint.unfinished(folder, whole), trainer.network)
                    adapter_files.write_adapter(folder, trainer.network, weights)
            return whole

        return write_checkpoint(path, job.world, lambda folder: tensors.write(folder, with_optimizer), describe)

    def restore_progress(self, checkpoint: Checkpoint) -> None:
        """Restore what the Trainer needs before its engine exists."""
        state = self.trainer.state
        vars(state).update({name: checkpoint.state["progress"][name] for name in _PROGRESS})
        state.global_step = checkpoint.step
        restore_best(state, self.trainer.args, self.job)

    def restore(self, checkpoint: Checkpoint) -> None:
        trainer, world, state = self.trainer, self.job.world, checkpoint.state
        self._tensors()[0].read(checkpoint, with_optimizer=True)
        if trainer.loss_scale and state["loss_scale"]:
            trainer.loss_scale.restore(state["loss_scale"])
        if checkpoint.step == self.job.began.step:
            return
        trainer.schedule.replay(state["schedule"])
        sums = state["unlogged"]["loss_sums"]
        own_sum = sums[world.rank] if len(sums) == world.size else sum(sums) / len(sums)
        trainer.unlogged_loss = own_sum, state["unlogged"]["after_step"]
        trainer.meter.unlogged = Tally(**state["unlogged"]["tally"])
        trainer.metric_sums = MetricSums(**state["unlogged"].get("metrics", {}))
        if world.on_main(lambda: checkpoint.path.resolve().parent == self.folder.resolve()):
            self.current = checkpoint
        if state["total_steps"] != trainer.state.max_steps:
            logger.info(
                f"The run had {state['total_steps']} steps, and now has {trainer.state.max_steps}. The learning rate "
                "follows the new length."
            )

    def load_weights(self, path: Path) -> None:
        self.current = folders.open_whole(path, self.job.world)
        self._tensors()[0].read(self.current, with_optimizer=False)

    @contextmanager
    def weights(self) -> Iterator[Checkpoint]:
        """A checkpoint with the weights as they are now, for as long as it is needed."""
        source = self.current or self._write(self.folder / ".weights", with_optimizer=False)
        try:
            yield source
        finally:
            if source is not self.current and self.job.world.is_main and source.path.exists():
                shutil.rmtree(source.path)

    def leave_start(self) -> None:
        """Note that the weights are about to change."""
        if self.is_at_start and self.start_path:
            self._write(self.start_path, with_optimizer=False)
        self.is_at_start = False

    @contextmanager
    def at_start(self) -> Iterator[None]:
        """Put the first weights back for a while. The optimizer's state stays."""
        if self.is_at_start:
            yield
            return
        assert self.start_path, "the first weights were not kept"
        with self.weights() as trained:
            self._tensors()[0].read(Checkpoint(self.start_path), with_optimizer=False)
            try:
                yield
            except (StoppedError, UserError):
                self._tensors()[0].read(trained, with_optimizer=False)
                raise
            self._tensors()[0].read(trained, with_optimizer=False)
            self.job.world.barrier()

    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Take over weights that were changed outside. The optimizer's state stays."""
        self.current = None
        self._tensors()[0].assign(weights)

    def save_model(self) -> list[Path]:
        """Save the final model, and return its files relative to the folder.

        The ranks write their shares as for a checkpoint, and the first joins them a layer at a time. Both steps are
        checked, and after a failure the trained weights stay in the folder as a checkpoint.
        """

        def join(source: Checkpoint) -> list[Path]:
            with writing("the model", self.folder), staging(self.folder / ".model.partial") as staged:
                with self.trainer.whole_network():
                    model_files.unpack(source, self.trainer.network, staged, self.job.saved_dtype)
                files = [path.relative_to(staged) for path in sorted(staged.rglob("*")) if path.is_file()]
                model_files.move_model_in(staged, self.folder)
            return files

        with self.weights() as source:
            if different := self._tensors()[0].differences_from(source):
                kept = self._write(self._unsaved_path(), with_optimizer=False).path
                raise _not_saved(f"{different[0]} was not written with its trained values", kept)
            try:
                return self.job.world.on_main(lambda: join(source))
            except WrongWeightsError as error:
                kept = source.path if source is self.current else self.job.world.on_main(lambda: self._keep(source))
                raise _not_saved(str(error), kept) from error

    def _unsaved_path(self) -> Path:
        """A name that no resume looks for, since these weights come without the optimizer's state."""
        return self.folder / f"weights-{self.trainer.state.global_step}"

    def _keep(self, temporary: Checkpoint) -> Path:
        if (path := self._unsaved_path()).exists():
            set_aside(path)
        return temporary.path.rename(path)


def _not_saved(cause: str, kept: Path) -> ToolkitError:
    return ToolkitError(
        f"The model was not saved, since {cause}. The trained weights are in {kept}, which `ds-toolkit export` and "
        "--model_name_or_path take. Check the disk, and if it is sound, please report this fault."
    )
