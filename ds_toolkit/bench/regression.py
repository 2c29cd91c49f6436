"""Find regressions by comparing a benchmark's results with the results of an earlier run, called the baseline.

The comparison uses figures that are stable on a noisy machine, such as bytes of memory and ratios of speeds.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ds_toolkit.bench.results import FORMAT_VERSION, Figures, Results
from ds_toolkit.bench.suite import Suite, as_record
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import open_text, require_file

# The fraction by which each cost may grow. Peak memory gets more, because the moment at which a buffer is freed depends
# on other threads.
_EXACT_COSTS = ("parameter_bytes", "optimizer_bytes", "host_bytes", "sent_bytes_per_step", "collectives_per_step")
_COST_MARGINS = {"peak_bytes": 0.05} | dict.fromkeys(_EXACT_COSTS, 0.01)
_PADDING_MARGIN = 0.005
_BATCH_MARGIN = 0.1
_MIN_SPEED_MARGIN = 0.1


@dataclass
class Comparison:
    """The outcome of comparing benchmark results with a baseline: the regressions, and what could not be compared."""

    regressions: list[str] = field(default_factory=list)
    # What could not be compared, and why.
    notes: list[str] = field(default_factory=list)


def read_baseline(path: str, suite: Suite) -> Results:
    """Read the earlier results.json that --baseline names, and refuse it if it measured different workloads.

    This is called before the benchmark starts, so that a wrong file fails early.
    """
    require_file(path, "--baseline")
    try:
        with open_text(path) as file:
            baseline: Results = json.load(file)
        if baseline["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer ds_toolkit. Upgrade to read it.")
        names = {cell["name"] for cell in baseline["cells"]}
        changes = list(_changes(baseline["suite"], as_record(suite)))
        # Compare the baseline with itself, because that raises now if the baseline lacks a figure.
        compare(baseline, baseline, gates_timing=True)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is not a benchmark's results. Name the results.json of an earlier run.") from None
    if changes:
        raise UserError(f"{path} measured other work: {'; '.join(changes)}. Restore that, or make a new baseline.")
    if not names & {cell.name for cell in suite.cells()}:
        raise UserError(f"{path} has none of this suite's cells. Run the suite that made it, or make a new baseline.")
    return baseline


def _changes(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    if before["steps"] != now["steps"]:
        yield f"steps was {before['steps']}, and is {now['steps']}"
    for name in before["workloads"].keys() & now["workloads"].keys():
        old, new = before["workloads"][name], now["workloads"][name]
        for flag in sorted((old.keys() | new.keys()) - {"use_cpu"}):
            if old.get(flag) != new.get(flag):
                yield f"{flag} of {name} was {old.get(flag, 'not set')}, and is {new.get(flag, 'not set')}"


def _machine(results: Results) -> str:
    hardware = results["hardware"]
    names = ", ".join(sorted({device["name"] for device in hardware["devices"]}))
    if hardware["device_type"] != "cpu":
        return names
    return f"{names} ({hardware['device_model']}, {hardware['threads_per_rank']} of {hardware['cores']} cores a device)"


def compare(results: Results, baseline: Results, gates_timing: bool) -> Comparison:
    """Find the benchmark entries (one workload, strategy and device count each) that are worse than in the baseline.

    Speed is compared only if `gates_timing` is set.
    """
    comparison = Comparison()
    is_same_machine = _machine(results) == _machine(baseline)
    # On GPUs, memory and traffic depend on the card, which decides the bucket sizes, precision and kernels.
    has_same_costs = is_same_machine or all(run["hardware"]["device_type"] == "cpu" for run in (results, baseline))
    if not is_same_machine:
        skipped = "Speed is" if has_same_costs else "Speed, memory and traffic are"
        comparison.notes.append(
            f"The baseline is from other hardware, {_machine(baseline)}, and this is {_machine(results)}. "
            f"{skipped} not compared."
        )
    elif gates_timing and min(run["suite"]["repeats"] for run in (results, baseline)) < 2:
        comparison.notes.append("Speed is not compared: a spread takes two repeats or more, in both runs.")
        gates_timing = False

    now, before = ({cell["name"]: cell for cell in run["cells"]} for run in (results, baseline))
    if unmatched := sorted(now.keys() ^ before.keys()):
        comparison.notes.append(f"In only one of the two runs: {', '.join(unmatched)}.")
    for name, cell in now.items():
        old = before.get(name, {"status": None})
        found = []
        if cell["status"] == "ok" and cell["loss_agrees"] is False:
            found.append(f"its loss or gradient differs from that of {cell['loss_reference']}")
        if old["status"] == "ok" and cell["status"] != "ok":
            found.append(f"it ran in the baseline, and its status is now: {cell['status']}")
        elif old["status"] == "ok":
            if has_same_costs:
                found += _grown_costs(cell, old)
            if gates_timing and is_same_machine:
                found += _lost_speed(name, now, before)
        comparison.regressions += [f"{name}: {regression}" for regression in found]
    return comparison


def _grown_costs(cell: Figures, old: Figures) -> Iterator[str]:
    for key, margin in _COST_MARGINS.items():
        if cell[key] > old[key] * (1 + margin):
            yield f"{key} rose from {old[key]:,.0f} to {cell[key]:,.0f}"
    if cell["padding_share"] > old["padding_share"] + _PADDING_MARGIN:
        yield f"padding_share rose from {old['padding_share']:.1%} to {cell['padding_share']:.1%}"
    batch, old_batch = cell["largest_batch"], old["largest_batch"]
    if batch and old_batch and batch["is_limit"] and batch["rows"] < old_batch["rows"] * (1 - _BATCH_MARGIN):
        yield f"the largest batch fell from {old_batch['rows']} to {batch['rows']}"


def _lost_speed(name: str, now: dict[str, Figures], before: dict[str, Figures]) -> Iterator[str]:
    """Yield a message if one benchmark result, such as "gpt2: zero2 x4", is slower than in the baseline run.

    Absolute speeds are not compared, because the machine's speed varies between runs. Normally the speed-up over one
    device is compared. A result that has no speed-up, such as the single device's own, is compared by its MFU instead.
    The MFU is relative to the matmul speed that was measured in the same run.
    """
    cell, old = now[name], before[name]
    key, operands = "mfu", [cell, old]
    if cell["strategy"] != "single" and cell["speedup"] and old["speedup"]:
        key, operands = "speedup", [*operands, now[cell["loss_reference"]], before[old["loss_reference"]]]
    # Each median may be off by half its spread, and the errors of a ratio's operands add up.
    margin = max(_MIN_SPEED_MARGIN, sum(operand["spread"] for operand in operands) / 2)
    if cell[key] < old[key] * (1 - margin):
        yield f"{key} fell from {old[key]:.3g} to {cell[key]:.3g}, more than the {margin:.0%} that noise explains"
