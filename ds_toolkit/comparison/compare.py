"""Carry out `compare` on one rank: score each model in turn, and write the table, the JSON file and the page."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from accelerate.utils.memory import clear_device_cache

from ds_toolkit.checkpoints import output_folder
from ds_toolkit.comparison import bootstrap, report
from ds_toolkit.comparison.page import write_page
from ds_toolkit.comparison.scoring import Scored, score_model
from ds_toolkit.config.settings import Settings
from ds_toolkit.data.rows import Rows
from ds_toolkit.errors import UserError
from ds_toolkit.models.heads import is_reranker
from ds_toolkit.models.source import open_model
from ds_toolkit.setup.earlier_run import EarlierRun
from ds_toolkit.setup.job import build_job
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.rows import Sources
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.tasks.registry import task_class
from ds_toolkit.train.job import Job
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import expanded, write_json
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import numbered_repeats

RESULTS, PAGE = "comparison.json", "comparison.html"
FORMAT_VERSION = 1
# These settings differ between any two runs, and say nothing about the models.
_INCIDENTAL = ("output_dir", "run_name", "logging_dir", "local_rank", "resume_from_checkpoint", "replace_run")


@dataclass(frozen=True)
class Entrant:
    """A model in the comparison, with its short name and its rows."""

    label: str
    run: EarlierRun
    is_base: bool
    job: Job

    @property
    def rows(self) -> Rows:
        assert self.job.validation is not None
        return self.job.validation


def compare(context: RunContext, names: list[str], with_base: bool) -> dict[str, Any]:
    """Compare the models with these names, and return the content of comparison.json."""
    screen, world = context.screen, context.world
    with ExitStack() as cleanup:
        screen.phase("reading the data")
        with notices.held() as collected:
            entrants = _entrants(context, [EarlierRun.at(name) for name in names], with_base)
        # Each model reads the same rows, and so has mostly the same notices.
        for notice in dict.fromkeys(collected):
            notify(notice)
        _require_same_rows(entrants)
        folder = world.on_main(lambda: _locked_folder(context.settings.output_dir, cleanup))
        scored = []
        for entrant in entrants:
            screen.facts({"scoring": f"{entrant.label} ({entrant.run.name})"})
            # A copy of the job holds the loaded model, so that its memory is free for the next one.
            scored.append(score_model(context, replace(entrant.job, loaded=LoadedModel())))
            clear_device_cache(garbage_collection=True)
        results = _results(entrants, scored) | {"page": str(folder / PAGE)}

        def write() -> None:
            write_json(folder / RESULTS, results)
            runs = {entrant.label: entrant.run for entrant in entrants if not entrant.is_base}
            write_page(folder / PAGE, results, runs, entrants[-1].job, [model.answers for model in scored])

        world.on_main_without_timeout(write)
    screen.say("\n" + report.describe(results))
    return results


def _locked_folder(output_dir: str | None, cleanup: ExitStack) -> Path:
    folder = expanded(output_dir) if output_dir else output_folder.new_folder("compare")
    cleanup.enter_context(output_folder.held(folder))
    output_folder.refuse_overwrite(folder, (RESULTS, PAGE), output_folder.CHOOSE_ANOTHER)
    return folder


def _entrants(context: RunContext, runs: list[EarlierRun], with_base: bool) -> list[Entrant]:
    """Tokenise the rows for each model, so that a mistake shows before any weights load. Base models come first."""
    settings, sources = _with_rows(context, runs)
    settings = _with_task(settings, runs[0])

    def entrant(label: str, run: EarlierRun, is_base: bool, **flags: Any) -> Entrant:
        own = settings.updated({"model_name_or_path": run.name, "do_eval": True} | flags)
        if own.predict_with_generate is None and not own.prediction_loss_only and _can_generate(own):
            own = replace(own, predict_with_generate=True)
        return Entrant(label, run, is_base, build_job(own, context.strategy, context.world, sources))

    labels = [Path(run.name).name or Path(run.name).resolve().name for run in runs]
    labels = labels if len(set(labels)) == len(labels) else [run.name for run in runs]
    trained = [entrant(label, run, is_base=False) for label, run in zip(labels, runs, strict=True)]
    bases: dict[str, Entrant] = {}
    for model in trained if with_base else ():
        name = model.run.settings.get("model_name_or_path")
        if name and not any(Path(name).resolve() == Path(run.name).resolve() for run in runs):
            bases.setdefault(name, model)
    for name, model in list(bases.items()):
        if reason := _why_not_scored(name, model):
            notify(f"The base model {name} is left out, since {reason}.")
            del bases[name]

    def as_trained(model: Entrant) -> dict[str, Any]:
        # The run's tokenizer carries its chat template and system prompt, so the base gets the same prompts.
        task = model.job.settings.task
        pooling = model.run.flags("pooling") if task == "embedding" else {}
        return {"tokenizer_name": model.run.name, "task": task} | pooling

    untrained = [
        entrant(label, EarlierRun(name, {}), True, **as_trained(model))
        for label, (name, model) in zip(numbered_repeats(["base"] * len(bases)), bases.items(), strict=True)
    ]
    return untrained + trained


def _with_task(settings: Settings, first: EarlierRun) -> Settings:
    """Return the settings with the first run's task and its flags, unless the user has named a task."""
    flags = {} if settings.task else first.task_flags()
    if flags.get("task") == "distillation":
        # The student is scored on the rows' own answers, which needs no teacher.
        flags = {"task": "causal_lm"}
    # A trained embedding model has its pooling in its own folder.
    flags.pop("pooling", None)
    if flags.get("task") in ("dpo", "kto"):
        flags = {"reference_model": first.settings["model_name_or_path"]} | flags
    return settings.with_defaults(flags)


def _can_generate(settings: Settings) -> bool:
    """Whether the task that will score this model takes --predict_with_generate."""
    if settings.task:
        return "predict_with_generate" in task_class(settings.task).flags_class.accepts
    source = open_model(settings, with_tokenizer=False)
    return source.head.generates and not (source.is_encoder or settings.has_rewards)


def _why_not_scored(base_name: str, trained: Entrant) -> str | None:
    """Return why a run's base model cannot do the run's task, or None if it can."""
    if trained.run.settings.get("add_tokens"):
        return "it lacks the tokens that the run added"
    try:
        base = open_model(replace(trained.job.settings, model_name_or_path=base_name), with_tokenizer=False)
    except UserError as error:
        return f"it cannot be opened ({str(error).partition('. ')[0]})"
    own = trained.job.source
    has_other_classes = not own.head.generates and base.config.id2label != own.config.id2label
    if is_reranker(own.config):
        has_other_classes = base.config.num_labels != 1
    lacks_head = base.head is not own.head and trained.job.task.name != "embedding"
    return "it has no trained head for this task" if lacks_head or has_other_classes else None


def _with_rows(context: RunContext, runs: list[EarlierRun]) -> tuple[Settings, Sources | None]:
    """Return settings that name the rows, or the rows themselves. The default is the first run's validation rows."""
    settings, first = context.settings, runs[0]
    if settings.validation_file or settings.dataset_name or settings.data_dir:
        return settings, None
    if first.settings.get("validation_split"):
        if others := [run.name for run in runs[1:] if run.may_have_trained_on(first)]:
            raise UserError(
                f"{others[0]} was trained on rows that {first.name} held out, so those would favour it. Give rows that "
                "neither was trained on as --validation_file."
            )
        return settings, {"validation": [first.held_out_source(context)]}
    if flags := first.validation_flags():
        return settings.with_defaults(flags), None
    raise UserError(
        f"{first.name} had no validation rows. Give rows that no model was trained on as --validation_file."
    )


def _require_same_rows(entrants: list[Entrant]) -> None:
    first, *others = entrants
    for other in others:
        if other.job.task.head is not first.job.task.head:
            raise UserError(
                f"{first.label} does {first.job.task.name}, and {other.label} does {other.job.task.name}. Compare "
                "models of one kind."
            )
        if not np.array_equal(first.rows.column("number"), other.rows.column("number")):
            raise UserError(
                f"{first.label} and {other.label} would be scored on different rows, since rows that are too long are "
                "split or left out. Add --long_rows cut, and a --max_length that all models take."
            )
        if other.rows.digest() != first.rows.digest():
            notify(f"{other.label} and {first.label} differ in their tokenizer or prompt format. Each gets its own.")


def _results(entrants: list[Entrant], scored: list[Scored]) -> dict[str, Any]:
    models = [
        {"name": entrant.label, "path": entrant.run.name, "is_base": entrant.is_base}
        | {"scores": found.scores, "confusions": found.confusions}
        for entrant, found in zip(entrants, scored, strict=True)
    ]
    pairs = combinations(zip(entrants, scored, strict=True), 2)
    return {
        "format_version": FORMAT_VERSION,
        "source": entrants[0].rows.source.name,
        "rows": len(entrants[0].rows),
        "confidence": bootstrap.CONFIDENCE,
        "models": models,
        "differences": [found for earlier, later in pairs for found in _differences(*later, *earlier)],
        "settings": _differing_settings({entrant.label: entrant.run for entrant in entrants if entrant.run.record}),
    }


def _differences(model: Entrant, found: Scored, baseline: Entrant, known: Scored) -> Iterator[dict[str, Any]]:
    # A mean over tokens says nothing about two models that cut the answers into different tokens.
    has_same_targets = np.array_equal(model.rows.column("items"), baseline.rows.column("items"))
    for name, value in found.scores.items():
        if name in known.scores and (has_same_targets or name not in found.loss_names):
            is_resampled = name in found.replicates and name in known.replicates
            yield {
                "model": model.label,
                "baseline": baseline.label,
                "score": name,
                "difference": value - known.scores[name],
                "interval": bootstrap.interval(found.replicates[name], known.replicates[name])
                if is_resampled
                else None,
            }


def _differing_settings(runs: dict[str, EarlierRun]) -> dict[str, dict[str, Any]]:
    """Return, for each flag on which the runs differ, its value in each run."""
    settings = {label: run.settings for label, run in runs.items()}
    names = dict.fromkeys(name for values in settings.values() for name in values if name not in _INCIDENTAL)
    by_name = {name: {label: values.get(name) for label, values in settings.items()} for name in names}
    return {name: values for name, values in by_name.items() if len({repr(value) for value in values.values()}) > 1}
