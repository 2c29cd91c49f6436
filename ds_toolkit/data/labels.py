"""What a column of labels means: classes, sets of classes, or numbers."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from ds_toolkit.config.groups import Problem
from ds_toolkit.data.fields import BadRowError, number_of, structured
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.utils.text import first_few

SINGLE: Problem = "single_label_classification"
MULTIPLE: Problem = "multi_label_classification"
REGRESSION: Problem = "regression"
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
WRITE_POINTS = "Write the numbers with a decimal point, and nothing between thousands."


def _name(value: Any) -> str:
    """A label's name. pandas writes a column of whole numbers as 1.0 once it has held a gap."""
    return unicodedata.normalize("NFC", re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip()))


def _members(value: Any, separator: str | None) -> list[Any] | None:
    """The labels of a cell that holds several: a list, a list as a spreadsheet has it, or separated text."""
    if isinstance(listed := structured(value), list | tuple):
        return list(listed)
    return [part for part in _name(value).split(separator) if part.strip()] if separator else None


@dataclass(frozen=True)
class LabelSpace:
    """The classes of a column of labels, or the range of its numbers."""

    problem: Problem
    names: tuple[str, ...] = ()
    separator: str | None = None
    # Of a regression's values.
    bounds: tuple[float, float] = (0.0, 1.0)

    @cached_property
    def _indices(self) -> dict[str, int]:
        """Each class's index.

        A class goes by its name, in any case if that is enough, or by its number where names are no numbers.
        """
        indices = {name: index for index, name in enumerate(self.names)}
        folded = {name.casefold(): index for name, index in indices.items()}
        has_numbers = any(number_of(name) is not None for name in self.names)
        numbered = {} if has_numbers else {str(index): index for index in indices.values()}
        return numbered | (folded if len(folded) == len(indices) else {}) | indices

    def find(self, value: Any) -> int | None:
        name = _name(value)
        return self._indices.get(name, self._indices.get(name.casefold()))

    def indices(self, value: Any) -> list[int]:
        members = _members(value, self.separator)
        if self.problem == SINGLE or members is None:
            members = [value] if _name(value) or self.problem == SINGLE else []
        elif len(members) == len(self.names) and _is_multi_hot([members]):
            return [index for index, member in enumerate(members) if member]
        for member in members:
            if self.find(member) is None:
                if not _name(member):
                    raise BadRowError("its label is empty. Fill it in, or remove the row")
                raise BadRowError(
                    f"the label {_name(member)[:40]!r} is not among the {len(self.names)} classes."
                    f"{suggestion(_name(member), self.names)} Correct it, or add training rows that have it"
                )
        return sorted({index for member in members if (index := self.find(member)) is not None})

    def describe(self) -> str:
        if self.problem == REGRESSION:
            return "a number"
        return f"{'one' if self.problem == SINGLE else 'any'} of {len(self.names)} classes ({first_few(self.names, 6)})"


def score_of(value: Any) -> float:
    if (number := number_of(value)) is None:
        raise BadRowError(f"the score {str(value)[:40]!r} is not a number. Correct it, or remove the row")
    return number


def comma_doubt(cells: Iterable[str], column: str) -> str | None:
    """What to say of a column of numbers whose commas could all stand between thousands, or else None."""
    with_comma = sorted(text for cell in cells if "," in (text := unicodedata.normalize("NFKC", cell).strip()))
    if with_comma and all(map(_THOUSANDS.fullmatch, with_comma)):
        return f"{column} has {with_comma[0]}, where the comma could mark decimals or thousands"
    return None


def _is_multi_hot(lists: list[list[Any]]) -> bool:
    values = {member if isinstance(member, int | float) else None for members in lists for member in members}
    return len({len(members) for members in lists}) == 1 and len(lists[0]) > 1 and values <= {0, 1}


def survey(values: Iterable[Any], problem: Problem | None, separator: str | None, column: str) -> LabelSpace:
    """The meaning of a whole column. `column` names it and its file, for messages."""
    cells = list({repr(value): value for value in values if value is not None and value == value}.values())
    lists = [members for cell in cells if (members := _members(cell, separator)) is not None]
    if problem == MULTIPLE or (problem is None and lists):
        if lists and _is_multi_hot(lists):
            return LabelSpace(MULTIPLE, tuple(map(str, range(len(lists[0])))), separator)
        alone = [cell for cell in cells if _members(cell, separator) is None]
        return LabelSpace(MULTIPLE, _classes(chain(alone, *lists), column), separator)
    names = {_name(cell) for cell in cells} - {""}
    numbers = [number for name in names if (number := number_of(name)) is not None]
    with_comma = sorted(name for name in names if "," in name)
    if problem is None:
        has_fractions = any(not number.is_integer() for number in numbers)
        if with_comma and len(numbers) == len(names) and set(",".join(with_comma).split(",")) <= names:
            raise UserError(
                f"{column} has {with_comma[0]}, which could be a number or two classes. Add --problem_type regression, "
                "or --label_separator ','."
            )
        # A stray word among scores is a bad row, not a sign that they are classes.
        problem = REGRESSION if has_fractions and 2 * len(numbers) > len(names) else None
    if problem == REGRESSION:
        if doubt := comma_doubt(names, column):
            raise UserError(f"{doubt}. {WRITE_POINTS}")
        return LabelSpace(REGRESSION, bounds=(min(numbers, default=0), max(numbers, default=1)))
    for mark in ";|," if problem is None else "":
        for name in sorted(names):
            if mark in name and names.issuperset(map(str.strip, name.split(mark))):
                raise UserError(
                    f"{column} has {name!r}, which could be one class or several. Add --label_separator '{mark}', or "
                    f"--problem_type {SINGLE}."
                )
    return LabelSpace(SINGLE, _classes(names, column))


def _classes(values: Iterable[Any], column: str) -> tuple[str, ...]:
    names = {_name(value) for value in values} - {""}
    if not names:
        raise UserError(f"{column} holds no labels. Name another column with --target_column.")
    if all(number_of(name) is not None for name in names):
        return tuple(sorted(names, key=lambda name: (number_of(name), name)))
    return tuple(sorted(names))
