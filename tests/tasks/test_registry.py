"""Tasks from a user's file."""

import sys

import pytest

from ds_toolkit.errors import UserError
from ds_toolkit.tasks.registry import registered_tasks, task_class
from ds_toolkit.tokenize.encoder import TextTask

TASK = """from ds_toolkit.tasks.causal_lm import CausalLM
from beside_the_task import NAME

class Own(CausalLM):
    name = NAME + {suffix!r}
"""


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    before = dict(registered_tasks())
    yield
    for name in TextTask.registry.keys() - before.keys():
        del TextTask.registry[name]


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
