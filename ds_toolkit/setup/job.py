"""Build a `Job` from the settings, and refuse every mistake that can be found before any weights load."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ds_toolkit.checkpoints.data_record import encoding_record
from ds_toolkit.checkpoints.identity import check_resume_changes, edited_code, run_identity, upgraded_identity
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.records import Source
from ds_toolkit.data.rows import Rows
from ds_toolkit.data.sources.kept_records import with_copied_records
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.models.inspect.vision import tokens_per_value
from ds_toolkit.models.source import ModelSource
from ds_toolkit.setup.arguments import require_trackers
from ds_toolkit.setup.images import for_text_alone, for_text_or_images
from ds_toolkit.setup.resolve_settings import has_rows, is_planned_device, resolve_inputs, with_packed_batch
from ds_toolkit.setup.rows import Sources, load_splits, reading_for
from ds_toolkit.setup.streaming import open_corpus, stream_of
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.tasks.task import Task
from ds_toolkit.train.evaluation.earlier_scores import set_aside_unlike_scores
from ds_toolkit.train.job import Beginning, Job, overflow_in
from ds_toolkit.utils import hardware, words
from ds_toolkit.utils.notices import notify


def build_job(
    settings: Settings,
    strategy: Strategy,
    world: World,
    sources: Sources | None = None,
    source: ModelSource | None = None,
    metrics: Mapping[str, Callable[[Any, Any], Any]] | None = None,
    checkpoint: Checkpoint | None = None,
) -> Job:
    """Read the model's config, choose the task and tokenise the rows. Return a `Job` with all defaults filled in.

    If `sources` is given, it is used instead of the data that the settings name. Likewise, `source` is used instead of
    the model that they name. `metrics` are the metric functions that a user gave to the `Model` class. If the job
    resumes a `checkpoint`, the rows are tokenised with the data settings that the checkpoint recorded.
    """
    require_trackers(settings)
    is_loaded = source is not None
    settings, source, sources = resolve_inputs(settings, world, source, sources, checkpoint)
    if opening := open_corpus(settings, reading_for(settings, source), world) if settings.streaming else None:
        sources = {"train": [opening.source], **sources}
    if source.stored_quantisation and source.stored_quantisation.get("dequantize"):
        notify(f"The model is stored in {source.stored_quantisation['quant_method']}, and is dequantised to load.")
    needed = _needed_sources(settings, sources)
    if "test" in needed and not is_loaded:
        needed["test"] = [with_copied_records(test_source, world) for test_source in needed["test"]]
    joined = {split: Source.joined(parts) for split, parts in needed.items()}

    def tokenised(source: ModelSource, settings: Settings) -> tuple[Task, dict[str, Rows]]:
        task = choose_task(source, settings, joined.get("train"), joined, metrics)
        return task, load_splits(needed, task, resumes=checkpoint is not None, world=world)

    if is_loaded:
        task, rows = for_text_alone(tokenised, source, settings)
    else:
        task, rows = for_text_or_images(tokenised, source, settings, joined.values())
    lacks_reference = task.objective.references is not None and not (
        settings.do_train or settings.value("reference_model")
    )
    if lacks_reference and any(split_rows.column("items").any() for split_rows in rows.values()):
        raise UserError(
            f"{task.name} scores a model against the one that its training started from. Name that with "
            "--reference_model."
        )
    settings = with_packed_batch(task.settings, rows.get("train"), task.encoder.usual_length)
    note_known_overflow(task, world)
    if settings.metrics and not ("test" in rows or ("validation" in rows and settings.predict_with_generate)):
        raise UserError(
            "--metrics scores generated answers, and this run generates none. Give --validation_file without "
            "--predict_with_generate false, or drop --metrics."
        )
    _check_best_metric(settings, task, rows.get("validation"))
    if len(set(world.gather(tuple(split_rows.fingerprint for split_rows in rows.values())))) > 1:
        raise UserError("The machines read different rows or tokenizers from the same paths. Give all the same files.")
    job = Job(
        settings,
        strategy,
        world,
        task,
        rows.get("train"),
        rows.get("validation"),
        rows.get("test"),
        data=encoding_record(task),
        tokens_per_value=_vision_cost(task.source, settings) if task.encoder.images else 0.0,
    )
    if opening:
        stream = stream_of(opening, job.rows, task, world)
        job = replace(job, train=stream.opening, stream=stream)
    if job.train is not None and not job.step_order():
        raise UserError(
            f"--dataloader_drop_last would drop all {len(job.train)} rows, since a step has "
            f"{settings.global_batch_size}. Drop that flag, or lower --global_batch_size."
        )
    return job


def _needed_sources(settings: Settings, sources: Sources) -> dict[str, Sequence[Source]]:
    """Return the data sources of each split that the run uses. Refuse the run if such a split has no data."""
    is_needed = {
        "train": settings.do_train,
        "validation": settings.do_eval or (settings.do_train and _evaluates_while_training(settings)),
        "test": settings.do_predict,
    }
    if not (splits := [split for split in is_needed if is_needed[split]]):
        raise UserError(
            "There is nothing to do. Give --train_file, --validation_file, or --test_file and --do_predict."
        )
    for split in splits:
        if not has_rows(settings, sources, split):
            other = " or --validation_split" if split == "validation" and settings.do_train else ""
            raise UserError(f"These flags need {split} rows, and there are none. Give --{split}_file{other}.")
    return {split: sources[split] for split in splits if split in sources}


def _vision_cost(source: ModelSource, settings: Settings) -> float:
    """Estimate the vision tower's compute per pixel value, as a multiple of the language model's compute per token."""
    model = meta_model(source.auto_class, source.config, trust_remote_code=settings.trust_remote_code)
    return tokens_per_value(model, settings)


def resumed_job(job: Job, checkpoint: Checkpoint | None, ds_template: Config) -> Job:
    """Prepare a training job to resume from `checkpoint`, or to start afresh if that is None. Return the new job.

    In both cases the job gets its `identity`, which describes the run's model, data and hyperparameters. A checkpoint
    that recorded a different identity is refused, unless --allow_changes is set and permits those differences.
    """
    settings, task, rows = job.settings, job.task, job.rows
    seed, scheduler = job.step_order().seed, ds_template.get("scheduler")
    # A stream is known by its first rows, and by the names and sizes of its files.
    files = job.stream.corpus.digest() if job.stream else ""
    identity = job.world.on_main_without_timeout(
        lambda: run_identity(settings, task, rows.digest() + files, seed, scheduler)
    )
    job = replace(job, data=job.data | {"raw_rows": rows.raw_digest() + files}, identity=identity, resumed=checkpoint)
    if checkpoint:
        checkpoint.state["run"] = job.world.on_main(lambda: upgraded_identity(checkpoint, identity, settings, task))
        changes = check_resume_changes(checkpoint, identity, job.data, job.settings.allow_changes)
        before = checkpoint.state["written_by"]
        notify(
            f"Resuming from {checkpoint.path}, written under {before['strategy']} on "
            f"{words.counted(before['world_size'], 'rank')} in {before['precision']}, with a global batch of "
            f"{checkpoint.state['run']['global_batch_size']}."
        )
        if changes:
            notify(f"Going on as another run: {'; '.join(changes)}.")
        for name in edited_code(checkpoint, identity):
            notify(f"{name} was edited since that checkpoint. The steps from here on use it as it is now.")
        job = replace(job, began=Beginning(*checkpoint.state.get("began", ())))
        set_aside_unlike_scores(job)
    return job


def note_known_overflow(task: Task, world: World) -> None:
    """Warn if --fp16 is set for a model that is known to overflow in fp16.

    The warning is skipped when `ds-toolkit plan` plans for GPUs, because the printed plan already mentions the
    overflow.
    """
    if task.settings.fp16 and not is_planned_device(world.device) and (overflow := overflow_in(task)):
        remedy = "use --bf16" if hardware.has_fast_bf16(world.device) else "drop --fp16"
        notify(f"This run may fail, since {overflow}. If it does, {remedy}.")


def _evaluates_while_training(settings: Settings) -> bool:
    return bool(settings.forwarded.get("eval_on_start") or settings.forwarded.get("eval_strategy", "no") != "no")


def _check_best_metric(settings: Settings, task: Task, validation: Rows | None) -> None:
    """Refuse flags that would select the best checkpoint by a metric that the run does not compute."""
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
