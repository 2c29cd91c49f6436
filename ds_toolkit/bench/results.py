"""From the cells' runs to the record that reports and baselines are made of."""

from datetime import UTC, datetime
from statistics import fmean, median
from typing import Any

from ds_toolkit.bench.split import PARTS, shares
from ds_toolkit.bench.suite import Cell, Suite, as_record
from ds_toolkit.distributed.spawn import Outcome

FORMAT_VERSION = 1
Results = dict[str, Any]
Figures = dict[str, Any]

# Relative: of any step's loss, and of the first gradient's norm. The norm shows a wrong scale, which Adam hides from
# the loss; later norms drift apart by rounding alone.
_TOLERANCES = {"fp32": (1e-4, 1e-3), "bf16": (2e-2, 5e-2), "fp16": (2e-2, 5e-2)}
_COUNTED = ("padding_share", "micro_batches_per_step", "sent_bytes_per_step", "collectives_per_step", "losses")


def summarise(
    suite: Suite,
    workloads: dict[str, Any],
    machine: dict[str, Any],
    versions: dict[str, str],
    repeats: dict[Cell, list[Outcome]],
    batches: dict[Cell, dict[str, Any] | None],
) -> Results:
    cells = []
    for name, workload in workloads.items():
        own = {cell: outcomes for cell, outcomes in repeats.items() if cell.workload == name}
        runs = {cell: [each["value"] for each in all_] for cell, all_ in own.items() if all_[-1]["status"] == "ok"}
        # The single device comes first. Where it does not fit, another cell has to stand in for the losses.
        reference = next(iter(runs), None)
        single = runs.get(Cell(name, "single", 1))
        alone = median(run["step_seconds"] for run in single) if single else None
        rate = fmean(device["matmul_flops"][workload["precision"]] for device in machine["devices"])
        for cell, outcomes in own.items():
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
                figures |= _speed(runs[cell], cell.devices, alone, workload["flops_per_step"] / rate)
                figures |= _costs(runs[cell])
                figures |= _agreement(runs[cell], runs[reference][0], workload["precision"])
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


def _speed(runs: list[Figures], devices: int, seconds_alone: float | None, ideal_seconds: float) -> Figures:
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
        "speedup": seconds_alone and seconds_alone / seconds,
        "scaling_efficiency": seconds_alone and seconds_alone / seconds / devices,
        "mfu": ideal_seconds * (1 - runs[0].get("shared_token_share", 0)) / seconds / devices,
        "gpu_utilisation": median(utilisations) if utilisations else None,
        "time_shares": {part: fmean(split[part] for split in splits) for part in PARTS},
        "eval_seconds": {
            beams: median(run["eval_seconds"][beams] for run in runs) for beams in runs[0]["eval_seconds"]
        },
    }


def _costs(runs: list[Figures]) -> Figures:
    by_rank = zip(*(run["ranks"] for run in runs), strict=True)
    ranks = [{key: round(median(each[key] for each in rank)) for key in rank[0]} for rank in by_rank]
    fullest = max(ranks, key=lambda rank: rank["peak_bytes"])
    return {key: runs[0][key] for key in _COUNTED} | {
        **{key: fullest[key] for key in ("peak_bytes", "parameter_bytes", "optimizer_bytes", "host_bytes")},
        "process_peak_bytes": max(rank["process_peak_bytes"] for rank in ranks),
        "ranks": ranks,
    }


def _agreement(runs: list[Figures], reference: Figures, precision: str) -> Figures:
    def gap(found: float | None, expected: float | None) -> float:
        # fp16's loss scaler leaves no norm for a step that it skips.
        return abs(found - expected) / abs(expected) if found is not None and expected else 0.0

    loss = max(gap(*pair) for run in runs for pair in zip(run["losses"], reference["losses"], strict=True))
    norm = max(gap(run["first_grad_norm"], reference["first_grad_norm"]) for run in runs)
    loss_tolerance, norm_tolerance = _TOLERANCES[precision]
    agrees = loss <= loss_tolerance and norm <= norm_tolerance
    return {"loss_agrees": agrees, "loss_difference": loss, "grad_norm_difference": norm}


def label(cell: Figures) -> str:
    return f"{cell['strategy']} x{cell['devices']}"


def recommend(cells: list[Figures]) -> str:
    """Recommend one of a workload's cells, in one line. A cell that trains another model is never recommended."""
    sound = [cell for cell in cells if cell["status"] == "ok" and cell["loss_agrees"]]
    if not sound:
        return "No cell ran. Try LoRA, activation checkpointing or a smaller per-device batch."
    best, *others = sorted(sound, key=lambda cell: -cell["tokens_per_second"])
    line = f"Use {label(best)}"
    if best["strategy"] == "single":
        line += ": nothing else is faster" if others else ""
    elif best["speedup"]:
        line += f": {best['speedup']:.2f}x one device"
    slowest_of_best = min(best["tokens_per_second_by_repeat"])
    if close := [cell for cell in others if max(cell["tokens_per_second_by_repeat"]) >= slowest_of_best]:
        line += f" (within the spread: {', '.join(map(label, close))})"
    leanest = min(sound, key=lambda cell: cell["peak_bytes"])
    if leanest["peak_bytes"] < 0.9 * best["peak_bytes"]:
        memory, speed = (leanest[key] / best[key] for key in ("peak_bytes", "tokens_per_second"))
        line += f"; if memory is short, {label(leanest)} needs {memory:.0%} of its memory at {speed:.0%} of its speed"
    return line + "."
