"""Turn a job into a trainer that is ready to run. Every command and the Python interface start this way."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ds_toolkit.compat.startup import init_lone_group
from ds_toolkit.compat.torch.cuda_allocator import can_pin_exact_sizes, pin_exact_sizes
from ds_toolkit.config.deepspeed.generate import generate
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.planner.forecast import Forecast, resolve_strategy
from ds_toolkit.report.completions import CompletionsReport
from ds_toolkit.report.progress import ProgressReport
from ds_toolkit.report.records import MetricsFile
from ds_toolkit.report.samples import SampleReport
from ds_toolkit.report.screen import Screen
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.trainer import RunnerFactory, build_trainer
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.grpo import RolloutSource
from ds_toolkit.train.trainer import StepTrainer


def open_trainer(
    context: RunContext,
    job: Job,
    cleanup: ExitStack,
    predicts: bool = False,
    on_resolved: Callable[[Job], None] = lambda _: None,
    **options: Any,
) -> tuple[StepTrainer, Forecast | None]:
    """Resolve the strategy and build the trainer. Without training rows, its engine is started for inference.

    With `predicts`, the planner runs even if the user has named the strategy. `on_resolved` gets the job as the planner
    has settled it, before any weights load. `options` go to `build_trainer`.
    """
    template = context.ds_template
    if job.strategy != context.strategy:
        # Recovery from an out-of-memory error has changed the strategy.
        template = generate(job.strategy)
        init_lone_group(job.world.device)
    job, ds_template, forecast = resolve_strategy(job, template, predicts=predicts)
    on_resolved(job)
    pins_buffers = job.world.device.type == "cuda" and job.strategy.offloads
    if pins_buffers and can_pin_exact_sizes(job.settings.offloads_activations):
        pin_exact_sizes()
    trainer = build_trainer(job, ds_template, context.screen, cleanup, **options)
    if job.train is None:
        trainer.start_without_training()
    return trainer, forecast


@contextmanager
def temporary_trainer(
    context: RunContext,
    make_runner: RunnerFactory | None = None,
    choose_rows: Callable[[Rows], Rows] | None = None,
    on_forecast: Callable[[Forecast], None] | None = None,
) -> Iterator[StepTrainer]:
    """Yield the trainer that a run would use, for taking measurements. It leaves no files behind.

    With `on_forecast`, the planner runs as it does before a run, and `on_forecast` gets its prediction.
    """
    if context.settings.auto_find_batch_size:
        raise UserError("--auto_find_batch_size would change what is being measured. Drop it.")
    with ExitStack() as cleanup:
        settings = replace(context.settings, output_dir=cleanup.enter_context(tempfile.TemporaryDirectory()))
        job = build_job(settings, context.strategy, context.world)
        job = replace(job, train=choose_rows(job.rows)) if choose_rows else job
        trainer, forecast = open_trainer(
            context, job, cleanup, predicts=on_forecast is not None, make_runner=make_runner
        )
        if on_forecast and forecast:
            on_forecast(forecast)
        yield trainer
        context.world.barrier()


def add_reports(trainer: StepTrainer, screen: Screen, folder: Path | None) -> None:
    """Have training show its progress and samples, and write metrics.jsonl if there is a folder."""
    trainer.add_callback(SampleReport(trainer, screen))
    if trainer.job.world.is_main:
        if folder:
            trainer.add_callback(MetricsFile(folder))
        trainer.add_callback(ProgressReport(screen, trainer.meter))
        if isinstance(trainer.source, RolloutSource):
            trainer.add_callback(CompletionsReport(trainer.source, screen, folder))
