"""Draw the charts of one workload (a benchmarked model with its data) as self-contained SVG images."""

import base64
import io
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ds_toolkit.bench.results import Figures, label
from ds_toolkit.bench.split import PARTS
from ds_toolkit.utils.text import printable

# The Okabe-Ito palette, whose colours colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#666666", "#F0E442", "#000000")
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "svg.hashsalt": "", "legend.frameon": False}


def draw(cells: list[Figures]) -> dict[str, str]:
    """Draw the charts for the results of one benchmarked model, and return a dict from chart title to data URL."""
    cells = [cell for cell in cells if cell["status"] == "ok"]
    if not cells:
        return {}
    painters = {"Throughput": _throughput, "Highest peak memory of any rank": _memory}
    if any(cell["speedup"] and cell["devices"] > 1 for cell in cells):
        painters["Scaling"] = _scaling
    painters["Where a step's time goes"] = _time
    images = {}
    for title, paint in painters.items():
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore", category=UserWarning):
            figure = Figure(figsize=(5.6, max(2.6, 1.2 + 0.25 * len(cells))), layout="constrained")
            axes = figure.subplots()
            axes.spines[["top", "right"]].set_visible(False)
            paint(axes, cells)
            image = io.BytesIO()
            figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
        images[title] = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    return images


def _bars(axes: Any, cells: list[Figures], parts: dict[str, list[float]]) -> None:
    left = np.zeros(len(cells))
    for (name, widths), colour in zip(parts.items(), _COLOURS, strict=False):
        axes.barh(range(len(cells)), widths, left=left, color=colour, label=name, height=0.7)
        left += widths
    axes.set_yticks(range(len(cells)), [printable(label(cell)) for cell in cells])
    axes.invert_yaxis()
    if len(parts) > 1:
        axes.figure.legend(loc="outside upper center", ncols=len(parts), columnspacing=1, handlelength=1)


def _throughput(axes: Any, cells: list[Figures]) -> None:
    _bars(axes, cells, {"median": [cell["tokens_per_second"] for cell in cells]})
    for index, cell in enumerate(cells):
        rates = cell["tokens_per_second_by_repeat"]
        axes.plot([min(rates), max(rates)], [index, index], color="black", marker="|", linewidth=1)
        axes.annotate(
            f"{cell['tokens_per_second']:,.0f}", (max(rates), index), (5, 0), textcoords="offset points", va="center"
        )
    axes.margins(x=0.14)
    axes.set_xlabel("real tokens/s: median, and slowest to fastest repeat")


def _memory(axes: Any, cells: list[Figures]) -> None:
    unit, name = (2**30, "GiB") if max(cell["peak_bytes"] for cell in cells) >= 2**31 else (2**20, "MiB")
    # Under `mp`, a process reports parameters and optimizer state summed over its GPUs, but the peak of one GPU.
    gpus_per_rank = [cell["devices"] // len(cell["ranks"]) if cell["strategy"] == "mp" else 1 for cell in cells]
    peak, parameters, optimizer, host = (
        np.array([cell[f"{key}_bytes"] for cell in cells]) / unit for key in ("peak", "parameter", "optimizer", "host")
    )
    parameters, optimizer = parameters / gpus_per_rank, optimizer / gpus_per_rank
    rest = np.maximum(0, peak - parameters - optimizer)
    parts = {"parameters": parameters, "optimizer": optimizer, "gradients, activations": rest, "on the host": host}
    _bars(axes, cells, {part: sizes.tolist() for part, sizes in parts.items() if sizes.any()})
    axes.set_xlabel(f"{name} of tensors")


def _scaling(axes: Any, cells: list[Figures]) -> None:
    counts = sorted({cell["devices"] for cell in cells})
    axes.plot(counts, counts, color="#999999", linestyle=":", label="ideal")
    strategies = dict.fromkeys(cell["strategy"] for cell in cells if cell["strategy"] != "single")
    for index, strategy in enumerate(strategies):
        points = {1: 1.0} | {cell["devices"]: cell["speedup"] for cell in cells if cell["strategy"] == strategy}
        axes.plot(*zip(*points.items(), strict=True), marker="o", color=_COLOURS[index % len(_COLOURS)])
    # Pass the labels explicitly, since matplotlib omits a line's label that starts with an underscore.
    axes.figure.legend(axes.lines, ["ideal", *map(printable, strategies)], loc="outside right upper")
    axes.set(xlabel="devices", ylabel="speed-up over one device", xticks=counts, ylim=0)


def _time(axes: Any, cells: list[Figures]) -> None:
    _bars(axes, cells, {part: [cell["time_shares"][part] for cell in cells] for part in PARTS})
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.set(xlabel="share of all ranks' time", xlim=(0, 1))
