"""Find the main cause of a slow training step from its profile, and suggest a fix."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ds_toolkit.bench.split import shares
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.utils import words

# An overhead below this fraction of a step's time is not worth fixing.
_NOTABLE_SHARE = 0.15
# Devices of one kind, or ranks with equal work, count as unequal if their speeds differ by more than this factor.
_UNEQUAL_RATIO = 1.25


@dataclass(frozen=True)
class Diagnosis:
    """The main cause of a slow step, and a message that says how to fix it."""

    cause: str
    message: str


def diagnose(profile: dict[str, Any], strategy: Strategy, global_batch: int, loader_workers: int) -> Diagnosis:
    """Find what a training step loses the most time on besides computing, and say how to fix that.

    `profile` has the step's timings, as `bench.profile.profile` returns them.
    """
    share = shares(profile["rank_seconds"])
    part = max(("communication", "waiting", "data", "optimizer"), key=share.__getitem__)
    if share[part] < _NOTABLE_SHARE:
        return _compute_bound(profile, strategy, share["compute"])
    finding = f"{share[part]:.0%} of a step is"
    # The overhead takes the same time for any batch size. So with the global batch `larger_batch`, it would be at most
    # a fifth of the compute time.
    larger_batch = 2 ** math.ceil(math.log2(global_batch * max(2, 5 * share[part] / max(share["compute"], 0.01))))
    if part == "data":
        loading = [split["data"] for split in profile["rank_seconds"]]
        where = f", most of it on rank {loading.index(max(loading))}" if max(loading) > 2 * min(loading) else ""
        return _slow_loader(f"{finding} data loading{where}", loader_workers)
    if part == "optimizer":
        fix = f"raise the global batch to {larger_batch}"
        if strategy.offloads:
            fix = f"drop the offloading if the model fits without it, give each rank more cores, or {fix}"
        elif not strategy.uses_deepspeed and len(profile["rank_seconds"]) > 1:
            fix = f"shard it with --strategy zero1, or {fix}"
        return Diagnosis("optimizer", f"{finding} the optimizer: {fix}.")
    if part == "communication":
        return Diagnosis("communication", f"{finding} {_communication_advice(profile, strategy, larger_batch)}.")
    return _waiting(profile, strategy, f"{finding} waiting", global_batch, loader_workers)


def _compute_bound(profile: dict[str, Any], strategy: Strategy, share: float) -> Diagnosis:
    if strategy.is_in_process and strategy.group_size > 1:
        return Diagnosis(
            "idle stages",
            f"The {strategy.group_size} GPUs of naive model parallelism take turns, so one is busy at a time: use "
            "--strategy pipeline.",
        )
    if profile["padding_share"] > 2 * _NOTABLE_SHARE:
        return Diagnosis(
            "padding",
            f"{profile['padding_share']:.0%} of the compute is padding: raise the global batch, so that rows of "
            "similar length can be batched.",
        )
    return Diagnosis("compute", f"{share:.0%} of a step is compute, and no overhead stands out.")


def _slow_loader(finding: str, workers: int) -> Diagnosis:
    return Diagnosis(
        "data loading",
        f"{finding}: give --dataloader_num_workers {max(2, 2 * workers)}, and keep HF_DATASETS_CACHE on a local disk.",
    )


def _communication_advice(profile: dict[str, Any], strategy: Strategy, larger_batch: int) -> str:
    """Say what the ranks send to each other under this strategy, and how to spend less time on that communication."""
    if strategy.shards_tensors:
        return "the exchange of activations within layers, which needs NVLink: use the pipeline or ZeRO"
    if strategy.has_stages:
        return f"passing activations and summing shared gradients: raise the global batch to {larger_batch}"
    traffic = "parameter and gradient exchange" if strategy.shards_parameters else "gradient exchange"
    if not strategy.shards_gradients:
        return f"{traffic}: raise the global batch to {larger_batch} or use the pipeline"
    if (count := profile["micro_batches_per_step"]) > 1:
        return (
            f"{traffic}, repeated for each of {count:.0f} micro-batches: raise --micro_batch_tokens, or exchange once "
            "a step with --coalesce_grad_reduction or zero1"
        )
    return (
        f"{traffic}: raise the global batch to {larger_batch} and the per-device batch with it, or use zero1 or the "
        "pipeline"
    )


def _waiting(profile: dict[str, Any], strategy: Strategy, finding: str, global_batch: int, workers: int) -> Diagnosis:
    """Diagnose a step whose largest overhead is ranks waiting for each other.

    The rank that waits least is taken to be the straggler that holds up the other ranks.
    """
    splits, tokens = profile["rank_seconds"], profile["rank_tokens"]
    straggler = min(range(len(splits)), key=lambda rank: splits[rank]["waiting"])
    others = [rank for rank in range(len(splits)) if rank != straggler]

    def excess(part: str) -> float:
        """Return the straggler's seconds in one part of a step, such as "data", minus the other ranks' average."""
        return float(splits[straggler][part] - fmean(splits[rank][part] for rank in others))

    if excess("data") > max(excess("compute"), _NOTABLE_SHARE * sum(splits[straggler].values())):
        return _slow_loader(f"{finding} for rank {straggler} to load its data", workers)
    if strategy.is_naive:
        return Diagnosis(
            "idle stages", f"{finding}, as the stages of naive model parallelism take turns: use the pipeline."
        )
    slowness = splits[straggler]["compute"] / (splits[straggler]["compute"] - excess("compute"))
    if strategy.has_stages:
        if slowness > _UNEQUAL_RATIO:
            return Diagnosis(
                "slow rank",
                f"{finding} for the stage on rank {straggler}, {slowness:.1f}x as slow: move layers off it with "
                "--device_map, or check its device.",
            )
        return Diagnosis(
            "idle stages",
            f"{finding}, as the pipeline fills and drains: raise the global batch to {2 * global_batch}, or lower "
            "--micro_batch_tokens.",
        )
    load = tokens[straggler] / max(1, fmean(tokens[rank] for rank in others))
    if slowness / load > _UNEQUAL_RATIO:
        return Diagnosis(
            "slow rank",
            f"{finding} for rank {straggler}, {slowness / load:.1f}x as slow per token: check its device for other "
            "programs, throttling and an older GPU model, or leave it out.",
        )
    return Diagnosis(
        "uneven work",
        f"{finding}, as a step has too few rows to share out evenly: raise the global batch to {2 * global_batch}.",
    )


def device_warnings(devices: list[dict[str, Any]], idle_gpus: list[int], stray_gpus: list[list[int]]) -> Iterator[str]:
    """Yield warnings about devices that are slow, idle, partly used by another program, or used by the wrong rank.

    `devices` has the measured speed and memory of each rank's device. `stray_gpus[rank]` lists the GPUs that are not
    assigned to that rank, but on which the rank has allocated memory anyway.
    """
    if idle_gpus:
        yield f"Idle: GPU {', '.join(map(str, idle_gpus))}. Start a rank on each with --devices or a launcher."
    kinds = sorted({f"{device['name']} ({words.size(device['memory_bytes'])})" for device in devices})
    rates = [max(device["matmul_flops"].values()) for device in devices]
    if len(kinds) > 1:
        yield f"The devices are unequal: {', '.join(kinds)}. The slowest and the smallest limit data parallelism."
    elif max(rates) > _UNEQUAL_RATIO * min(rates):
        yield (
            f"The devices are unequal: rank {rates.index(min(rates))} multiplies matrices at "
            f"{min(rates) / max(rates):.0%} of the fastest. Check it for other programs and throttling."
        )
    for rank, device in enumerate(devices):
        # This process's CUDA context and NCCL buffers also count as taken, so a small amount is normal.
        taken = 0 if device["free_bytes"] is None else device["memory_bytes"] - device["free_bytes"]
        if taken > max(2**31, device["memory_bytes"] // 10):
            yield f"{words.size(taken)} of rank {rank}'s GPU is taken already. See `nvidia-smi` for the processes."
    for rank, gpus in enumerate(stray_gpus):
        if gpus:
            yield (
                f'Rank {rank} also takes memory on GPU {", ".join(map(str, gpus))}. Look for "cuda:0", or `torch.load`'
                " without `map_location`, in the model's own code."
            )
