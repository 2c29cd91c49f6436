"""Changes to a job or its hardware that would make it fit, or make it much faster than with offloading."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.errors import UserError
from ds_toolkit.models.quantisation import Quantisation
from ds_toolkit.planner.choose import FOR_LONG_ROWS, TUNED, survey, tuned
from ds_toolkit.planner.predict import Candidate, Predictor
from ds_toolkit.train.job import is_budget_open, overflow_in

_MOST_DEVICES = 4096
_LORA_RANK = 16
_MUCH_FASTER = 2
_LAYOUT_FLAGS = (
    "pipeline_stages",
    "tensor_parallel",
    "expert_parallel",
    "sequence_parallel",
    "device_map",
    "deepspeed",
)


class _Remedy(NamedTuple):
    """A change in words, and the job's prediction with it."""

    text: str
    candidate: Candidate


def would_fit(predictor: Predictor) -> Iterator[str]:
    """Suggest changes that would make the job fit, each of which is enough by itself."""
    settings = _with_open_options(predictor.job.settings)
    leanest: list[Candidate] = []
    with suppress(UserError):
        leanest, _ = survey(predictor, settings, [PRESETS[name] for name in _lean_strategies(predictor)])
    if leanest and leanest[0].fits:
        yield _options(predictor, leanest[0])
        return
    lengths = [0 if each.is_hopeless else predictor.longest_row(each.strategy, each.settings) for each in leanest]
    if length := max(lengths, default=0):
        roomiest = leanest[lengths.index(length)]
        budget = min(roomiest.token_budget, length)
        options = _options(predictor, replace(roomiest, token_budget=budget))
        yield f"--max_length {length} {options}, although no longer row is then learnt whole (--long_rows)"
    for remedies in (_other_training, _more_host_memory, _more_nodes):
        yield from (each.text for each in remedies(predictor, settings))


def much_faster(predictor: Predictor, best: Candidate) -> list[dict[str, Any]]:
    """The changes with which a job that fits only by offloading would be at least twice as fast, fastest first."""
    settings = _with_open_options(predictor.job.settings)
    found: list[_Remedy] = []
    for remedy in _other_training(predictor, settings):
        # A plan has a paragraph of its own on --fp16.
        if remedy.candidate.settings.fp16 == settings.fp16:
            found.append(remedy)
        # Weights in 4 bits come last, and are of no use once an adapter fits without offloading.
        if remedy.candidate.settings.lora_rank != settings.lora_rank and not remedy.candidate.strategy.offloads:
            break
    found += _more_host_memory(predictor, settings)
    for remedy in _more_nodes(predictor, settings):
        # More devices are faster in any case. They are named if each of them is, too.
        per_device = remedy.candidate.tokens_per_second / remedy.candidate.devices
        if per_device >= _MUCH_FASTER * best.tokens_per_second / best.devices:
            found.append(remedy)
    return [
        {"change": text, "tokens_per_second": candidate.tokens_per_second, "speedup": speedup}
        for text, candidate in sorted(found, key=lambda each: -each.candidate.tokens_per_second)
        if (speedup := candidate.tokens_per_second / best.tokens_per_second) >= _MUCH_FASTER
    ]


def _with_open_options(settings: Settings) -> Settings:
    """The settings as if the user had given no layout, and none of the flags that a plan may set."""
    return replace(settings, given=settings.given - TUNED).updated(dict.fromkeys(_LAYOUT_FLAGS))


def _lean_strategies(predictor: Predictor) -> tuple[str, ...]:
    return ("zero3" if len(predictor.cluster.devices) > 1 else "single", "zero3-offload")


def _first_that_fits(predictor: Predictor, settings: Settings, names: tuple[str, ...]) -> Candidate | None:
    for name in names:
        with suppress(UserError):
            if (found := tuned(predictor, PRESETS[name], settings)).fits:
                return found
    return None


def _options(predictor: Predictor, candidate: Candidate) -> str:
    """The flags by which a candidate without stages or tensor shards fits."""
    strategy, settings = candidate.strategy, candidate.settings
    flags = [f"--strategy {strategy.name}"]
    # An open budget is fitted by the run itself.
    if not is_budget_open(predictor.job.settings):
        flags.append(f"--micro_batch_tokens {candidate.token_budget}")
    if settings.recomputes:
        flags.append("--activation_checkpointing")
    if strategy.splits_tokens:
        flags.append(f"--sequence_parallel {strategy.sequence_size}")
    return " ".join([*flags, *(f"--{flag}" for flag in FOR_LONG_ROWS if getattr(settings, flag))])


def _other_training(predictor: Predictor, settings: Settings) -> Iterator[_Remedy]:
    """Half precision, LoRA, and LoRA on weights in 4 bits. Each changes the result."""
    job, cluster = predictor.job, predictor.cluster
    changes: dict[str, dict[str, Any]] = {}
    if settings.precision == "fp32" and cluster.on_gpus:
        half = "bf16" if cluster.has_fast_bf16 else "fp16"
        changes[f"--{half}"] = {half: True}
    if not job.has_adapter:
        changes[f"--lora_rank {_LORA_RANK}"] = {"lora_rank": _LORA_RANK}
        changes[f"--lora_rank {_LORA_RANK} --load_in_4bit"] = {"lora_rank": _LORA_RANK, "load_in_4bit": True}
    elif not job.source.quantisation:
        changes["--load_in_4bit"] = {"load_in_4bit": True}
    for flags, values in changes.items():
        changed, task = settings.updated(values), job.task
        if "load_in_4bit" in values:
            whole = tuple(changed.lora_modules_to_save or ())
            task = task.with_source(
                replace(job.source, quantisation=Quantisation(on_loading=True, trained_whole=whole))
            )
        other = Predictor(replace(job, settings=changed, task=task, strategy=PRESETS["single"]), cluster)
        if found := _first_that_fits(other, changed, _lean_strategies(predictor)):
            text = f"{flags} {_options(predictor, found)}"
            overflow = overflow_in(task) if "fp16" in values else None
            yield _Remedy(f"{text}, although {overflow}" if overflow else text, found)


def _more_host_memory(predictor: Predictor, settings: Settings) -> Iterator[_Remedy]:
    """The host memory that offloading would take, where the GPUs' hosts have less."""
    cluster = predictor.cluster
    if not cluster.on_gpus:
        return
    unlimited = predictor.on(replace(cluster, host_bytes=2**62))
    found = _first_that_fits(unlimited, settings, ("zero3-offload",))
    if found and found.host_needed_bytes > cluster.host_bytes:
        gigabytes = math.ceil(found.host_needed_bytes / 2**30)
        yield _Remedy(f"a host with {gigabytes:,} GB of memory, and {_options(predictor, found)}", found)


def _more_nodes(predictor: Predictor, settings: Settings) -> Iterator[_Remedy]:
    """The fewest nodes, by doubling, on which the job fits without offloading."""
    cluster, factor = predictor.cluster, 2
    while cluster.on_gpus and factor * len(cluster.devices) <= _MOST_DEVICES:
        larger = cluster.times(factor)
        if found := _first_that_fits(predictor.on(larger), settings, ("zero3",)):
            text = f"{len(larger.devices)} such devices in {larger.nodes} nodes, with {_options(predictor, found)}"
            if "network" in larger.guesses.keys() - cluster.guesses.keys():
                text += f", if {larger.guesses['network']}"
            yield _Remedy(text, found)
            return
        factor *= 2
