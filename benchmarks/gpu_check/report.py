"""The parts' results as one Markdown page."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpu_check.parts import SECONDS, read_part
from gpu_check.shapes import SHAPES

from ds_toolkit.utils import words


def report(folder: Path) -> str:
    parts = {name: read_part(folder, name) for name in SECONDS}
    lines = ["# GPU check\n"]
    if any(part.get("is_rehearsal") for part in parts.values()):
        lines.append("This is a rehearsal on the CPU with a tiny model. Its figures say nothing of a GPU.\n")
    for name, part in parts.items():
        if not part:
            continue
        lines.append(f"## {name} ({part['seconds']:.0f} s{', unfinished' * (not part['is_finished'])})\n")
        if name == "tests":
            lines.append(", ".join(f"{n} {verdict}" for verdict, n in Counter(part.get("tests", {}).values()).items()))
        else:
            lines += _plans(part, parts) if name == "plan" else _speeds(part) if "arms" in part else []
        lines += ["", *(f"- Failed: {fault}" for fault in part["faults"]), *[""] * bool(part["faults"])]
    return "\n".join(lines)


def _measured(part: dict[str, Any], tool: str) -> dict[str, dict[str, Any]]:
    return {arm: each["value"] for arm, each in part.get("arms", {}).items() if f"/{tool}/" in arm and "value" in each}


def _size(byte_count: int | None) -> str:
    return words.size(byte_count) if byte_count else ""


def _speeds(part: dict[str, Any]) -> Iterator[str]:
    versions = ", ".join(map(" ".join, part["versions"].items()))
    yield f"{part['hardware']['device_name']}; {versions}. MFU is of {words.rate(part['peak_flops'])}.\n"
    yield "| Arm | Real tokens/s | MFU | Peak of tensors | Peak of the process | Mean loss | Warm-up |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    for arm, outcome in part["arms"].items():
        if not (value := outcome.get("value")):
            yield f"| {arm} | {outcome['status']} | | | | | |"
            continue
        speed, peaks = value["tokens_per_second"], (value["tensor_peak_bytes"], value["peak_bytes"])
        cells = [
            arm,
            f"{speed:,.0f}",
            f"{speed * part['flops_per_token'] / part['peak_flops']:.1%}",
            *map(_size, peaks),
        ]
        yield f"| {' | '.join(cells)} | {value['timed_loss']:.4f} | {value['warm_up_seconds']:.0f} s |"
    ours, trl = (
        max(_measured(part, tool).values(), key=lambda value: value["tokens_per_second"], default=None)
        for tool in ("toolkit", "trl")
    )
    if ours and trl:
        speed, memory = (ours[key] / trl[key] for key in ("tokens_per_second", "peak_bytes"))
        yield f"\nOur best arm has {speed:.2f}x the speed of TRL's best, in {memory:.2f}x its process's memory."
    if value := part.get("profile", {}).get("value"):
        yield f"\nThe share of its time that {part['profile']['arm']} spends in each kernel:\n"
        yield from ("| Kernel | Share |", "|---|--:|")
        yield from (f"| `{name.replace('|', '/')}` | {share:.1%} |" for name, share in value["kernels"].items())


def _plans(part: dict[str, Any], parts: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "| Arm | Predicted peak | Measured | Error | Predicted tokens/s | Measured |"
    yield "|---|--:|--:|--:|--:|--:|"
    plans = {arm: plan for outcome in part.get("plans", {}).values() for arm, plan in outcome.get("value", {}).items()}
    measured = {arm: value for name in SHAPES for arm, value in _measured(parts[f"speed-{name}"], "toolkit").items()}
    for arm, plan in plans.items():
        peak, speed = plan["peak_bytes"], f"{plan['tokens_per_second']:,.0f}"
        if value := measured.get(arm):
            found = value["tensor_peak_bytes"]
            cells = [arm, _size(peak), _size(found), f"{peak / found - 1:+.1%}", speed]
            yield f"| {' | '.join(cells)} | {value['tokens_per_second']:,.0f} |"
        else:
            yield f"| {arm} | {_size(peak)} | | | {speed} | |"
    yield ""
    yield from dict.fromkeys(f"Assumed: {clause}." for plan in plans.values() for clause in plan["assumptions"])
