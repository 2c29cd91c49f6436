"""Decide whether a resumed run may compare its evaluation scores with the scores logged before the checkpoint.

Scores are comparable only if the validation rows, the generation flags and the loss function are the same.
"""

from typing import Any

from ds_toolkit.config.task_flags import TASK_FLAGS, flags_of_task
from ds_toolkit.train.job import Job
from ds_toolkit.utils.notices import notify

# In the log, scores that cannot be compared with later ones get this prefix.
SET_ASIDE = "earlier_"
_SEARCH_FLAGS = ("generation_max_length", "generation_num_beams", "generation_config")
# The learning-rate schedulers that follow a metric.
_FOLLOWING_SCHEDULERS = ("reduce_lr_on_plateau", "greedy")


def scoring_record(job: Job) -> dict[str, Any]:
    """Return what a job's evaluation scores depend on: the metric, the generation flags and the validation rows.

    A checkpoint stores this dict, so that a resumed run can detect a change. The validation rows are represented by
    checksums. If the job has no validation rows, the dict is copied from the checkpoint that the job resumes.
    """
    rows, settings = job.validation, job.settings
    if rows is None:
        return dict(job.resumed.state.get("scoring", {})) if job.resumed else {}
    record = {"metric": _metric(settings.forwarded), "validation rows": [part.digest() for part in rows.each_source]}
    flags = ("num_generations_eval", *_SEARCH_FLAGS) if settings.predict_with_generate else ("num_generations_eval",)
    return record | {f"--{flag}": settings.value(flag) for flag in flags}


def set_aside_unlike_scores(job: Job) -> None:
    """Mark the resumed checkpoint's evaluation scores as outdated, if this job evaluates in a different way.

    The scores' names in the log get the prefix "earlier_". The choice of the best model, early stopping and the final
    summary then ignore those scores.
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
    """Return the name of the metric that picks the best model or drives the learning-rate scheduler.

    This is --metric_for_best_model. If that flag is unset, a run that needs a metric gets "loss", and any other run
    gets None.
    """
    follows_loss = flags.get("load_best_model_at_end") or flags.get("lr_scheduler_type") in _FOLLOWING_SCHEDULERS
    metric = flags.get("metric_for_best_model") or ("loss" if follows_loss else None)
    return metric and metric.removeprefix("eval_")
