"""Refusing a keyword that `Model` or one of its methods does not have, and naming the one that was meant."""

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


def refuse_arguments_of_fit(flags: Iterable[str], of_fit: Collection[str]) -> None:
    """Refuse the keywords of `Model` that mean something which only `fit` takes."""
    for name in flags:
        if name in KNOWN or synonym(name, _MODEL_FLAGS):
            continue
        if meant := name if name in of_fit else synonym(name, of_fit):
            raise UserError(f"`Model` has no setting {name!r}. Give `{meant}` to `fit`.")


def with_checked_keywords(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Make a method of `Model` answer an unknown keyword with a `UserError`."""
    own = keywords_of(method)
    # Without training, a batch is one of evaluation.
    flags = _MODEL_FLAGS if "batch_size" in own else _MODEL_FLAGS - {"global_batch_size"}

    @functools.wraps(method)
    def checked(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        for name in keywords:
            if name not in own:
                raise UserError(f"`{method.__name__}` has no argument {name!r}.{_advice(name, own, flags)}")
        return method(*arguments, **keywords)

    return checked


def _advice(name: str, own: Collection[str], flags: Collection[str]) -> str:
    if meant := guess(name, own):
        return meant
    if flag := name if name in flags else synonym(name, flags):
        return f" Give `{flag}` to `Model`."
    return f" It takes {', '.join(own)}."
