"""Arrange a comparison's results as tables, for the terminal and for the page."""

import json
from itertools import groupby
from typing import Any, Literal, NamedTuple

from ds_toolkit.config.scores import HIGHER_IS_BETTER, is_lower_better
from ds_toolkit.utils import words
from ds_toolkit.utils.text import aligned

Results = dict[str, Any]


class Difference(NamedTuple):
    """One score's difference between two models, as text."""

    score: str
    value: str
    interval: str
    verdict: Literal["better", "worse", "higher", "lower", "unclear", ""]


def score_table(results: Results) -> list[list[str]]:
    models = results["models"]
    names = dict.fromkeys(name for model in models for name in model["scores"])
    rows = [
        [
            name,
            *(f"{model['scores'][name]:.{words.digits(name)}f}" if name in model["scores"] else "" for model in models),
        ]
        for name in names
    ]
    return [["score", *(model["name"] for model in models)], *rows]


def settings_table(results: Results) -> list[list[str]]:
    if not (settings := results["settings"]):
        return []
    rows = [[f"--{name}", *map(_flag_value, values.values())] for name, values in settings.items()]
    return [["setting", *next(iter(settings.values()))], *rows]


def _flag_value(value: Any) -> str:
    return value if isinstance(value, str) else "unset" if value is None else json.dumps(value, ensure_ascii=False)


def differences(results: Results) -> dict[str, list[Difference]]:
    """Return each pair of models' differences, by a heading such as "run-2 minus run-1"."""
    pairs = groupby(results["differences"], lambda found: f"{found['model']} minus {found['baseline']}")
    return {heading: [*map(_difference, found)] for heading, found in pairs}


def _difference(found: dict[str, Any]) -> Difference:
    name, digits = found["score"], words.digits(found["score"])
    value = f"{found['difference']:+.{digits}f}"
    if found["interval"] is None:
        return Difference(name, value, "", "")
    # Judge the interval as it is shown, so that "+0.00 to +0.00" is never called better.
    low, high = (round(end, digits) for end in found["interval"])
    shown = f"{low:+.{digits}f} to {high:+.{digits}f}"
    if low <= 0 <= high:
        return Difference(name, value, shown, "unclear")
    if not (name in HIGHER_IS_BETTER or is_lower_better(name)):
        return Difference(name, value, shown, "lower" if high < 0 else "higher")
    return Difference(name, value, shown, "better" if (high < 0) == is_lower_better(name) else "worse")


def describe(results: Results) -> str:
    """Return the text that `compare` prints."""
    lines = [
        f"Scores on {words.counted(results['rows'], 'row')} of {results['source']}:",
        *aligned(score_table(results)),
    ]
    for heading, found in differences(results).items():
        lines += [
            "",
            *aligned([[heading, "difference", f"{results['confidence']:.0%} interval", ""], *map(list, found)]),
        ]
    if table := settings_table(results):
        lines += ["", *aligned(table)]
    confused = [model for model in results["models"] if model["confusions"]]
    if confused:
        lines += ["", *(f"{model['name']}: {words.confusions(model['confusions'])}" for model in confused)]
    return "\n".join([*map(str.rstrip, lines), "", f"The page is {results['page']}."])
