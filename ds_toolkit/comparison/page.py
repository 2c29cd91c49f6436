"""Write a comparison as one self-contained HTML page."""

import base64
import io
import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ds_toolkit.checkpoints.output_folder import METRICS
from ds_toolkit.comparison import report
from ds_toolkit.data.examples import question_of
from ds_toolkit.errors import shortened
from ds_toolkit.setup.earlier_run import EarlierRun
from ds_toolkit.train.job import Job
from ds_toolkit.utils import words
from ds_toolkit.utils.files import write_atomically

# A longer text loses its middle, so that a page of long documents stays small enough for a browser.
_LONGEST_TEXT = 2000
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")


def write_page(
    path: Path, results: dict[str, Any], runs: dict[str, EarlierRun], job: Job, answers: list[list[Any]]
) -> None:
    """Write the page. `answers` has each model's predictions for the validation rows of `job`."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    text = template.render(
        results=results,
        scores=report.score_table(results),
        differences=report.differences(results),
        settings=report.settings_table(results),
        confusions=words.confusions,
        curves=dict(_curves(runs)),
        rows=[*_disagreements(job, answers)] if len(answers) > 1 and all(answers) else None,
        nonce=secrets.token_hex(16),
    )
    # A lone surrogate, such as half of an emoji, has no encoding in UTF-8.
    write_atomically(path, text.encode(errors="backslashreplace").decode())


def _as_text(value: Any) -> str:
    return shortened(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str), _LONGEST_TEXT
    )


def _disagreements(job: Job, answers: list[list[Any]]) -> Iterator[dict[str, Any]]:
    """Yield the rows on which at least two models give different answers."""
    rows = job.validation
    assert rows is not None
    for index, ((fields, example), *given) in enumerate(zip(rows.raw_examples(), *answers, strict=True)):
        if any(answer != given[0] for answer in given):
            (row,) = rows.take([index])
            target = job.task.encoder.target_of(row)
            yield {
                "place": rows.place_of(index) if rows.parts else row["place"],
                "question": _as_text(question_of(example) or fields),
                "reference": None if target is None else _as_text(target),
                "answers": [*map(_as_text, given)],
            }


def _curves(runs: dict[str, EarlierRun]) -> Iterator[tuple[str, str]]:
    """Yield the title and the base64 SVG of each chart that some run has points for."""
    training = {label: _logged_steps(Path(run.name)) for label, run in runs.items()}
    validation = {label: run.record.get("evaluations", []) for label, run in runs.items()}
    for title, key, logs in (("Training loss", "loss", training), ("Validation loss", "eval_loss", validation)):
        figure = Figure(figsize=(6, 3.2), layout="constrained")
        axes = figure.subplots()
        for number, (label, entries) in enumerate(logs.items()):
            if points := [(entry["step"], entry[key]) for entry in entries if entry.get(key) is not None]:
                style: dict[str, Any] = {
                    "color": _COLOURS[number % len(_COLOURS)],
                    "marker": "o" if len(points) < 30 else "",
                }
                axes.plot(*zip(*points, strict=True), markersize=4, label=" " + label.replace("$", r"\$"), **style)
        if axes.lines:
            axes.legend(frameon=False)
            axes.set(xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
            yield title, base64.b64encode(picture.getvalue()).decode()


def _logged_steps(folder: Path) -> list[dict[str, Any]]:
    path = folder / METRICS
    # The last line of a running or killed run may be unfinished.
    return [*map(json.loads, path.read_bytes().split(b"\n")[:-1])] if path.is_file() else []
