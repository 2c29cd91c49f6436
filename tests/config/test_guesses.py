"""A name that is no flag is answered with the flag that was meant, and each command's --help has its own flags."""

import re

import pytest

from ds_toolkit.cli.main import main
from ds_toolkit.config.groups import TrainingSettings
from ds_toolkit.config.guesses import _SYNONYMS
from ds_toolkit.config.settings import FLAGS
from ds_toolkit.config.task_flags import BUILT_IN_TASKS
from tests.support import interface


@pytest.mark.parametrize(
    ("command", "tried", "meant"),
    [
        *((command, "model", "model_name_or_path") for command in interface.flags_by_command()),
        *((command, "lr", "learning_rate") for command in ("train", "plan", "doctor", "benchmark")),
        ("train", "epochs", "num_train_epochs"),
        ("train", "batch-size", "global_batch_size"),
        ("train", "data", "train_file"),
        ("train", "output", "output_dir"),
        ("train", "rank", "lora_rank"),
        ("train", "max_seq_len", "max_length"),
        ("train", "gpus", "devices"),
        ("evaluate", "batch_size", "per_device_eval_batch_size"),
        ("evaluate", "data", "validation_file"),
        ("evaluate", "dataset", "validation_file"),
        ("evaluate", "max_new_tokens", "generation_max_length"),
        ("generate", "data", "input_file"),
        ("generate", "output_dir", "output_file"),
        ("generate", "max_seq_length", "max_length"),
        ("generate", "bs", "batch_size"),
        ("chat", "system", "system_prompt"),
        ("export", "output", "output_dir"),
        ("export", "precision", "dtype"),
        ("plan", "output", "output_file"),
    ],
)
def test_the_flag_that_was_meant_is_named(command, tried, meant, capsys):
    assert main([command, f"--{tried}", "1"]) == 2
    assert re.search(rf"(Did you mean|use) --{meant}[?.]", capsys.readouterr().err)


def test_a_settings_file_gets_the_same_guesses(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("model: m\nlr: 1e-4\nepochs: 2\n")
    assert main(["train", str(tmp_path / "run.yaml")]) == 2
    guesses = re.findall(r"Did you mean (\w+)", capsys.readouterr().err)
    assert guesses == ["model_name_or_path", "learning_rate", "num_train_epochs"]


def test_every_synonym_leads_to_a_flag():
    flags = {flag.removeprefix("--") for each in interface.flags_by_command().values() for flag in each}
    assert {name for ours in _SYNONYMS for name in ours.split()} - flags == {"epochs", "data", "validation_data"}


@pytest.fixture
def help_of(capsys):
    def read(*words):
        with pytest.raises(SystemExit):
            main([*words, "--help"])
        text = capsys.readouterr().out
        return text, set(re.findall(r"^  --(\w+)", text, re.MULTILINE))

    return read


def test_trains_help_has_the_common_flags_the_tasks_and_the_default_rates(help_of):
    text, flags = help_of("train")
    assert flags >= {"lora_rank", "learning_rate", "num_train_epochs"} and "--weight_decay" in text
    assert not flags & {"beta", "pooling", "packing"} and all(task in text for task in BUILT_IN_TASKS)
    assert "--learning_rate X default: 5e-5, and 2e-4 for a LoRA adapter" in " ".join(text.split())


def test_a_task_adds_its_flags_to_the_help_and_every_flag_is_in_some_help(help_of):
    flags = {task: help_of("train", "--task", task)[1] for task in BUILT_IN_TASKS}
    assert set().union(*flags.values()) >= FLAGS.keys()
    assert flags["dpo"] >= {"beta", "loss_type", "system_prompt"} and not flags["dpo"] & {"packing", "epsilon"}
    assert "dapo|grpo|dr_grpo" in help_of("train", "--task=grpo")[0]
    assert "reference_model" in help_of("evaluate", "--task", "dpo")[1] & help_of("plan", "--task", "kto")[1]


def test_evaluates_help_has_no_flag_of_training(help_of):
    text, flags = help_of("evaluate")
    assert flags >= {"model_name_or_path", "validation_file", "test_file", "do_predict", "devices"}
    assert flags & TrainingSettings.__annotations__.keys() == {"output_dir", "replace_run", "seed"}
    assert not flags & {"train_file", "lora_rank", "learning_rate", "epsilon", "early_stopping_patience"}
    assert "--weight_decay" not in text


@pytest.mark.parametrize(
    ("command", "own"),
    [
        ("plan", "gpus"),
        ("doctor", "devices"),
        ("benchmark", "baseline"),
        ("generate", "input_file"),
        ("chat", "system_prompt"),
        ("export", "dtype"),
        ("config", "check"),
    ],
)
def test_other_commands_list_their_own_flags(command, own, help_of):
    flags = help_of(command)[1]
    assert own in flags and not flags & {"learning_rate", "push_to_hub", "do_predict", "beta"}
    # `export` verifies a server on validation rows.
    assert ("validation_file" in flags) == (command == "export")
