"""A resumed run makes the tokens that it began with, whatever the defaults are by then, or says why it cannot."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support import reference, tiny
from tests.support.ranks import ROOT, exhaustive, read_json, read_lines, toolkit, write_lines
from tests.support.stopping import stop_after

pytestmark = pytest.mark.slow
RELEASES = ("a973341", "ed0f5b4")


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The flags that resume a checkpoint which a release wrote with its defaults, and that release's whole log."""

    def make(release, name):
        folder = shutil.copytree(ROOT / "tests" / "fixtures" / f"release-{release}" / "resumes", tmp_path / "work")
        monkeypatch.chdir(folder)
        case = read_json(folder / "cases.json")["checkpoints"][name]
        return case["flags"] | {"resume_from_checkpoint": case["checkpoint"], "output_dir": folder / "out"}, case[
            "steps"
        ]

    return make


def in_ci(*chosen, names):
    cases = [(release, name) for release in RELEASES for name in names]
    return [case if case in chosen else exhaustive(*case) for case in cases]


@pytest.mark.parametrize(
    ("release", "name"), in_ci(("a973341", "plain"), ("ed0f5b4", "long"), names=("plain", "long", "chats", "documents"))
)
def test_a_released_run_goes_on_with_its_releases_defaults(release, name, released):
    values, steps = released(release, name)
    # Those releases took no format from the model that they trained.
    stored = {"flags": {"system_prompt": "S", "source_prefix": "P"}, "columns": {}, "asks": "chat"}
    config = Path(values["model_name_or_path"], "tokenizer_config.json")
    config.write_text(json.dumps(read_json(config) | {"ds_toolkit_prompt_format": stored}))
    toolkit("train", **values).succeeded()
    reference.assert_same_log(values["output_dir"], steps)
    # So does the checkpoint that it writes now.
    again = values | {
        "resume_from_checkpoint": "out/checkpoint-4",
        "output_dir": values["output_dir"].with_name("again"),
    }
    toolkit("train", **again).succeeded()
    reference.assert_same_log(again["output_dir"], steps)


@pytest.mark.parametrize(("release", "name"), in_ci(("ed0f5b4", "targets"), names=("delimiter", "targets")))
def test_a_run_whose_encoding_was_corrected_asks_and_then_goes_on_at_its_row(release, name, released):
    values, steps = released(release, name)
    toolkit("train", **values).refused("has corrected how such rows are encoded", "--allow_changes")
    toolkit("train", allow_changes=True, **values).succeeded()
    logged = read_lines(values["output_dir"] / "metrics.jsonl")
    assert [line["learning_rate"] for line in logged] == pytest.approx([step["learning_rate"] for step in steps])
    # The same rows make each step. A delimiter that stays text takes a few more tokens.
    spelt = 20 if name == "delimiter" else 0
    assert [line["tokens"] for line in logged] == pytest.approx([step["tokens"] for step in steps], abs=spelt)


@pytest.mark.parametrize(("release", "name"), in_ci(("ed0f5b4", "plain"), names=("plain", "chats")))
def test_a_released_run_whose_file_was_edited_is_refused(release, name, released):
    values, _ = released(release, name)
    write_lines(values["train_file"], read_lines(values["train_file"])[::-1])
    toolkit("train", **values).refused("the training rows", "--allow_changes")


def test_a_run_keeps_its_date_its_flags_and_its_place(job, model_folder, tmp_path):
    values, _ = job()
    records = [{"question": "Q" * at, "answer": "A"} for at in range(1, 24)]
    write_lines(values["train_file"], records)
    values |= {"chat_template": "{{ strftime_now('%B') }}" + tiny.TEMPLATE, "resume_from_checkpoint": "latest"}
    first = {"template_date": "2024-05-01", "system_prompt": "S"}
    assert toolkit("train", inject=stop_after(1), **values | first).status == 143
    state = read_json(values["output_dir"] / "checkpoint-1" / "state.json")
    assert state["data"]["settings"].items() >= (first | {"apply_chat_template": True}).items()

    toolkit("train", template_date="2024-06-01", **values).refused("with another --template_date")
    assert toolkit("train", inject=stop_after(2), **values).status == 143
    toolkit("train", template_date="2024-06-01", allow_changes=True, **values).succeeded()
    # But for the question, a row has these tokens in May. June has one letter more.
    others = len("May" + "system:S" + "user:" + "assistant:A") + 6
    expected = [sum(range(1, 12)) + 11 * others, sum(range(12, 23)) + 11 * others, 23 + others + 1]
    assert [line["tokens"] for line in read_lines(values["output_dir"] / "metrics.jsonl")][:3] == expected
