"""One rank's run from start to finish."""

import re
import shlex
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ds_toolkit.builders.job import build_job
from ds_toolkit.builders.trainer import build_trainer
from ds_toolkit.checkpoints import folders, output_folder, resume
from ds_toolkit.checkpoints.identity import changes_from, run_identity
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.compat.startup import drop_accelerate_settings, quiet_libraries
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed import signals
from ds_toolkit.distributed.world import World
from ds_toolkit.engines.job import Beginning, Job
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.errors import OutOfMemoryError, StoppedError
from ds_toolkit.planner.forecast import Forecast, resolve_strategy
from ds_toolkit.report import overview, records, words
from ds_toolkit.report.dry_run import dry_run
from ds_toolkit.report.progress import ProgressReport
from ds_toolkit.report.samples import SampleReport, sample
from ds_toolkit.report.screen import Screen
from ds_toolkit.utils.files import write_json

# From the CPU's allocator, and from CUDA, NCCL and cuBLAS, which allocate beside torch.
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|ALLOC_FAILED")
_TRAIN_IN_LESS = (
    "If no step ran, use --strategy zero3, zero3-offload or --lora_rank. Otherwise add --activation_checkpointing, or "
    "lower --per_device_train_batch_size and keep --global_batch_size; neither changes the result."
)


def run(settings: Settings, strategy: Strategy, ds_template: Config, world: World, screen: Screen) -> dict[str, Any]:
    """Train, evaluate and predict, as far as the settings ask for each. Returns the last scores."""
    if settings.dry_run:
        return dry_run(_prepared_job(settings, strategy, world, screen), screen)
    with explaining_out_of_memory(world), ExitStack() as cleanup:
        writes_files = bool(settings.do_train or settings.do_predict or settings.output_dir)
        folder, checkpoint = resume.prepare_output_dir(settings, world, screen.notify, cleanup)
        settings = replace(settings, output_dir=str(folder))
        if checkpoint and "global_batch_size" not in settings.given:
            settings = replace(settings, global_batch_size=checkpoint.state["run"]["global_batch_size"])
        job = _prepared_job(settings, strategy, world, screen)
        if job.train is not None:
            job = continuing(job, checkpoint, ds_template, screen)
        job, ds_template, forecast = resolve_strategy(job, ds_template, screen.notify, predicts=True)
        built = build_trainer(job, ds_template, screen, cleanup)
        trainer = built.trainer
        with trainer.whole_network():
            facts = overview.header(job, trainer.network, built.table)
        screen.facts(facts | ({"output": str(folder)} if writes_files else {}))

        with screen.showing_bars():
            if job.train is None:
                trainer.start_without_training()
                samples = {}
            else:
                samples = _train(trainer, folder, screen, cleanup)
            ranks = world.gather(trainer.meter.memory()) if job.train is not None else []
            scores = _evaluate_and_predict(trainer, folder)
            samples |= sample(trainer, "after" if samples else "answer")
        if world.is_main:
            _report(trainer, built.ds_config, forecast, ranks, scores, samples, screen)
        # A launcher may end the first rank's writing if the others leave early.
        world.barrier()
    return scores


@contextmanager
def temporary_trainer(
    settings: Settings,
    strategy: Strategy,
    ds_template: Config,
    world: World,
    screen: Screen,
    trainer_class: type[StepTrainer] = StepTrainer,
    choose_rows: Callable[[Rows], Rows] | None = None,
) -> Iterator[StepTrainer]:
    """The trainer that `run` would use, for taking measurements. It leaves no file behind."""
    job = _prepared_job(settings, strategy, world, screen)
    job = replace(job, train=choose_rows(job.rows)) if choose_rows else job
    job, ds_template, _ = resolve_strategy(job, ds_template, screen.notify, predicts=False)
    with explaining_out_of_memory(world), ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        job = replace(job, settings=replace(job.settings, output_dir=folder))
        yield build_trainer(job, ds_template, screen, cleanup, trainer_class).trainer
        world.barrier()


def _prepared_job(settings: Settings, strategy: Strategy, world: World, screen: Screen) -> Job:
    quiet_libraries(world.is_main)
    if dropped := drop_accelerate_settings():
        screen.notify(f"Ignoring accelerate's {', '.join(dropped)}: the flags decide these.")
    return build_job(settings, strategy, world, screen.notify)


@contextmanager
def explaining_out_of_memory(world: World, advice: str = _TRAIN_IN_LESS) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
        raise OutOfMemoryError(f"Rank {world.rank} ran out of memory. {advice}") from error


def continuing(job: Job, checkpoint: Checkpoint | None, ds_template: Config, screen: Screen) -> Job:
    rows, seed = job.train, job.step_order().seed
    assert rows is not None
    identity = job.world.on_main(lambda: run_identity(job.settings, rows.digest(), seed, ds_template.get("scheduler")))
    if checkpoint:
        changes = changes_from(checkpoint, identity, job.settings.allow_changes)
        before = checkpoint.state["written_by"]
        screen.notify(
            f"Resuming from {checkpoint.path}, written under {before['strategy']} on "
            f"{words.counted(before['world_size'], 'rank')} in {before['precision']}, with a global batch of "
            f"{checkpoint.state['run']['global_batch_size']}."
        )
        if changes:
            screen.notify(f"Going on as another run: {'; '.join(changes)}.")
        job = replace(job, began=Beginning(*checkpoint.state.get("began", ())))
    return replace(job, identity=identity, resumed=checkpoint)


def _train(trainer: StepTrainer, folder: Path, screen: Screen, cleanup: ExitStack) -> dict[str, str]:
    job = trainer.job
    samples: dict[str, str] = {}

    class Start(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            samples.update(sample(trainer, "before"))
            # Until now there was nothing to save, and a signal ended the run at once.
            cleanup.enter_context(signals.deferring_signals())

    trainer.add_callback(Start())
    trainer.add_callback(SampleReport(trainer, screen))
    if job.world.is_main:
        trainer.add_callback(records.MetricsFile(folder))
        trainer.add_callback(ProgressReport(screen, trainer.meter))
    job.world.on_main(lambda: folders.set_aside_later_checkpoints(folder, job.steps_done, screen.notify))
    resume.note_launch(folder, job.world)
    try:
        trainer.train()
    except StoppedError as stop:
        if not trainer.state.global_step:
            raise
        saved = trainer.checkpointer.save(with_optimizer=True)
        advice = f"Saved {saved.path}. Go on with the same command and --resume_from_checkpoint latest"
        place = "" if "output_dir" in job.settings.given else f" --output_dir {shlex.quote(str(folder))}"
        raise StoppedError(f"{stop} {advice}{place}.", stop.signal_number) from None
    trainer.checkpointer.save_model()
    return samples


def _evaluate_and_predict(trainer: StepTrainer, folder: Path) -> dict[str, float]:
    job = trainer.job
    scores: dict[str, float] = {}
    if job.validation is not None and job.settings.do_eval:
        last = records.evaluation_entries(trainer.state.log_history)[-1:]
        is_current = last and last[0]["step"] == trainer.state.global_step and not trainer.args.load_best_model_at_end
        scores = (
            {key: value for key, value in last[0].items() if key.startswith("eval_")}
            if is_current
            else trainer.evaluate()
        )
    if job.test is not None:
        test_scores, predictions = trainer.assess(job.test, generate=True)
        scores |= {f"test_{name}": value for name, value in test_scores.items()}
        if job.world.is_main:
            folder.mkdir(parents=True, exist_ok=True)
            records.write_predictions(folder / output_folder.PREDICTIONS, job.test, map(job.task.present, predictions))
    return scores


def _report(
    trainer: StepTrainer,
    ds_config: Config | None,
    forecast: Forecast | None,
    ranks: list[dict[str, int]],
    scores: dict[str, float],
    samples: dict[str, str],
    screen: Screen,
) -> None:
    job, history = trainer.job, trainer.state.log_history
    folder = Path(str(job.settings.output_dir))
    if scores:
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / output_folder.EVALUATION, scores)
    facts = {}
    for label, prefix in (("validation", "eval_"), ("test", "test_")):
        if part := {name: value for name, value in scores.items() if name.startswith(prefix)}:
            facts[label] = words.scores(part)
    if job.train is not None:
        title = f"{Path(str(job.settings.model_name_or_path or job.settings.config_name)).name}, {job.strategy.name}"
        records.draw_loss_curve(folder / output_folder.LOSS_CURVE, history, title)
        plan = forecast and forecast.beside(max(rank["peak_bytes"] for rank in ranks))
        write_json(folder / output_folder.RUN, records.run_record(trainer, ds_config, ranks) | {"plan": plan})
        (folder / resume.LAUNCHES).unlink(missing_ok=True)
        summary = overview.summary(history, trainer.meter, ranks, job.task.score_names)
        facts = (
            summary | {label: text for label, text in facts.items() if label not in summary} | {"saved": str(folder)}
        )
    if job.test is not None:
        facts["predictions"] = str(folder / output_folder.PREDICTIONS)
    screen.say()
    screen.facts(facts | samples)
