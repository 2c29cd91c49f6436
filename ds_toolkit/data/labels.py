"""Works out whether a label column holds single classes, sets of classes or numbers, and maps labels to indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, product
from typing import Any

from ds_toolkit.config.groups import Problem
from ds_toolkit.data.class_names import ClassName
from ds_toolkit.data.fields import BadRowError, number_of, structured
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.utils.notices import notify
from ds_toolkit.utils.text import first_few

SINGLE: Problem = "single_label_classification"
MULTIPLE: Problem = "multi_label_classification"
REGRESSION: Problem = "regression"
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
WRITE_POINTS = "Write the numbers with a decimal point, and nothing between thousands."
_NO_AND_YES = (("0", "1"), ("-1", "1"), ("false", "true"), ("no", "yes"), ("negative", "positive"), ("neg", "pos"))
_NEGATIONS = ("not_", "not ", "not-", "non_", "non-", "no_", "ir", "un", "dis")


def _name(value: Any) -> str:
    """Return a label as normalised text.

    "1.0" becomes "1", because pandas writes integers as floats if their column ever had a missing value.
    """
    return unicodedata.normalize("NFC", re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip()))


def _members(value: Any, separator: str | None) -> list[Any] | None:
    """Return the labels in a value of a label column as a list, or None if the value is one plain label.

    Several labels may be stored as a list, as a list written as text, or as text with `separator` between the labels.
    """
    if isinstance(value, ClassName):
        return None
    if isinstance(listed := structured(value), list | tuple):
        return list(listed)
    return [part for part in _name(value).split(separator) if part.strip()] if separator else None


@dataclass(frozen=True)
class LabelSpace:
    """The values that a label column can take: its class names or, for regression, its range of numbers."""

    problem: Problem
    names: tuple[str, ...] = ()
    separator: str | None = None
    # For regression: the lowest and highest value, and whether the values are exactly 0 and 1.
    bounds: tuple[float, float] = (0.0, 1.0)
    is_zero_or_one: bool = False
    # Whether two classes share one logit. A high logit then means the second class.
    has_one_logit: bool = False

    @property
    def logits(self) -> int:
        """The number of outputs of a classification head for these labels."""
        return 1 if self.problem == REGRESSION or self.has_one_logit else len(self.names)

    @property
    def is_unnamed(self) -> bool:
        """Whether every class name is only a number, such as "0" or "LABEL_0"."""
        return bool(self.names) and all(name.removeprefix("LABEL_").isdecimal() for name in self.names)

    @cached_property
    def _indices(self) -> dict[str, int]:
        """A map from each accepted spelling of a label to its class index.

        A class name is accepted in any letter case, unless two classes differ only in case. An index such as "2" is
        accepted too, unless some class has a number as its name.
        """
        indices = {name: index for index, name in enumerate(self.names)}
        spellings = Counter(name.casefold() for name in indices)
        folded = {name.casefold(): index for name, index in indices.items() if spellings[name.casefold()] == 1}
        has_numbers = any(number_of(name) is not None for name in self.names)
        numbered = {} if has_numbers else {str(index): index for index in indices.values()}
        return numbered | folded | indices

    def find(self, value: Any) -> int | None:
        """Return the class index of a label, or None if it is not one of the classes."""
        if isinstance(value, ClassName) and _are_class_numbers(self.names, value.declared):
            value = number_in(value) if self.has_one_logit else value.number
        name = _name(value)
        return self._indices.get(name, self._indices.get(name.casefold()))

    def indices(self, value: Any) -> list[int]:
        """Return the sorted class indices of a row's label value: one label, several labels or a multi-hot list."""
        members = _members(value, self.separator)
        if self.problem == SINGLE or members is None:
            members = [value] if _name(value) or self.problem == SINGLE else []
        elif len(members) == len(self.names) and _is_multi_hot([members]):
            return [index for index, member in enumerate(members) if member]
        return sorted({*map(self._index, members)})

    def _index(self, label: Any) -> int:
        """Return the class index of a label, and refuse a label that is not one of the classes."""
        if (index := self.find(label)) is not None:
            return index
        if not _name(label):
            raise BadRowError("its label is empty. Fill it in, or remove the row")
        raise BadRowError(
            f"the label {_name(label)[:40]!r} is not among the {len(self.names)} classes."
            f"{suggestion(_name(label), self.names)} Correct it, or add training rows that have it"
        )

    def describe(self) -> str:
        if self.problem == REGRESSION:
            return "a number"
        if self.has_one_logit:
            return f"{self.names[0]} or {self.names[1]}, on one logit"
        return f"{'one' if self.problem == SINGLE else 'any'} of {len(self.names)} classes ({first_few(self.names, 6)})"


@lru_cache(16)
def _are_class_numbers(names: tuple[str, ...], declared: tuple[str, ...]) -> bool:
    """Return whether a model's classes are mere numbers that stand for a data file's named classes.

    `names` are the model's classes, and `declared` are the file's. For example, ("LABEL_0", "LABEL_1") and ("neg",
    "pos") give True. But ("0", "1") and ("1", "0") give False, because there the numbers are the file's own class
    names.
    """
    numbers = {name.removeprefix("LABEL_") for name in names}
    return numbers <= {*map(str, range(len(declared)))} and not numbers <= {*map(_name, declared)}


def is_positive(name: str) -> bool | None:
    """Return True for a label such as "yes" or "relevant", False for its opposite, and None for any other label."""
    pairs = (*_NO_AND_YES, *((negation + "relevant", "relevant") for negation in _NEGATIONS))
    return next((name.strip().casefold() == pair[1] for pair in pairs if name.strip().casefold() in pair), None)


def as_negative_and_positive(names: Sequence[str]) -> tuple[str, str] | None:
    """Order the names of two classes as (negative, positive), such as ("no", "yes").

    Return None if there are not exactly two names, or if the names do not show which class is positive.
    """
    if len(names) != 2:
        return None
    for no, yes in (names, names[::-1]):
        pair = (no.casefold(), yes.casefold())
        if pair in _NO_AND_YES or any(pair[0] == negation + pair[1] for negation in _NEGATIONS):
            return no, yes
    return None


def number_in(value: Any) -> float | None:
    """Return a label as a number, or None if the label is not a number.

    A class name from a `datasets.ClassLabel` column becomes the index of its class. The exception is a column with just
    a negative and a positive class, such as "no" and "yes". The negative class then becomes 0, and the positive class
    1.
    """
    if (number := number_of(value)) is not None or not isinstance(value, ClassName):
        return number
    sides = as_negative_and_positive(value.declared)
    return float(sides.index(value) if sides else value.number)


def score_of(value: Any) -> float:
    if (number := number_in(value)) is None:
        raise BadRowError(f"the score {str(value)[:40]!r} is not a number. Correct it, or remove the row")
    return number


def ambiguous_comma_warning(cells: Iterable[str], column: str) -> str | None:
    """Return a warning if every comma in a column of numbers could be a thousands separator, and otherwise None."""
    with_comma = sorted(text for cell in cells if "," in (text := unicodedata.normalize("NFKC", cell).strip()))
    if with_comma and all(map(_THOUSANDS.fullmatch, with_comma)):
        return f"{column} has {with_comma[0]}, where the comma could mark decimals or thousands"
    return None


def _is_multi_hot(lists: list[list[Any]]) -> bool:
    values = {member if isinstance(member, int | float) else None for members in lists for member in members}
    return len({len(members) for members in lists}) == 1 and len(lists[0]) > 1 and values <= {0, 1}


def survey(
    values: Iterable[Any], problem: Problem | None, separator: str | None, column: str, known: Sequence[str] = ()
) -> LabelSpace:
    """Infer from all values of a label column whether it holds single classes, sets of classes or numbers.

    Return a `LabelSpace` with that answer, and with the class names or the range of the numbers. `column` is the phrase
    by which messages refer to the column. `known` holds the class names that the model already has.
    """
    distinct = {(repr(value), _declared(value)): value for value in values if value is not None and value == value}
    cells = list(distinct.values())
    lists = [members for cell in cells if (members := _members(cell, separator)) is not None]
    if problem == MULTIPLE or (problem is None and lists):
        if lists and _is_multi_hot(lists):
            return LabelSpace(MULTIPLE, tuple(map(str, range(len(lists[0])))), separator)
        single_labels = [cell for cell in cells if _members(cell, separator) is None]
        return LabelSpace(MULTIPLE, _classes(chain(single_labels, *lists), column, known), separator)
    if problem is None and cells and all(isinstance(cell, ClassName) for cell in cells):
        problem = SINGLE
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
        # If most values are numbers, the few words among them are bad rows. So the column is still read as regression,
        # and not as classes.
        problem = REGRESSION if has_fractions and 2 * len(numbers) > len(names) else None
    if problem == REGRESSION:
        if warning := ambiguous_comma_warning(names, column):
            raise UserError(f"{warning}. {WRITE_POINTS}")
        scores = {number for cell in cells if (number := number_in(cell)) is not None}
        bounds = (min(scores, default=0), max(scores, default=1))
        return LabelSpace(REGRESSION, bounds=bounds, is_zero_or_one=scores == {0, 1})
    if problem is None:
        for mark, name in product(";|,", sorted(names)):
            if mark in name and names.issuperset(map(str.strip, name.split(mark))):
                raise UserError(
                    f"{column} has {name!r}, which could be one class or several. Add --label_separator '{mark}', or "
                    f"--problem_type {SINGLE}."
                )
    return LabelSpace(SINGLE, _classes(cells, column, known))


def _declared(cell: Any) -> tuple[str, ...] | None:
    """Return all class names of the `datasets.ClassLabel` column that a label comes from, or None for other labels."""
    return getattr(cell[0] if isinstance(cell, list) and cell else cell, "declared", None)


def _classes(values: Iterable[Any], column: str, known: Sequence[str]) -> tuple[str, ...]:
    """Return the distinct class names among the labels in `values`.

    Labels from one `datasets.ClassLabel` column keep the order of that column's classes. Other labels are sorted.
    """
    filled = [value for value in values if _name(value)]
    if not filled:
        raise UserError(f"{column} holds no labels. Name another column with --target_column.")
    declarations = {_declared(value) for value in filled}
    if len(declarations) == 1 and (declared := _declared(filled[0])):
        numbers, plain = sorted({value.number for value in filled}), tuple(map(_name, declared))
        return tuple(ClassName.of(plain, number) for number in numbers)
    names = _merge_letter_case({*map(_name, filled)}, [known, *filter(None, declarations)], column)
    if all(number_of(name) is not None for name in names):
        return tuple(sorted(names, key=lambda name: (number_of(name), name)))
    return tuple(sorted(names))


def _merge_letter_case(names: set[str], fixed: Iterable[Sequence[str]], column: str) -> list[str]:
    """Return the class names, merging names that differ only in letter case: "Spam" and "spam" become "spam".

    `fixed` holds existing lists of classes, such as the model's. If such a list has both "Spam" and "spam", the two
    names are not merged.
    """
    case_sensitive = {
        name for classes in fixed for name, count in Counter(map(str.casefold, classes)).items() if count > 1
    }
    groups: dict[str, list[str]] = {}
    # Lower case comes first in reverse order, so the lower-case spelling is the one that is kept.
    for name in sorted(names, reverse=True):
        groups.setdefault(name if name.casefold() in case_sensitive else name.casefold(), []).append(name)
    if merged := [" = ".join(group) for group in groups.values() if len(group) > 1]:
        notify(
            f"{column} has labels that differ only in case, and those are one class: {first_few(merged, 4)}. To keep "
            "them apart, rename them."
        )
    return [group[0] for group in groups.values()]
