"""Refuse a keyword that `Model` or one of its methods does not take, and suggest the intended keyword."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec, TypeVar

from ds_toolkit.config.facts import Fact
from ds_toolkit.config.guesses import guess, synonym
from ds_toolkit.config.parsing import KNOWN, TYPES
from ds_toolkit.config.settings import flags_with
from ds_toolkit.errors import UserError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MODEL_FLAGS = TYPES.keys() - set(flags_with(Fact.PER_CALL))


def keywords_of(method: Callable[..., object]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def refuse_arguments_of_fit(flags: Iterable[str], fit_keywords: Collection[str]) -> None:
    """Raise a `UserError` if `Model(...)` got a keyword that belongs to `Model.fit`, such as `epochs`.

    Synonyms of the arguments of `fit` are refused too.
    """
    for name in flags:
        if name in KNOWN or synonym(name, _MODEL_FLAGS):
            continue
        if meant := name if name in fit_keywords else synonym(name, fit_keywords):
            raise UserError(f"`Model` has no setting {name!r}. Give `{meant}` to `fit`.")


def with_checked_keywords(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a method of `Model` raise a `UserError` for an unknown keyword."""
    accepted = keywords_of(method)
    # For `evaluate` and `predict`, "batch_size" should suggest the evaluation batch size, not the global one.
    flags = _MODEL_FLAGS if "batch_size" in accepted else _MODEL_FLAGS - {"global_batch_size"}

    @functools.wraps(method)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        for name in keywords:
            if name not in accepted:
                raise UserError(f"`{method.__name__}` has no argument {name!r}.{_advice(name, accepted, flags)}")
        return method(*arguments, **keywords)

    return checked


def _advice(name: str, accepted: Collection[str], flags: Collection[str]) -> str:
    if meant := guess(name, accepted):
        return meant
    if flag := name if name in flags else synonym(name, flags):
        return f" Give `{flag}` to `Model`."
    return f" It takes {', '.join(accepted)}."
