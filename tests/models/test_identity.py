"""A model is known by its content, or on the hub by its commit."""

import json
import os
import shutil
from functools import partial

import peft
import pytest
import torch
import transformers
import xxhash
from huggingface_hub import constants

from ds_toolkit import Model, UserError, generate
from ds_toolkit.checkpoints.export import export
from ds_toolkit.config.settings import Settings
from ds_toolkit.models.identity import model_identity, released_identity
from ds_toolkit.models.load.build import build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.models.stored import folder_checksum
from ds_toolkit.utils import notices
from tests.support import hub_downloads, tiny
from tests.support.hub_downloads import NAME
from tests.support.ranks import exhaustive, read_json, toolkit, write_lines
from tests.support.resuming import checkpoint_of, interrupted_in_batch, training_job

FIRST, SECOND = "1" * 40, "2" * 40
PAIRS = [{"prompt": prompt, "completion": "yes"} for prompt in "ab"]
quietly = partial(generate, verbose=False, max_new_tokens=6)


def save(folder, scale=1.0, **changes):
    """A tiny model. Another `scale` changes its head, which comes first in its file."""
    model = tiny.model("llama", **changes)
    model.lm_head.weight.data[::2] *= scale
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def identity(folder):
    return model_identity(open_model(Settings(model_name_or_path=str(folder))))


def save_adapter(base, folder):
    """An adapter as `train` builds it."""
    settings = Settings(model_name_or_path=str(base), lora_rank=2, do_train=True)
    build_model(open_model(settings), settings, engine_keeps_masters=False).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def hub(tmp_path):
    with hub_downloads.serving(tmp_path / "hub") as server:
        server.commits[FIRST] = save(tmp_path / "first")
        yield server


def test_models_that_differ_before_their_last_mebibyte_are_told_apart(tmp_path):
    one, other = (save(tmp_path / name, scale, intermediate_size=2048) for name, scale in (("one", 1), ("other", -1)))
    assert released_identity(str(one)) == released_identity(str(other))
    assert identity(shutil.copytree(one, tmp_path / "moved")) == identity(one) != identity(other)

    run = partial(quietly, prompts=["a", "b"], output_file=tmp_path / "out.jsonl", batch_size=1)
    with interrupted_in_batch(2):
        run(one)
    with pytest.raises(UserError, match="differs in the model"):
        run(other)
    assert run(tmp_path / "moved") == quietly(one, ["a", "b"]) != quietly(other, ["a", "b"])


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_checksum, "_SETTLING_SECONDS", 0)
    read, checksum = [], folder_checksum.checksum
    monkeypatch.setattr(folder_checksum, "checksum", lambda path: read.append(path) or checksum(path))
    (file := tmp_path / "model.safetensors").write_bytes(content := bytes(2**24))
    first = folder_checksum.folder_checksum(tmp_path)
    assert first == xxhash.xxh3_128_hexdigest(xxhash.xxh3_128_hexdigest(content).encode())
    assert folder_checksum.folder_checksum(tmp_path) == first and read == [file]
    # In place, at the same size, and with its time of modification set back.
    status = file.stat()
    with file.open("r+b") as opened:
        opened.write(b"x")
    while file.stat().st_ctime_ns == status.st_ctime_ns or file.stat().st_mtime_ns != status.st_mtime_ns:
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert folder_checksum.folder_checksum(tmp_path) != first


def test_an_adapter_is_refused_on_a_base_that_was_trained_again(tmp_path):
    base = save(tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter")
    answers = quietly(adapter, "a")
    assert isinstance(peft.AutoPeftModelForCausalLM.from_pretrained(adapter), peft.PeftModel)
    Model(transformers.AutoModelForCausalLM.from_pretrained(base), lora_rank=2, verbose=False).save(
        tmp_path / "from_python"
    )
    recorded = read_json(adapter / "adapter_config.json")
    assert read_json(tmp_path / "from_python" / "adapter_config.json")["revision"] == recorded["revision"]

    kept = shutil.copytree(base, tmp_path / "kept")
    save(base, scale=-1)
    for use in (
        lambda: quietly(adapter, "a"),
        lambda: export(str(adapter), tmp_path / "merged", None, False),
        lambda: training_job(model_name_or_path=adapter, train_file=write_lines(tmp_path / "rows.jsonl", PAIRS)),
        lambda: Model(peft.AutoPeftModelForCausalLM.from_pretrained(adapter)),
    ):
        with pytest.raises(UserError, match=f"other weights than its base {base} holds"):
            use()
    # The message's two remedies. The second is also how earlier releases and other programs write an adapter.
    for remedy, is_as_trained in (({"base_model_name_or_path": str(kept)}, True), ({"revision": None}, False)):
        (adapter / "adapter_config.json").write_text(json.dumps(recorded | remedy))
        assert (quietly(adapter, "a") == answers) == is_as_trained


@pytest.mark.slow
def test_a_run_and_its_checkpoints_record_their_base(job, tmp_path):
    values = job()[0] | {"model_name_or_path": save(tmp_path / "base"), "strategy": "single"}
    toolkit("train", **values | {"lora_rank": 2, "max_steps": 1, "save_strategy": "steps"}).succeeded()
    save(tmp_path / "base", scale=-1)
    for folder in (values["output_dir"], values["output_dir"] / "checkpoint-1"):
        result = toolkit("evaluate", model_name_or_path=folder, validation_file=values["train_file"])
        result.refused(f"its base {tmp_path / 'base'}")


def test_a_changed_teacher_or_reward_model_is_refused_and_an_edited_reward_is_noted(tmp_path):
    flags = {"model_name_or_path": save(tmp_path / "model"), "train_file": write_lines(tmp_path / "rows.jsonl", PAIRS)}
    taught = flags | {"teacher_model_name_or_path": save(tmp_path / "teacher", intermediate_size=2048)}
    checkpoint = checkpoint_of(training_job(**taught), tmp_path)
    training_job(checkpoint, **taught)
    save(tmp_path / "teacher", scale=-1, intermediate_size=2048)
    with pytest.raises(UserError, match="teacher_model_name_or_path was files with checksum"):
        training_job(checkpoint, **taught)

    def save_judge(seed):
        torch.manual_seed(seed)
        judge = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model", num_labels=1)
        judge.save_pretrained(tmp_path / "judge")
        tiny.tokenizer().save_pretrained(tmp_path / "judge")

    save_judge(0)
    (file := tmp_path / "rewards.py").write_text("def short(completions, **_):\n    return [0] * len(completions)\n")
    rewarded = flags | {"task": "grpo", "reward_funcs": [f"{file}:short", str(tmp_path / "judge")]}
    checkpoint = checkpoint_of(training_job(**rewarded), tmp_path)
    for text, is_noted in ((file.read_text(), False), (file.read_text().replace("0", "1"), True)):
        file.write_text(text)
        with notices.held() as said:
            training_job(checkpoint, **rewarded)
        assert any(notice.startswith(f"{file} was edited") for notice in said) == is_noted
    save_judge(1)
    with pytest.raises(UserError, match=f"the reward model {tmp_path / 'judge'} was"):
        training_job(checkpoint, **rewarded)


def test_adapters_runs_and_journals_keep_their_commit_of_a_hub_model(hub, tmp_path):
    flags = {"model_name_or_path": NAME, "train_file": write_lines(tmp_path / "rows.jsonl", PAIRS)}
    adapter, checkpoint = save_adapter(NAME, tmp_path / "adapter"), checkpoint_of(training_job(**flags), tmp_path)
    assert read_json(adapter / "adapter_config.json")["revision"] == FIRST
    assert checkpoint.state["run"]["model"] == f"{NAME}@{FIRST}"
    run = partial(quietly, NAME, ["a", "b"], output_file=tmp_path / "out.jsonl", batch_size=1)
    with interrupted_in_batch(2):
        run()

    hub.commits[SECOND] = save(tmp_path / "second", scale=-1)
    shutil.rmtree(tmp_path / "hub")
    first, second = (quietly(folder, ["a", "b"]) for folder in hub.commits.values())
    # An adapter that has learnt nothing gives its base's answers.
    assert quietly(adapter, ["a", "b"]) == run() == first != second == quietly(NAME, ["a", "b"])
    assert training_job(checkpoint, **flags).source.revision == FIRST

    del hub.commits[FIRST]
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(UserError, match=f"no revision {FIRST} of {NAME}"):
        quietly(adapter, "a")


@pytest.mark.parametrize(
    ("file", "status"),
    [
        *((file, 507) for file in ("modules.json", "chat_template.jinja", "generation_config.json")),
        # The hub's client tries these again for some seconds.
        exhaustive("adapter_config.json", 429),
        exhaustive("modules.json", 503),
    ],
)
def test_a_failure_of_the_hub_is_not_taken_for_a_missing_file(file, status, hub, monkeypatch):
    settings = Settings(model_name_or_path=NAME)
    hub.failures[file] = status
    with pytest.raises(UserError, match=rf"did not say whether it has {file} \(status {status}\)"):
        open_model(settings)
    # Once the hub has answered, the cache knows.
    hub.failures.clear()
    open_model(settings)
    hub.failures[file] = 507
    assert open_model(settings).revision == FIRST
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert open_model(settings).revision == FIRST
