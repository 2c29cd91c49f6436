"""Reads `datasets.ClassLabel` columns, which store each class as a number and the class names as metadata."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.records import Record

# The number that `datasets` stores for a row without a class.
_NO_CLASS = -1


class ClassName(str):
    """The name of a class from a `datasets.ClassLabel` column.

    It is a string with two extra attributes: `declared` lists all of the column's class names, and `number` is the
    index of this name in that list.
    """

    declared: tuple[str, ...]
    number: int

    @classmethod
    def of(cls, declared: tuple[str, ...], number: int) -> Self:
        name = cls(declared[number])
        name.declared, name.number = declared, number
        return name


def with_class_names(records: Iterable[Record], features: Mapping[str, Any]) -> Iterator[Record]:
    """Yield the records with the numbers in their `datasets.ClassLabel` columns replaced by class names.

    `features` describes the columns, as `datasets.Features.to_dict` does.
    """
    classes = {column: names for column, feature in features.items() if (names := _classes_of(feature))}
    for record in records:
        try:
            named = {name: _named(value, classes[name]) for name, value in record.fields.items() if name in classes}
        except BadRowError as problem:
            yield Record(record.place, {}, str(problem))
        else:
            yield record._replace(fields=record.fields | named)


def as_stored(value: Any) -> Any:
    """Undo `with_class_names` for one cell: turn each class name back into the class number that the dataset stores."""
    if isinstance(value, list) and value and isinstance(value[0], ClassName | list):
        return [*map(as_stored, value)]
    return value.number if isinstance(value, ClassName) else value


def _classes_of(feature: Any) -> list[ClassName]:
    """Return the classes of a `ClassLabel` feature or of a list of them. Other features have no classes."""
    match feature:
        # Older versions of `datasets` describe a list feature as a Python list with one member.
        case [member] | {"_type": "List" | "LargeList" | "Sequence", "feature": member}:
            return _classes_of(member)
        case {"_type": "ClassLabel", "names": list(names)}:
            declared = tuple(map(str, names))
            return [ClassName.of(declared, number) for number in range(len(declared))]
    return []


def _named(value: Any, classes: list[ClassName]) -> Any:
    """Replace a class number, or each class number in a list, with the name of its class."""
    if isinstance(value, list):
        return [_named(member, classes) for member in value if member != _NO_CLASS]
    if type(value) is not int:
        return value
    if not _NO_CLASS <= value < len(classes):
        raise BadRowError(f"it has the class {value}, and the file names {len(classes)} classes. Correct the number")
    return None if value == _NO_CLASS else classes[value]
