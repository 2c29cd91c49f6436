"""One rank's run from start to finish."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ds_toolkit.assemble import assemble, choose_placement
from ds_toolkit.checkpoints import folders, output_folder
from ds_toolkit.compat.startup import drop_accelerate_settings, quiet_libraries
from ds_toolkit.ds_config.generate import Config
from ds_toolkit.engines.job import Job
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.errors import OutOfMemoryError, UserError
from ds_toolkit.files import write_json
from ds_toolkit.prepare import prepare_job
from ds_toolkit.report import overview, records, words
from ds_toolkit.report.progress import ProgressReport
from ds_toolkit.report.screen import Screen
from ds_toolkit.settings import Settings
from ds_toolkit.strategy import Strategy
from ds_toolkit.world import World

_CHOOSE_ANOTHER = "Choose another --output_dir."


def run(settings: Settings, strategy: Strategy, ds_template: Config, world: World, screen: Screen) -> dict[str, float]:
    """Train, evaluate and predict, as far as the settings ask for each. Returns the last scores."""
    checkpoint = world.on_main(lambda: _check_output_folder(settings, screen.notify))
    job = _placed_job(settings, strategy, world, screen)
    if checkpoint:
        world.on_main(lambda: folders.require_same_run(checkpoint, _run_identity(job)))
        screen.notify(f"Resuming from {checkpoint}.")

    with _explaining_out_of_memory(world), ExitStack() as cleanup:
        writes_files = bool(settings.do_train or settings.do_predict or settings.output_dir)
        job = replace(job, settings=replace(job.settings, output_dir=_output_dir(job, writes_files, cleanup)))
        assembly = assemble(job, ds_template, screen, cleanup)
        trainer, folder = assembly.trainer, Path(str(job.settings.output_dir))
        with trainer.whole_network():
            facts = overview.header(job, trainer.network, assembly.table)
        screen.facts(facts | ({"output": str(folder)} if writes_files else {}))

        with screen.showing_bars():
            if job.train is None:
                trainer.start_without_training()
                samples = {}
            else:
                samples = _train(trainer, folder, checkpoint, screen)
            ranks = world.gather(trainer.meter.memory()) if job.train is not None else []
            scores = _evaluate_and_predict(trainer, folder)
            samples |= _sample(trainer, "after" if samples else "answer")
        if world.is_main:
            _report(trainer, assembly.ds_config, ranks, scores, samples, screen)
        # A launcher may end the first rank's writing if the others leave early.
        world.gather(None)
    return scores


@contextmanager
def rehearsal(
    settings: Settings,
    strategy: Strategy,
    ds_template: Config,
    world: World,
    screen: Screen,
    trainer_class: type[StepTrainer] = StepTrainer,
) -> Iterator[StepTrainer]:
    """The trainer that `run` would use, for taking measurements. It leaves no file behind."""
    job = _placed_job(settings, strategy, world, screen)
    with _explaining_out_of_memory(world), ExitStack() as cleanup:
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        job = replace(job, settings=replace(job.settings, output_dir=folder))
        yield assemble(job, ds_template, screen, cleanup, trainer_class).trainer
        world.gather(None)


def _placed_job(settings: Settings, strategy: Strategy, world: World, screen: Screen) -> Job:
    quiet_libraries(world.is_main)
    if dropped := drop_accelerate_settings():
        screen.notify(f"Ignoring accelerate's {', '.join(dropped)}: the flags decide these.")
    job = prepare_job(settings, strategy, world, screen.notify)
    return replace(job, placement=choose_placement(job, screen.notify)) if strategy.has_stages else job


@contextmanager
def _explaining_out_of_memory(world: World) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise OutOfMemoryError(
            f"Rank {world.rank} ran out of memory. If no step ran, use --strategy zero3, zero3-offload or --lora_rank. "
            "Otherwise add --activation_checkpointing, or lower --per_device_train_batch_size and keep "
            "--global_batch_size; neither changes the result."
        ) from error


def _check_output_folder(settings: Settings, notify: Callable[[str], None]) -> Path | None:
    """Refuse a folder in which anything would be lost, and find the checkpoint to resume from."""
    request = settings.resume_from_checkpoint
    if settings.output_dir is None:
        if request == "latest":
            raise UserError("--resume_from_checkpoint latest looks in the run's folder. Name it with --output_dir.")
        return folders.find_checkpoint(request, Path(), notify) if request else None
    folder = Path(settings.output_dir).expanduser()
    if not settings.do_train:
        written = (output_folder.EVALUATION, *([output_folder.PREDICTIONS] if settings.do_predict else []))
        output_folder.require_room(folder, written, _CHOOSE_ANOTHER)
        return None
    checkpoint = folders.find_checkpoint(request, folder, notify) if request else None
    if checkpoint is None and request:
        output_folder.require_room(folder, output_folder.RESULTS, _CHOOSE_ANOTHER)
    elif checkpoint is None or checkpoint.resolve().parent != folder.resolve():
        remedy = "Choose another --output_dir, or continue that run with --resume_from_checkpoint latest."
        output_folder.require_room(folder, output_folder.RESULTS + output_folder.PROGRESS, remedy)
    else:
        newest = [path for path in folders.checkpoints_in(folder) if folders.read_manifest(path)][-1:]
        if newest and newest[0].name != checkpoint.resolve().name:
            raise UserError(f"Resuming from {checkpoint} here would overwrite {newest[0]}. {_CHOOSE_ANOTHER}")
    return checkpoint


def _run_identity(job: Job) -> dict[str, Any]:
    """What a checkpoint must share with the run that continues it."""
    assert job.train is not None
    settings = job.settings
    names = ("precision", "global_batch_size", "optim", "lora_rank", "lora_target_modules", "freeze_embeddings")
    return {name: getattr(settings, name) for name in (*names, "dataloader_drop_last")} | {
        "model": job.source.weights or settings.config_name,
        "strategy": job.strategy.name,
        "world_size": job.world.size,
        "replicas": job.replicas,
        "zero_stage": job.strategy.zero_stage,
        "block_devices": job.placement.devices if job.placement else None,
        "rows": job.train.fingerprint,
        "row_order_seed": job.step_order().seed,
    }


def _output_dir(job: Job, writes_files: bool, cleanup: ExitStack) -> str:
    if job.settings.output_dir:
        return str(Path(job.settings.output_dir).expanduser())
    if not writes_files:
        return cleanup.enter_context(tempfile.TemporaryDirectory())
    label = Path(str(job.settings.model_name_or_path or job.settings.config_name)).resolve().name
    folder = job.world.on_main(lambda: output_folder.new_folder(label))

    def remove_if_empty() -> None:
        with suppress(OSError):
            folder.rmdir()

    cleanup.callback(remove_if_empty)
    return str(folder)


def _train(trainer: StepTrainer, folder: Path, checkpoint: Path | None, screen: Screen) -> dict[str, str]:
    job = trainer.job
    samples: dict[str, str] = {}

    class FirstSample(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            samples.update(_sample(trainer, "before"))

    limit = job.settings.forwarded.get("save_total_limit")
    trainer.add_callback(folders.CheckpointSealer(job.world, _run_identity(job), limit))
    trainer.add_callback(FirstSample())
    if job.world.is_main:
        trainer.add_callback(records.MetricsFile(folder))
        trainer.add_callback(ProgressReport(screen, trainer.meter))
    job.world.on_main(lambda: folders.set_aside_incomplete(folder, screen.notify))
    trainer.resumed_step = folders.step_of(checkpoint) if checkpoint else 0
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    trainer.save_model()
    return samples


def _sample(trainer: StepTrainer, label: str) -> dict[str, str]:
    job, prompt = trainer.job, trainer.job.settings.sample_prompt
    if not prompt or job.source.tokenizer is None:
        return {}
    rows = next(rows for rows in (job.train, job.validation, job.test) if rows is not None)
    with trainer.inferring():
        (answer,) = job.task.predict(
            [job.task.encode(rows.shape.ask(prompt))], in_lockstep=trainer.evaluator.in_lockstep
        )
    return {"prompt": prompt, label: answer}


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
            records.write_predictions(folder / output_folder.PREDICTIONS, job.test, predictions)
    return scores


def _report(
    trainer: StepTrainer,
    ds_config: Config | None,
    ranks: list[dict[str, int]],
    scores: dict[str, float],
    samples: dict[str, str],
    screen: Screen,
) -> None:
    job, history = trainer.job, trainer.state.log_history
    folder = Path(str(job.settings.output_dir))
    if scores:
        write_json(folder / output_folder.EVALUATION, scores)
    facts = {}
    for label, prefix in (("validation", "eval_"), ("test", "test_")):
        if part := {name: value for name, value in scores.items() if name.startswith(prefix)}:
            facts[label] = words.scores(part)
    if job.train is not None:
        title = f"{Path(str(job.settings.model_name_or_path or job.settings.config_name)).name}, {job.strategy.name}"
        records.draw_loss_curve(folder / output_folder.LOSS_CURVE, history, title)
        write_json(folder / output_folder.RUN, records.run_record(trainer, ds_config, ranks))
        summary = overview.summary(history, trainer.meter, ranks)
        facts = (
            summary | {label: text for label, text in facts.items() if label not in summary} | {"saved": str(folder)}
        )
    if job.test is not None:
        facts["predictions"] = str(folder / output_folder.PREDICTIONS)
    screen.say()
    screen.facts(facts | samples)
