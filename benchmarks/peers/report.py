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
        "| Workload | Strategy | Tool | Micro-batch | Options | Real tokens/s | Each run | Peak GiB | Loss |",
        "|---|---|---|--:|---|--:|---|--:|--:|",
    ]
    speeds, peaks, profiles = {}, {}, []
    for name, outcomes in runs.items():
        arm, values = Arm.named(name), [outcome.get("value") for outcome in outcomes]
        cells = [arm.workload, arm.strategy, arm.tool, str(arm.micro_batch), ", ".join(arm.options)]
        if all(values):
            each = [value["tokens_per_second"] for value in values]
            speeds[arm], peaks[arm] = median(each), median(value["peak_bytes"] for value in values)
            cells += [f"{speeds[arm]:.0f}", ", ".join(f"{speed:.0f}" for speed in each), f"{peaks[arm] / 2**30:.2f}"]
            cells.append("" if (loss := values[0].get("timed_loss")) is None else f"{loss:.3f}")
            if shares := values[0].get("shares"):
                profiles.append(f"| {name} | {' | '.join(f'{share:.0%}' for share in shares.values())} |")
        else:
            cells += ["", ", ".join(outcome["status"] for outcome in outcomes), "", ""]
        lines.append(f"| {' | '.join(cells)} |")
    if ratios := list(_ratios(speeds, peaks)):
        lines += [
            "\nThe toolkit's medians over those of arms with the same workload and strategy:\n",
            "| Arm | Speed, to stock | to the best peer | to its single rank | Memory, to stock | to that peer |",
            "|---|--:|--:|--:|--:|--:|",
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


def _ratios(speeds: dict[Arm, float], peaks: dict[Arm, float]) -> Iterator[str]:
    for arm in (arm for arm in speeds if arm.tool == "toolkit" and arm.ranks > 1):
        alike = [other for other in speeds if other.workload == arm.workload]
        stock = Arm(arm.workload, arm.strategy, "trainer")
        peers = [other for other in alike if other.strategy == arm.strategy and other.tool != "toolkit"]
        best = max(peers, key=speeds.get, default=None)
        single = next((other for other in alike if other.ranks == 1), None)
        pairs = ((speeds, stock), (speeds, best), (speeds, single), (peaks, stock), (peaks, best))
        cells = [f"{figures[arm] / figures[other]:.2f}x" if other in figures else "" for figures, other in pairs]
        title = ", ".join((arm.workload, arm.strategy, f"micro-batch {arm.micro_batch}", *arm.options))
        if any(cells):
            yield f"| {title} | {' | '.join(cells)} |"
