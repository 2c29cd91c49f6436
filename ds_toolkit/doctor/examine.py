"""Run the checks and measurements of `ds-toolkit doctor` on every rank, and build its report."""

from dataclasses import asdict, replace
from typing import Any

from ds_toolkit.bench import machine
from ds_toolkit.bench.profile import profile, total_steps
from ds_toolkit.bench.split import shares
from ds_toolkit.bench.suite import TIMED_RUN
from ds_toolkit.config.facts import Fact
from ds_toolkit.config.settings import Settings, flags_with
from ds_toolkit.distributed.world import World
from ds_toolkit.doctor.diagnosis import device_warnings, diagnose
from ds_toolkit.doctor.installation import Check, check_installation
from ds_toolkit.planner.forecast import Forecast
from ds_toolkit.report.fp16_advice import fp16_advice, matmul_advice
from ds_toolkit.report.screen import Screen
from ds_toolkit.setup.rank import RunContext
from ds_toolkit.setup.startup import temporary_trainer
from ds_toolkit.train.job import is_budget_open
from ds_toolkit.utils import hardware, words

_TIMED_STEPS = 2


def examine(context: RunContext, has_job: bool) -> dict[str, Any]:
    """Run `ds-toolkit doctor` on this rank: print the findings, and return them as a dict.

    The doctor checks the installation and the devices. If `has_job` is true, it also times a few training steps.
    """
    settings, world, screen = context.settings, context.world, context.screen
    checks: list[Check] = world.on_main(lambda: check_installation(world.device))
    screen.facts({check.name: ("" if check.status == "ok" else f"{check.status}: ") + check.detail for check in checks})
    precision = settings.with_precision(all(world.gather(hardware.has_fast_bf16(world.device)))).precision
    considers_fp16 = precision == "fp32" and _lacks_bf16(world)
    survey = machine.survey(world, [precision, "fp16"] if considers_fp16 else [precision])
    rates = ", ".join(words.rate(device["matmul_flops"][precision]) for device in survey["devices"])
    link = words.link(survey["interconnect"]) if survey["interconnect"] else "not measured on one rank"
    screen.facts({"matmul": f"{rates} in {precision}", "all-reduce": link})

    is_usable = all(check.status != "failed" for check in checks)
    job: dict[str, Any] | None = None
    used = [world.device]
    forecasts: list[Forecast] = []
    if has_job and is_usable:
        screen.say(f"\nRunning {total_steps(_TIMED_STEPS)} steps of the job, of which nothing is saved.")
        short = replace(context, settings=_short_run(settings))
        # Run the planner where training would, so that the timed steps have the same micro-batches.
        needs_planner = considers_fp16 or is_budget_open(settings)
        with temporary_trainer(short, on_forecast=forecasts.append if needs_planner else None) as trainer:
            measured, used, strategy = profile(trainer, _TIMED_STEPS), trainer.job.devices, trainer.job.strategy
        assert settings.global_batch_size
        workers = settings.forwarded.get("dataloader_num_workers", 0)
        job = {
            "strategy": strategy.name,
            "time_shares": shares(measured["rank_seconds"]),
            **measured,
            **asdict(diagnose(measured, strategy, settings.global_batch_size, workers)),
        }
        _show(job, screen)
    busy = {device.index for devices in world.gather(used) for device in devices}
    idle = [gpu.index for gpu in hardware.visible_gpus() if gpu.index not in busy and not settings.use_cpu]
    warnings = list(device_warnings(survey["devices"], idle, job["stray_gpus"] if job else []))
    fp16 = _fp16_report(survey["devices"], forecasts[0] if forecasts else None) if considers_fp16 else None
    if fp16:
        screen.facts({"fp16": fp16["message"]})
    for warning in warnings:
        screen.facts({"warning": warning})
    return {
        "ok": is_usable,
        "checks": [asdict(check) for check in checks],
        **survey,
        "warnings": warnings,
        "job": job,
        "fp16": fp16,
    }


def _lacks_bf16(world: World) -> bool:
    return world.device.type == "cuda" and not all(world.gather(hardware.has_fast_bf16(world.device)))


def _fp16_report(devices: list[dict[str, Any]], forecast: Forecast | None) -> dict[str, Any]:
    """Return the doctor's findings on --fp16: the measured speed-up of matrix products, and advice for the user.

    If the doctor was given a training job, the findings also have that job's predicted speed-up.
    """
    speedup = min(device["matmul_flops"]["fp16"] / device["matmul_flops"]["fp32"] for device in devices)
    gain = forecast.fp16 if forecast else None
    return {"matmul_speedup": speedup, "job": gain, "message": fp16_advice(gain) if gain else matmul_advice(speedup)}


def _short_run(settings: Settings) -> Settings:
    """Return settings that train the job for a few timed steps, without evaluating or saving."""
    dropped = flags_with(Fact.FULL_RUN)
    defaults = {name: getattr(Settings, name) for name in dropped if hasattr(settings, name)}
    forwarded = {name: value for name, value in settings.forwarded.items() if name not in dropped}
    values = defaults | TIMED_RUN | {"do_train": True, "max_steps": total_steps(_TIMED_STEPS)}
    return replace(settings, forwarded=forwarded).updated(values)


def _show(job: dict[str, Any], screen: Screen) -> None:
    speed = f"{job['tokens_per_step'] / job['step_seconds']:,.0f} tokens/s"
    busy = f", GPUs busy {job['gpu_utilisation']:.0%} of the time" if job["gpu_utilisation"] is not None else ""
    facts = {"step": f"{words.short_time(job['step_seconds'])} under {job['strategy']}, {speed}{busy}"}
    splits = {"time": job["time_shares"]}
    if len(job["rank_seconds"]) > 1:
        splits |= {f"  rank {rank}": shares([split]) for rank, split in enumerate(job["rank_seconds"])}
    for label, split in splits.items():
        facts[label] = "  ".join(f"{part} {share:4.0%}" for part, share in split.items())
    screen.facts(facts | {"diagnosis": job["message"]})
