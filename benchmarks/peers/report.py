"""The arms' figures, and the toolkit's ratios to its peers, as Markdown."""

from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain
from statistics import median

import torch
from peers import operators
from peers.arms import Arm

from ds_toolkit.distributed.spawn import Outcome
from ds_toolkit.utils import hardware


def report(runs: dict[str, list[Outcome]], device: torch.device) -> str:
    machine = hardware.describe(device)
    versions = hardware.versions()
    if any(Arm.named(name).tool == "trl" for name in runs):
        versions["trl"] = version("trl")
    own = {_listed(each["value"]["versions"]) for each in chain(*runs.values()) if "versions" in each.get("value", {})}
    lines = [
        "# Beside the peers\n",
        f"{machine['device_name']} ({machine['device_model']}); {_listed(versions)}.",
        *(f"In an environment of its own: {each}." for each in sorted(own)),
        "[Results](../../docs/results.md#beside-the-peers) gives the method.\n",
        "| Workload | Strategy | Tool | Micro-batch | Options | Real tokens/s | Each run | Process GiB "
        "| Tensors GiB | Loss |",
        "|---|---|---|--:|---|--:|---|--:|--:|--:|",
    ]
    speeds, peaks, tensors, profiles = {}, {}, {}, []
    for name, outcomes in runs.items():
        arm, values = Arm.named(name), [outcome.get("value") for outcome in outcomes]
        cells = [arm.workload, arm.strategy, arm.tool, str(arm.micro_batch or "auto"), ", ".join(arm.options)]
        if all(values):
            each = [value["tokens_per_second"] for value in values]
            speeds[arm], peaks[arm] = median(each), median(value["peak_bytes"] for value in values)
            cells += [f"{speeds[arm]:.0f}", ", ".join(f"{speed:.0f}" for speed in each), f"{peaks[arm] / 2**30:.2f}"]
            if plan := values[0].get("plan"):
                cells[3] = f"auto: {plan['micro_batch_tokens']:,} tokens" + (", coalesced" if plan["coalesces"] else "")
            if counted := values[0].get("tensor_peak_bytes"):
                tensors[arm] = counted
            cells.append(f"{counted / 2**30:.2f}" if counted else "")
            cells.append("" if (loss := values[0].get("timed_loss")) is None else f"{loss:.3f}")
            if shares := values[0].get("shares"):
                profiles.append(f"| {name} | {' | '.join(f'{share:.0%}' for share in shares.values())} |")
        else:
            cells += ["", ", ".join(outcome["status"] for outcome in outcomes), "", "", ""]
        lines.append(f"| {' | '.join(cells)} |")
    if ratios := list(_ratios(speeds, peaks, tensors)):
        lines += [
            "\nThe toolkit's medians over those of arms with the same workload and strategy:\n",
            "| Arm | Fastest peer | Speed, to that peer | Process memory | Tensors | Speed, to the earlier version |",
            "|---|---|--:|--:|--:|--:|",
            *ratios,
        ]
    if profiles:
        kinds = [*operators.KINDS, operators.REST]
        lines += [
            "\nThe first rank's time:\n",
            f"| Arm | {' | '.join(kinds)} |",
            "|---|" + "--:|" * len(kinds),
            *profiles,
        ]
    return "\n".join(lines)


def _listed(versions: dict[str, str]) -> str:
    return ", ".join(map(" ".join, versions.items()))


def _ratios(speeds: dict[Arm, float], peaks: dict[Arm, float], tensors: dict[Arm, float]) -> Iterator[str]:
    for arm in (arm for arm in speeds if arm.tool == "toolkit"):
        alike = [other for other in speeds if (other.workload, other.strategy) == (arm.workload, arm.strategy)]
        best = max((other for other in alike if other.tool not in ("toolkit", "earlier")), key=speeds.get, default=None)
        earlier = next((other for other in alike if other.tool == "earlier"), None)
        pairs = ((speeds, best), (peaks, best), (tensors, best), (speeds, earlier))
        cells = [
            f"{figures[arm] / figures[other]:.2f}x" if {arm, other} <= figures.keys() else ""
            for figures, other in pairs
        ]
        size = [f"micro-batch {arm.micro_batch}"] if arm.micro_batch else []
        title = ", ".join((arm.workload, arm.strategy, *size, *arm.options))
        if any(cells):
            yield f"| {title} | {f'{best.tool}, {best.micro_batch}' if best else ''} | {' | '.join(cells)} |"
