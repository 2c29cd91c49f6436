"""Columns of `datasets.ClassLabel`, which store a class as its number and declare the names beside the rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.records import Record

_LISTS = ("List", "LargeList", "Sequence")
# How `datasets` stores a row without a class.
_NO_CLASS = -1


class ClassName(str):
    """A class's name, which also knows all the names that its file declares, and its own number among them."""

    declared: tuple[str, ...]
    number: int

    @classmethod
    def of(cls, declared: tuple[str, ...], number: int) -> Self:
        name = cls(declared[number])
        name.declared, name.number = declared, number
        return name


def with_class_names(records: Iterable[Record], features: Mapping[str, Any]) -> Iterator[Record]:
    """Replace class numbers with names. `features` describes the columns, as `datasets.Features.to_dict` does."""
    classes = {column: names for column, feature in features.items() if (names := _classes_of(feature))}
    for record in records:
        present = [column for column in classes if column in record.fields]
        try:
            named = {column: _named(record.fields[column], classes[column]) for column in present}
        except BadRowError as problem:
            yield Record(record.place, {}, str(problem))
        else:
            yield record._replace(fields=record.fields | named)


def as_stored(value: Any) -> Any:
    """A cell with its classes as numbers again."""
    if isinstance(value, list) and value and isinstance(value[0], ClassName | list):
        return [*map(as_stored, value)]
    return value.number if isinstance(value, ClassName) else value


def _classes_of(feature: Any) -> list[ClassName]:
    """The classes of a column of labels, or of lists of labels. Any other column has none."""
    if isinstance(feature, list) and len(feature) == 1:
        # Older versions of `datasets` describe a list so.
        return _classes_of(feature[0])
    if not isinstance(feature, dict):
        return []
    if feature.get("_type") in _LISTS:
        return _classes_of(feature.get("feature"))
    if feature.get("_type") != "ClassLabel" or not isinstance(feature.get("names"), list):
        return []
    declared = tuple(map(str, feature["names"]))
    return [ClassName.of(declared, number) for number in range(len(declared))]


def _named(value: Any, classes: list[ClassName]) -> Any:
    if isinstance(value, list):
        return [_named(member, classes) for member in value if member != _NO_CLASS]
    if type(value) is not int:
        return value
    if not _NO_CLASS <= value < len(classes):
        raise BadRowError(f"it has the class {value}, and the file names {len(classes)} classes. Correct the number")
    return None if value == _NO_CLASS else classes[value]
