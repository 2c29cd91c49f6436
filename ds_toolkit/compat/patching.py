"""Replace an attribute of a library's module, class or object, and fail if the library no longer has the attribute.

A plain assignment would still succeed after the library had renamed the attribute, and would silently have no effect.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value` inside the `with` block, and restore the original afterwards."""
    _require_attribute(owner, name)
    with patch.object(owner, name, value):
        yield


@contextmanager
def all_entered(contexts: Iterable[AbstractContextManager[Any]]) -> Iterator[None]:
    """Enter any number of context managers in one `with` statement, such as a `patched` for each block of a model."""
    with ExitStack() as undo:
        for context in contexts:
            undo.enter_context(context)
        yield


def patch_for_good(owner: Any, name: str, value: Any) -> None:
    """Set `owner.name` to `value`, and never restore the original."""
    _require_attribute(owner, name)
    setattr(owner, name, value)


def _require_attribute(owner: Any, name: str) -> None:
    if hasattr(owner, name):
        return
    if isinstance(owner, ModuleType):
        title = module_name = owner.__name__
    else:
        owner_class = owner if isinstance(owner, type) else type(owner)
        # Skip ds_toolkit's own subclasses, so that the message names the library whose class should have the attribute.
        library_class = next(base for base in owner_class.__mro__ if not base.__module__.startswith("ds_toolkit."))
        title, module_name = owner_class.__name__, library_class.__module__
    library = module_name.partition(".")[0]
    version = getattr(sys.modules.get(library), "__version__", "(unknown version)")
    raise RuntimeError(
        f"{library} {version} has no `{title}.{name}`, which ds_toolkit needs to replace. "
        f"Install a version of {library} that ds_toolkit supports: `pip check` reports one that is out of range."
    )
