"""Summarise a benchmark's runs into results.json, from which the reports are made.

The file has one entry, called a cell, for each combination of workload, strategy and device count. A later benchmark
can use the file as its baseline.
"""

from datetime import UTC, datetime
from statistics import fmean, median
from typing import Any

from ds_toolkit.bench.split import PARTS, shares
from ds_toolkit.bench.suite import Cell, Suite, as_record
from ds_toolkit.distributed.spawn import Outcome

FORMAT_VERSION = 1
Results = dict[str, Any]
Figures = dict[str, Any]

# Relative tolerances for each step's loss, and for the first step's gradient norm. The norm reveals a wrong gradient
# scale, which Adam hides from the loss. Later norms are not compared, since rounding alone makes them drift apart.
_TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (2e-2, 5e-2), "fp16": (2e-2, 5e-2)}
_SAME_IN_EVERY_REPEAT = (
    "padding_share",
    "micro_batches_per_step",
    "sent_bytes_per_step",
    "collectives_per_step",
    "losses",
)


def summarise(
    suite: Suite,
    workloads: dict[str, Any],
    machine: dict[str, Any],
    versions: dict[str, str],
    repeats: dict[Cell, list[Outcome]],
    batches: dict[Cell, dict[str, Any] | None],
) -> Results:
    cells, workloads = [], dict(workloads)
    for name, workload in workloads.items():
        of_workload = {cell: outcomes for cell, outcomes in repeats.items() if cell.workload == name}
        runs = {
            cell: [outcome["value"] for outcome in outcomes]
            for cell, outcomes in of_workload.items()
            if outcomes[-1]["status"] == "ok"
        }
        # Losses are compared with those of the first strategy that ran successfully. That is the single device, unless
        # the model does not fit there.
        reference = next(iter(runs), None)
        if reference and workload.get("is_sampled"):
            workloads[name] = workload = _with_tokens(workload, runs[reference][0]["tokens_per_step"])
        single = runs.get(Cell(name, "single", 1))
        single_seconds = median(run["step_seconds"] for run in single) if single else None
        rate = fmean(device["matmul_flops"][workload["precision"]] for device in machine["devices"])
        for cell, outcomes in of_workload.items():
            figures: Figures = {
                "name": cell.name,
                "workload": name,
                "strategy": cell.strategy,
                "devices": cell.devices,
                "status": outcomes[-1]["status"],
                "reason": outcomes[-1].get("reason"),
                "largest_batch": batches.get(cell),
                "predicted_peak_bytes": workload["predicted_peak_bytes"].get(cell.name),
            }
            if reference and cell in runs:
                is_sampled = workload.get("is_sampled")
                own = _with_tokens(workload, runs[cell][0]["tokens_per_step"]) if is_sampled else workload
                figures |= _speed(runs[cell], cell.devices, single_seconds, own["flops_per_step"] / rate)
                figures |= _costs(runs[cell])
                figures |= _agreement(runs[cell], runs[reference][0], workload["precision"])
                if is_sampled and workload["precision"] != "fp32":
                    # Rounding decides between nearly tied tokens, so each layout trains on samples of its own.
                    figures["loss_agrees"] = None
                figures["loss_reference"] = reference.name
            cells.append(figures)
    return {
        "format_version": FORMAT_VERSION,
        "date": datetime.now(UTC).date().isoformat(),
        "hardware": machine,
        "versions": versions,
        "suite": as_record(suite),
        "workloads": {
            name: {key: value for key, value in workload.items() if not key.startswith("predicted_")}
            for name, workload in workloads.items()
        },
        "cells": cells,
        "recommendations": {
            name: recommend([cell for cell in cells if cell["workload"] == name]) for name in workloads
        },
    }


def _with_tokens(workload: Figures, tokens: float) -> Figures:
    """Return the description of a workload that samples its rows, for steps that had this many tokens."""
    flops = workload["flops_per_step"] * tokens / workload["tokens_per_step"]
    return workload | {"tokens_per_step": tokens, "flops_per_step": flops}


def _speed(runs: list[Figures], devices: int, single_seconds: float | None, ideal_seconds: float) -> Figures:
    """Return the speed figures of one workload, strategy and device count, from its repeated runs.

    `ideal_seconds` is the time that one device would need for a step at its measured matmul speed.
    """
    seconds = median(run["step_seconds"] for run in runs)
    rates = [run["tokens_per_step"] / run["step_seconds"] for run in runs]
    utilisations = [run["gpu_utilisation"] for run in runs if run["gpu_utilisation"] is not None]
    splits = [shares(run["rank_seconds"]) for run in runs]
    return {
        "tokens_per_second": runs[0]["tokens_per_step"] / seconds,
        "tokens_per_second_by_repeat": rates,
        "spread": (max(rates) - min(rates)) / median(rates) if len(rates) > 1 else None,
        "samples_per_second": runs[0]["rows_per_step"] / seconds,
        "step_seconds": seconds,
        "speedup": single_seconds / seconds if single_seconds else None,
        "scaling_efficiency": single_seconds / seconds / devices if single_seconds else None,
        "mfu": ideal_seconds * (1 - runs[0].get("shared_token_share", 0)) / seconds / devices,
        "gpu_utilisation": median(utilisations) if utilisations else None,
        "time_shares": {part: fmean(split[part] for split in splits) for part in PARTS},
        "eval_seconds": {
            beams: median(run["eval_seconds"][beams] for run in runs) for beams in runs[0]["eval_seconds"]
        },
    }


def _costs(runs: list[Figures]) -> Figures:
    """Return the memory and communication figures of one workload, strategy and device count, from its repeated runs.

    The memory figures are those of the rank with the highest peak.
    """
    by_rank = zip(*(run["ranks"] for run in runs), strict=True)
    ranks = [{key: round(median(repeat[key] for repeat in rank)) for key in rank[0]} for rank in by_rank]
    peak_rank = max(ranks, key=lambda rank: rank["peak_bytes"])
    return {key: runs[0][key] for key in _SAME_IN_EVERY_REPEAT} | {
        **{key: peak_rank[key] for key in ("peak_bytes", "parameter_bytes", "optimizer_bytes", "host_bytes")},
        "process_peak_bytes": max(rank["process_peak_bytes"] for rank in ranks),
        "ranks": ranks,
    }


def _agreement(runs: list[Figures], reference: Figures, precision: str) -> Figures:
    """Check that these runs trained the same model as the reference run, which normally used a single device.

    The loss of every step and the gradient norm of the first step are compared. Return the largest relative difference
    of each, and whether both are within tolerance.
    """

    def relative_difference(found: float | None, expected: float | None) -> float:
        # A step that fp16's loss scaler skips has no gradient norm.
        return abs(found - expected) / abs(expected) if found is not None and expected else 0.0

    loss = max(
        relative_difference(*pair) for run in runs for pair in zip(run["losses"], reference["losses"], strict=True)
    )
    norm = max(relative_difference(run["first_grad_norm"], reference["first_grad_norm"]) for run in runs)
    loss_tolerance, norm_tolerance = _TOLERANCES[precision]
    return {
        "loss_agrees": loss <= loss_tolerance and norm <= norm_tolerance,
        "loss_difference": loss,
        "grad_norm_difference": norm,
    }


def label(cell: Figures) -> str:
    return f"{cell['strategy']} x{cell['devices']}"


def recommend(cells: list[Figures]) -> str:
    """Return one line that recommends a strategy and device count for a benchmarked model.

    `cells` has one result for each strategy and device count. A result is ignored if its run failed, or if its loss
    differs from that of the reference run, which normally used a single device.
    """
    valid = [cell for cell in cells if cell["status"] == "ok" and cell["loss_agrees"] is not False]
    if not valid:
        return "No cell ran. Try LoRA, activation checkpointing or a smaller per-device batch."
    best, *others = sorted(valid, key=lambda cell: -cell["tokens_per_second"])
    line = f"Use {label(best)}"
    if best["strategy"] == "single":
        line += ": nothing else is faster" if others else ""
    elif best["speedup"]:
        line += f": {best['speedup']:.2f}x one device"
    slowest_of_best = min(best["tokens_per_second_by_repeat"])
    if close := [cell for cell in others if max(cell["tokens_per_second_by_repeat"]) >= slowest_of_best]:
        line += f" (within the spread: {', '.join(map(label, close))})"
    least_memory = min(valid, key=lambda cell: cell["peak_bytes"])
    if least_memory["peak_bytes"] < 0.9 * best["peak_bytes"]:
        memory, speed = (least_memory[key] / best[key] for key in ("peak_bytes", "tokens_per_second"))
        line += (
            f"; if memory is short, {label(least_memory)} needs {memory:.0%} of its memory at {speed:.0%} of its speed"
        )
    return line + "."
