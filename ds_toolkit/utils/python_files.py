"""Import a user's Python file by its path."""

import importlib.util
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import xxhash

from ds_toolkit.errors import ToolkitError, UserError, first_line, suggestion
from ds_toolkit.utils.files import require_file


def import_file(file: str, flag: str) -> ModuleType:
    """Import a user's Python file by its path. A second call with the same file returns the same module.

    Like a script, the file may import modules from its folder. `flag` is the flag that gave the path, for error
    messages.
    """
    require_file(file, flag)
    path = Path(file).resolve()
    try:
        return _module_at(path)
    except ToolkitError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f" at line {lines[-1]}" if lines else ""
        raise UserError(
            f"{flag}: importing {path} raised {type(error).__name__} ({first_line(error)}){location}. Correct that."
        ) from error


def function_in(name: str, flag: str) -> Callable[..., Any]:
    """Return the function or class that FILE.py:NAME names."""
    file, is_file, wanted = name.rpartition(".py:")
    if name.endswith(".py"):
        raise UserError(f"{flag} names the file {name}, and no function in it. Give {name}:NAME.")
    if not is_file:
        raise UserError(f"{flag} has {name!r}. Give FILE.py:NAME.")
    functions = {key: value for key, value in vars(import_file(f"{file}.py", flag)).items() if callable(value)}
    if wanted not in functions:
        raise UserError(f"{flag}: {file}.py has no function {wanted!r}.{suggestion(wanted, functions)}")
    return functions[wanted]  # type: ignore[no-any-return]


@cache
def _module_at(path: Path) -> ModuleType:
    # Put a hash of the path in the module's name, since files in two folders may have the same name.
    name = f"ds_toolkit_user_{path.stem}_{xxhash.xxh32_hexdigest(bytes(path))}"
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
