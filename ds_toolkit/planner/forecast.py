"""A run's own plan, made on its first rank before any weights load."""

import logging
import socket
from dataclasses import dataclass, replace

import torch

from ds_toolkit.compat.startup import init_lone_group
from ds_toolkit.config.deepspeed.generate import Config, generate
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.parallel.device_map import Placement
from ds_toolkit.planner.budget import fitted
from ds_toolkit.planner.choose import automatic, using_room
from ds_toolkit.planner.cluster import Cluster, cluster_of, detected_device
from ds_toolkit.planner.fp16_gain import could_use_fp16, fp16_predictor, gain_between, with_fp16
from ds_toolkit.planner.placement import anatomy_of, choose_placement
from ds_toolkit.planner.predict import Candidate, Predictor, UntraceableError
from ds_toolkit.report.fp16_advice import Fp16Gain, fp16_advice
from ds_toolkit.train.job import Job, is_budget_open
from ds_toolkit.utils import words

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Forecast:
    """The prediction for a run that is about to start."""

    candidate: Candidate
    # Why --strategy auto chose it.
    reason: str | None
    assumptions: list[str]
    # Where the run is predicted not to fit, the --max_length that would.
    longest_row: int | None
    # For a run in fp32 on GPUs without bf16: the same strategy with --fp16.
    fp16: Fp16Gain | None

    def facts(self) -> dict[str, str]:
        """Lines for the run's header."""
        return {"fp16": fp16_advice(self.fp16)} if self.fp16 else {}

    def beside(self, measured_peak_bytes: int) -> dict[str, object]:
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
    """The running ranks' devices, numbered as ranks are, stage by stage, even where one rank has several."""
    world = job.world
    own = [detected_device(device, world.local_size, torch.get_num_threads()) for device in job.devices]
    own = [replace(device, memory_bytes=device.memory_bytes // world.ranks_on_gpu) for device in own]
    by_rank, hosts = zip(*world.gather((own, socket.gethostname())), strict=True)
    return cluster_of([device for stage in zip(*by_rank, strict=True) for device in stage], len(set(hosts)))


def _fp16_gain(predictor: Predictor, chosen: Candidate, template: Config | None) -> Fp16Gain | None:
    if not could_use_fp16(predictor.cluster, chosen.settings):
        return None
    try:
        # The budget is fitted anew, as a run with that flag would.
        settings = chosen.settings.updated({"micro_batch_tokens": predictor.job.settings.micro_batch_tokens})
        in_fp16 = fitted(fp16_predictor(predictor), chosen.strategy, with_fp16(settings), template)
    except UntraceableError as error:
        # The run is in fp32, and keeps its own plan.
        logger.info(f"There is no prediction for --fp16. {error}")
        return None
    return gain_between(chosen, in_fp16, predictor.job)


def resolve_strategy(job: Job, template: Config, predicts: bool) -> tuple[Job, Config, Forecast | None]:
    """The job with its strategy and budget chosen and its blocks placed. An untraceable model trains all the same."""
    cluster, is_automatic = running_cluster(job), job.settings.strategy == "auto"

    def placed(job: Job) -> Job:
        if not job.strategy.has_stages:
            return job
        own, frozen = (placement_of(each) if each else None for each in (job, job.second_model))
        return replace(job, placement=own, second_placement=frozen)

    def placement_of(job: Job) -> Placement:
        return choose_placement(job, job.placement.anatomy if job.placement else anatomy_of(job), cluster)

    def plan() -> Forecast | None:
        try:
            reason, given = None, None if is_automatic else template
            # From the run's first step, so that the same command chooses the same after a restart.
            chooses = is_automatic or is_budget_open(job.settings)
            predictor = Predictor(replace(job, resumed=None) if chooses else job, cluster)
            if is_automatic:
                best, reason = automatic(predictor)
            else:
                best = using_room(predictor, fitted(predictor, job.strategy, job.settings, given), given)
            longest = None if best.fits else predictor.longest_row(best.strategy, best.settings, given)
            return Forecast(best, reason, predictor.assumptions(), longest, _fp16_gain(predictor, best, given))
        except Exception as error:
            # A mistake in the flags is named when the run gets to it, and nothing else here is worth the run.
            if isinstance(error, UntraceableError) or not isinstance(error, UserError):
                choice = f", so auto takes {job.strategy.name}" * is_automatic
                logger.info(f"There is no plan of this run's memory{choice}: {first_line(error)}.")
            return None

    job = placed(job)
    forecast = job.world.on_main(plan) if job.train is not None and (predicts or is_automatic) else None
    if forecast is None:
        return job, template, None
    chosen = forecast.candidate
    job = placed(replace(job, settings=chosen.settings, strategy=chosen.strategy))
    if forecast.reason:
        logger.info(forecast.reason + "".join(f" Assumed: {clause}." for clause in forecast.assumptions))
        template = generate(chosen.strategy)
        if chosen.strategy.data_parallel:
            init_lone_group(job.world.device)
    if not chosen.fits:
        lacking = f"{words.size(chosen.needed_bytes + chosen.allowance_bytes)} on a device"
        lacking += f" of {words.size(chosen.capacity_bytes)}"
        offloaded = f", and {words.size(chosen.host_bytes)} of the host's" if chosen.host_bytes else ""
        rows = f" One row of {forecast.longest_row:,} tokens would." if forecast.longest_row else ""
        logger.info(
            f"This run is predicted not to fit: it needs {lacking}{offloaded}.{rows} `ds-toolkit plan` with the same "
            "flags, and no strategy, lists what would."
        )
    return job, template, forecast
