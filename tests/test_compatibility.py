"""What a release offered and stored still works. The fixtures were written by that release: never write them anew."""

import json
import shutil
from pathlib import Path

import pytest

from ds_toolkit import UserError, generate
from ds_toolkit.checkpoints.store import Checkpoint
from tests.support import interface, reference
from tests.support.interface import key_paths
from tests.support.ranks import ROOT, exhaustive, read_json, read_lines, toolkit, write_lines
from tests.support.resuming import interrupted_in_batch, training_job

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


def test_a_released_run_whose_chats_are_now_encoded_otherwise_goes_on_by_leave(workspace):
    """That release learnt earlier answers without their reasoning, and knew no `loss_weight`."""
    chats = shutil.copytree(RELEASE / "chats", workspace.with_name("chats"))
    values = reference.RECIPE | {"model_name_or_path": "model", "lora_rank": 2, "train_file": "chats/train.jsonl"}
    values |= {"tokenizer_name": "chats/checkpoint-2", "resume_from_checkpoint": "chats/checkpoint-2"}
    with pytest.raises(UserError, match=r"has corrected how such rows are encoded.*--allow_changes"):
        training_job(Checkpoint(chats / "checkpoint-2"), **values)
    job = training_job(Checkpoint(chats / "checkpoint-2"), **values, allow_changes=True)
    assert (job.steps_done, job.step_order().start.row) == (2, 22)


@pytest.mark.slow
def test_a_released_run_is_known_as_finished(workspace):
    values = {"model_name_or_path": "model", "train_file": "train.jsonl", "resume_from_checkpoint": "latest"}
    shutil.rmtree(workspace / "checkpoint-4")
    toolkit("train", output_dir="old", **values).refused("already holds a run")


@pytest.fixture(params=["a973341", "ed0f5b4"])
def resumes(request, tmp_path, monkeypatch):
    """Stand in a copy of a release's unfinished runs, and return their flags and their undisturbed results."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"release-{request.param}" / "resumes", tmp_path / "work"))
    return read_json("cases.json")


def change_a_weight(folder):
    file = Path(folder, "model.safetensors")
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))


def test_a_released_checkpoint_knows_its_model(resumes):
    case = resumes["checkpoints"]["chats"]
    job = training_job(Checkpoint(Path(case["checkpoint"])), **case["flags"])
    assert job.resumed.state["run"] == job.identity and job.step_order().start.row == 8
    change_a_weight("instruct")
    with pytest.raises(UserError, match="model was files with checksum 0e9a0f75f0aa0c4b"):
        training_job(Checkpoint(Path(case["checkpoint"])), **case["flags"])


@pytest.mark.parametrize("name", ["plain", "templated", "chats"])
def test_a_released_journal_is_finished_as_its_release_would_have(name, resumes):
    case = resumes["journals"][name]
    # The second call finds the journal as today's code writes it.
    with interrupted_in_batch(2):
        generate(**case["flags"], verbose=False)
    rows = generate(**case["flags"], verbose=False)
    assert [row["output"] for row in rows] == case["outputs"]
    # The release wrote one batch, and did not say why its texts ended.
    assert [row["finish_reason"] for row in rows].count(None) == case["flags"]["batch_size"]


def test_a_released_journal_with_a_prompt_past_the_positions_goes_on_by_leave(resumes):
    """Rows 1 and 3 are that long, and row 1 is done. Row 2 has more than 2,048 tokens, and fits."""
    case = resumes["journals"]["long"]
    with pytest.raises(UserError, match=r"shortened 1 prompt in another way.*--allow_changes"):
        generate(**case["flags"], verbose=False)
    outputs = [row["output"] for row in generate(**case["flags"], allow_changes=True, verbose=False)]
    anew = generate(**case["flags"] | {"output_file": None}, apply_chat_template=False, verbose=False)
    assert outputs == [*case["outputs"][:3], anew[3]["output"], case["outputs"][4]]


def test_a_released_journal_with_an_edited_file_or_model_is_refused(resumes):
    flags = resumes["journals"]["plain"]["flags"] | {"verbose": False}
    rows = read_lines(flags["input_file"])
    write_lines(flags["input_file"], rows[::-1])
    with pytest.raises(UserError, match=r"prompts\.jsonl was edited, or an encoding has been corrected"):
        generate(**flags)
    write_lines(flags["input_file"], rows[:1])
    with pytest.raises(UserError, match="differs in the rows"):
        generate(**flags, allow_changes=True)
    write_lines(flags["input_file"], rows)
    change_a_weight("instruct")
    with pytest.raises(UserError, match="differs in the model"):
        generate(**flags, allow_changes=True)


def test_a_released_journal_whose_encoding_was_corrected_goes_on_by_leave(resumes):
    """One of its prompts spells the end of a turn, which the releases took for that token."""
    case = resumes["journals"]["delimiter"]
    with pytest.raises(UserError, match=r"an encoding has been corrected.*--allow_changes"):
        generate(**case["flags"], verbose=False)
    rows = generate(**case["flags"], allow_changes=True, verbose=False)
    assert [row["finish_reason"] for row in rows].count(None) == 2
    anew = generate(**case["flags"] | {"output_file": None}, verbose=False)
    assert rows[2] == anew[2]
    assert [row["output"] for row in rows if row["id"] != 2] == [*case["outputs"][:2], *case["outputs"][3:]]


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
