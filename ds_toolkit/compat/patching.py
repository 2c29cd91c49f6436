"""Replace an attribute of a library's module, class or object, and fail if the library no longer has the attribute.

A plain assignment would still succeed after the library had renamed the attribute, and would silently have no effect.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


@contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set `owner.name` to `value` inside the `with` block, and restore the original afterwards."""
    existing(owner, name)
    with patch.object(owner, name, value):
        yield


def patch_for_good(owner: Any, name: str, value: Any) -> None:
    """Set `owner.name` to `value`, and never restore the original."""
    existing(owner, name)
    setattr(owner, name, value)


def existing(owner: Any, name: str) -> Any:
    """Return `owner.name`. If it is missing, raise an error that names the library and its version."""
    try:
        return getattr(owner, name)
    except AttributeError as error:
        holder = owner if inspect.ismodule(owner) or inspect.isclass(owner) else type(owner)
        library = getattr(holder, "__module__", holder.__name__).partition(".")[0]
        version = getattr(sys.modules.get(library), "__version__", "(unknown version)")
        raise RuntimeError(
            f"{library} {version} has no `{holder.__name__}.{name}`, which ds_toolkit replaces. "
            f"Install a version of {library} that ds_toolkit supports: `pip check` names the range."
        ) from error
