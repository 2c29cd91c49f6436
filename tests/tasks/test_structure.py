"""Tasks stay shallow and frozen, hold no start-up checks, and are told apart only by their traits."""

import ast
from dataclasses import FrozenInstanceError, fields
from importlib.util import resolve_name
from pathlib import Path

import pytest

import ds_toolkit
from ds_toolkit.tasks.module import ModuleTask
from ds_toolkit.tasks.registry import built_in_tasks
from ds_toolkit.tasks.task import Task

PACKAGE = Path(ds_toolkit.__file__).parent
TASK_FILES = set((PACKAGE / "tasks").rglob("*.py"))
OTHER_FILES = set(PACKAGE.rglob("*.py")) - TASK_FILES
# These layers of torch and PEFT have the name of a task's class.
LAYERS = ("nn.Embedding", "torch.nn.Embedding", "lora.Embedding")


def lineage(task):
    """The class and all its bases that are tasks, with `Task` itself."""
    return [base for base in task.__mro__ if issubclass(base, Task)]


CLASSES = {base.__name__: base for task in (*built_in_tasks().values(), ModuleTask) for base in lineage(task)}


def imported_names(code, package):
    """The full name of everything that the code imports, also within functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def imports_checks(code, package):
    return any(name.split(".")[:2] == ["ds_toolkit", "checks"] for name in imported_names(code, package))


def last_name(node):
    """`task` for both `task` and `job.task`, and None for any other kind of expression."""
    return getattr(node, "id", None) or getattr(node, "attr", None)


def class_tests(code):
    """The calls of `isinstance` and `issubclass` that name a task's class, or whose subject is called `task`."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and last_name(node.func) in ("isinstance", "issubclass"):
            subject, classes = node.args
            named = {last_name(part) for part in ast.walk(classes) if ast.unparse(part) not in LAYERS}
            if last_name(subject) == "task" or named & CLASSES.keys():
                yield ast.unparse(node)


@pytest.mark.parametrize("name", CLASSES)
def test_no_task_is_more_than_three_classes_deep(name):
    assert len(lineage(CLASSES[name])) <= 3


@pytest.mark.parametrize("name", CLASSES)
def test_a_task_is_frozen(name):
    task = CLASSES[name](encoder=None, collator=None, objective=None, predictor=None)
    for attribute in (*(field.name for field in fields(task)), "can_pack", "new_attribute"):
        with pytest.raises(FrozenInstanceError):
            setattr(task, attribute, None)


def test_no_task_module_imports_the_checks():
    packages = {file: ".".join(file.parent.relative_to(PACKAGE.parent).parts) for file in TASK_FILES}
    assert packages and [file for file, package in packages.items() if imports_checks(file.read_text(), package)] == []


def test_no_module_outside_the_tasks_tests_a_tasks_class():
    assert OTHER_FILES and [(file.name, call) for file in OTHER_FILES for call in class_tests(file.read_text())] == []


@pytest.mark.parametrize(
    "code", ["import ds_toolkit.checks.loss", "from ds_toolkit import checks", "def f(): from ..checks import loss"]
)
def test_an_import_of_the_checks_is_found(code):
    assert imports_checks(code, "ds_toolkit.tasks")


@pytest.mark.parametrize(
    "code", ["isinstance(job.task, Any)", "isinstance(owner, int | Grpo)", "issubclass(kind, (int, dpo.Dpo))"]
)
def test_a_test_of_a_tasks_class_is_found(code):
    assert [*class_tests(code)] == [code]
