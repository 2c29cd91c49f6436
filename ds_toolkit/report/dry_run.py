"""Implement `--dry_run`: show a few rows as the model will see them, and statistics of all rows."""

from typing import Any

import numpy as np

from ds_toolkit.data.rows import Rows
from ds_toolkit.report import overview
from ds_toolkit.report.records import data_record
from ds_toolkit.report.screen import Screen
from ds_toolkit.tasks.task import Task
from ds_toolkit.tokenize.encoder import LEARNT, NO_LIMIT
from ds_toolkit.tokenize.pairs import OTHER_SIDE
from ds_toolkit.train.job import Job
from ds_toolkit.utils import words

_SHOWN_ROWS, _SHOWN_CHARACTERS = 3, 1200


def dry_run(job: Job, screen: Screen) -> dict[str, Any]:
    task, result = job.task, {}
    screen.facts({"task": f"{task.name}; what is learnt stands in {LEARNT.format('these brackets')}"} | task.facts())
    for split, rows in job.splits.items():
        figures = _figures(rows)
        result[split] = figures | {"examples": _examples(rows, task)}
        lengths = ", ".join(f"{name} {count:,}" for name, count in figures["tokens_per_row"].items())
        facts = {split: overview.describe_rows(rows, task.generates and bool(rows.parts)), "tokens": f"{lengths} a row"}
        if task.generates and figures["learnt_tokens"]:
            facts["tokens"] += f"; {figures['learnt_tokens']:,} are learnt"
        limits = [
            task.encoder.max_length,
            *([task.encoder.max_target_length] if job.source.head.has_target_stack else []),
        ]
        limit = " + ".join(str(length) if length < NO_LIMIT else "any number of" for length in limits)
        facts["cut"] = (
            f"{words.counted(figures['rows_cut'], 'row')} ({figures['rows_cut'] / len(rows):.1%}) at {limit} tokens"
        )
        if figures["tokens_cut"]:
            facts["cut"] += f", which loses {words.counted(figures['tokens_cut'], 'token')}"
        if split == "train" and task.is_causal and job.settings.share_prefixes is not False:
            result[split]["shared_token_share"] = saving = job.with_training_rows().shared_token_share()
            facts["shared"] = f"common prefixes save {saving:.0%} of the tokens, if the model can share them"
        screen.say()
        screen.facts(facts)
        for example in result[split]["examples"]:
            screen.facts({"row": f"{example['place']}\n{_shortened(example['text'], task.sequences_per_row)}"})
    return result


def _examples(rows: Rows, task: Task) -> list[dict[str, str]]:
    """Return the location and the text of each row that --dry_run shows.

    If the data comes from one file or dataset, the first few rows and the longest row are shown. If the data comes from
    several, the first row of each is shown.
    """
    longest = int(rows.sizes().sum(axis=1).argmax())
    chosen = [("", row) for row in rows.take([*dict.fromkeys([*range(min(len(rows), _SHOWN_ROWS - 1)), longest])])]
    chosen = [(f"{part.source.name}, ", part.take([0])[0]) for part in rows.parts] or chosen
    return [{"place": source + row["place"], "text": task.encoder.show(row)} for source, row in chosen]


def _figures(rows: Rows) -> dict[str, Any]:
    percentiles = {"least": 0, "median": 50, "95th percentile": 95, "most": 100}
    lengths = np.percentile(rows.sizes().sum(axis=1), list(percentiles.values()), method="nearest").tolist()
    return data_record(rows) | {"tokens_per_row": dict(zip(percentiles, lengths, strict=True))}


def _shortened(text: str, parts: int = 1) -> str:
    """Cut the middle out of a long text. A preference pair's chosen and rejected texts are shortened separately."""
    if parts > 1 and OTHER_SIDE in text:
        return OTHER_SIDE.join(map(_shortened, text.split(OTHER_SIDE, 1)))
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} [{len(text) - 2 * half:,} more] {text[-half:]}"
