"""Suggest changes to a job or its hardware, for a job that does not fit in memory or fits only with offloading."""

import math
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ds_toolkit.config.flag_words import flag_words
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.errors import UserError
from ds_toolkit.models.quantisation import Quantisation
from ds_toolkit.planner.choose import LONG_ROW_FLAGS, TUNABLE_FLAGS, rank_strategies
from ds_toolkit.planner.limits import max_row_length
from ds_toolkit.planner.predict import Candidate, Planner
from ds_toolkit.planner.tune import checkpointing_flags, tune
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
    """A suggested change to a job or its hardware: the text for the user, and the prediction after the change."""

    text: str
    candidate: Candidate


def would_fit(planner: Planner) -> Iterator[str]:
    """Describe changes to the job or the hardware that would make the job fit in memory. Each is enough by itself."""
    settings = _with_open_options(planner.job.settings)
    leanest: list[Candidate] = []
    with suppress(UserError):
        leanest, _ = rank_strategies(planner, settings, [PRESETS[name] for name in _lean_strategies(planner)])
    if leanest and leanest[0].fits:
        yield _options(planner, leanest[0])
        return
    lengths = [0 if lean.is_hopeless else max_row_length(planner, lean.strategy, lean.settings) for lean in leanest]
    if length := max(lengths, default=0):
        best = leanest[lengths.index(length)]
        options = _options(planner, replace(best, token_budget=min(best.token_budget, length)))
        yield f"--max_length {length} {options}, although longer rows are then not learnt whole (--long_rows)"
    for remedies in (_other_training, _more_host_memory, _more_nodes):
        yield from (remedy.text for remedy in remedies(planner, settings))


def much_faster(planner: Planner, best: Candidate) -> list[dict[str, Any]]:
    """List the changes that would at least double the speed of a job that fits only by offloading, fastest first."""
    settings = _with_open_options(planner.job.settings)
    found: list[_Remedy] = []
    for remedy in _other_training(planner, settings):
        # The plan reports on --fp16 in a separate paragraph.
        if remedy.candidate.settings.fp16 == settings.fp16:
            found.append(remedy)
        # The next remedy would be 4-bit weights, which gain nothing once LoRA fits without offloading.
        if remedy.candidate.settings.lora_rank != settings.lora_rank and not remedy.candidate.strategy.offloads:
            break
    found += _more_host_memory(planner, settings)
    # More devices are always faster in total, so suggest them only if the speed per device also doubles.
    least_per_device = _MUCH_FASTER * best.tokens_per_second / best.devices
    found += [
        remedy
        for remedy in _more_nodes(planner, settings)
        if remedy.candidate.tokens_per_second / remedy.candidate.devices >= least_per_device
    ]
    return [
        {"change": text, "tokens_per_second": candidate.tokens_per_second, "speedup": speedup}
        for text, candidate in sorted(found, key=lambda remedy: -remedy.candidate.tokens_per_second)
        if (speedup := candidate.tokens_per_second / best.tokens_per_second) >= _MUCH_FASTER
    ]


def _with_open_options(settings: Settings) -> Settings:
    """Return the settings as if the user had left parallelism and the memory-saving options to the planner.

    The flags for parallelism, such as --tensor_parallel, are cleared. The flags in `TUNABLE_FLAGS`, such as
    --activation_checkpointing, no longer count as set by the user, so that the planner may change them.
    """
    return replace(settings, given=settings.given - TUNABLE_FLAGS).updated(dict.fromkeys(_LAYOUT_FLAGS))


def _lean_strategies(planner: Planner) -> tuple[str, ...]:
    """Name the two strategies that need the least device memory: first without offloading, and then with offloading."""
    return ("zero3" if len(planner.cluster.devices) > 1 else "single", "zero3-offload")


def _first_that_fits(planner: Planner, settings: Settings, names: tuple[str, ...]) -> Candidate | None:
    for name in names:
        with suppress(UserError):
            if (found := tune(planner, PRESETS[name], settings)).fits:
                return found
    return None


def _options(planner: Planner, candidate: Candidate) -> str:
    """Return the command-line flags that select a candidate's strategy and options.

    The candidate must have no pipeline stages and no tensor parallelism.
    """
    strategy, settings = candidate.strategy, candidate.settings
    # Each flag, and whether the command needs it.
    flags = {
        f"--strategy {strategy.name}": True,
        # If the user set no micro-batch size, the run chooses the token budget itself.
        f"--micro_batch_tokens {candidate.token_budget}": not is_budget_open(planner.job.settings),
        **{shlex.join(flag_words(name, value)): True for name, value in checkpointing_flags(settings).items()},
        f"--sequence_parallel {strategy.sequence_size}": strategy.splits_tokens,
        **{f"--{flag}": getattr(settings, flag) for flag in LONG_ROW_FLAGS},
    }
    return " ".join(flag for flag, is_needed in flags.items() if is_needed)


def _other_training(planner: Planner, settings: Settings) -> Iterator[_Remedy]:
    """Yield the changes to the training method with which the job fits: half precision, LoRA, and LoRA in 4 bits.

    Unlike a change of strategy, each of these changes the trained model.
    """
    job, cluster = planner.job, planner.cluster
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
        other = Planner(replace(job, settings=changed, task=task, strategy=PRESETS["single"]), cluster)
        if found := _first_that_fits(other, changed, _lean_strategies(planner)):
            text = f"{flags} {_options(planner, found)}"
            overflow = overflow_in(task) if "fp16" in values else None
            yield _Remedy(f"{text}, although {overflow}" if overflow else text, found)


def _more_host_memory(planner: Planner, settings: Settings) -> Iterator[_Remedy]:
    """Suggest more host memory, if the job would fit with ZeRO-3 offloading but the host's memory is too small."""
    cluster = planner.cluster
    if not cluster.on_gpus:
        return
    unlimited = planner.on(replace(cluster, host_bytes=2**62))
    found = _first_that_fits(unlimited, settings, ("zero3-offload",))
    if found and found.host_needed_bytes > cluster.host_bytes:
        gigabytes = math.ceil(found.host_needed_bytes / 2**30)
        yield _Remedy(f"a host with {gigabytes:,} GB of memory, and {_options(planner, found)}", found)


def _more_nodes(planner: Planner, settings: Settings) -> Iterator[_Remedy]:
    """Suggest more nodes. The number of nodes is doubled until the job fits under ZeRO-3 without offloading."""
    larger = cluster = planner.cluster
    while cluster.on_gpus and 2 * len(larger.devices) <= _MOST_DEVICES:
        larger = larger.times(2)
        if found := _first_that_fits(planner.on(larger), settings, ("zero3",)):
            text = f"{len(larger.devices)} such devices in {larger.nodes} nodes, with {_options(planner, found)}"
            if "network" in larger.guesses.keys() - cluster.guesses.keys():
                text += f", if {larger.guesses['network']}"
            yield _Remedy(text, found)
            return
