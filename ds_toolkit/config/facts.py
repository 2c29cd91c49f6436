"""Declaring a flag together with the facts that other modules need to know about it."""

import enum
import math
from collections.abc import Mapping
from dataclasses import Field, field, fields
from typing import Any

from ds_toolkit.errors import UserError


class Fact(enum.Flag):
    """Something that is true of a flag. `settings.flags_with` lists the flags that it is true of."""

    # `generate` takes it too.
    GENERATE = enum.auto()
    # `doctor` takes it without a job.
    MACHINE = enum.auto()
    # It means nothing to a few timed steps, so `benchmark` refuses it and `doctor` drops it.
    FULL_RUN = enum.auto()
    # `Model` refuses it, since the arguments of its methods decide this.
    PER_CALL = enum.auto()
    # A resumed run must keep its value, unless --allow_changes is given.
    CHECKED = enum.auto()
    # A resumed run must keep its value in any case, or the stored tensors would mean something else.
    FIXED = enum.auto()
    # It is a part of the key of the token cache, or of the planner's traces.
    TOKENS = enum.auto()
    TRACE = enum.auto()
    # It may name a file or a folder, which a suite file gives relative to itself.
    PATH = enum.auto()
    # It shapes prompts. The saved model remembers it, for `generate`, `chat` and `evaluate`.
    FORMAT = enum.auto()


GENERATE, MACHINE, FULL_RUN, PER_CALL, CHECKED, FIXED, TOKENS, TRACE, PATH, FORMAT = Fact
NO_FACTS = Fact(0)


def flag(
    default: Any,
    text: str,
    facts: Fact = NO_FACTS,
    at_least: float | None = None,
    below: float | None = None,
    needs: str | None = None,
) -> Any:
    """A dataclass field that is a flag. `needs` names another flag, without which this one would do nothing."""
    details = {"help": text, "facts": facts, "at_least": at_least, "below": below, "needs": needs}
    return field(default=default, metadata=details)


def flags_of(group: Any) -> dict[str, Field[Any]]:
    """The fields of a dataclass that are flags, by name."""
    return {each.name: each for each in fields(group) if each.metadata}


def require_in_range(values: Mapping[str, Any], flags: Mapping[str, Field[Any]]) -> None:
    for name, value in values.items():
        least, bound = flags[name].metadata["at_least"], flags[name].metadata["below"]
        if least is not None and value is not None and not least <= value < math.inf:
            raise UserError(f"--{name} is {value}. Give a number of at least {least}.")
        if bound is not None and value is not None and value >= bound:
            raise UserError(f"--{name} is {value}. Give a number below {bound}.")
        numbers = value if isinstance(value, list) else [value]
        if any(isinstance(number, float) and math.isnan(number) for number in numbers):
            raise UserError(f"--{name} is {value}. Give a number.")
