"""Runs whose data and output folder are in a real object store."""

import signal
from functools import partial

import pytest
import torch

from ds_toolkit.utils.urls import at_url
from tests.support import fault_injection, object_store, reference, tiny
from tests.support.grpo_case import Case
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit
from tests.support.stopping import stop_after

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("first", "second"), [("zero3", "single"), exhaustive("pipeline", "zero2")])
def test_a_run_is_killed_resumed_and_exported(first, second, job, bucket, store_port, tmp_path):
    values, rows = job()
    (at_url(bucket) / "train.jsonl").write_bytes(values["train_file"].read_bytes())
    url, access = f"{bucket}/out", object_store.environment(store_port)
    values |= {"train_file": f"{bucket}/train.jsonl", "output_dir": url, "resume_from_checkpoint": "latest"}
    values |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    kill = partial(fault_injection.in_step, 4, 0, signal.raise_signal, signal.SIGKILL)
    killed = toolkit("train", ranks=2, strategy=first, inject=kill, environment=access, **values)
    assert killed.status and "Traceback" not in killed.err

    with object_store.spoiling(store_port, 0.3) as (port, struck):
        resume = partial(toolkit, "train", inject=fault_injection.with_short_lease, strategy=second, **values)
        resumed = resume(ranks=1 if second == "single" else 2, environment=object_store.environment(port)).succeeded()
    assert struck and f"Resuming from {url}/checkpoint-2" in resumed.out

    folder = object_store.fetch(url, tmp_path / "fetched")
    reference.assert_same_training(folder, values["model_name_or_path"], rows)
    assert sorted(path.name for path in folder.glob("checkpoint-*")) == ["checkpoint-4", "checkpoint-6"]
    assert [path.name for path in folder.glob(".*")] == [".lease"]
    record = read_json(folder / "run.json")
    assert (record["settings"]["output_dir"], record["goodput"]["launches"]) == (url, 2)
    assert record["data"]["train"]["source"] == values["train_file"]
    written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    for secret in (object_store.KEY, object_store.SECRET):
        assert secret.encode() not in written and secret not in killed.out + killed.err + resumed.out + resumed.err

    assert "is complete" in resume(environment=access).succeeded().out
    toolkit("export", f"{url}/checkpoint-6", output_dir=tmp_path / "plain", environment=access).succeeded()
    assert torch.equal(*(reference.weights(tiny.load(each)) for each in (tmp_path / "plain", folder)))


@pytest.mark.exhaustive
def test_completions_survive_a_stop(job, bucket, store_port):
    run, access = Case("grpo", "llama", job), object_store.environment(store_port)
    values = run.values | {"output_dir": bucket, "resume_from_checkpoint": "latest"}
    assert toolkit("train", inject=stop_after(2), environment=access, **values).status == 143
    toolkit("train", ranks=2, strategy="zero3", environment=access, **values).succeeded()
    object_store.fetch(bucket, run.output)
    run.check()


@pytest.mark.exhaustive
def test_an_adapter_resumes(job, bucket, store_port, tmp_path):
    values, rows = job()
    values |= {"output_dir": bucket, "resume_from_checkpoint": "latest", "lora_rank": 4}
    train = partial(toolkit, "train", environment=object_store.environment(store_port), **values)
    assert train(inject=stop_after(2), ranks=2, strategy="zero3").status == 143
    train().succeeded()
    folder = object_store.fetch(bucket, tmp_path / "fetched")
    reference.assert_same_training(folder, values["model_name_or_path"], rows, lora_rank=4)


@pytest.mark.exhaustive
def test_a_finished_run_is_kept_continued_or_replaced(job, bucket, store_port, tmp_path):
    values = job()[0] | {"output_dir": bucket, "save_strategy": "epoch", "max_steps": 2}
    values |= {"validation_file": values["train_file"], "eval_strategy": "epoch", "load_best_model_at_end": True}
    train = partial(toolkit, "train", environment=object_store.environment(store_port))
    (at_url(bucket) / "README.md").write_text("mine")
    train(**values).succeeded()
    train(**values).refused("already holds a run")
    train(**values | {"max_steps": 3, "resume_from_checkpoint": "latest"}).succeeded()
    elsewhere = {"output_dir": tmp_path / "local", "max_steps": 3, "resume_from_checkpoint": f"{bucket}/checkpoint-2"}
    train(**values | elsewhere).succeeded()
    # The new run's data has the name of a tokenizer's file, but is an input, and so stays in place.
    (at_url(bucket) / "vocab.txt").write_text("the cat sat on the mat\n" * 64)
    anew = {"replace_run": True, "max_steps": 1, "train_file": f"{bucket}/vocab.txt"}
    train(**values | anew).succeeded()
    folder = object_store.fetch(bucket, tmp_path / "fetched")
    assert (folder / "vocab.txt").exists()
    runs = (folder / "replaced-1", folder / "replaced-2", folder, tmp_path / "local")
    assert [read_json(each / "run.json")["settings"]["max_steps"] for each in runs] == [2, 3, 1, 3]
    assert (folder / "README.md").read_text() == "mine" and len(read_lines(folder / "metrics.jsonl")) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("mistake", ["secret", "bucket", "server", "no credentials"])
def test_a_store_that_cannot_be_used_gets_one_message(mistake, job, bucket, store_port):
    access = object_store.environment(1 if mistake == "server" else store_port) | {"AWS_MAX_ATTEMPTS": "1"}
    access |= {"secret": {"AWS_SECRET_ACCESS_KEY": "wrong"}, "no credentials": {"AWS_ACCESS_KEY_ID": ""}}.get(
        mistake, {}
    )
    url = "s3://no_such..bucket/run" if mistake == "bucket" else bucket
    result = toolkit(
        "train", environment=access, inject=fault_injection.forbid_loading, **job()[0] | {"output_dir": url}
    )
    result.refused(f"Cannot write to {url}", "credentials")
