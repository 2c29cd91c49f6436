"""`ds-toolkit plan`: the ranking, the command to run, and what would fit where nothing does."""

import json
import logging
import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any

import datasets
import torch
from transformers import TrainingArguments

from ds_toolkit.compat.startup import quiet_libraries
from ds_toolkit.config.deepspeed.generate import Config, Sizing, fill_auto, generate
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.data.rows import Rows
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import open_model
from ds_toolkit.planner.budget import fitted, with_one_row
from ds_toolkit.planner.choose import FOR_LONG_ROWS, layouts, survey, title, using_room
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.fp16_gain import could_use_fp16, fp16_predictor, gain_between
from ds_toolkit.planner.predict import Candidate, Predictor, UntraceableError
from ds_toolkit.planner.remedies import much_faster, would_fit
from ds_toolkit.setup.job import build_job
from ds_toolkit.tasks.choose import choose_task
from ds_toolkit.train.job import Job, overflow_in, usual_sizes
from ds_toolkit.train.recovery.out_of_memory import MEMORY_FOR_SPEED

logger = logging.getLogger(__name__)


def job_for(settings: Settings, strategy: Strategy, cluster: Cluster) -> Job:
    """Make the job to plan for. Without data, every row has the usual length, and all of it is learnt."""
    quiet_libraries(is_main=True)
    world = World(torch.device("cuda" if cluster.on_gpus else "cpu"))
    if settings.bf16 and cluster.on_gpus and not cluster.has_fast_bf16:
        oldest = min(cluster.devices, key=lambda device: device.generation)
        raise UserError(f"A {oldest.name} has no bf16. Drop --bf16 (or the DeepSpeed file's), or use --fp16.")
    settings = settings.with_precision(cluster.has_fast_bf16)
    if settings.has_training_rows:
        return build_job(replace(settings, devices=len(cluster.devices)), strategy, world)
    second_model = settings.value("teacher_model_name_or_path") or settings.value("reference_model")
    source = open_model(settings, with_tokenizer=bool(settings.add_tokens or second_model))
    task = choose_task(source, settings)
    (length, target), count = usual_sizes(task), task.sequences_per_row
    items = count * (target or length - 1) if task.generates else 1
    row: dict[str, Any] = {"source_size": count * length, "target_size": target, "items": items}
    row |= {"branches": [length] * count} if count > 1 else {}
    assert settings.global_batch_size
    table = datasets.Dataset.from_dict({name: [value] * settings.global_batch_size for name, value in row.items()})
    unnamed: Any = None
    return Job(task.settings, strategy, world, task, Rows(unnamed, unnamed, "", table), None, None)


def answer(job: Job, cluster: Cluster, template: Config) -> dict[str, Any]:
    predictor, settings = Predictor(job, cluster), job.settings
    given = template if settings.strategy != "auto" else None
    candidates, refusals = _ranking(predictor, given)
    records = [_record(each, predictor, given) for each in candidates]
    best, (source, target) = candidates[0], predictor.longest_sizes
    config, counts = None, predictor.census()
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
        "longest_row_tokens": predictor.row_tokens,
        "position_limit": job.source.position_limit,
        "has_data": settings.has_training_rows,
        "hardware": {
            "devices": [{"name": each.name, "memory_bytes": each.memory_bytes} for each in cluster.devices],
            "device_type": job.world.device.type,
            "nodes": cluster.nodes,
            "host_bytes": cluster.host_bytes,
            "is_host_guessed": "host" in cluster.guesses,
        },
        "speed_basis": "calibrated" if cluster.is_calibrated else "datasheets",
        "assumptions": predictor.assumptions(),
        "candidates": records,
        "command": _command(best, settings, cluster, asks=True),
        "refused": refusals,
        "would_fit": [] if best.fits else list(would_fit(predictor)),
        "much_faster": much_faster(predictor, best) if best.fits and best.strategy.offloads and not given else [],
        "deepspeed_config": config,
        "known_fp16_overflow": overflow_in(job.task),
        "fp16": _in_fp16(predictor, best, given) if could_use_fp16(cluster, settings) else None,
    }


def _ranking(predictor: Predictor, template: Config | None) -> tuple[list[Candidate], dict[str, str]]:
    """Every strategy and the refusals, or with a `template`, the job's own strategy alone."""
    job = predictor.job
    if template is None:
        return survey(predictor, job.settings, list(layouts(predictor)))
    return [using_room(predictor, fitted(predictor, job.strategy, job.settings, template), template)], {}


def _in_fp16(predictor: Predictor, in_fp32: Candidate, template: Config | None) -> dict[str, Any] | None:
    """The best plan with --fp16, beside the best in fp32."""
    other = fp16_predictor(predictor)
    try:
        best = _ranking(other, template)[0][0]
    except UntraceableError as error:
        logger.info(f"There is no prediction for --fp16. {error}")
        return None
    command = _command(best, other.job.settings, other.cluster, asks=True)
    return {**gain_between(in_fp32, best, predictor.job), "strategy": best.strategy.name, "command": command}


def _record(candidate: Candidate, predictor: Predictor, template: Config | None) -> dict[str, Any]:
    strategy, settings, tokens = candidate.strategy, candidate.settings, _tokens_to_train(predictor.job)
    # Larger micro-batches would leave no room for coalescing, unless the user insists on it.
    asked = {name: predictor.job.settings.value(name) for name in MEMORY_FOR_SPEED}
    sizes = ("peak_bytes", "parts", "needed_bytes", "allowance_bytes", "capacity_bytes", "host_bytes", "nvme_bytes")
    roomy = settings.updated(asked)
    batch_size = settings.per_device_train_batch_size
    if settings.micro_batch_tokens:
        batch_size = min(batch_size, max(1, candidate.token_budget // predictor.row_tokens))
    largest_batch = predictor.largest_batch(strategy, roomy, template)
    longest_row = predictor.longest_row(strategy, roomy, template)
    largest_tokens = largest_batch * predictor.row_tokens
    if candidate.fits:
        # Those searches take every step to be full and every token to be learnt, which this job may be far from.
        largest_batch, largest_tokens = max(largest_batch, batch_size), max(largest_tokens, candidate.used_budget)
        longest_row = max(longest_row, predictor.longest_sizes[0])
    return {
        "strategy": strategy.name,
        "fits": candidate.fits,
        **{name: getattr(candidate, name) for name in (*sizes, "sent_bytes_per_step", "tokens_per_second", "devices")},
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
        "coalesce_grad_reduction": bool(settings.coalesce_grad_reduction) and strategy.shards_gradients,
        "largest_batch": largest_batch,
        "largest_micro_batch_tokens": largest_tokens,
        "longest_row": longest_row,
        "seconds_to_finish": tokens / candidate.tokens_per_second if tokens and candidate.fits else None,
        "least_bytes": None if candidate.fits else _least_bytes(candidate, predictor, template),
        "command": _command(candidate, predictor.job.settings, predictor.cluster),
    }


def _tokens_to_train(job: Job) -> float | None:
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


def _least_bytes(candidate: Candidate, predictor: Predictor, template: Config | None) -> int:
    """The smallest device for a strategy: with micro-batches of one row, and recomputation if that helps."""
    smallest = with_one_row(predictor, candidate.settings)
    needs = []
    for settings in (smallest, *[smallest.updated({"activation_checkpointing": True})] * (not smallest.recomputes)):
        # Some models cannot recompute.
        with suppress(UntraceableError):
            found = predictor.predict(candidate.strategy, settings, template)
            needs.append(found.needed_bytes + found.allowance_bytes)
    return min(needs)


def _command(candidate: Candidate, given: Settings, cluster: Cluster, asks: bool = False) -> str:
    """The command that runs a candidate.

    Pasted without a model or data, it would train random weights or the sample. With `asks`, the shell stops instead.
    """
    strategy, settings = candidate.strategy, candidate.settings
    values = {name: value for name, value in given.as_dict().items() if name in given.given and value is not None}
    values = {name: values[name] for name in values if name not in ("devices", "gradient_accumulation_steps")}
    if not settings.deepspeed:
        values["strategy"] = strategy.name
    if strategy.is_split and not settings.device_map:
        values[strategy.size_flag] = strategy.group_size
    if strategy.shards_experts:
        values["expert_parallel"] = strategy.expert_size
    if strategy.splits_tokens:
        values["sequence_parallel"] = strategy.sequence_size
    values |= {flag: True for flag in FOR_LONG_ROWS if getattr(settings, flag)}
    # A micro-batch that was not given is left to the run, which fits it to the real rows and devices.
    values["global_batch_size"] = settings.global_batch_size
    values |= {"activation_checkpointing": True} if settings.recomputes != given.recomputes else {}
    ranks = candidate.devices // strategy.devices_per_rank
    start = ["ds-toolkit", "train", *(["--devices", str(ranks)] if ranks > 1 else [])]
    if cluster.nodes > 1 and candidate.devices > 1:
        start = f"deepspeed --num_nodes {cluster.nodes} --num_gpus {ranks // cluster.nodes} train.py".split()
    launcher = shlex.join(start)
    if cluster.nodes > 1 and strategy.is_in_process:
        # `deepspeed` would hide all GPUs but one for each rank.
        launcher = f"torchrun --nnodes {cluster.nodes} --nproc_per_node {ranks // cluster.nodes} --rdzv_backend c10d"
        launcher += ' --rdzv_endpoint "${MASTER_ADDR:?}" train.py'
    missing = ['--train_file "${TRAIN_FILE:?}"'] * (asks and not given.has_training_rows)
    if given.config_name and (given.lora_rank or (asks and not given.has_training_rows)):
        del values["config_name"]
        missing.insert(0, '--model_name_or_path "${MODEL:?}"')
    return " ".join(
        [launcher, shlex.join(word for name, value in values.items() for word in _flag(name, value)), *missing]
    )


def _flag(name: str, value: Any) -> list[str]:
    if isinstance(value, list):
        return [f"--{name}", *map(str, value)]
    text = json.dumps(value) if isinstance(value, dict | bool) else str(value)
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", *[text] * (value is not True)]
