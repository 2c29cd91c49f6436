"""From settings to a job: everything that can be found wrong before any weights load."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import date
from typing import Any

import numpy as np
import torch

from ds_toolkit.checkpoints.data_record import as_it_began, encoding_record
from ds_toolkit.checkpoints.identity import changes_from, edited_code, pinned_to, run_identity, upgraded_run
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.sources.kept_records import with_kept_records
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.models.inspect.vision import tokens_per_value
from ds_toolkit.models.source import ModelSource, open_model
from ds_toolkit.setup.images import for_text_alone, for_text_or_images
from ds_toolkit.setup.rows import Sources, find_sources, load_splits
from ds_toolkit.tasks.task import Task
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tokenize.encoder import TextTask
from ds_toolkit.tokenize.chat_template import writes_date
from ds_toolkit.train.arguments import require_trackers
from ds_toolkit.train.earlier_scores import set_aside_unlike_scores
from ds_toolkit.train.job import Beginning, Job, overflow_in
from ds_toolkit.train.kernels import require_kernels
from ds_toolkit.utils import hardware, words

logger = logging.getLogger(__name__)


def build_job(
    settings: Settings,
    strategy: Strategy,
    world: World,
    sources: Sources | None = None,
    source: ModelSource | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    checkpoint: Checkpoint | None = None,
) -> Job:
    """Open the model, choose the task and tokenise the rows.

    `sources` and `source` replace those that the settings name. `metrics` are a caller's own scores. Rows are encoded
    as they were for the `checkpoint` that the job will resume.
    """
    require_trackers(settings)
    settings = with_precision(settings, world)
    if checkpoint:
        settings = pinned_to(checkpoint, settings)
    is_loaded, source = source is not None, source or open_model(settings)
    if checkpoint:
        source = replace(source, resumed=str(checkpoint.path))
    if source.stored_quantisation and source.stored_quantisation.get("dequantize"):
        logger.info(f"The model is stored in {source.stored_quantisation['quant_method']}, and is dequantised to load.")
    sources = sources or find_sources(settings, source)
    if checkpoint:
        settings = as_it_began(settings, source, checkpoint)
    settings = with_template_date(settings, source, world)
    if settings.do_predict and "test" in sources and not is_loaded:
        sources = {**sources, "test": [with_kept_records(each, world) for each in sources["test"]]}
    at_hand = {*sources, *["validation"] * bool(settings.do_train and settings.validation_split)}
    if settings.do_eval is None:
        settings = replace(settings, do_eval="validation" in at_hand)
    wanted = {
        "train": settings.do_train,
        "validation": settings.do_eval or (settings.do_train and _evaluates_while_training(settings)),
        "test": settings.do_predict,
    }
    if not any(wanted.values()):
        raise UserError(
            "There is nothing to do. Give --train_file, --validation_file, or --test_file and --do_predict."
        )
    for split in wanted:
        if wanted[split] and split not in at_hand:
            other = " or --validation_split" * (split == "validation" and bool(settings.do_train))
            raise UserError(f"These flags need {split} rows, and there are none. Give --{split}_file{other}.")

    given = {split: Source.joined(sources[split]) for split in wanted if wanted[split] and split in sources}
    chosen = {split: sources[split] for split in given}

    def tokenised(source: ModelSource, settings: Settings) -> tuple[TextTask, dict[str, Rows]]:
        task = _task(source, settings, given, metrics or {})
        return task, load_splits(chosen, task, resumes=checkpoint is not None)

    if is_loaded:
        task, rows = for_text_alone(tokenised, source, settings)
    else:
        task, rows = for_text_or_images(tokenised, source, settings, given.values())
    lacks_reference = task.references is not None and not (settings.do_train or settings.reference_model)
    if lacks_reference and any(each.column("items").any() for each in rows.values()):
        raise UserError(
            f"{task.name} scores a model against the one that its training started from. Name that with "
            "--reference_model."
        )
    data = encoding_record(task)
    if settings.packing and "train" in rows:
        task.settings = _with_rows_for_packing(task.settings, rows["train"], task.usual_length)
    settings = task.settings
    note_known_overflow(task, world)
    _check_best_metric(settings, task, rows.get("validation"))
    if len(set(world.gather(tuple(each.fingerprint for each in rows.values())))) > 1:
        raise UserError("The machines read different rows or tokenizers from the same paths. Give all the same files.")
    job = Job(settings, strategy, world, task, rows.get("train"), rows.get("validation"), rows.get("test"), data=data)
    if job.train is not None and not job.step_order():
        raise UserError(
            f"--dataloader_drop_last would drop all {len(job.train)} rows, since a step has "
            f"{settings.global_batch_size}. Drop that flag, or lower --global_batch_size."
        )
    return job


def _task(
    source: ModelSource,
    settings: Settings,
    splits: Mapping[str, Source],
    metrics: Mapping[str, Callable[[Any, Any], Any]],
) -> TextTask:
    task = choose_task(source, settings, splits.get("train"), splits)
    task.custom_metrics = metrics
    if settings.predict_with_generate is None:
        generates = task.generates_by_default or (task.generates and bool(metrics))
        task.settings = replace(task.settings, predict_with_generate=generates and not settings.prediction_loss_only)
    if task.images:
        outline = meta_model(source.auto_class, source.config, trust_remote_code=settings.trust_remote_code)
        task.tokens_per_value = tokens_per_value(outline, settings)
    return task


def resumed_job(job: Job, checkpoint: Checkpoint | None, ds_template: Config) -> Job:
    """Give a training job its identity, and the checkpoint that it resumes if that is of the same run."""
    rows, seed = job.train, job.step_order().seed
    assert rows is not None
    settings, task, scheduler = job.settings, job.task, ds_template.get("scheduler")
    identity = job.world.on_main_at_length(lambda: run_identity(settings, task, rows.digest(), seed, scheduler))
    job = replace(job, data=job.data | {"raw_rows": rows.raw_digest()})
    if checkpoint:
        checkpoint.state["run"] = job.world.on_main(lambda: upgraded_run(checkpoint, identity, settings, task))
        changes = changes_from(checkpoint, identity, job.data, job.settings.allow_changes)
        before = checkpoint.state["written_by"]
        logger.info(
            f"Resuming from {checkpoint.path}, written under {before['strategy']} on "
            f"{words.counted(before['world_size'], 'rank')} in {before['precision']}, with a global batch of "
            f"{checkpoint.state['run']['global_batch_size']}."
        )
        if changes:
            logger.info(f"Going on as another run: {'; '.join(changes)}.")
        for name in edited_code(checkpoint, identity):
            logger.info(f"{name} was edited since that checkpoint. The steps from here on use it as it is now.")
        job = replace(job, began=Beginning(*checkpoint.state.get("began", ())))
        set_aside_unlike_scores(replace(job, identity=identity, resumed=checkpoint))
    return replace(job, identity=identity, resumed=checkpoint)


def with_precision(settings: Settings, world: World) -> Settings:
    """Check the precision and kernels against the device, note unused GPUs, and resolve the default of --bf16."""
    if not _is_only_described(world.device):
        hardware.require_precision(settings.precision, world.device)
        require_kernels(settings, world.device)
    names_gpus = settings.devices or settings.strategy == "mp" or settings.device_map
    if world.size == 1 and world.device.type == "cuda" and torch.cuda.device_count() > 1 and not names_gpus:
        logger.info(f"Using 1 of {torch.cuda.device_count()} GPUs. Add --devices {torch.cuda.device_count()} for all.")
    if settings.bf16 is None:
        return settings.with_precision(all(world.gather(hardware.has_fast_bf16(world.device))))
    return settings


def with_template_date(settings: Settings, source: ModelSource, world: World) -> Settings:
    """Give a chat template that writes today's date one date, for all ranks and for the whole run."""
    if settings.template_date or not writes_date(source.tokenizer):
        return settings
    return replace(settings, template_date=world.on_main(lambda: date.today().isoformat()))


def note_known_overflow(task: Task, world: World) -> None:
    """Warn of --fp16 for a model that is known to overflow in it. A plan has a line of its own for that."""
    if task.settings.fp16 and not _is_only_described(world.device) and (overflow := overflow_in(task)):
        remedy = "use --bf16" if hardware.has_fast_bf16(world.device) else "drop --fp16"
        logger.info(f"This run may fail, since {overflow}. If it does, {remedy}.")


def _is_only_described(device: torch.device) -> bool:
    """Whether the device stands for the GPUs of a plan."""
    return device.type == "cuda" and device.index is None


def _with_rows_for_packing(settings: Settings, rows: Rows, max_length: int) -> Settings:
    """Turn --packing's count of full sequences into the rows that have as many tokens, on average."""
    assert settings.global_batch_size
    passes = np.concatenate([np.full(len(part), part.passes) for part in rows.each_source])
    tokens = settings.global_batch_size * max_length
    count = round(tokens / np.average(rows.column("source_size"), weights=passes))
    logger.info(f"--packing makes a step {count:,} rows, which have about {tokens:,} tokens.")
    values = {"packing": False, "global_batch_size": count, "max_length": max_length}
    return replace(settings, given=settings.given | {"max_length"}).updated(values)


def _evaluates_while_training(settings: Settings) -> bool:
    return bool(settings.forwarded.get("eval_on_start") or settings.forwarded.get("eval_strategy", "no") != "no")


def _check_best_metric(settings: Settings, task: TextTask, validation: Rows | None) -> None:
    scores = (*task.loss_metrics, *task.score_names, *task.custom_metrics)
    known = ["loss", *(() if settings.prediction_loss_only else scores)]
    if validation is not None and validation.parts:
        known += [f"{label}_{name}" for label in validation.labels for name in known]
    metric = settings.forwarded.get("metric_for_best_model")
    if metric is not None and metric.removeprefix("eval_") not in known:
        raise UserError(
            f"--metric_for_best_model is {metric}, which this run does not measure. Use {', '.join(known)}."
        )
    if settings.forwarded.get("save_strategy") == "best" and not (metric and _evaluates_while_training(settings)):
        raise UserError("--save_strategy best needs --metric_for_best_model and --eval_strategy. Add them.")
