"""From measurements to the main cause of a slow step, and its fix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ds_toolkit.bench.split import shares
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.utils import words

# An overhead below this share of a step is not worth a change.
_NOTABLE = 0.15
# What devices of one kind, or ranks with equal work, may differ by.
_UNEQUAL = 1.25


@dataclass(frozen=True)
class Diagnosis:
    """The main cause of a slow step, and a sentence with its fix."""

    cause: str
    message: str


def diagnose(profile: dict[str, Any], strategy: Strategy, global_batch: int, loader_workers: int) -> Diagnosis:
    share = shares(profile["rank_seconds"])
    part = max(("communication", "waiting", "data", "optimizer"), key=share.__getitem__)
    if share[part] < _NOTABLE:
        return _compute_bound(profile, strategy, share["compute"])
    lead = f"{share[part]:.0%} of a step is"
    # The other parts cost the same for any batch, so this many rows bring them down to a fifth of the compute.
    enough = 2 ** math.ceil(math.log2(global_batch * max(2, 5 * share[part] / max(share["compute"], 0.01))))
    if part == "data":
        loading = [split["data"] for split in profile["rank_seconds"]]
        where = f", most of it on rank {loading.index(max(loading))}" if max(loading) > 2 * min(loading) else ""
        return _slow_loader(f"{lead} data loading{where}", loader_workers)
    if part == "optimizer":
        fix = f"raise the global batch to {enough}"
        if strategy.offloads:
            fix = f"drop the offloading if the model fits without, give each rank more cores, or {fix}"
        elif not strategy.uses_deepspeed and len(profile["rank_seconds"]) > 1:
            fix = f"share it out with --strategy zero1, or {fix}"
        return Diagnosis("optimizer", f"{lead} the optimizer: {fix}.")
    if part == "communication":
        return Diagnosis("communication", f"{lead} {_traffic(profile, strategy, enough)}.")
    return _waiting(profile, strategy, lead, global_batch, loader_workers)


def _compute_bound(profile: dict[str, Any], strategy: Strategy, share: float) -> Diagnosis:
    if strategy.is_in_process and strategy.group_size > 1:
        turns = f"The {strategy.group_size} GPUs of naive model parallelism take turns, so one is busy at a time"
        return Diagnosis("idle stages", f"{turns}: use --strategy pipeline.")
    if profile["padding_share"] > 2 * _NOTABLE:
        padding = f"{profile['padding_share']:.0%} of the compute is padding"
        return Diagnosis("padding", f"{padding}: raise the global batch, so that rows of like length meet.")
    return Diagnosis("compute", f"{share:.0%} of a step is compute, and no overhead stands out.")


def _slow_loader(lead: str, workers: int) -> Diagnosis:
    fix = f"give --dataloader_num_workers {max(2, 2 * workers)}, and keep HF_DATASETS_CACHE on a local disk"
    return Diagnosis("data loading", f"{lead}: {fix}.")


def _traffic(profile: dict[str, Any], strategy: Strategy, enough: int) -> str:
    if strategy.shards_tensors:
        return "the exchange of activations within layers, which needs NVLink: use the pipeline or ZeRO"
    if strategy.has_stages:
        return f"passing activations and summing shared gradients: raise the global batch to {enough}"
    what = "parameter and gradient exchange" if strategy.shards_parameters else "gradient exchange"
    if not strategy.shards_gradients:
        return f"{what}: raise the global batch to {enough} or use the pipeline"
    if (count := profile["micro_batches_per_step"]) > 1:
        fix = "raise --micro_batch_tokens, or exchange once a step with --coalesce_grad_reduction or zero1"
        return f"{what}, repeated for each of {count:.0f} micro-batches: {fix}"
    return f"{what}: raise the global batch to {enough} and the per-device batch with it, or use zero1 or the pipeline"


def _waiting(profile: dict[str, Any], strategy: Strategy, lead: str, global_batch: int, workers: int) -> Diagnosis:
    splits, tokens = profile["rank_seconds"], profile["rank_tokens"]
    last = min(range(len(splits)), key=lambda rank: splits[rank]["waiting"])
    others = [rank for rank in range(len(splits)) if rank != last]

    def excess(part: str) -> float:
        return float(splits[last][part] - fmean(splits[rank][part] for rank in others))

    lead = f"{lead} waiting"
    if excess("data") > max(excess("compute"), _NOTABLE * sum(splits[last].values())):
        return _slow_loader(f"{lead} for rank {last} to load its data", workers)
    if strategy.is_naive:
        return Diagnosis(
            "idle stages", f"{lead}, as the stages of naive model parallelism take turns: use the pipeline."
        )
    slowness = splits[last]["compute"] / (splits[last]["compute"] - excess("compute"))
    if strategy.has_stages:
        if slowness > _UNEQUAL:
            fix = "move layers off it with --device_map, or check its device"
            return Diagnosis("slow rank", f"{lead} for the stage on rank {last}, {slowness:.1f}x as slow: {fix}.")
        fix = f"raise the global batch to {2 * global_batch}, or lower --micro_batch_tokens"
        return Diagnosis("idle stages", f"{lead}, as the pipeline fills and drains: {fix}.")
    load = tokens[last] / max(1, fmean(tokens[rank] for rank in others))
    if slowness / load > _UNEQUAL:
        fix = "check its device for other programs, throttling and a slower model, or leave it out"
        return Diagnosis("slow rank", f"{lead} for rank {last}, {slowness / load:.1f}x as slow per token: {fix}.")
    fix = f"raise the global batch to {2 * global_batch}"
    return Diagnosis("uneven work", f"{lead}, as a step has too few rows to share out evenly: {fix}.")


def device_warnings(devices: list[dict[str, Any]], idle_gpus: list[int], stray_gpus: list[list[int]]) -> Iterator[str]:
    """Warn of devices that are slow, idle or used by mistake. `devices` and `stray_gpus` are by rank."""
    if idle_gpus:
        yield f"Idle: GPU {', '.join(map(str, idle_gpus))}. Start a rank on each with --devices or a launcher."
    kinds = sorted({f"{device['name']} ({words.size(device['memory_bytes'])})" for device in devices})
    rates = [max(device["matmul_flops"].values()) for device in devices]
    if len(kinds) > 1:
        yield f"The devices are unequal: {', '.join(kinds)}. Data parallelism goes by the slowest and the smallest."
    elif max(rates) > _UNEQUAL * min(rates):
        yield (
            f"The devices are unequal: rank {rates.index(min(rates))} multiplies matrices at "
            f"{min(rates) / max(rates):.0%} of the fastest. Check it for other programs and throttling."
        )
    for rank, device in enumerate(devices):
        # A context and NCCL's buffers are this process's own.
        taken = 0 if device["free_bytes"] is None else device["memory_bytes"] - device["free_bytes"]
        if taken > max(2**31, device["memory_bytes"] // 10):
            yield f"{words.size(taken)} of rank {rank}'s GPU is taken already. See `nvidia-smi` for by what."
    for rank, gpus in enumerate(stray_gpus):
        if gpus:
            yield (
                f'Rank {rank} also takes memory on GPU {", ".join(map(str, gpus))}. Look for "cuda:0", or `torch.load`'
                " without `map_location`, in the model's own code."
            )
