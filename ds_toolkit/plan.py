"""Compute the result of `ds-toolkit plan`: the ranked strategies, the command to run, and advice if none fits."""

import shlex
from contextlib import suppress
from typing import Any

import datasets
import torch
from transformers import TrainingArguments

from ds_toolkit.compat.startup import quiet_libraries
from ds_toolkit.config.deepspeed.generate import Config, Sizing, fill_auto, generate
from ds_toolkit.config.flag_words import flag_words
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.census import census
from ds_toolkit.models.source import open_model
from ds_toolkit.planner.budget import with_one_row
from ds_toolkit.planner.choose import LONG_ROW_FLAGS, layouts, rank_strategies, title
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.fp16_gain import could_use_fp16, fp16_planner, gain_between
from ds_toolkit.planner.limits import max_batch_size, max_row_length
from ds_toolkit.planner.predict import Candidate, Planner, UntraceableError
from ds_toolkit.planner.remedies import much_faster, would_fit
from ds_toolkit.planner.tune import checkpointing_flags, tune
from ds_toolkit.setup.job import build_job
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.train.job import Job, overflow_in, usual_sizes
from ds_toolkit.train.recovery.out_of_memory import MEMORY_FOR_SPEED
from ds_toolkit.utils.notices import notify


def job_for(settings: Settings, strategy: Strategy, cluster: Cluster) -> Job:
    """Build the `Job` whose memory and speed are to be predicted.

    If the user names no data, the job gets made-up rows of the task's default length, with a loss on every token.
    """
    quiet_libraries(is_main=True)
    world = World(torch.device("cuda" if cluster.on_gpus else "cpu"))
    if settings.bf16 and cluster.on_gpus and not cluster.has_fast_bf16:
        oldest = min(cluster.devices, key=lambda device: device.generation)
        raise UserError(f"A {oldest.name} has no bf16. Drop --bf16 (or the DeepSpeed file's), or use --fp16.")
    settings = settings.with_precision(cluster.has_fast_bf16)
    if settings.has_training_rows:
        return build_job(settings, strategy, world)
    second_model = settings.value("teacher_model_name_or_path") or settings.value("reference_model")
    source = open_model(settings, with_tokenizer=bool(settings.add_tokens or second_model))
    task = choose_task(source, settings)
    (length, target), count = usual_sizes(task), task.sequences_per_row
    items = count * (target or length - 1) if task.generates else 1
    row: dict[str, Any] = {"source_size": count * length, "target_size": target, "items": items}
    if count > 1:
        row["branches"] = [length] * count
    assert settings.global_batch_size
    table = datasets.Dataset.from_dict({name: [value] * settings.global_batch_size for name, value in row.items()})
    unnamed: Any = None
    return Job(task.settings, strategy, world, task, Rows(unnamed, unnamed, "", table), None, None)


def answer(
    job: Job, cluster: Cluster, template: Config, train_tokens: float | None = None, price: float | None = None
) -> dict[str, Any]:
    """Rank the strategies for a job, and return the result as `ds-toolkit plan --json` prints it.

    `train_tokens` is the length of a run that has no data. `price` is that of one device for an hour.
    """
    planner, settings = Planner(job, cluster, run_tokens=train_tokens), job.settings
    given = template if settings.strategy != "auto" else None
    candidates, refusals = _ranking(planner, given)
    tokens = train_tokens or _tokens_to_train(job)
    records = [_record(candidate, planner, given) | _duration(candidate, tokens, price) for candidate in candidates]
    best, (source, target) = candidates[0], planner.longest_sizes
    config, counts = None, census(planner.tracer.outline)
    if best.strategy.uses_deepspeed and not best.strategy.is_naive:
        sizing = Sizing.of(job.source.config.to_dict(), best.capacity_bytes)
        config = template if settings.deepspeed else generate(best.strategy, sizing, settings.nvme_path)
        config = fill_auto(config, dict.fromkeys(("stages", "autotp_size"), best.strategy.group_size))
    return {
        "model": settings.model_name,
        "parameters": counts.total,
        "active_parameters": counts.active,
        "quantised_parameters": counts.quantised,
        "unquantised_expert_parameters": counts.plain_experts,
        "precision": settings.precision,
        "global_batch_size": settings.global_batch_size,
        "longest_row": [source, target],
        "longest_row_tokens": planner.row_tokens,
        "position_limit": job.source.position_limit,
        "has_data": settings.has_training_rows,
        "train_tokens": tokens,
        "price_per_gpu_hour": price,
        "hardware": {
            "devices": [{"name": device.name, "memory_bytes": device.memory_bytes} for device in cluster.devices],
            "device_type": job.world.device.type,
            "nodes": cluster.nodes,
            "host_bytes": cluster.host_bytes,
            "is_host_guessed": "host" in cluster.guesses,
        },
        "speed_basis": "calibrated" if cluster.is_calibrated else "datasheets",
        "assumptions": planner.assumptions(),
        "candidates": records,
        "command": _command(best, settings, cluster, with_placeholders=True),
        "refused": refusals,
        "would_fit": [] if best.fits else list(would_fit(planner)),
        "much_faster": much_faster(planner, best) if best.fits and best.strategy.offloads and not given else [],
        "deepspeed_config": config,
        "known_fp16_overflow": overflow_in(job.task),
        "fp16": _in_fp16(planner, best, given) if could_use_fp16(cluster, settings) else None,
    }


def _ranking(planner: Planner, template: Config | None) -> tuple[list[Candidate], dict[str, str]]:
    """Predict each strategy's memory and speed. Return the predictions, best first, and the refused strategies.

    The refused strategies are a dict from each one's name to the reason why it cannot run the job. If a DeepSpeed
    config is given as `template`, only the job's own strategy is predicted, with that config.
    """
    job = planner.job
    if template is None:
        return rank_strategies(planner, job.settings, list(layouts(planner)))
    return [tune(planner, job.strategy, job.settings, template)], {}


def _in_fp16(planner: Planner, in_fp32: Candidate, template: Config | None) -> dict[str, Any] | None:
    """Plan the job again with --fp16. Return the best strategy, its command, and what it gains over fp32.

    `in_fp32` is the prediction for the best strategy in fp32. Return None if the planner cannot simulate the model in
    fp16.
    """
    other = fp16_planner(planner)
    try:
        best = _ranking(other, template)[0][0]
    except UntraceableError as error:
        notify(f"There is no prediction for --fp16. {error}")
        return None
    command = _command(best, other.job.settings, other.cluster, with_placeholders=True)
    return {**gain_between(in_fp32, best, planner.job), "strategy": best.strategy.name, "command": command}


def _record(candidate: Candidate, planner: Planner, template: Config | None) -> dict[str, Any]:
    """Return the prediction for one strategy, as an entry of "candidates" in `ds-toolkit plan --json`."""
    strategy, settings = candidate.strategy, candidate.settings
    # Search for the limits without the options that spend memory on speed, unless the user has set those options.
    lean = settings.updated({name: planner.job.settings.value(name) for name in MEMORY_FOR_SPEED})
    batch_size = settings.per_device_train_batch_size
    if settings.micro_batch_tokens:
        batch_size = min(batch_size, max(1, candidate.token_budget // planner.row_tokens))
    largest_batch = max_batch_size(planner, strategy, lean, template)
    longest_row = max_row_length(planner, strategy, lean, template)
    largest_tokens = largest_batch * planner.row_tokens
    if candidate.fits:
        # The searches assume full steps and a loss on every token, and the real job may need far less. Since the real
        # job fits, report limits that are at least its own sizes.
        largest_batch, largest_tokens = max(largest_batch, batch_size), max(largest_tokens, candidate.used_budget)
        longest_row = max(longest_row, planner.longest_sizes[0])
    return {
        "strategy": strategy.name,
        "fits": candidate.fits,
        "peak_bytes": candidate.peak_bytes,
        "parts": candidate.parts,
        "needed_bytes": candidate.needed_bytes,
        "allowance_bytes": candidate.allowance_bytes,
        "capacity_bytes": candidate.capacity_bytes,
        "host_bytes": candidate.host_bytes,
        "nvme_bytes": candidate.nvme_bytes,
        "save_copy_bytes": candidate.save_copy_bytes,
        "sent_bytes_per_step": candidate.sent_bytes_per_step,
        "tokens_per_second": candidate.tokens_per_second,
        "devices": candidate.devices,
        "host_needed_bytes": candidate.host_needed_bytes,
        "shared_token_share": candidate.shared_token_share,
        "title": title(candidate),
        "devices_per_replica": strategy.group_size,
        "expert_parallel": strategy.expert_size,
        "sequence_parallel": strategy.sequence_size,
        "tiled_mlp": bool(settings.tiled_mlp),
        "activation_offloading": settings.offloads_activations,
        "per_device_train_batch_size": batch_size,
        "micro_batch_tokens": candidate.token_budget,
        "used_micro_batch_tokens": candidate.used_budget,
        "activation_checkpointing": settings.recomputes,
        "checkpointed_every_n_layers": settings.recomputed_every,
        "selective_checkpointing": bool(settings.selective_checkpointing),
        "torch_compile": settings.torch_compile,
        "coalesce_grad_reduction": bool(settings.coalesce_grad_reduction) and strategy.shards_gradients,
        "largest_batch": largest_batch,
        "largest_micro_batch_tokens": largest_tokens,
        "longest_row": longest_row,
        "least_bytes": None if candidate.fits else _least_bytes(candidate, planner, template),
        "command": _command(candidate, planner.job.settings, planner.cluster),
    }


def _duration(candidate: Candidate, tokens: float | None, price: float | None) -> dict[str, float | None]:
    """Return how long the run's steps take under a strategy, and what its devices cost for that long."""
    if not (tokens and candidate.fits):
        return dict.fromkeys(("seconds_to_finish", "device_hours", "cost"))
    seconds = tokens / candidate.tokens_per_second
    hours = candidate.devices * seconds / 3600
    return {"seconds_to_finish": seconds, "device_hours": hours, "cost": None if price is None else price * hours}


def _tokens_to_train(job: Job) -> float | None:
    """Estimate how many tokens the whole training run processes, or return None if the job has no data."""
    settings = job.settings
    if not settings.has_training_rows:
        return None
    order, trained = job.step_order(), job.with_training_rows()
    mean = (
        sum(
            part.sizes().sum() * taken / len(part)
            for part, (_, taken) in zip(job.rows.each_source, order.mixture, strict=True)
        )
        / order.row_count
    )
    mean = mean if trained is job else trained.rows.sizes().sum() / len(trained.rows)
    epochs = settings.forwarded.get("num_train_epochs", TrainingArguments.num_train_epochs)
    epochs = settings.step_limit / len(order) if settings.step_limit else epochs
    return float(epochs * mean * min(order.repeats * order.row_count, len(order) * order.global_batch_size))


def _least_bytes(candidate: Candidate, planner: Planner, template: Config | None) -> int:
    """Return the least device memory with which the candidate's strategy can run the job.

    The figure assumes one row per micro-batch, and activation checkpointing if that saves memory.
    """
    smallest = with_one_row(planner, candidate.settings)
    recomputing = smallest if smallest.recomputes else smallest.updated({"activation_checkpointing": True})
    needs = []
    for settings in (smallest, recomputing):
        # Some models do not support activation checkpointing.
        with suppress(UntraceableError):
            found = planner.predict(candidate.strategy, settings, template)
            needs.append(found.needed_bytes + found.allowance_bytes)
    return min(needs)


def _command(candidate: Candidate, given: Settings, cluster: Cluster, with_placeholders: bool = False) -> str:
    """Return the shell command that trains with the candidate's strategy and settings.

    A user can plan without real weights or data. Copying the command would then train random weights or the example
    data by mistake. With `with_placeholders`, the command has placeholders such as `--train_file "${TRAIN_FILE:?}"`,
    which the shell refuses to run until the variable is set.
    """
    strategy, settings = candidate.strategy, candidate.settings
    names = given.given - {"devices", "gradient_accumulation_steps"}
    values = {name: value for name, value in given.as_dict().items() if name in names and value is not None}
    if not settings.deepspeed:
        values["strategy"] = strategy.name
    if strategy.is_split and not settings.device_map:
        values[strategy.size_flag] = strategy.group_size
    if strategy.shards_experts:
        values["expert_parallel"] = strategy.expert_size
    if strategy.splits_tokens:
        values["sequence_parallel"] = strategy.sequence_size
    values |= {flag: True for flag in LONG_ROW_FLAGS if getattr(settings, flag)}
    # If the user set no micro-batch size, the command has none either. The run chooses it for its rows and devices.
    values["global_batch_size"] = settings.global_batch_size
    if checkpointing_flags(settings) != checkpointing_flags(given):
        values |= checkpointing_flags(settings)
    ranks = candidate.devices // strategy.devices_per_rank
    launcher = f"ds-toolkit train --devices {ranks}" if ranks > 1 else "ds-toolkit train"
    if cluster.nodes > 1 and strategy.is_in_process:
        # The `deepspeed` launcher would show each rank only one GPU.
        launcher = (
            f"torchrun --nnodes {cluster.nodes} --nproc_per_node {ranks // cluster.nodes} --rdzv_backend c10d"
            ' --rdzv_endpoint "${MASTER_ADDR:?}" train.py'
        )
    elif cluster.nodes > 1 and candidate.devices > 1:
        launcher = f"deepspeed --num_nodes {cluster.nodes} --num_gpus {ranks // cluster.nodes} train.py"
    missing = ['--train_file "${TRAIN_FILE:?}"'] if with_placeholders and not given.has_training_rows else []
    if given.config_name and (given.lora_rank or missing):
        del values["config_name"]
        missing.insert(0, '--model_name_or_path "${MODEL:?}"')
    return " ".join(
        [launcher, shlex.join(word for name, value in values.items() for word in flag_words(name, value)), *missing]
    )
