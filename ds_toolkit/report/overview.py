"""The header before a run, and the summary after it."""

from typing import Any

from ds_toolkit.data.rows import Rows
from ds_toolkit.engines.job import Job
from ds_toolkit.engines.meter import Meter
from ds_toolkit.engines.trainer import StepTrainer
from ds_toolkit.models.build import count_parameters
from ds_toolkit.report import words
from ds_toolkit.report.records import History, evaluation_entries, training_entries
from ds_toolkit.utils import hardware
from ds_toolkit.utils.text import first_few


def header(trainer: StepTrainer) -> dict[str, str]:
    job, settings, world = trainer.job, trainer.job.settings, trainer.job.world
    with trainer.whole_network():
        total, trained = count_parameters(trainer.network), count_parameters(trainer.network, trainable_only=True)
    name = settings.model_name_or_path or f"{settings.config_name} with random weights"
    facts = {"model": f"{name}: {job.task.name}, {words.amount(total)} parameters"}
    if job.train is not None and trained < total:
        facts["model"] += f", {words.amount(trained)} trained"
    facts |= {split: describe_rows(rows) for split, rows in job.splits.items()} | job.task.facts()
    devices = words.counted(world.size * len(job.devices), "CPU rank" if world.device.type == "cpu" else "GPU")
    facts["strategy"] = f"{job.strategy.name} on {devices} ({hardware.device_name(world.device)}), {settings.precision}"
    if job.strategy.is_split:
        facts["layout"] = _layout(job)
    if job.train is not None:
        budget = job.token_budget(job.train, settings.per_device_train_batch_size)
        facts["batch"] = f"{settings.global_batch_size} rows a step, at most {budget:,} tokens a micro-batch"
    return facts


def _layout(job: Job) -> str:
    strategy = job.strategy
    layout = words.counted(strategy.group_size, "stage" if strategy.has_stages else "tensor shard")
    if strategy.is_naive:
        layout += " in one process" if strategy.is_in_process else " as ranks, one micro-batch in flight"
    zero = f" under ZeRO-{strategy.zero_stage}" if strategy.uses_deepspeed and job.dims.data > 1 else ""
    labels = job.devices if strategy.is_in_process else [f"stage {index}" for index in range(strategy.group_size)]
    table = job.placement and job.placement.table(labels, copies_tied_weights=not strategy.is_in_process)
    return f"{layout} x {words.counted(job.dims.data, 'replica')}{zero}" + f"\n{table}" * bool(table)


def describe_rows(rows: Rows) -> str:
    cut = int(rows.column("is_cut").sum())
    tokens = words.counted(int(rows.sizes().sum()), "token")
    shape = rows.shape.description + f"; not read: {first_few(rows.unread_columns, 6)}" * bool(rows.unread_columns)
    description = f"{words.counted(len(rows), 'row')} ({shape}), {tokens}"
    description += f", {rows.skipped.count:,} skipped" * bool(rows.skipped.count)
    return f"{rows.source.name}: {description}" + (f", {words.counted(cut, 'row')} cut to length" if cut else "")


def summary(
    history: History, meter: Meter, ranks: list[dict[str, Any]], score_names: tuple[str, ...]
) -> dict[str, str]:
    total = meter.total
    facts = {
        "trained": f"{words.counted(total.steps, 'step')}, {total.tokens:,} tokens in {words.duration(total.seconds)}"
    }
    if total.steps:
        padding = 1 - total.tokens / total.computed_tokens
        facts["speed"] = f"{meter.steady.tokens_per_second:,.0f} tokens/s, {padding:.0%} padding"
        fullest = max(ranks, key=lambda rank: rank["peak_bytes"])
        facts["memory"] = (
            f"peak {words.size(fullest['peak_bytes'])} of tensors on a rank: parameters "
            f"{words.size(fullest['parameter_bytes'])}, optimizer {words.size(fullest['optimizer_bytes'])}"
            + (f"; {words.size(fullest['host_bytes'])} offloaded to the host" if fullest["host_bytes"] else "")
        )
    if steps := training_entries(history):
        facts["loss"] = _change(steps, "loss", 4)
    if evaluations := evaluation_entries(history):
        names = [name for name in ("loss", *score_names) if f"eval_{name}" in evaluations[-1]][:3]
        changes = (f"{name} {_change(evaluations, f'eval_{name}', words.digits(name))}" for name in names)
        facts["validation"] = ", ".join(changes)
    return facts


def _change(entries: History, key: str, digits: int) -> str:
    values = [entry[key] for entry in entries if key in entry]
    return " -> ".join(f"{value:.{digits}f}" for value in (values[:1] + values[1:][-1:]))
