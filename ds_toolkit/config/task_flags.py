"""Read the command-line flags that a task declares in its Python file, without importing that file.

The import is avoided because a task's file imports torch, which would delay the parsing of flags by seconds. Instead,
this module extracts the file's top-level classes whose names end in `Flags`, removes their methods, and executes just
those classes.

The file's imports never run, so a flags class can use only these names: `flag`, markers such as `CHECKED`, the names in
`typing`, the type aliases of `config.groups`, and other `...Flags` classes.
"""

import ast
import re
import typing
from collections.abc import Iterable
from dataclasses import Field, dataclass
from functools import cache, reduce
from graphlib import TopologicalSorter
from operator import or_
from pathlib import Path
from typing import Any, ClassVar, Self, dataclass_transform

from ds_toolkit.config import groups
from ds_toolkit.config.facts import Declarations, flag, flags_of, plain_type
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils.files import require_file


@dataclass_transform(frozen_default=True)
class TaskFlags:
    """The base class for declaring a task's command-line flags.

    Each subclass automatically becomes a frozen dataclass, so do not add a decorator. For example:

        class DpoFlags(TaskFlags, task="dpo"):
            accepts = ("system_prompt",)
            beta: float = flag(0.1, "the scale of the rewards", CHECKED, at_least=0)

    A subclass's name ends in `Flags`. A subclass without `task=` only serves as a base for other flags classes.
    """

    task: ClassVar[str] = ""
    # The flags of `config.groups` that this task honours and some other tasks do not. Once any built-in task names a
    # flag here, the tasks that do not name it refuse it.
    accepts: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, task: str = "") -> None:
        cls.task = task
        dataclass(frozen=True)(cls)

    @classmethod
    def of(cls, settings: groups.AllGroups) -> Self:
        """Return an instance with the run's values of this class's flags. An unset flag keeps its default."""
        return cls(**{name: settings.task_values[name] for name in settings.task_values.keys() & flags_of(cls)})


def _read_classes(sources: Iterable[bytes], known: dict[str, type[TaskFlags]]) -> dict[str, type[TaskFlags]]:
    """Execute only the `...Flags` classes of these Python files, and return the classes by name.

    `known` has classes that were read earlier, which the new classes may refer to.
    """
    statements = {
        node.name: node
        for source in sources
        if re.search(rb"(?m)^class \w*Flags\b", source)
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.bases and node.name.endswith("Flags")
    }
    for node in statements.values():
        node.body = [part for part in node.body if not isinstance(part, ast.FunctionDef)] or [ast.Pass()]
    # A class may use a class of another file, which must then be executed first.
    uses = {
        name: {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} & statements.keys() - {name}
        for name, node in statements.items()
    }
    module = ast.Module([statements[name] for name in TopologicalSorter(uses).static_order()], [])
    namespace = vars(typing) | vars(groups) | known | {"TaskFlags": TaskFlags}
    exec(compile(ast.fix_missing_locations(module), "<flags>", "exec"), namespace)
    return {name: namespace[name] for name in statements}


@cache
def _read_task_file(path: str) -> type[TaskFlags] | None:
    """Return the last `TaskFlags` subclass in a file that the user gave as --task, or None if the file has none."""
    require_file(path, "--task")
    try:
        classes = list(_read_classes([Path(path).read_bytes()], _BUILT_IN_CLASSES).values())
        names = flags_of(classes[-1]).keys() if classes else set()
    except Exception as error:
        raise UserError(
            f"--task: reading the flags of {path} raised {type(error).__name__} ({first_line(error)}). Correct that. "
            "A flags class is read without the rest of its file, so write its types and defaults inside it, and give "
            "it no decorator."
        ) from error
    if taken := names & {*vars(groups.AllGroups()), *FORWARDED, *REFUSED, *LEGACY_FLAGS}:
        raise UserError(f"--task: {path} declares --{min(taken)}, which the toolkit has already. Rename that flag.")
    return classes[-1] if classes else None


def flags_class_of(task: object) -> type[TaskFlags] | None:
    """Return the class that declares a task's flags, or None if there is none. `task` is a value of --task.

    The returned class is a copy without methods, made without importing the task's file. Use it only to look up the
    flags' declarations. The task itself reads the flags' values through the original class.
    """
    return _read_task_file(str(task)) if str(task).endswith(".py") else BUILT_IN_TASKS.get(str(task))


def flags_of_task(task: object) -> Declarations:
    """Return the declarations of a task's own flags, by name. `task` is a value of --task."""
    found = flags_class_of(task)
    return flags_of(found) if found else {}


def _for_any_task(name: str) -> Field[Any]:
    """Merge the built-in tasks' declarations of the flag `name`, such as beta, into one declaration.

    The merged declaration applies until a run's task is known. It also applies if that task does not declare the flag.
    A default or a limit on which the tasks disagree is left out. If the tasks disagree on the type, the value stays
    text.

    The merged default must never change, because every checkpoint records it, even if the run's task does not use the
    flag. After a change, existing checkpoints would no longer resume.
    """

    def shared(values: Iterable[Any], otherwise: Any = None) -> Any:
        distinct = set(values)
        return distinct.pop() if len(distinct) == 1 else otherwise

    declared = [flags[name] for flags in map(flags_of, BUILT_IN_TASKS.values()) if name in flags]
    limits = [shared(field.metadata[key] for field in declared) for key in ("at_least", "below")]
    facts = reduce(or_, (field.metadata["facts"] for field in declared))
    merged: Field[Any] = flag(shared(field.default for field in declared), "", facts, *limits)
    merged.type = shared((plain_type(field.type) for field in declared), str)
    return merged


_BUILT_IN_CLASSES = _read_classes(map(Path.read_bytes, (Path(__file__).parents[1] / "tasks").rglob("*.py")), {})
# The flags class of each built-in task, by the task's name.
BUILT_IN_TASKS = dict(sorted((found.task, found) for found in _BUILT_IN_CLASSES.values() if found.task))
# The flags that the built-in tasks declare.
TASK_FLAGS = {name: _for_any_task(name) for found in BUILT_IN_TASKS.values() for name in flags_of(found)}
# The flags that only some tasks take. The other tasks refuse them.
TASK_SPECIFIC = {*TASK_FLAGS, *(name for found in BUILT_IN_TASKS.values() for name in found.accepts)}
