"""Read a sweep's command line: which flags are searched, over which values, and which are the same in every trial."""

import math
import re
from dataclasses import dataclass
from itertools import product
from typing import Any, get_origin

from ds_toolkit.config.facts import plain_type
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.settings import flags_for
from ds_toolkit.config.settings_file import SUFFIXES
from ds_toolkit.errors import UserError

# A trial's value for each searched flag, as the word to put on the command line.
Choice = dict[str, str]
# A range whose ends are this many times apart is searched on a logarithmic scale.
_WIDE_RANGE = 10
# With these, the trials would be scored on different rows or by different metrics, or would write to one place.
_NOT_SEARCHED = (
    *("output_dir", "validation_split", "max_eval_samples", "metric_for_best_model", "greater_is_better"),
    *("eval_strategy", "eval_steps", "task", "dataset_test_split", "sample_rows", "data_seed"),
)


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, written as LOW..HIGH."""

    low: float
    high: float
    is_whole: bool

    @property
    def is_logarithmic(self) -> bool:
        return self.low > 0 and self.high >= _WIDE_RANGE * self.low

    def word(self, value: float) -> str:
        """Return a short word for a drawn value. The trial trains with what the word says."""
        return str(round(value)) if self.is_whole else f"{value:.3g}"


@dataclass(frozen=True)
class Space:
    """The searched flags, each with its list of values or its range."""

    flags: dict[str, list[str] | Range]

    @property
    def grid(self) -> list[Choice] | None:
        """Every combination of the values, or None if some flag has a range.

        Combinations of values from the middle of their lists come first. Those are the likeliest to be good, and a
        good early trial lets later ones be stopped sooner.
        """
        lists = {name: values for name, values in self.flags.items() if isinstance(values, list)}
        if len(lists) < len(self.flags):
            return None

        def distance_from_middle(choice: Choice) -> float:
            return sum(abs(lists[name].index(word) - (len(lists[name]) - 1) / 2) for name, word in choice.items())

        return sorted(
            (dict(zip(lists, words, strict=True)) for words in product(*lists.values())), key=distance_from_middle
        )

    def corners(self) -> list[Choice]:
        """Return choices that between them have every listed value and both ends of every range, for checking."""
        lists = {
            name: values if isinstance(values, list) else [values.word(values.low), values.word(values.high)]
            for name, values in self.flags.items()
        }
        count = max(map(len, lists.values()), default=1)
        return [{name: words[number % len(words)] for name, words in lists.items()} for number in range(count)]


def as_arguments(choice: Choice) -> list[str]:
    return [f"--{name}={word}" for name, word in choice.items()]


def split_arguments(arguments: list[str], task: str | None) -> tuple[Space, list[str]]:
    """Return the flags that have several values or a range, and the rest of the command line."""
    groups: list[list[str]] = [[]]
    for word in arguments:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    searched: dict[str, list[str] | Range] = {}
    shared, declarations = groups[0], flags_for(task)
    for flag, *values in groups[1:]:
        spelt, has_value, attached = flag.partition("=")
        name, values = spelt[2:].replace("-", "_"), [attached, *values] if has_value else values
        current = LEGACY_FLAGS[name].name if name in LEGACY_FLAGS and len(values) > 1 else None
        if current in declarations and get_origin(plain_type(declarations[current].type)) is not list:
            raise UserError(f"--{name} stands for --{current}. To search it, write --{current}.")
        kind = plain_type(declarations[name].type) if name in declarations else list
        # A settings file may follow a flag's one value.
        is_file_last = (
            len(values) > 1 and values[-1].lower().endswith(SUFFIXES) and not values[0].lower().endswith(SUFFIXES)
        )
        files, values = (values[-1:], values[:-1]) if is_file_last else ([], values)
        found = None if list in (kind, get_origin(kind)) else _values_of(name, kind, values)
        if found is None:
            shared += [flag, *(values[1:] if has_value else values), *files]
        elif name in _NOT_SEARCHED:
            raise UserError(f"--{name} must be the same in every trial. Give it one value.")
        else:
            searched[name], shared = found, files + shared
    return Space(searched), shared


def _values_of(name: str, kind: Any, values: list[str]) -> list[str] | Range | None:
    if len(values) > 1:
        return list(dict.fromkeys(values))
    if kind not in (int, float) or not (values and (ends := re.fullmatch(r"(.+?)\.\.(.+)", values[0]))):
        return None
    try:
        low, high = map(kind, ends.groups())
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        example = "4..64" if kind is int else "1e-5..1e-3"
        raise UserError(f"--{name} has the range {values[0]}. Write the lower number first, as in {example}.")
    return Range(low, high, is_whole=kind is int)
