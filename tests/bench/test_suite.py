"""From a workload's flags to those of each run. Nothing here starts a rank."""

from dataclasses import replace
from pathlib import Path

import pytest

from ds_toolkit.bench import trial
from ds_toolkit.bench.harness import Harness
from ds_toolkit.bench.suite import Cell, as_record, make_suite
from ds_toolkit.cli.benchmark import _suite
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings

SINGLE = Cell("w", "single", 1)


def suite_of(flags, strategies=(), devices=(2,)):
    return make_suite({"w": {"config_name": "x"} | flags}, list(strategies), list(devices), 0, {})


@pytest.mark.parametrize("adapter", [{"lora_rank": 8}, {"use_peft": True}])
def test_an_adapters_dropout_is_off_too(adapter):
    settings = Settings.of(suite_of(adapter | {"lora_dropout": 0.05}).flags(SINGLE))
    assert settings.lora_rank and settings.lora_dropout == 0


@pytest.mark.parametrize("flag", ["sequence_parallel", "expert_parallel"])
def test_work_is_divided_only_in_the_cells_that_can(flag):
    suite, divided = suite_of({flag: 2}, ["ddp", "zero3", "mp", "pipeline", "tp"], [1, 2]), []
    for cell in suite.cells():
        settings = replace(Settings.of(suite.flags(cell)), do_train=True)
        strategy = defaults.choose_strategy(settings, suite.ranks(cell))[1]
        divided += [cell.name] * (strategy.sequence_size * strategy.expert_size == 2)
    assert divided == ["w: ddp x2", "w: zero3 x2"]


class RecordedError(Exception):
    """Carries the flags with which a trainer would have been built."""


@pytest.fixture
def searched_with(monkeypatch):
    """The flags of a run in the search for the largest batch."""

    def record(flags, *_):
        raise RecordedError(flags)

    monkeypatch.setattr(trial, "trainer_for", record)
    monkeypatch.setattr(trial, "_made_up", lambda *_: {"train_file": "made-up.jsonl"})

    def run(flags, **facts):
        workload = {
            "generates": True,
            "is_encoder_decoder": False,
            "longest_row": [8, 0],
            "vocabulary": 9,
            "task": None,
        }
        with pytest.raises(RecordedError) as recorded:
            trial.peak_at_batch(suite_of(flags), SINGLE, workload | facts, 2, None)
        return recorded.value.args[0]

    return run


@pytest.mark.parametrize(
    "data",
    [
        {"train_file": ["a.jsonl", "b.jsonl"], "train_weights": [2.0, 1.0]},
        {"dataset_name": "d", "dataset_config_name": "c", "dataset_train_split": "train_sft"},
        {"data_dir": "d", "dataset_text_field": "body", "encoding": "utf-16", "max_train_samples": 1},
    ],
)
def test_made_up_rows_leave_no_flag_of_the_data_that_they_replace(data, searched_with):
    flags = searched_with(data | {"max_length": 8})
    assert flags == searched_with({"max_length": 8}) and flags["max_length"] == 8


def test_made_up_rows_do_not_stand_in_for_images(searched_with):
    assert searched_with({"train_file": "chats.jsonl"}, has_images=True)["train_file"] == "chats.jsonl"


@pytest.mark.parametrize(
    ("status", "found"), [("refused", None), ("crashed", None), ("out of memory", {"rows": 0, "is_limit": True})]
)
def test_a_search_in_which_nothing_ran_has_no_figure(status, found, monkeypatch, tmp_path):
    monkeypatch.setattr("ds_toolkit.bench.harness.Launcher", lambda *_: None)
    monkeypatch.setattr(Harness, "_cell_run", lambda *_: {"status": status})
    harness = Harness(suite_of({}), tmp_path, print)
    assert harness._search(SINGLE, {"predicted_batches": {}}, {"devices": [{"memory_bytes": 2**30}]}) == found


@pytest.mark.parametrize("name", ["data", "data/*.jsonl"])
def test_rows_may_be_a_folder_or_a_pattern(name, monkeypatch, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.jsonl").touch()
    (tmp_path / "suite.yaml").write_text(f"config_name: x\nuse_cpu: true\ntrain_file: {name}\n")
    from_file = _suite({"file": str(tmp_path / "suite.yaml")})
    assert from_file.workloads["model"]["train_file"] == str(tmp_path / name)
    assert as_record(from_file)["workloads"]["model"]["train_file"] == Path(name).name
    monkeypatch.chdir(tmp_path)
    assert _suite({"config_name": "x", "use_cpu": True, "train_file": name}).workloads["x"]["train_file"] == name
