"""The built-in reward functions for GRPO, which each give a completion 1 or 0.

`exact_match` tests whether the completion equals the row's answer. `final_number` tests whether the last number in the
completion equals the last number in the answer. `regex` tests whether the completion matches a regular expression.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

from ds_toolkit.data.fields import BadRowError
from ds_toolkit.errors import UserError

NAMES = ("exact_match", "final_number", "regex")
# A dash after a digit or a letter marks a range or a subtraction, so it is not read as a minus sign.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)", re.ASCII)


class Rule(NamedTuple):
    """A built-in reward function, which gives 1 if `is_correct(completion, answer)` is true, and otherwise 0."""

    is_correct: Callable[[str, str], bool]
    needs_answer: bool
    needs_number: bool = False

    def score(self, record: dict[str, Any], texts: list[str]) -> list[float | None]:
        if self.needs_answer and record["answer"] is None:
            return [None] * len(texts)
        expected = _as_text(record["answer"])
        return [float(self.is_correct(text, expected)) for text in texts]


def _as_text(answer: Any) -> str:
    # Format a float through `Decimal`, because `str` would write a very small or very large one with an exponent.
    return format(Decimal(str(answer)), "f") if isinstance(answer, float) else str(answer)


def require_number(answer: Any) -> None:
    """Raise `BadRowError` if a row's answer contains no number, because the reward `final_number` needs one.

    An answer of None is allowed.
    """
    if answer is not None and last_number(_as_text(answer)) is None:
        raise BadRowError(
            f"the answer {_as_text(answer)[:40]!r} has no number for final_number to compare with. Write it in digits"
        )


def last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(found[-1].replace(",", "").replace("$", "")) if found else None


def _has_final_number(text: str, answer: str) -> bool:
    if (expected := last_number(answer)) is None:
        raise ValueError(f"the answer {answer[:40]!r} has no number")
    return last_number(text) == expected


def rule_named(name: str, flag: str = "--reward_funcs") -> Rule | None:
    if name == "exact_match":
        return Rule(lambda text, answer: text.strip() == answer.strip(), needs_answer=True)
    if name == "final_number":
        return Rule(_has_final_number, needs_answer=True, needs_number=True)
    if not name.startswith("regex:"):
        return None
    try:
        pattern = re.compile(name.removeprefix("regex:"), re.DOTALL)
    except re.error as error:
        raise UserError(f"{flag} {name} is no regular expression: {error}. Correct it.") from None
    return Rule(lambda text, _: bool(pattern.search(text)), needs_answer=False)
