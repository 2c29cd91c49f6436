"""Format a benchmark's results as reports: for a terminal, as Markdown, and as one HTML page.

All three reports show the same text and tables. Each escapes the names that the user chose, such as a workload's name.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from ds_toolkit.bench import charts
from ds_toolkit.bench.results import Figures, Results, label
from ds_toolkit.config.settings import listed
from ds_toolkit.utils import words
from ds_toolkit.utils.text import aligned, one_line

# Rows of text, of which the first is the header.
Table = list[list[str]]


@dataclass(frozen=True)
class Section:
    """The part of a benchmark report that covers one workload (a model with its data and training flags)."""

    title: str
    description: str
    tables: list[Table]
    failures: list[str]
    recommendation: str
    cells: list[Figures]


def _column(key: str, show: Callable[[Any], str]) -> Callable[[Figures], str | None]:
    """Return a function that takes one benchmark result, and formats its value for `key` by calling `show`.

    The returned function gives None if the result has no value for `key`.
    """
    return lambda cell: None if cell.get(key) is None else show(cell[key])


def _loss(cell: Figures) -> str:
    if cell["status"] != "ok":
        return str(cell["status"])
    if cell["loss_agrees"] is None:
        return "not compared"
    if cell["loss_reference"] == cell["name"] and cell["loss_agrees"]:
        return "reference"
    if cell["loss_agrees"]:
        return f"agrees ({cell['loss_difference']:.0e})" if cell["loss_difference"] else "identical"
    return f"DIFFERS ({max(cell['loss_difference'], cell['grad_norm_difference']):.0e})"


def _beams(count: str) -> Callable[[Figures], str | None]:
    return lambda cell: words.short_time(cell["eval_seconds"][count]) if cell.get("eval_seconds") else None


_PERCENT = "{:.0%}".format
_SPEED = {
    "tokens/s": _column("tokens_per_second", "{:,.0f}".format),
    "spread": _column("spread", _PERCENT),
    "samples/s": _column("samples_per_second", "{:,.1f}".format),
    "step": _column("step_seconds", words.short_time),
    "speed-up": _column("speedup", "{:.2f}x".format),
    "efficiency": _column("scaling_efficiency", _PERCENT),
    "MFU": _column("mfu", _PERCENT),
    "GPU busy": _column("gpu_utilisation", _PERCENT),
    "loss": _loss,
}
_COSTS = {
    "tensors": _column("peak_bytes", words.size),
    "predicted": _column("predicted_peak_bytes", words.size),
    "process": _column("process_peak_bytes", words.size),
    "offloaded": lambda cell: words.size(cell["host_bytes"]) if cell.get("host_bytes") else None,
    "max batch": _column("largest_batch", lambda batch: f"{batch['rows']}{'' if batch['is_limit'] else '+'}"),
    "sent/step": lambda cell: words.size(cell["sent_bytes_per_step"]) if cell.get("sent_bytes_per_step") else None,
    "collectives": lambda cell: f"{cell['collectives_per_step']:,.0f}" if cell.get("collectives_per_step") else None,
    "1 beam": _beams("1"),
    "4 beams": _beams("4"),
}


def _table(cells: list[Figures], columns: dict[str, Callable[[Figures], str | None]]) -> Table:
    """Build a table with one row for each benchmark result, leaving out the columns that would be empty."""
    filled = {title: [show(cell) for cell in cells] for title, show in columns.items()}
    filled = {title: texts for title, texts in filled.items() if any(texts)}
    rows = [[label(cell), *(texts[index] or "-" for texts in filled.values())] for index, cell in enumerate(cells)]
    return [["strategy", *filled], *rows]


def sections(results: Results) -> Iterator[Section]:
    for name, workload in results["workloads"].items():
        flags = results["suite"]["workloads"][name]
        cells = [cell for cell in results["cells"] if cell["workload"] == name]
        model = flags.get("model_name_or_path") or f"{workload['architecture']} with random weights"
        data = ", ".join(listed(flags.get("train_file"))) or flags.get("dataset_name") or flags.get("data_dir")
        description = (
            f"{model}, {words.amount(workload['parameters'])} parameters, {workload['precision']}, on "
            f"{data or 'made-up rows'}: "
            f"{workload['global_batch_size']} rows and {workload['tokens_per_step']:,.0f} tokens a step"
            + (f", {flags['memory_limit']} a device." if "memory_limit" in flags else ".")
        )
        failures = [f"{label(cell)}: {cell['status']}. {cell['reason']}" for cell in cells if cell["status"] != "ok"]
        tables = [table for columns in (_SPEED, _COSTS) if len((table := _table(cells, columns))[0]) > 1]
        advice = results["recommendations"][name] + _auto_remark(workload.get("auto"), cells)
        yield Section(name, description, tables, failures, advice, cells)


def _auto_remark(choice: str | None, cells: list[Figures]) -> str:
    """Return a sentence that names the choice of `--strategy auto`, with its speed relative to the fastest strategy."""
    if choice is None:
        return ""
    rates = {cell["name"]: cell["tokens_per_second"] for cell in cells if cell["status"] == "ok"}
    share = f", at {rates[choice] / max(rates.values()):.0%} of the fastest" if choice in rates else ""
    return f" --strategy auto takes {choice.rpartition(': ')[2]}{share}."


def preamble(results: Results) -> list[str]:
    """Return the lines that open a report: the machine, the method and the library versions."""
    hardware, suite = results["hardware"], results["suite"]
    devices = hardware["devices"]
    names = ", ".join(dict.fromkeys(device["name"] for device in devices))
    if hardware["device_type"] == "cpu":
        machine = (
            f"{names} ({hardware['device_model']}), no GPU. A device is a CPU rank on "
            f"{words.counted(hardware['threads_per_rank'], 'core')} of {hardware['cores']}, the same in every cell"
            + (", and devices share cores, so speed-ups mean little" if len(devices) > hardware["cores"] else "")
            + "; mp runs its stages as ranks, one micro-batch at a time."
        )
    else:
        machine = f"{len(devices)} x {names}, {words.size(devices[0]['memory_bytes'])}, driver {hardware['driver']}."
    rates = ", ".join(
        f"{words.rate(fmean(device['matmul_flops'][precision] for device in devices))} in {precision}"
        for precision in devices[0]["matmul_flops"]
    )
    link = hardware["interconnect"]
    return [
        machine,
        f"Matrix products: {rates} a device." + (f" All-reduce: {words.link(link)}." if link else ""),
        f"Medians of {words.counted(suite['repeats'], 'fresh run')} of {words.counted(suite['steps'], 'timed step')}, "
        "with dropout off. Memory is the highest peak of any rank.",
        ", ".join(f"{name} {version}" for name, version in results["versions"].items()) + f"; {results['date']}.",
    ]


def terminal(results: Results) -> str:
    lines = preamble(results)
    for section in sections(results):
        lines += ["", one_line(f"{section.title}: {section.description}")]
        for table in section.tables:
            lines += ["", *aligned(table)]
        lines += ["", *map(one_line, (*section.failures, section.recommendation))]
    return "\n".join(lines)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", one_line(text))


def markdown(results: Results) -> str:
    lines = ["# Benchmark", "", *(f"- {_escaped(line)}" for line in preamble(results))]
    for section in sections(results):
        lines += ["", f"## {_escaped(section.title)}", "", _escaped(section.description)]
        for table in section.tables:
            header, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in table)
            lines += ["", header, "|---|" + "--:|" * (len(table[0]) - 1), *rows]
        if section.failures:
            lines += ["", *(f"- {_escaped(failure)}" for failure in section.failures)]
        lines += ["", _escaped(section.recommendation)]
    return "\n".join(lines) + "\n"


def page(results: Results) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(
        preamble=preamble(results), sections=[(section, charts.draw(section.cells)) for section in sections(results)]
    )
