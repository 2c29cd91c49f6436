"""Declare a command-line flag as a dataclass field, with its help text, its limits and its `Fact` markers."""

import enum
import math
from collections.abc import Mapping
from dataclasses import Field, field, fields
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from ds_toolkit.errors import UserError

# Flags' declarations, by name.
Declarations = dict[str, Field[Any]]


class Fact(enum.Flag):
    """A marker on a flag's declaration that tells other modules how to treat the flag.

    For example, a resumed run must keep the value of each flag marked `FIXED`. `settings.flags_with` lists the flags
    that have a marker.
    """

    # The `generate` command takes the flag too.
    GENERATE = enum.auto()
    # The flag describes the machine, so `doctor` takes it without a job.
    MACHINE = enum.auto()
    # The flag has no meaning in a run of a few timed steps, so `benchmark` refuses it and `doctor` drops it.
    FULL_RUN = enum.auto()
    # `Model` refuses the flag, because the arguments of `fit` and its other methods decide the value.
    PER_CALL = enum.auto()
    # A resumed run must keep the flag's value, unless --allow_changes is given.
    CHECKED = enum.auto()
    # A resumed run must always keep the flag's value, because the stored tensors depend on it.
    FIXED = enum.auto()
    # The value is a part of the key of the token cache.
    TOKENS = enum.auto()
    # The value is a part of the key of the planner's cached traces.
    TRACE = enum.auto()
    # The value may be a path. In a benchmark's suite file, such a path is relative to that file.
    PATH = enum.auto()
    # The flag changes how prompts are written. The saved model records it, for `generate`, `chat` and `evaluate`.
    FORMAT = enum.auto()


GENERATE, MACHINE, FULL_RUN, PER_CALL, CHECKED, FIXED, TOKENS, TRACE, PATH, FORMAT = Fact
NO_FACTS = Fact(0)


def flag(
    default: Any, text: str, facts: Fact = NO_FACTS, at_least: float | None = None, below: float | None = None
) -> Any:
    """Return a dataclass field that declares a command-line flag. `text` describes the flag in --help."""
    return field(default=default, metadata={"help": text, "facts": facts, "at_least": at_least, "below": below})


def flags_of(group: Any) -> Declarations:
    """Return the fields of a dataclass that were declared with `flag`, by name."""
    return {declared.name: declared for declared in fields(group) if declared.metadata}


def plain_type(annotation: Any) -> Any:
    """Return the first member of a union, such as `int` for `int | None`. Any other type is returned as it is."""
    if get_origin(annotation) in (Union, UnionType):
        return next(member for member in get_args(annotation) if member is not NoneType)
    return annotation


def require_in_range(values: Mapping[str, Any], flags: Mapping[str, Field[Any]]) -> None:
    """Refuse a number that is NaN, or outside the limits that its flag declares."""
    for name, value in values.items():
        least, bound = flags[name].metadata["at_least"], flags[name].metadata["below"]
        if least is not None and value is not None and not least <= value < math.inf:
            raise UserError(f"--{name} is {value}. Give a number of at least {least}.")
        if bound is not None and value is not None and value >= bound:
            raise UserError(f"--{name} is {value}. Give a number below {bound}.")
        numbers = value if isinstance(value, list) else [value]
        if any(isinstance(number, float) and math.isnan(number) for number in numbers):
            raise UserError(f"--{name} is {value}. Give a number.")
