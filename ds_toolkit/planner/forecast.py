"""Predict the memory use and speed of a training run that is starting, and resolve --strategy auto.

Rank 0 makes the prediction before any weights load.
"""

import socket
from dataclasses import dataclass, replace
from typing import Any

import torch

from ds_toolkit.compat.startup import init_lone_group
from ds_toolkit.config.deepspeed.generate import Config, generate
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.ops.compiled import compiler_disabled_reason
from ds_toolkit.planner.choose import choose_automatically
from ds_toolkit.planner.cluster import Cluster, cluster_of, detected_device
from ds_toolkit.planner.compilation import WORTHWHILE_MINUTES
from ds_toolkit.planner.fp16_gain import could_use_fp16, fp16_planner, gain_between, with_fp16
from ds_toolkit.planner.limits import max_row_length
from ds_toolkit.planner.placement import anatomy_of, choose_placement
from ds_toolkit.planner.predict import Candidate, Planner, UntraceableError
from ds_toolkit.planner.tune import checkpointing_flags, describe_checkpointing, tune, without_tuning
from ds_toolkit.report.fp16_advice import Fp16Gain, fp16_advice
from ds_toolkit.train.job import Job, is_budget_open
from ds_toolkit.utils import words
from ds_toolkit.utils.notices import notify


@dataclass(frozen=True)
class Forecast:
    """The predicted memory use and speed of a training run that is about to start."""

    candidate: Candidate
    # Why --strategy auto chose this candidate.
    reason: str | None
    assumptions: list[str]
    # If the run is predicted not to fit: the largest --max_length that would fit.
    longest_row: int | None
    # For a run in fp32 on GPUs without bf16: the prediction for the same strategy with --fp16.
    fp16: Fp16Gain | None

    def facts(self) -> dict[str, str]:
        """Return the advice on --fp16, if there is any, as a line for the overview that is printed before a run."""
        return {"fp16": fp16_advice(self.fp16)} if self.fp16 else {}

    def beside(self, measured_peak_bytes: int) -> dict[str, object]:
        """Return the "plan" entry of run.json, which compares the predicted peak memory with the measured peak."""
        return {
            "predicted_peak_bytes": self.candidate.peak_bytes,
            "measured_peak_bytes": measured_peak_bytes,
            "predicted_parts": self.candidate.parts,
            "predicted_to_fit": self.candidate.fits,
            "predicted_tokens_per_second": self.candidate.tokens_per_second,
            "reason": self.reason,
            "assumptions": self.assumptions,
            "fp16": self.fp16,
        }


def running_cluster(job: Job) -> Cluster:
    """Gather the devices of all running ranks into a `Cluster`.

    If each rank has several devices, one for each pipeline stage, the devices are ordered by stage and then by rank.
    """
    world = job.world
    local = [detected_device(device, world.local_size, torch.get_num_threads()) for device in job.devices]
    local = [replace(device, memory_bytes=device.memory_bytes // world.ranks_on_gpu) for device in local]
    can_compile = compiler_disabled_reason(world.device) is None
    by_rank, hosts, compilers = zip(*world.gather((local, socket.gethostname(), can_compile)), strict=True)
    cluster = cluster_of([device for stage in zip(*by_rank, strict=True) for device in stage], len(set(hosts)))
    return replace(cluster, can_compile=all(compilers))


def _fp16_gain(planner: Planner, chosen: Candidate, template: Config | None) -> Fp16Gain | None:
    if not could_use_fp16(planner.cluster, chosen.settings):
        return None
    try:
        # Choose the token budget and the checkpointing again, as a run with --fp16 would.
        settings = with_fp16(without_tuning(planner, chosen))
        in_fp16 = tune(fp16_planner(planner), chosen.strategy, settings, template)
    except UntraceableError as error:
        # The plan for the actual run, in fp32, is still valid.
        notify(f"There is no prediction for --fp16. {error}")
        return None
    return gain_between(chosen, in_fp16, planner.job)


def _with_task_values(candidate: Candidate, values: dict[str, Any]) -> Candidate:
    return replace(candidate, settings=replace(candidate.settings, task_values=values))


def resolve_strategy(job: Job, template: Config, predicts: bool) -> tuple[Job, Config, Forecast | None]:
    """Choose the job's strategy, token budget and checkpointing, and assign the model's blocks to pipeline stages.

    Return the updated job, the job's DeepSpeed config, and a `Forecast` of memory use and speed.

    Under --strategy auto, a forecast is always attempted. With any other strategy, the forecast is None unless
    `predicts` is true. If the model cannot run on fake tensors, the forecast is None and training goes ahead anyway.
    """
    cluster, is_automatic = running_cluster(job), job.settings.strategy == "auto"

    def placed(job: Job) -> Job:
        if not job.strategy.has_stages:
            return job
        own, second = (
            choose_placement(owner, anatomy_of(owner), cluster) if owner else None for owner in (job, job.second_model)
        )
        return replace(job, placement=own, second_placement=second)

    def plan() -> Forecast | None:
        try:
            reason, given = None, None if is_automatic else template
            # Plan from the run's first step, so that the same command makes the same choice after a restart.
            chooses = is_automatic or is_budget_open(job.settings)
            planner = Planner(replace(job, resumed=None) if chooses else job, cluster)
            if is_automatic:
                best, reason = choose_automatically(planner)
            else:
                best = tune(planner, job.strategy, job.settings, given)
            longest = None if best.fits else max_row_length(planner, best.strategy, best.settings, given)
            fp16 = _fp16_gain(planner, best, given)
            # Send only the task's flags that the planner has changed. The others may hold functions, such as a user's
            # rewards, which cannot always be pickled.
            own = job.settings.task_values
            changed = {name: value for name, value in best.settings.task_values.items() if value is not own.get(name)}
            return Forecast(_with_task_values(best, changed), reason, planner.assumptions(), longest, fp16)
        except Exception as error:
            # The run reports a mistake in the flags later. No other failure of the planner should stop the run.
            if isinstance(error, UntraceableError) or not isinstance(error, UserError):
                choice = f", so auto takes {job.strategy.name}" if is_automatic else ""
                notify(f"There is no plan of this run's memory{choice}: {first_line(error)}.")
            return None

    job = placed(job)
    forecast = job.world.on_main(plan) if job.train is not None and (predicts or is_automatic) else None
    if forecast is None:
        return job, template, None
    chosen = _with_task_values(forecast.candidate, job.settings.task_values | forecast.candidate.settings.task_values)
    forecast = replace(forecast, candidate=chosen)
    if not forecast.reason and checkpointing_flags(chosen.settings) != checkpointing_flags(job.settings):
        level = describe_checkpointing(chosen.settings)
        notify(f"To save memory, the run uses {level}. That does not change the result.")
    if chosen.settings.torch_compile and not job.settings.torch_compile:
        notify(
            f"The run is predicted to take over {WORTHWHILE_MINUTES} minutes, so its first step compiles the model's "
            "blocks to make the others faster. --torch_compile false turns that off."
        )
    job = placed(replace(job, settings=chosen.settings, strategy=chosen.strategy))
    if forecast.reason:
        notify(forecast.reason + "".join(f" Assumed: {clause}." for clause in forecast.assumptions))
        template = generate(chosen.strategy)
        if chosen.strategy.data_parallel:
            init_lone_group(job.world.device)
    if not chosen.fits:
        needed, capacity = words.size(chosen.needed_bytes + chosen.allowance_bytes), words.size(chosen.capacity_bytes)
        offloaded = f", and {words.size(chosen.host_bytes)} of host memory" if chosen.host_bytes else ""
        rows = f" One row of {forecast.longest_row:,} tokens would fit." if forecast.longest_row else ""
        notify(
            f"This run is predicted not to fit: it needs {needed} on a device that has {capacity}{offloaded}.{rows} "
            "To list the changes that would make it fit, run `ds-toolkit plan` with the same flags and no strategy."
        )
    return job, template, forecast
