"""Finding the built-in tasks, and the task in a user's file."""

import sys

import pytest

from ds_toolkit.errors import UserError
from ds_toolkit.tasks.causal_lm import CausalLM
from ds_toolkit.tasks.registry import built_in_tasks, task_class

BUILT_IN = {
    *("causal_lm", "seq2seq", "distillation", "classification", "embedding"),
    *("dpo", "simpo", "orpo", "kto", "reward", "grpo", "reranking", "speech_recognition", "token_classification"),
}
IMPORT = "from ds_toolkit.tasks.causal_lm import CausalLM\n"
TASK = """from ds_toolkit.tasks.causal_lm import CausalLM
from beside_the_task import NAME

class Own(CausalLM):
    name = NAME + {suffix!r}
"""


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def subclass(title, name=None):
    body = f"name = {name!r}" if name else "pass"
    return f"class {title}(CausalLM):\n    {body}\n"


def task_in(file, *classes):
    file.write_text(IMPORT + "".join(classes))
    return task_class(str(file))


def test_each_built_in_task_is_found_by_its_name():
    """A plain module's task and the bases without a name are not among them."""
    assert built_in_tasks().keys() == BUILT_IN
    assert all(task_class(name).name == name for name in BUILT_IN)


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(UserError, match=r"Did you mean causal_lm\?.*or a \.py file"):
        task_class("casual_lm")


def test_a_files_task_is_the_one_class_that_it_defines_and_names(tmp_path):
    assert task_in(tmp_path / "task.py", subclass("Base"), subclass("Own", "own")).__name__ == "Own"


@pytest.mark.parametrize(
    ("classes", "count"), [([], 0), ([subclass("Base")], 0), ([subclass("A", "a"), subclass("B", "b")], 2)]
)
def test_a_file_without_exactly_one_task_is_refused(classes, count, tmp_path):
    with pytest.raises(UserError, match=f"defines {count} tasks"):
        task_in(tmp_path / "task.py", *classes)


def test_a_files_task_neither_joins_nor_replaces_the_built_in_ones(tmp_path):
    task_in(tmp_path / "new.py", subclass("Own", "own"))
    assert task_in(tmp_path / "same.py", subclass("Own", "causal_lm")) is not CausalLM
    assert built_in_tasks.__wrapped__().keys() == BUILT_IN and task_class("causal_lm") is CausalLM


def test_a_files_task_has_the_checksum_of_its_content(tmp_path):
    first, copy = (task_in(tmp_path / name, subclass("Own", "own")) for name in ("first.py", "copy.py"))
    edited = task_in(tmp_path / "edited.py", subclass("Own", "own"), "# An edit.\n")
    assert first.checksum == copy.checksum != edited.checksum and not CausalLM.checksum


def test_a_file_may_import_its_neighbours_and_share_its_name(tmp_path):
    for suffix in "ab":
        (folder := tmp_path / suffix).mkdir()
        (folder / "beside_the_task.py").write_text("NAME = 'own_'")
        (folder / "task.py").write_text(TASK.format(suffix=suffix))
        assert task_class(str(folder / "task.py")).name == f"own_{suffix}"


def test_an_error_on_import_is_one_message(tmp_path):
    (tmp_path / "task.py").write_text("\n1 / 0")
    with pytest.raises(UserError, match=r"--task: importing .* raised ZeroDivisionError .* at line 2"):
        task_class(str(tmp_path / "task.py"))
