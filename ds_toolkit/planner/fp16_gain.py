"""Predict how much faster a job would train with --fp16, on GPUs that lack bf16 and so train in fp32 by default."""

from dataclasses import replace

from ds_toolkit.config.settings import Settings
from ds_toolkit.planner.cluster import Cluster
from ds_toolkit.planner.predict import Candidate, Planner
from ds_toolkit.report.fp16_advice import Fp16Gain
from ds_toolkit.train.job import Job, overflow_in


def could_use_fp16(cluster: Cluster, settings: Settings) -> bool:
    """Return whether the job is in fp32 on GPUs whose only half precision is fp16."""
    return cluster.on_gpus and not cluster.has_fast_bf16 and settings.precision == "fp32"


def with_fp16(settings: Settings) -> Settings:
    """Return the settings as if the user had added --fp16."""
    return replace(settings, fp16=True, given=settings.given | {"fp16"})


def fp16_planner(planner: Planner) -> Planner:
    job = replace(planner.job, settings=with_fp16(planner.job.settings))
    return Planner(job, planner.cluster, run_tokens=planner.run_tokens)


def gain_between(in_fp32: Candidate, in_fp16: Candidate, job: Job) -> Fp16Gain:
    both_fit = in_fp32.fits and in_fp16.fits
    return {
        "fits": in_fp16.fits,
        "speedup": in_fp16.tokens_per_second / in_fp32.tokens_per_second if both_fit else None,
        "tokens_per_second": in_fp16.tokens_per_second if in_fp16.fits else None,
        "known_overflow": overflow_in(job.task),
    }
