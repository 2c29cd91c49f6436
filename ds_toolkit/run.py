"""Carry out `train` or `evaluate` on one rank: set up, train, evaluate, predict, and write the results."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ds_toolkit.checkpoints import folders, launches, output_folder, resume
from ds_toolkit.checkpoints.finished import FinishedRun, finished_run
from ds_toolkit.checkpoints.hub import Repository
from ds_toolkit.checkpoints.store import writing
from ds_toolkit.distributed import signals
from ds_toolkit.planner.forecast import Forecast
from ds_toolkit.report import overview, records
from ds_toolkit.report.dry_run import dry_run
from ds_toolkit.report.model_card import model_card
from ds_toolkit.report.samples import sample
from ds_toolkit.report.screen import Screen
from ds_toolkit.setup.job import build_job, resumed_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.startup import add_reports, open_trainer
from ds_toolkit.tasks.parts.generated import note_unfinished
from ds_toolkit.train.recovery.out_of_memory import Recovery
from ds_toolkit.train.recovery.trial import try_worst_case
from ds_toolkit.train.saving.checkpointer import Checkpointer
from ds_toolkit.train.saving.disk import require_disk_space
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import words
from ds_toolkit.utils.files import write_atomically, write_json


def run(context: RunContext) -> dict[str, Any]:
    """Train, evaluate and predict, each if the settings ask for it. Return the final validation and test metrics."""
    settings, world, screen = context.settings, context.world, context.screen
    if settings.dry_run:
        return dry_run(build_job(settings, context.strategy, world), screen)
    launches.warn_if_torchrun_would_hang(world)
    with ExitStack() as cleanup:
        storage, checkpoint = resume.prepare_output_dir(settings, world, cleanup, takes_url=True)
        folder, root = storage.local, storage.root
        settings = replace(settings, output_dir=str(folder))
        if settings.do_train and not checkpoint:
            settings = resume.with_first_global_batch(settings, storage, world)
        screen.phase("reading the data")
        job = build_job(settings, context.strategy, world, checkpoint=checkpoint)
        recovery = Recovery(settings, storage)
        if job.train is not None:
            job = recovery.recall(resumed_job(job, checkpoint, context.ds_template))
            cleanup.enter_context(recovery.watching())
        repository = world.on_main(lambda: Repository.create(settings, folder)) if settings.push_to_hub else None
        if checkpoint and (done := world.on_main(lambda: finished_run(root, job.settings, job.identity, checkpoint))):
            screen.facts({"finished": f"The run in {root} is complete, and its files stay as they are."})
            world.on_main(lambda: resume.delete_restart_logs(storage))
            if repository:
                world.on_main(lambda: storage.pull((*map(str, done.model_files), output_folder.LOSS_CURVE)))
            _push(context, repository, folder, done)
            return done.scores
        trainer, forecast = open_trainer(context, job, cleanup, predicts=True, on_resolved=recovery.follow)
        recovery.attach(trainer, forecast.longest_row if forecast else None)
        trainer.recoveries, trainer.checkpointer.storage = recovery.entries, storage
        header = overview.header(trainer) | (forecast.facts() if forecast else {})
        if job.train is not None:
            header["disk"] = require_disk_space(trainer.checkpointer, trainer.args)
        screen.facts(header | ({"output": str(root)} if context.settings.writes_files else {}))

        with screen.showing_bars(), _saving_before_failure(trainer.checkpointer):
            samples, files, ranks = dict[str, str](), list[Path](), []
            if job.train is not None:
                samples = _train(trainer, forecast, screen, cleanup)
                screen.phase("saving the model")
                files, ranks = trainer.checkpointer.save_model(), world.gather(trainer.meter.memory())
            scores = _evaluate_and_predict(trainer, folder)
            samples |= sample(trainer, "after" if samples else "answer")
            trainer.stopping.raise_if_failed()
            facts = world.on_main(lambda: _report(trainer, forecast, ranks, scores, files))
        screen.say()
        screen.facts(facts | samples)
        _push(context, repository, folder, FinishedRun(scores, records.saved_step(trainer), files))
        # If the other ranks exited now, the launcher might kill rank 0 while it is still writing.
        world.barrier()
    return scores


def _push(context: RunContext, repository: Repository | None, folder: Path, done: FinishedRun) -> None:
    if repository:
        files, message = [*done.model_files, Path(output_folder.LOSS_CURVE)], f"Step {done.saved_step}"
        address = context.world.on_main_without_timeout(
            lambda: repository.push(folder, files, output_folder.card_path(folder), message)
        )
        context.screen.facts({"pushed": address})


@contextmanager
def _saving_before_failure(checkpointer: Checkpointer) -> Iterator[None]:
    """If a signal or an error stops the `with` block between two steps, save a checkpoint to resume from."""
    try:
        yield
    except Exception as error:
        if checkpointer.has_work_to_save(error) and (saved := checkpointer.save_after(error)):
            error.add_note(f"Saved {saved.path}.")
            is_given = "output_dir" in checkpointer.model.job.settings.given
            place = "" if is_given else f" --output_dir {shlex.quote(str(checkpointer.storage.root))}"
            if saved.state["resumable"]:
                error.add_note(f"Go on with the same command and --resume_from_checkpoint latest{place}.")
        raise


def _train(trainer: StepTrainer, forecast: Forecast | None, screen: Screen, cleanup: ExitStack) -> dict[str, str]:
    """Train the model. If a flag such as --sample_prompt asks for it, return the model's answer before training."""
    job, storage = trainer.job, trainer.checkpointer.storage
    samples: dict[str, str] = {}
    agents, explained = launches.torchrun_agents(job.world), writing("the run's files", storage.root)

    def begin_launch() -> None:
        folders.set_aside_later_checkpoints(storage, job.steps_done)
        trainer.goodput.begin(
            launches.add_launch(storage.local, agents, job.step_order().global_batch_size), job.resumed
        )
        storage.push()

    def before_first_step() -> None:
        try_worst_case(trainer, forecast.candidate.fill if forecast else None)
        samples.update(sample(trainer, "before"))
        if job.resumed:
            job.world.on_main(explained(lambda: resume.set_results_aside(storage, job.settings)))
        # From here on, a stop signal is deferred until a checkpoint can be saved. Before this point a signal ended the
        # run at once, because there was nothing to save.
        cleanup.enter_context(signals.deferring_signals())

    with trainer.at_train_begin(before_first_step):
        add_reports(trainer, screen, storage.local)
        job.world.on_main(explained(begin_launch))
        trainer.train()
    return samples


def _evaluate_and_predict(trainer: StepTrainer, folder: Path) -> dict[str, float]:
    job = trainer.job
    scores: dict[str, float] = {}
    if job.validation is not None and job.settings.do_eval:
        last = records.evaluation_entries(trainer.state.log_history)[-1:]
        is_current = last and last[0]["step"] == trainer.state.global_step == records.saved_step(trainer)
        scores = last[0] if is_current else trainer.evaluate()
        scores = {key: value for key, value in scores.items() if key.startswith("eval_")}
    if job.test is not None:
        test_scores, predictions = trainer.assess(job.test, generate=True)
        scores |= {f"test_{name}": value for name, value in test_scores.items()}
        note_unfinished(predictions)
        path, presented = folder / output_folder.PREDICTIONS, map(job.task.predictor.present, predictions)
        job.world.on_main(partial(records.write_predictions, path, job.test, presented))
    return scores


def _report(
    trainer: StepTrainer,
    forecast: Forecast | None,
    ranks: list[dict[str, int]],
    scores: dict[str, float],
    files: list[Path],
) -> dict[str, str]:
    """Write the run's result files, such as run.json and the model card, and return the summary to print."""
    job, storage = trainer.job, trainer.checkpointer.storage
    folder = storage.local
    if scores:
        write_json(folder / output_folder.EVALUATION, scores)
    facts = {}
    for label, prefix in (("validation", "eval_"), ("test", "test_")):
        if part := {name: value for name, value in scores.items() if name.startswith(prefix)}:
            facts[label] = words.scores(part)
    if job.train is not None:
        title = f"{Path(job.settings.model_name).name}, {job.strategy.name}"
        records.draw_loss_curve(folder / output_folder.LOSS_CURVE, records.training_history(trainer), title)
        write_atomically(output_folder.card_path(folder), output_folder.signed(model_card(trainer, scores)))
        plan = forecast and forecast.beside(max(rank["peak_bytes"] for rank in ranks))
        record = records.run_record(trainer, ranks) | {"plan": plan, "model_files": [*map(str, files)]}
        write_json(folder / output_folder.RUN, record)
        # This also uploads the results, if the folder is in an object store.
        with writing("the results", storage.root):
            resume.delete_restart_logs(storage)
        summary = overview.summary(trainer, ranks)
        facts = (
            summary | {key: text for key, text in facts.items() if key not in summary} | {"saved": str(storage.root)}
        )
    if job.test is not None:
        facts["predictions"] = str(storage.root / output_folder.PREDICTIONS)
    return facts
