"""Build the header that is shown before a run, and the summary that is shown after it."""

from typing import Any

from ds_toolkit.data.rows import Rows
from ds_toolkit.models.census import census
from ds_toolkit.models.load.build import build_meta_model
from ds_toolkit.report.records import (
    History,
    data_record,
    evaluation_entries,
    saved_step,
    stream_record,
    training_entries,
    training_history,
)
from ds_toolkit.train.evaluation.early_stopping import standing
from ds_toolkit.train.job import Job
from ds_toolkit.train.trainer import StepTrainer
from ds_toolkit.utils import hardware, words
from ds_toolkit.utils.text import first_few


def header(trainer: StepTrainer) -> dict[str, str]:
    job, settings, world = trainer.job, trainer.job.settings, trainer.job.world
    with trainer.rank_model.whole_network():
        counts = census(trainer.network)
    name = settings.model_name_or_path or f"{settings.config_name} with random weights"
    facts = {"model": f"{name}: {job.task.name}, {words.parameters(counts.total, counts.active)}"}
    if job.train is not None and counts.trained < counts.total:
        facts["model"] += f", {words.amount(counts.trained)} trained"
    if frozen := [part for part in ("vision_tower", "projector") if getattr(settings, f"freeze_{part}")]:
        facts["model"] += f"; frozen: {' and '.join(frozen).replace('_', ' ')}"
    if job.source.quantisation:
        # A pipeline stage has only its own blocks quantised, so count on a meta copy of the whole model.
        whole = census(build_meta_model(job.source, settings)) if job.strategy.has_stages else counts
        facts["base"] = words.quantised(whole.total, whole.quantised, whole.plain_experts)
    facts |= {
        split: describe_rows(rows, job.task.generates and split == "train") for split, rows in job.splits.items()
    } | job.task.facts()
    if stream := stream_record(trainer):
        files = f"{words.counted(stream['files'], 'file')} of {words.size(stream['bytes'])}"
        facts["train"] = f"streamed from {files}. The first window has\n{facts['train']}"
    devices = words.counted(world.size * len(job.devices), "CPU rank" if world.device.type == "cpu" else "GPU")
    facts["strategy"] = f"{job.strategy.name} on {devices} ({hardware.device_name(world.device)}), {settings.precision}"
    if job.strategy.is_split:
        facts["layout"] = _layout(job)
    elif job.strategy.shards_experts:
        facts["layout"] = f"each layer's experts are divided among {job.strategy.expert_size} ranks"
    elif job.strategy.splits_tokens:
        replicas = words.counted(job.dims.data, "replica")
        facts["layout"] = f"each micro-batch's tokens are split over {job.strategy.sequence_size} ranks x {replicas}"
    if job.train is not None:
        budget = job.token_budget(trained := job.with_training_rows().rows)
        facts["batch"] = f"{settings.global_batch_size} rows a step, at most {budget:,} tokens a micro-batch"
        if alone := job.rows_above_budget(trained):
            facts["batch"] += f"; {words.counted(alone, 'longer row')} will run alone"
        facts["optimizer"] = f"learning rate {trainer.args.learning_rate:g}"
    return facts


def _layout(job: Job) -> str:
    strategy = job.strategy
    layout = words.counted(strategy.group_size, "stage" if strategy.has_stages else "tensor shard")
    if strategy.is_naive:
        layout += " in one process" if strategy.is_in_process else " as ranks, one micro-batch in flight"
    zero = f" under ZeRO-{strategy.zero_stage}" if strategy.uses_deepspeed and job.dims.data > 1 else ""
    labels = job.devices if strategy.is_in_process else [f"stage {index}" for index in range(strategy.group_size)]
    table = job.placement and job.placement.table(labels, copies_tied_weights=not strategy.is_in_process)
    return f"{layout} x {words.counted(job.dims.data, 'replica')}{zero}" + (f"\n{table}" if table else "")


def describe_rows(rows: Rows, counts_learnt: bool) -> str:
    """Summarise a split's data for the terminal: one line for each file or dataset, with its rows and tokens.

    If `counts_learnt` is true, a line also gives the number of tokens on which the loss is computed.
    """
    return "\n".join(_describe_source(part, counts_learnt) for part in rows.each_source)


def _describe_source(rows: Rows, counts_learnt: bool) -> str:
    figures = data_record(rows)
    unread = f"; not read: {first_few(rows.unread_columns, 6)}" if rows.unread_columns else ""
    encodings = rows.source.other_encodings()
    clauses = [
        f"{words.counted(len(rows), 'row')} ({rows.schema.description}{unread})",
        words.counted(figures["tokens"], "token"),
        words.counted(figures["images"], "image") if figures["images"] else "",
        f"{figures['learnt_tokens']:,} learnt" if counts_learnt and figures["learnt_tokens"] else "",
        f"{rows.skipped.count:,} skipped" if rows.skipped.count else "",
        f"{words.counted(figures['rows_cut'], 'row')} cut to length" if figures["rows_cut"] else "",
        f"{rows.too_long:,} left out as too long" if rows.too_long else "",
        rows.taken,
        f"weight {rows.passes:g}" if rows.passes != 1 else "",
        f"read as {' and '.join(encodings)}" if encodings else "",
    ]
    return f"{rows.source.name}: {', '.join(filter(None, clauses))}"


def summary(trainer: StepTrainer, ranks: list[dict[str, Any]]) -> dict[str, str]:
    history, meter, total = training_history(trainer), trainer.meter, trainer.meter.total
    facts = {
        "trained": f"{words.counted(total.steps, 'step')}, {total.tokens:,} tokens in {words.duration(total.seconds)}"
    }
    if stream := stream_record(trainer):
        losses = {"rows_cut": "cut to length", "rows_too_long": "left out as too long", "rows_skipped": "skipped"}
        clauses = (f"{stream[name]:,} {text}" for name, text in losses.items() if stream[name])
        facts["streamed"] = ", ".join([f"{words.counted(stream['rows'], 'row')} read", *clauses])
    if trainer.reference.seconds:
        facts["trained"] += f", after {words.duration(trainer.reference.seconds)} for the reference"
    if (goodput := trainer.goodput.report()) and goodput["launches"] > 1:
        facts["goodput"] = (
            f"{goodput['share']:.0%} over {goodput['launches']} launches; interruptions lost "
            f"{words.duration(goodput['seconds']['lost'])}"
        )
    if trainer.early_stopping.has_stopped:
        patience = words.counted(trainer.job.settings.early_stopping_patience or 0, "evaluation")
        facts["stopped"] = (
            f"early, at step {trainer.state.global_step} of {trainer.state.max_steps}, after {patience} without "
            "improvement"
        )
    if total.steps:
        padding = 1 - (total.tokens - total.shared_tokens) / total.computed_tokens
        facts["speed"] = f"{meter.steady.tokens_per_second:,.0f} tokens/s, {padding:.0%} padding"
        if total.shared_tokens:
            facts["speed"] += f", {total.shared_tokens / total.tokens:.0%} saved by shared prefixes"
        peak_rank = max(ranks, key=lambda rank: rank["peak_bytes"])
        facts["memory"] = (
            f"peak {words.size(peak_rank['peak_bytes'])} of tensors on a rank: parameters "
            f"{words.size(peak_rank['parameter_bytes'])}, optimizer {words.size(peak_rank['optimizer_bytes'])}"
            + (f"; {words.size(peak_rank['host_bytes'])} offloaded to the host" if peak_rank["host_bytes"] else "")
        )
    if steps := training_entries(history):
        # GRPO's advantages have a mean of zero, so its loss says nothing about progress. Show the reward instead.
        name = "reward" if "reward" in steps[-1] else "loss"
        facts[name] = f"{_change(steps, name)} {_steps(steps)}"
    if evaluations := evaluation_entries(history):
        preferred = ("loss", *trainer.job.task.score_names, "rewards/accuracies", "rewards/margins")
        names = [name for name in preferred if f"eval_{name}" in evaluations[-1]][:4]
        changes = (f"{name} {_change(evaluations, f'eval_{name}')}" for name in names)
        facts["validation"] = f"{', '.join(changes)} {_steps(evaluations)}"
    if (best := standing(trainer.args, history)) and sum(entry["step"] > 0 for entry in evaluations) > 1:
        facts["best"] = f"step {best.step}, with {best.metric} {best.value:.{words.digits(best.metric)}f}"
        if (saved := saved_step(trainer)) == best.step:
            facts["best"] += ", which is the saved model"
        else:
            facts["best"] += f"; the saved model is that of step {saved}"
    return facts


def _change(entries: History, key: str) -> str:
    """Format a metric as "first -> last", or as one value if it was logged only once."""
    values = [entry[key] for entry in entries if key in entry]
    return " -> ".join(f"{value:.{words.digits(key)}f}" for value in (values[:1] + values[1:][-1:]))


def _steps(entries: History) -> str:
    first, last = entries[0]["step"], entries[-1]["step"]
    return f"(step {first})" if len(entries) == 1 else f"(step {first} -> {last})"
