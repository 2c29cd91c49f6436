"""The tasks by name. Defining a `TextTask` with a `name` registers it, in this package or in a file given as --task."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path

import xxhash

from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.tasks.text import TextTask
from ds_toolkit.utils.python_files import import_file


@cache
def registered_tasks() -> dict[str, type[TextTask]]:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return TextTask.registry


@cache
def task_class(name: str) -> type[TextTask]:
    """The task of this name, or the one that this Python file defines."""
    tasks = registered_tasks()
    if name.endswith(".py"):
        module = import_file(name, "--task")
        own = [task for task in tasks.values() if task.__module__ == module.__name__]
        if len(own) != 1:
            raise UserError(f"--task: {name} defines {len(own)} tasks. Give it one subclass of TextTask with a `name`.")
        own[0].checksum = xxhash.xxh3_64_hexdigest(Path(name).read_bytes())
        return own[0]
    if name not in tasks:
        raise UserError(f"--task is {name!r}.{suggestion(name, tasks)} Give {' or '.join(tasks)}, or a .py file.")
    return tasks[name]
