"""What a release offered and stored still works. The fixtures were written by that release: never write them anew."""

import json
import shutil

import pytest

from tests.support import interface, reference
from tests.support.interface import key_paths
from tests.support.ranks import ROOT, exhaustive, read_json, read_lines, toolkit

FIXTURES = ROOT / "tests" / "fixtures"
RELEASE = FIXTURES / "release-a973341"
RELEASED = read_json(RELEASE / "interface.json")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A folder with the model and the rows that the release's run used, and that run."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "checkpoint-v1", tmp_path / "work"))
    return shutil.copytree(RELEASE / "run", tmp_path / "work" / "old")


def test_every_released_flag_is_still_there():
    today = interface.flags_by_command()
    for command, flags in RELEASED["flags"].items():
        # The release parsed these only to refuse them.
        assert set(flags.split()) - {"--no_ddp_backend", "--no_hub_model_id", "--no_hub_revision"} <= set(
            today[command]
        ), command


def test_every_released_python_name_keeps_its_parameters():
    today = interface.signatures()
    for name, parameters in RELEASED["signatures"].items():
        found = [" ".join(each) for each in today[name]]
        assert set(parameters) <= set(found), name
        positional = [each for each in parameters if "POSITIONAL" in each]
        assert found[: len(positional)] == positional, name


@pytest.mark.slow
def test_a_released_lora_checkpoint_resumes_and_the_outputs_keep_their_keys(workspace):
    values = reference.RECIPE | {"model_name_or_path": "model", "output_dir": "out", "lora_rank": 4}
    values |= dict.fromkeys(("train_file", "validation_file", "test_file"), "train.jsonl")
    values |= {"strategy": "zero3", "do_predict": True, "generation_max_length": 2}
    toolkit("train", plans=True, resume_from_checkpoint="old/checkpoint-4", **values).succeeded()
    output = workspace.with_name("out")
    reference.assert_same_training(output, "model", read_lines("train.jsonl"), lora_rank=4)
    for name in ("run.json", "eval_results.json", "metrics.jsonl", "predictions.jsonl"):
        read = read_lines if name.endswith("l") else read_json
        assert key_paths(read(workspace / name)) <= key_paths(read(output / name)), name
    released, scores = (read_json(folder / "eval_results.json") for folder in (workspace, output))
    assert {name: scores[name] for name in released} == pytest.approx(released, 1e-4)
    assert read_json(output / "run.json")["format_version"] == read_json(workspace / "run.json")["format_version"]


@pytest.mark.slow
def test_a_released_run_on_chats_goes_on_with_the_encoding_that_it_began_with(workspace):
    """That release learnt earlier answers without their reasoning, and knew no `loss_weight`."""
    chats = shutil.copytree(RELEASE / "chats", workspace.with_name("chats"))
    values = reference.RECIPE | {"model_name_or_path": "model", "output_dir": "out", "lora_rank": 2}
    values |= {"tokenizer_name": "chats/checkpoint-2", "train_file": "chats/train.jsonl", "strategy": "single"}
    values |= {"save_strategy": "steps", "save_steps": 4}
    toolkit("train", resume_from_checkpoint="chats/checkpoint-2", **values).succeeded()
    again = toolkit("train", resume_from_checkpoint="out/checkpoint-4", **values | {"output_dir": "again"}).succeeded()
    assert "as the earlier release" in again.out
    released = [
        {key: line[key] for key in ("loss", "grad_norm", "tokens")} for line in read_lines(chats / "metrics.jsonl")
    ]
    reference.assert_same_log(workspace.with_name("again"), released)


@pytest.mark.slow
def test_a_released_run_is_known_as_finished(workspace):
    values = {"model_name_or_path": "model", "train_file": "train.jsonl", "resume_from_checkpoint": "latest"}
    shutil.rmtree(workspace / "checkpoint-4")
    toolkit("train", output_dir="old", **values).refused("already holds a run")


MODEL = "--model_name_or_path model"


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    "command",
    [
        f"plan {MODEL} --gpus 2xA100-40GB --strategy zero2",
        f"generate {MODEL} --input_file train.jsonl --output_file new.jsonl --max_new_tokens 2",
        f"train {MODEL} --dry_run --train_file train.jsonl",
        f"config --check {ROOT}/ds_configs/zero2.json",
        exhaustive(f"doctor {MODEL} --devices 1 --train_file train.jsonl"),
    ],
    ids=lambda command: command.split()[0],
)
def test_json_output_keeps_its_keys(command):
    name, *words = command.split()
    found = key_paths(json.loads(toolkit(name, "--json", *words).succeeded().out))
    # The release's list is split at spaces, and one key has a space in it.
    assert set(RELEASED["json"][name].split()) <= {word for path in found for word in path.split()}
