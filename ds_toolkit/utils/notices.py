"""Collect and show notices: messages that tell the user about a risk, or about a choice that the toolkit has made.

A notice is an INFO record of the "ds_toolkit" logger.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from ds_toolkit.utils.text import printable

_LOGGER = logging.getLogger("ds_toolkit")


class _Handler(logging.Handler):
    def __init__(self, show: Callable[[str], object] | None) -> None:
        super().__init__()
        self.held: list[str] = []
        self.show = show or self.held.append

    def emit(self, record: logging.LogRecord) -> None:
        self.show(record.getMessage())


def notify(notice: str) -> None:
    """Log a notice, which tells the user about a risk, or about a choice that the toolkit has made."""
    _LOGGER.info(notice)


def to_standard_error(notice: str) -> None:
    print(f"note: {printable(notice)}", file=sys.stderr)


def held() -> AbstractContextManager[list[str]]:
    """Return a context manager that collects notices (messages for the user) in a list, instead of showing them.

    If code inside the context enters `with shown(show)`, the notices collected so far are passed to `show`.
    """
    return shown(None)


@contextmanager
def dropped_on_error(error_class: type[Exception]) -> Iterator[None]:
    """Delay the notices that are logged inside the `with` block until the block ends.

    If the block raises `error_class`, the notices are discarded.
    """
    collected: list[str] = []
    try:
        with held() as collected:
            yield
    except error_class:
        collected.clear()
        raise
    finally:
        for notice in collected:
            _LOGGER.info(notice)


@contextmanager
def recorded() -> Iterator[list[str]]:
    """Collect the notices that are logged inside the `with` block in the yielded list. They are still shown."""
    collected: list[str] = []
    handler = _Handler(collected.append)
    _LOGGER.addHandler(handler)
    try:
        yield collected
    finally:
        _LOGGER.removeHandler(handler)


@contextmanager
def shown(show: Callable[[str], object] | None) -> Iterator[list[str]]:
    """Inside the `with` block, pass each notice (a message for the user) to the function `show`.

    If an enclosing `with held()` has collected notices, `show` gets those first. If `show` is None, nothing is shown,
    and the yielded list collects the notices.
    """
    handler, earlier = _Handler(show), (_LOGGER.handlers, _LOGGER.level, _LOGGER.propagate)
    for outer in _LOGGER.handlers:
        while isinstance(outer, _Handler) and outer.held:
            handler.show(outer.held.pop(0))
    _LOGGER.handlers, _LOGGER.propagate = [handler], False
    _LOGGER.setLevel(logging.INFO)
    try:
        yield handler.held
    finally:
        _LOGGER.handlers, level, _LOGGER.propagate = earlier
        _LOGGER.setLevel(level)
