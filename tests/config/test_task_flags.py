"""A task declares its flags in its own file, whether that file is in the package or a user's."""

import json
import sys

import pytest

from ds_toolkit import Model
from ds_toolkit.cli.flags import read_settings
from ds_toolkit.cli.main import main
from ds_toolkit.config.facts import Fact, flags_of
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.task_flags import BUILT_IN_TASKS
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.registry import built_in_tasks, task_class
from tests.support import tiny
from tests.support.ranks import read_json, read_lines, toolkit
from tests.support.tasks import task_for

TASK = """
from __future__ import annotations

from dataclasses import replace
from typing import Literal

from ds_toolkit.config.facts import CHECKED, FIXED, flag
from ds_toolkit.tasks.causal_lm import CausalLM, CausalLmFlags
from ds_toolkit.tasks.parts.objective import Objective


class ScaledFlags(CausalLmFlags, task="scaled"):
    loss_factor: float = flag(1.0, "multiplies the loss", CHECKED, at_least=0)
    variant: Literal["a", "b"] = flag("a", "does nothing", FIXED)

    def scale(self, loss: NotImported) -> NotImported:
        return loss._replace(total=self.loss_factor * loss.total)


class ScaledLoss(Objective):
    def __init__(self, plain, flags):
        self.plain, self.flags = plain, flags

    def loss(self, *arguments, training):
        return self.flags.scale(self.plain.loss(*arguments, training=training))


class Scaled(CausalLM):
    name = "scaled"
    flags_class = ScaledFlags

    @classmethod
    def build(cls, source, settings, training):
        task = super().build(source, settings, training)
        return replace(task, objective=ScaledLoss(task.objective, ScaledFlags.of(settings)))
"""


@pytest.fixture
def task_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (path := tmp_path / "scaled.py").write_text(TASK)
    return str(path)


def parse(*words):
    return read_settings("train", list(map(str, words)))[0]


def test_the_flags_that_are_read_without_importing_are_those_of_the_tasks():
    assert BUILT_IN_TASKS.keys() == built_in_tasks().keys()
    for name, copy in BUILT_IN_TASKS.items():
        real = task_class(name).flags_class
        assert (real.task, real.accepts, vars(real())) == (name, copy.accepts, vars(copy()))
        assert [flag.type for flag in flags_of(real).values()] == [flag.type for flag in flags_of(copy).values()]


@pytest.mark.parametrize(
    ("values", "beta", "loss_type"),
    [({}, None, None), ({"task": "dpo"}, 0.1, "sigmoid"), ({"reward_funcs": ["regex:a"]}, None, "dapo")],
)
def test_checkpoints_record_the_shared_flags_as_the_releases_did(values, beta, loss_type):
    recorded = task_for(tiny.model("llama"), do_train=True, **values).settings.values_with(Fact.CHECKED)
    assert (recorded["beta"], recorded["loss_type"], recorded["temperature"]) == (beta, loss_type, 1.0)
    assert (recorded["simpo_gamma"], recorded["num_generations"], recorded["pooling"]) == (0.5, 8, None)


def test_a_users_task_adds_a_flag_to_the_command_line_and_to_settings_files(task_file, tmp_path):
    (tmp_path / "task.yaml").write_text(f"task: {task_file}\n")
    (tmp_path / "flag.yaml").write_text("loss-factor: 2\n")
    (tmp_path / "both.json").write_text(json.dumps({"task": task_file, "loss_factor": 2, "variant": "a"}))
    for words in (
        ["--loss-factor", 2, f"--task={task_file}"],
        ["--loss_factor", 2, tmp_path / "task.yaml"],
        [tmp_path / "flag.yaml", "--task", task_file],
        ["--seed", 1, tmp_path / "both.json"],
    ):
        assert parse(*words).values_with(Fact.CHECKED)["loss_factor"] == 2.0
    assert parse("--task", task_file).as_dict()["loss_factor"] == 1.0
    assert "loss_factor" not in Settings().as_dict()


def test_a_users_flag_is_described_and_checked(task_file, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--task", task_file, "--help"])
    assert "--loss_factor X multiplies the loss (default: 1.0)" in " ".join(capsys.readouterr().out.split())
    for words, phrase in (
        (["--task", task_file, "--loss_factor", -1], "at least 0"),
        (["--task", task_file, "--variant", "c"], "Give a or b"),
        (["--task", task_file, "--loss_facter", 1], "Did you mean --loss_factor"),
        (["--task", "dpo", "--loss_factor", 1], "no flag --loss_factor"),
    ):
        with pytest.raises(UserError, match=phrase):
            parse(*words)
    with pytest.raises(UserError, match="--beta does nothing in scaled"):
        task_for(tiny.model("llama"), task=task_file, beta=0.5)


@pytest.mark.parametrize(
    ("declaration", "phrase"),
    [
        ("margin: float = flag(MARGIN, '')", "NameError.*MARGIN.*without the rest of its file"),
        ("margin: float = flag(", "SyntaxError"),
        ("seed: int = flag(1, '')", "declares --seed"),
        ("json: bool = flag(False, '')", "declares --json"),
    ],
)
def test_a_mistake_in_a_flags_class_gets_one_message(declaration, phrase, tmp_path):
    (tmp_path / "task.py").write_text(f"MARGIN = 1.0\nclass MyFlags(TaskFlags):\n    {declaration}\n")
    with pytest.raises(UserError, match=phrase):
        parse("--task", tmp_path / "task.py")


@pytest.mark.slow
def test_a_users_flag_reaches_the_ranks_the_record_and_the_resume_check(task_file, job, tmp_path):
    values = job()[0] | {"task": task_file, "strategy": "ddp", "max_steps": 2, "save_steps": 1, "logging_steps": 1}
    values |= {"save_strategy": "steps"}
    plain, scaled = tmp_path / "plain", tmp_path / "scaled"
    toolkit("train", **values | {"output_dir": plain}).succeeded()
    toolkit("train", ranks=2, loss_factor=3, **values | {"output_dir": scaled}).succeeded()
    first, tripled = (read_lines(folder / "metrics.jsonl")[0]["loss"] for folder in (plain, scaled))
    assert tripled == pytest.approx(3 * first, rel=1e-4)
    assert read_json(scaled / "run.json")["settings"]["loss_factor"] == 3
    values |= {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": scaled / "checkpoint-1"}
    toolkit("train", **values).refused("loss_factor was 3.0, and is 1.0")
    toolkit("train", variant="b", allow_changes=True, **values).refused("variant was a, and is b")


@pytest.mark.slow
def test_a_users_flag_works_through_the_python_interface(task_file):
    rows, losses = [{"prompt": "a", "completion": "b"}], []
    for factor in (1, 3):
        flags = {"task": task_file, "loss_factor": factor, "verbose": False}
        with Model(tiny.model("llama"), tokenizer=tiny.tokenizer(), **flags) as model:
            losses.append(model.evaluate(rows)["loss"])
    assert losses[1] == pytest.approx(3 * losses[0], rel=1e-4)


def test_a_task_column_in_a_file_of_rows_names_no_task(tmp_path):
    files = [tmp_path / "a.json", tmp_path / "b.json"]
    for file in files:
        file.write_text(json.dumps({"prompt": "a", "completion": "b", "task": "fix utils.py"}))
    assert read_settings("train", ["--train_file", *map(str, files)])[0].task is None
