"""From settings to a job: everything that can be found wrong before any weights load."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ds_toolkit.checkpoints.identity import changes_from, run_identity
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.readers import dataset_sources, file_source, folder_sources
from ds_toolkit.data.records import Reading, Source
from ds_toolkit.data.rows import Rows, load_rows
from ds_toolkit.distributed.world import World
from ds_toolkit.engines.job import Beginning, Job
from ds_toolkit.engines.kernels import require_kernels
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import ModelSource, open_model
from ds_toolkit.report import words
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.language_model import LanguageModelTask
from ds_toolkit.tasks.text import TextTask
from ds_toolkit.tasks.text_metrics import require_metrics
from ds_toolkit.utils import hardware
from ds_toolkit.utils.text import first_few

logger = logging.getLogger(__name__)

_BLOCK_LENGTH, _MOST_WORKERS = 1024, 16


def build_job(
    settings: Settings,
    strategy: Strategy,
    world: World,
    sources: dict[str, Source] | None = None,
    source: ModelSource | None = None,
) -> Job:
    """Open the model, choose the task and tokenise the rows.

    `sources` and `source` replace those that the settings name.
    """
    settings = with_precision(settings, world)
    source = source or open_model(settings)
    sources = sources or _sources(settings, source)
    if settings.do_eval is None:
        settings = replace(settings, do_eval="validation" in sources)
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
        if wanted[split] and split not in sources:
            raise UserError(f"These flags need {split} rows, and there are none. Give --{split}_file.")

    task = choose_task(source, settings, sources["train"] if settings.do_train else None)
    if settings.predict_with_generate is None:
        generates = task.generates_by_default and not settings.prediction_loss_only
        task.settings = replace(task.settings, predict_with_generate=generates)
    settings = task.settings
    _check_best_metric(settings, task)
    if settings.fp16 and "t5" in task.source.config.model_type:
        logger.info("T5 models often overflow fp16, which stops the run. Prefer --bf16 or fp32.")

    rows = {split: load_split(sources[split], split, task) if wanted[split] else None for split in wanted}
    if len(set(world.gather(tuple(each.fingerprint for each in rows.values() if each is not None)))) > 1:
        raise UserError("The machines read different rows or tokenizers from the same paths. Give all the same files.")
    job = Job(settings, strategy, world, task, rows["train"], rows["validation"], rows["test"])
    if job.train is not None and not job.step_order():
        raise UserError(
            f"--dataloader_drop_last would drop all {len(job.train)} rows, since a step has "
            f"{settings.global_batch_size}. Drop that flag, or lower --global_batch_size."
        )
    return job


def resumed_job(job: Job, checkpoint: Checkpoint | None, ds_template: Config) -> Job:
    """Give a training job its identity, and the checkpoint that it resumes if that is of the same run."""
    rows, seed = job.train, job.step_order().seed
    assert rows is not None
    identity = job.world.on_main(lambda: run_identity(job.settings, rows.digest(), seed, ds_template.get("scheduler")))
    if checkpoint:
        changes = changes_from(checkpoint, identity, job.settings.allow_changes)
        before = checkpoint.state["written_by"]
        logger.info(
            f"Resuming from {checkpoint.path}, written under {before['strategy']} on "
            f"{words.counted(before['world_size'], 'rank')} in {before['precision']}, with a global batch of "
            f"{checkpoint.state['run']['global_batch_size']}."
        )
        if changes:
            logger.info(f"Going on as another run: {'; '.join(changes)}.")
        job = replace(job, began=Beginning(*checkpoint.state.get("began", ())))
    return replace(job, identity=identity, resumed=checkpoint)


def with_precision(settings: Settings, world: World) -> Settings:
    if world.device.index is not None or world.device.type == "cpu":
        # Otherwise the GPUs are only described, for a plan.
        hardware.require_precision(settings.precision, world.device)
        require_kernels(settings, world.device)
    names_gpus = settings.devices or settings.strategy == "mp" or settings.device_map
    if world.size == 1 and world.device.type == "cuda" and torch.cuda.device_count() > 1 and not names_gpus:
        logger.info(f"Using 1 of {torch.cuda.device_count()} GPUs. Add --devices {torch.cuda.device_count()} for all.")
    if settings.bf16 is None:
        return settings.with_precision(all(world.gather(hardware.has_fast_bf16(world.device))))
    return settings


def _sources(settings: Settings, model: ModelSource) -> dict[str, Source]:
    block_length = settings.max_length or min(model.position_limit or _BLOCK_LENGTH, _BLOCK_LENGTH)
    reading, sources = replace(Reading.of(settings), block_length=block_length), {}
    if settings.dataset_name:
        sources = dataset_sources(settings.dataset_name, settings.dataset_config_name, reading)
    if settings.data_dir:
        sources = folder_sources(settings.data_dir, reading)
    for split in ("train", "validation", "test"):
        if path := getattr(settings, f"{split}_file"):
            sources[split] = file_source(path, f"--{split}_file", reading, split)
    return sources


def _evaluates_while_training(settings: Settings) -> bool:
    return bool(settings.forwarded.get("eval_on_start") or settings.forwarded.get("eval_strategy", "no") != "no")


def _check_best_metric(settings: Settings, task: TextTask) -> None:
    known = ("loss", *(() if settings.prediction_loss_only else task.score_names))
    metric = settings.forwarded.get("metric_for_best_model")
    if metric is not None and metric.removeprefix("eval_") not in known:
        raise UserError(
            f"--metric_for_best_model is {metric}, which this run does not measure. Use {', '.join(known)}."
        )
    if settings.forwarded.get("save_strategy") == "best" and not (metric and _evaluates_while_training(settings)):
        raise UserError("--save_strategy best needs --metric_for_best_model and --eval_strategy. Add them.")


def note_skipped(rows: Rows) -> None:
    if count := rows.skipped.count:
        first = "".join(f"\n  {problem}." for problem in rows.skipped.problems)
        logger.info(
            f"Skipped {words.counted(count, 'bad row')} of {rows.source.name}{', first of all' * (count > 3)}:{first}"
        )


def note_long_prompts(rows: Rows, task: LanguageModelTask, flag: str) -> None:
    if long := int((rows.column("prompt_size") > task.max_prompt_length).sum()):
        logger.info(
            f"Generation reads only the last {task.max_prompt_length} tokens of {words.counted(long, 'prompt')} in "
            f"{rows.source.name}, to leave room for the answer. Lower {flag} to read more."
        )


def load_split(source: Source, split: str, task: TextTask) -> Rows:
    settings = task.settings
    limit = {
        "train": settings.max_train_samples,
        "validation": settings.max_eval_samples,
        "test": settings.max_predict_samples,
    }[split]
    recognise = partial(task.recognise, source=source.name, split=split)
    workers = settings.preprocessing_num_workers or min(hardware.usable_cores(), _MOST_WORKERS)
    rows = load_rows(source, recognise, task.encode, task.identity(), limit=limit, workers=workers)
    note_skipped(rows)
    if split == "train" and (blank := rows.places_of_blank_answers()):
        places = first_few(blank, 3, "; ")
        logger.info(f"An empty answer is learnt from {words.counted(len(blank), 'row')} of {source.name} ({places}).")
    is_generated = split == "test" or (split == "validation" and settings.predict_with_generate)
    if is_generated and isinstance(task, LanguageModelTask):
        if any(reference is not None for reference in rows.values("reference")):
            require_metrics()
        note_long_prompts(rows, task, "--generation_max_length")
    has_items = rows.column("items") > 0
    if split == "test" or has_items.all():
        return rows
    empty = np.flatnonzero(~has_items)
    cause, remedy = "it has no answer tokens", "Check its answers or labels."
    if rows.column("is_cut")[empty].any():
        cause, remedy = f"truncation to {task.max_length} tokens cuts off the whole answer", "Raise --max_length."
    if not has_items.any():
        raise UserError(f"No row of {source.name} has anything left to learn: {cause}. {remedy}")
    places = first_few(rows.table[empty[:4].tolist()]["place"], 3, "; ")
    effect = "Leaving out" if split == "train" else "The validation loss passes over"
    logger.info(
        f"{effect} {words.counted(len(empty), 'row')} of {source.name} with nothing left to learn ({places}): "
        f"{cause}. {remedy}"
    )
    return rows.select(np.flatnonzero(has_items)) if split == "train" else rows
