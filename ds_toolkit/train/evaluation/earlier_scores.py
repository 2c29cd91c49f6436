"""Decide which of a checkpoint's evaluations a resumed run may compare with its own.

Scores are comparable only if the validation rows, the generation flags and the objective are the same.
"""

from typing import Any

from transformers import TrainerState, TrainingArguments

from ds_toolkit.checkpoints import folders
from ds_toolkit.config.task_flags import TASK_FLAGS, flags_of_task
from ds_toolkit.train.evaluation.early_stopping import standing
from ds_toolkit.train.job import Job
from ds_toolkit.utils.notices import notify

# In the log, scores that cannot be compared with later ones get this prefix.
SET_ASIDE = "earlier_"
_SEARCH_FLAGS = ("generation_max_length", "generation_num_beams", "generation_config")
# The learning-rate schedulers that follow a metric.
_FOLLOWING_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")


def scoring_record(job: Job) -> dict[str, Any]:
    """Return the settings and the validation rows' digests that decide a job's scores, for a checkpoint to store.

    A job without validation rows returns the record of the checkpoint that it resumes.
    """
    rows, settings = job.validation, job.settings
    if rows is None:
        return dict(job.resumed.state.get("scoring", {})) if job.resumed else {}
    record = {"metric": _metric(settings.forwarded), "validation rows": [part.digest() for part in rows.each_source]}
    flags = ("num_generations_eval", *_SEARCH_FLAGS) if settings.predict_with_generate else ("num_generations_eval",)
    return record | {f"--{flag}": settings.value(flag) for flag in flags}


def set_aside_unlike_scores(job: Job) -> None:
    """If the job measures scores differently from the run that it resumes, rename the scores in that run's log.

    The choice of the best model, early stopping and the summary then ignore those scores.
    """
    assert job.resumed
    state, flags = job.resumed.state, job.settings.forwarded
    progress, schedule = state["progress"], state["schedule"]
    evaluations = [entry for entry in progress["log_history"] if "eval_rows" in entry]
    if job.validation is None or not evaluations:
        return
    earlier, now = state.get("scoring", {}), scoring_record(job)
    changed = [name for name, value in now.items() if name != "metric" and earlier.get(name, value) != value]
    # The log has every metric, so a new --metric_for_best_model only resets a scheduler that follows the metric.
    changed_metric = "metric" in earlier and earlier["metric"] != now["metric"]
    # A checkpoint without a "scoring" record, from release ed0f5b4 or older, gives only the number of rows.
    if not earlier and evaluations[-1]["eval_rows"] != len(job.validation):
        changed.append("validation rows")
    # The keys of a run's identity that define what its scores mean.
    defining = {"code", *TASK_FLAGS, *flags_of_task(job.settings.task)}
    objective = [key for key in job.identity if key in defining or key.startswith("the reward model")]
    if any(state["run"][key] != job.identity[key] for key in objective):
        changed.append("objective")
    if changed:
        notify(f"With a change of {' and '.join(changed)}, the scores so far are not compared with later ones.")
        for entry in evaluations:
            entry |= {f"{SET_ASIDE}{name}": entry.pop(name) for name in list(entry) if name.startswith("eval_")}
        progress["best_metric"] = progress["best_global_step"] = None
        if flags.get("eval_strategy", "no") != "no" and _metric(flags):
            # Evaluate the checkpoint's weights again, so that they can still be chosen as the best.
            state["evaluation_due"] = True
    if schedule["metrics"] and (changed or changed_metric):
        schedule["metrics"].append(None)


def _metric(flags: dict[str, Any]) -> str | None:
    """Return the metric that picks the best model or drives the scheduler, if any. The default is the loss."""
    follows_loss = flags.get("load_best_model_at_end") or flags.get("lr_scheduler_type") in _FOLLOWING_SCHEDULERS
    metric = flags.get("metric_for_best_model") or ("loss" if follows_loss else None)
    return metric and metric.removeprefix("eval_")


def restore_best(state: TrainerState, arguments: TrainingArguments, job: Job) -> None:
    """Find the best evaluation so far by this run's metric, which may differ from the metric of the resumed run."""
    assert job.resumed
    folder, history = job.resumed.path.resolve().parent, state.log_history
    saved_steps = job.world.on_main(lambda: folders.complete_steps_in(folder))
    if arguments.metric_for_best_model:
        best = standing(arguments, history)
        if best and best.step not in saved_steps and arguments.load_best_model_at_end:
            notify(
                f"Step {best.step} has the best {best.metric} so far, but {folders.path_of(folder, best.step)} is not "
                "there. The best model is chosen among the other checkpoints and those to come."
            )
            best = standing(arguments, [entry for entry in history if entry["step"] in saved_steps])
        state.best_metric, state.best_global_step = (best.value, best.step) if best else (None, None)
    if state.best_global_step and state.best_global_step in saved_steps:
        state.best_model_checkpoint = str(folders.path_of(folder, state.best_global_step))
