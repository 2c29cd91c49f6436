"""Finds the task class that --task names, which is either built in or defined in a user's Python file."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from types import ModuleType

import xxhash

from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.tasks.task import Task
from ds_toolkit.utils.python_files import import_file


def _tasks_in(module: ModuleType) -> list[type[Task]]:
    """Return the tasks that a Python module defines: its subclasses of `Task` that set a `name` and train on tokens."""
    own = (value for value in vars(module).values() if isinstance(value, type) and value.__module__ == module.__name__)
    return [task for task in own if issubclass(task, Task) and "name" in vars(task) and task.has_tokens]


@cache
def built_in_tasks() -> dict[str, type[Task]]:
    modules = pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}.")
    return {task.name: task for module in modules for task in _tasks_in(importlib.import_module(module.name))}


@cache
def task_class(name: str) -> type[Task]:
    """Return the class of the built-in task called `name`. If `name` is a .py file, return the task that it defines."""
    if name.endswith(".py"):
        own = _tasks_in(import_file(name, "--task"))
        if len(own) != 1:
            raise UserError(f"--task: {name} defines {len(own)} tasks. Give it one subclass of Task with a `name`.")
        own[0].checksum = xxhash.xxh3_64_hexdigest(Path(name).read_bytes())
        return own[0]
    if name not in (tasks := built_in_tasks()):
        raise UserError(f"--task is {name!r}.{suggestion(name, tasks)} Give {' or '.join(tasks)}, or a .py file.")
    return tasks[name]
