"""Collect and show notices: INFO records of the package's logger, which tell the user about a choice or a risk."""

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
    """Tell the user about a choice or a risk."""
    _LOGGER.info(notice)


def to_standard_error(notice: str) -> None:
    print(f"note: {printable(notice)}", file=sys.stderr)


def held() -> AbstractContextManager[list[str]]:
    """Collect the block's notices in a list instead of showing them.

    If a `shown` block is entered inside this block, it shows the notices collected so far.
    """
    return shown(None)


@contextmanager
def dropped_on_error(error_class: type[Exception]) -> Iterator[None]:
    """Log the block's notices when it ends, or drop them if it raises `error_class`."""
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
def shown(show: Callable[[str], object] | None) -> Iterator[list[str]]:
    """Pass each notice to `show`, starting with any that an outer `held` block collected.

    If `show` is None, the notices are collected in the yielded list.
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
