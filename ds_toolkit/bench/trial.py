"""The functions that `bench.harness` runs on ranks to take the benchmark's measurements.

Each call runs in new processes, and returns a JSON-serialisable value.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ds_toolkit.bench import machine, rows
from ds_toolkit.bench.data_parallel import DataParallelRunner
from ds_toolkit.bench.profile import profile, total_steps
from ds_toolkit.bench.suite import DATA_PARALLEL, REPLICA_FLAGS, Cell, Flags, Suite, without_sources
from ds_toolkit.compat.arrow import use_cache_folder
from ds_toolkit.compat.startup import init_deepspeed
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.census import census
from ds_toolkit.models.inspect.flops import forward_flops
from ds_toolkit.models.source import open_model
from ds_toolkit.planner.choose import choose_automatically
from ds_toolkit.planner.cluster import cluster_of, detected_device, this_machine
from ds_toolkit.planner.forecast import Forecast
from ds_toolkit.planner.limits import max_batch_size
from ds_toolkit.planner.predict import Planner
from ds_toolkit.setup.arguments import compile_ops
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext, init_rank
from ds_toolkit.setup.startup import temporary_trainer
from ds_toolkit.tasks.parts.generator import TextGenerator
from ds_toolkit.tasks.registry import task_class
from ds_toolkit.tokenize.encoder import Encoder
from ds_toolkit.train.job import Job
from ds_toolkit.train.step.meter import WARM_UP_STEPS
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware, nvml

_SYNTHETIC_LENGTH, _SYNTHETIC_TARGET_LENGTH = 512, 128
_GENERATED_TOKENS = 16


def _init_rank(flags: Flags) -> AbstractContextManager[RunContext]:
    return init_rank(defaults.complete(Settings.of(flags), trains=True))


@contextmanager
def trainer_for(
    flags: Flags,
    cell: Cell | None = None,
    choose_rows: Callable[[Rows], Rows] | None = None,
    on_forecast: Callable[[Forecast], None] | None = None,
) -> Iterator[StepTrainer]:
    runner = partial(DataParallelRunner, gpu_count=cell.devices) if cell and cell.strategy == DATA_PARALLEL else None
    with _init_rank(flags) as context, temporary_trainer(context, runner, choose_rows, on_forecast) as trainer:
        yield trainer


def _with_steps(suite: Suite, cell: Cell) -> Flags:
    return suite.flags(cell) | {"max_steps": total_steps(suite.steps)}


def _with_rows(suite: Suite, cell: Cell) -> Flags:
    """Return the flags for one workload, strategy and device count, including training data.

    A workload without data gets synthetic rows, which are the same in every run.
    """
    flags = _with_steps(suite, cell)
    if Settings.of(flags).samples_rows and not Settings.of(flags).has_training_rows:
        raise UserError(f"The workload {cell.workload} samples completions of prompts. Give it a train_file.")
    if Settings.of(flags).has_training_rows:
        return flags
    source = open_model(Settings.of(flags))
    task = task_class(flags["task"]) if "task" in flags else None
    if (
        not ((task.head if task else source.head).generates or (task and task.sequences_per_row > 1))
        or source.is_encoder
    ):
        raise UserError(f"The workload {cell.workload} learns from labelled texts or pairs. Give it a train_file.")
    length = flags.get("max_length", min(_SYNTHETIC_LENGTH, source.position_limit or _SYNTHETIC_LENGTH))
    limits = (length // 2, length - length // 2)
    if source.config.is_encoder_decoder:
        limits = (length, flags.get("max_target_length", min(_SYNTHETIC_TARGET_LENGTH, length)))
    lengths = rows.uneven_lengths(flags["global_batch_size"] * flags["max_steps"], limits)
    return flags | _made_up(lengths, source.model_vocabulary, source.config.is_encoder_decoder, flags.get("task"))


def _made_up(lengths: list[rows.Lengths], vocabulary: int, is_encoder_decoder: bool, task: str | None) -> Flags:
    """Write synthetic rows to a file, and return the `train_file` flag that names the file.

    The file and its `datasets` cache go into a temporary folder that the launcher deletes, so that they do not fill the
    user's cache.
    """
    folder = Path(tempfile.mkdtemp())
    use_cache_folder(folder)
    return {"train_file": rows.write_rows(folder / "rows.jsonl", lengths, vocabulary, is_encoder_decoder, task)}


def describe_workloads(suite: Suite) -> dict[str, Any]:
    """Return facts about each benchmarked model and its data, such as its size and its tokens and FLOPs per step.

    This runs on one rank before the timed runs. A mistake in a workload's flags or data is therefore reported once, and
    not by every strategy and device count.
    """
    described = {}
    for name in suite.workloads:
        with _init_rank(_with_rows(suite, Cell(name, "single", 1))) as context:
            job = build_job(settings := context.settings, context.strategy, context.world)
        # For a task that samples, these rows give only the FLOPs for each token. The runs count the tokens.
        trained = job.with_training_rows().rows
        meta_model, sizes = job.meta_model(), trained.sizes()
        # The backward pass costs one forward pass for the inputs' gradients, and another for the weights' gradients.
        passes = 2 if job.has_adapter else 3
        flops = (passes + job.task.objective.extra_passes) * _forward_flops(meta_model, trained, job.task.encoder)
        if job.task.teacher and job.second_model:
            flops += _forward_flops(job.second_model.meta_model(), trained, job.task.encoder)
        timed = list(islice(job.step_order().endless(), WARM_UP_STEPS, WARM_UP_STEPS + suite.steps))
        if job.task.sampling:
            timed = [np.arange(len(trained))]
        described[name] = {
            "architecture": job.source.config.model_type,
            "task": job.settings.task,
            "generates": job.task.generates,
            "is_sampled": bool(job.task.sampling),
            "has_images": job.source.processor is not None,
            "is_encoder_decoder": bool(job.source.config.is_encoder_decoder),
            "parameters": census(meta_model).total,
            "vocabulary": job.source.model_vocabulary,
            "precision": job.settings.precision,
            "global_batch_size": settings.global_batch_size,
            "tokens_per_step": float(np.mean([sizes[step].sum() for step in timed])),
            "flops_per_step": float(np.mean([flops[step].sum() for step in timed])),
            **_forecasts(suite, name, job),
            "longest_row": [
                settings.max_length or job.rows.longest()[0],
                settings.max_target_length or job.rows.longest()[1],
            ],
        }
    return described


def _forward_flops(model: Any, train: Rows, encoder: Encoder) -> Any:
    """Return the FLOPs of each row's forward pass, summed over its sequences, such as the two of a preference pair."""
    parts = [encoder.parts_of((source, target), is_packed=True) for source, target in train.sequences.sizes.tolist()]
    counts = [*map(len, parts)]
    flops = forward_flops(model, np.concatenate(parts), train.learnt_by_sequence().repeat(counts))
    return np.bincount(train.sequences.rows.repeat(counts), flops)


def _forecasts(suite: Suite, workload: str, job: Job) -> dict[str, Any]:
    """Predict a workload's peak memory and largest batch under each strategy and device count.

    Also predict which strategy --strategy auto would choose on the largest number of devices.
    """
    # Fix the coalescing setting, because the planner could otherwise turn it on, and the measured runs use no planner.
    coalesces = bool(job.settings.coalesce_grad_reduction)
    # `job` was built for one device, which drops the flags that divide work among replicas. Restore them.
    given = suite.workloads[workload]
    sizes = {name: given[name] for name in REPLICA_FLAGS if name in given and suite.devices[-1] % given[name] == 0}
    job = replace(job, settings=replace(job.settings, strategy="auto", coalesce_grad_reduction=coalesces, **sizes))
    planner = Planner(job, this_machine(1, not suite.on_gpus))
    # A CPU rank has the same number of cores under every strategy and device count.
    threads = len(os.sched_getaffinity(0))

    def on(devices: int) -> Planner:
        if suite.on_gpus:
            return planner.on(this_machine(devices, use_cpu=False))
        return planner.on(cluster_of([detected_device(hardware.CPU, devices, threads)] * devices, 1))

    peaks, batches, choice = {}, {}, None
    for cell in (cell for cell in suite.cells() if cell.workload == workload and cell.strategy != DATA_PARALLEL):
        # Skip a strategy that will be refused, since its run reports that, and a model that cannot be traced.
        with suppress(UserError):
            ranks, flags = suite.ranks(cell), _with_steps(suite, cell) | {"bf16": job.settings.bf16}
            settings, strategy, template = defaults.choose_strategy(
                replace(Settings.of(flags), do_train=True), ranks, cell.devices // ranks if suite.on_gpus else 0
            )
            cell_planner = on(cell.devices)
            peaks[cell.name] = cell_planner.predict(strategy, settings, template).peak_bytes
            if suite.max_batch_size and (suite.on_gpus or settings.memory_limit):
                batches[cell.name] = max_batch_size(cell_planner, strategy, settings, template)
    with suppress(UserError):
        chosen = choose_automatically(on(suite.devices[-1]), tunes=False)[0]
        choice = Cell(workload, chosen.strategy.name, chosen.devices).name
    return {"predicted_peak_bytes": peaks, "predicted_batches": batches, "auto": choice}


def describe_machine(suite: Suite, precisions: list[str]) -> dict[str, Any]:
    """Measure the devices' matmul speed and all-reduce bandwidth, with the largest number of ranks in the benchmark.

    Also compile DeepSpeed's ops now, so that compiling does not count against a timed run's time limit.
    """
    with init_rank(Settings(use_cpu=not suite.on_gpus, do_train=True, strategy="ddp")) as context:
        for strategy in (PRESETS[name] for name in suite.strategies if name in PRESETS and PRESETS[name].offloads):
            init_deepspeed()
            # If an op does not compile, the runs that need it report the reason.
            with suppress(UserError):
                compile_ops(strategy, context.settings, context.world)
        described = hardware.describe(context.world.device) | {"driver": nvml.driver_version()}
        return described | machine.survey(context.world, precisions)


def time_cell(suite: Suite, cell: Cell) -> dict[str, Any]:
    """Profile the training steps of one workload, strategy and device count, and time generation with 1 and 4 beams."""
    with trainer_for(_with_rows(suite, cell), cell) as trainer:
        measured = profile(trainer, suite.steps)
        beams = (1, 4) if suite.eval_rows and trainer.job.task.generates else ()
        return measured | {"eval_seconds": {str(n): _generation_seconds(trainer, suite.eval_rows, n) for n in beams}}


def _generation_seconds(trainer: StepTrainer, row_count: int, beams: int) -> float:
    job = trainer.job
    if not job.settings.generation_max_length:
        job = replace(job, task=replace(job.task, predictor=TextGenerator(job.task.encoder, _GENERATED_TOKENS)))
    chosen = job.rows.select(np.arange(min(row_count, len(job.rows))))
    job.world.barrier()
    started = time.perf_counter()
    with trainer.inferring():
        replace(trainer.evaluator, job=job).predictions(chosen, beams)
    return max(job.world.gather(time.perf_counter() - started))


def peak_at_batch(suite: Suite, cell: Cell, workload: dict[str, Any], batch: int, memory_limit: str | None) -> int:
    """Train briefly with the per-device batch size `batch`, and return the highest peak memory of any rank, in bytes.

    The measured step is the worst case: it has several full micro-batches, and every row has the maximum length.
    """
    preset = PRESETS.get(cell.strategy, Strategy())
    micro_batches = max(2, replace(preset, group_size=cell.devices).least_micro_batches)
    per_replica = suite.workloads[cell.workload].get(preset.size_flag, cell.devices)
    step_rows = batch * micro_batches * (cell.devices if not preset.is_split else cell.devices // per_replica)
    source, target = workload["longest_row"]
    longest = (source, target) if workload["is_encoder_decoder"] else (1, source - 1)
    # The first step only has to create the optimizer state, so it uses the shortest rows.
    lengths = [(1, 1)] * step_rows + [longest] * step_rows
    replaced = ("gradient_accumulation_steps", "micro_batch_tokens")
    flags = {name: value for name, value in suite.flags(cell).items() if name not in replaced}
    # Random tokens cannot replace class labels or images, so such workloads repeat their longest real row.
    is_made_up = workload["generates"] and not workload.get("has_images")
    if is_made_up:
        flags = without_sources(flags)
        flags |= _made_up(lengths, workload["vocabulary"], workload["is_encoder_decoder"], workload["task"])
    flags |= {
        "per_device_train_batch_size": batch,
        "global_batch_size": step_rows,
        "max_steps": 2,
        "train_sampling_strategy": "sequential",
        "memory_limit": memory_limit,
    }

    def longest_rows(rows: Rows) -> Rows:
        return rows.select(np.full(2 * step_rows, rows.sizes().sum(axis=1).argmax()))

    with trainer_for(flags, cell, None if is_made_up else longest_rows) as trainer:
        trainer.train()
        return max(trainer.job.world.gather(trainer.meter.peak_bytes()))
