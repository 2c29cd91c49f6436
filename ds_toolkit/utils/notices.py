"""Where notices go. A notice is an INFO record of the package's loggers, which tells the user of a choice or a risk."""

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


def to_standard_error(notice: str) -> None:
    print(f"note: {printable(notice)}", file=sys.stderr)


def held() -> AbstractContextManager[list[str]]:
    """Collect notices in a list, until a `shown` block inside this one shows them."""
    return shown(None)


@contextmanager
def withheld_after(kind: type[Exception]) -> Iterator[None]:
    """Give the block's notices at its end, unless it ends in an error of this kind."""
    said: list[str] = []
    try:
        with held() as said:
            yield
    except kind:
        said.clear()
        raise
    finally:
        for notice in said:
            _LOGGER.info(notice)


@contextmanager
def shown(show: Callable[[str], object] | None) -> Iterator[list[str]]:
    """Pass each notice to `show`, starting with those that are held. Without `show`, they are held in turn."""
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
