"""The lease, the conditional writes and the downloads, against a real S3-compatible server."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import s3fs
import torch

from ds_toolkit.checkpoints import folders
from ds_toolkit.checkpoints.object_store import lease, objects
from ds_toolkit.checkpoints.object_store.bucket import Bucket
from ds_toolkit.checkpoints.pieces import Window, shard_file
from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.checkpoints.tensor_files import FileData
from ds_toolkit.checkpoints.writing import Catalogue, Contents, write_checkpoint
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError, converting_io_errors
from ds_toolkit.utils.files import existing_paths, expanded
from ds_toolkit.utils.urls import at_url
from tests.support import object_store

WORLD = World(torch.device("cpu"))


@pytest.fixture
def launch(bucket):
    with ExitStack() as cleanup:
        yield lambda url=bucket, agents=(), is_restart=False: Bucket.open(url, WORLD, set(agents), is_restart, cleanup)


def save(storage, step, value):
    shards = [shard_file([*Window.over((2, 3)).pieces("weight/w", torch.full((6,), float(value)))])]
    catalogue = Catalogue({"w": {"weight": ((2, 3), "float32")}})
    (storage.local / "metrics.jsonl").write_text(f"by {value}")
    contents = Contents(shards, catalogue, {"step": step, "by": value}, lambda _: {})
    return write_checkpoint(storage, folders.path_of(storage.root, step), WORLD, contents)


def test_a_second_run_is_refused_and_a_dead_runs_lease_expires(launch, bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    with ExitStack() as cleanup:
        Bucket.open(bucket, WORLD, {"first"}, False, cleanup)
        with pytest.raises(UserError, match=r"Another run, on .*, is writing to s3://"):
            launch(agents={"second"})
    # The lease was released, so this does not wait. It then stops renewing, as a killed run does.
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 5)
    dead = launch()
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    save(launch(), 1, 7)
    with pytest.raises(lease.LostLeaseError, match="taken over"):
        save(dead, 2, 8)
    assert folders.steps_in(dead.root) == [1]


def test_the_lease_can_be_confirmed_while_it_is_renewed(launch, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0)
    storage = launch()
    for step in (1, 2, 3):
        assert not save(storage, step, step).find_damage(WORLD)


def test_of_runs_that_start_at_once_only_one_gets_the_lease(launch, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    with ThreadPoolExecutor(4) as pool:
        errors = [started.exception() for started in [pool.submit(launch) for _ in range(4)]]
    assert errors.count(None) == 1 and sum(isinstance(error, UserError) for error in errors) == 3


@pytest.mark.parametrize("successor_saves", [False, True])
def test_a_writer_that_freezes_at_any_write_publishes_and_damages_nothing(successor_saves, launch, bucket, monkeypatch):
    """Just before the old launch's n-th write is sent, a restart takes over, and perhaps saves the same step."""
    call, left, seen = objects._call, [0], {}

    def freezing(file, method, **arguments):
        if method == "put_object" and threading.current_thread() is threading.main_thread():
            left[0] -= 1
            if not left[0]:
                new = launch(str(old.root), {"agent"})
                if successor_saves:
                    save(new, 2, 222)
                seen["steps"] = folders.steps_in(new.root)
        return call(file, method, **arguments)

    monkeypatch.setattr(objects, "_call", freezing)
    for moment in itertools.count(1):
        old = launch(f"{bucket}/{moment}", {"agent"})
        save(old, 1, 1)
        left[0], seen["steps"] = moment, None
        with suppress(lease.LostLeaseError):
            save(old, 2, 2)
        if seen["steps"] is None:
            break
        assert folders.steps_in(old.root) == seen["steps"] == ([1, 2] if successor_saves else [1])
        latest = folders.find_latest(old.root, WORLD)
        assert latest.read("w").unique().tolist() == [latest.state["by"]] == [222 if successor_saves else 1]
        assert not successor_saves or (old.root / "metrics.jsonl").read_text() == "by 222"
    # The marker, the shard, state.json, the log and the manifest.
    assert moment > 5


def test_a_large_file_goes_up_in_parts_through_a_bad_network(bucket, store_port, monkeypatch):
    monkeypatch.setattr(objects, "_PART_BYTES", 5 * 2**20)
    content = os.urandom(11 * 2**20)
    with object_store.spoiling(store_port, 0.45, seed=1) as (port, struck):
        file = at_url(bucket).with_segments(bucket) / "file"
        spoilt = type(file)(str(file), endpoint_url=f"http://127.0.0.1:{port}", use_listings_cache=False)
        objects.put(spoilt, FileData(len(content), [content[:100], content[100:]]), lambda: None)
    assert struck and file.read_bytes() == content and objects.version_of(file).etag.endswith('-3"')
    assert objects.part_bytes(5 * 2**40) * 10_000 >= 5 * 2**40


def test_a_write_whose_body_never_arrives_changes_nothing(bucket, store_port):
    (file := at_url(bucket) / "file").write_bytes(b"old")
    with object_store.spoiling(store_port, 1, kinds=["killed writer"]) as (port, struck):
        options = {"endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": {"retries": {"max_attempts": 0}}}
        spoilt = type(file)(str(file), use_listings_cache=False, **options)
        spoilt.fs.retries = 1
        with pytest.raises(OSError), converting_io_errors():
            objects.put(spoilt, FileData.of(b"new"), lambda: None)
    assert struck and file.read_bytes() == b"old"


def test_an_upload_in_parts_does_not_replace_a_successors_file(bucket, monkeypatch):
    monkeypatch.setattr(objects, "_PART_BYTES", 5 * 2**20)
    file = at_url(bucket) / "file"

    def confirm():
        if file.exists():
            raise lease.LostLeaseError
        file.write_bytes(b"newer")

    with pytest.raises(lease.LostLeaseError):
        objects.put(file, FileData.of(bytes(6 * 2**20)), confirm)
    assert file.read_bytes() == b"newer"


def test_pruning_and_setting_aside(launch):
    storage = launch()
    for step in (1, 2, 3, 4):
        save(storage, step, step)
    folders.prune(storage, limit=2, best_step=1, superseded=None)
    save(storage, 4, 44)
    assert folders.steps_in(storage.root) == [1, 3, 4] and not storage.root.fs.find(f"{storage.root}/checkpoint-2")
    aside = Checkpoint(storage.root / "set-aside-1-checkpoint-4")
    assert not aside.find_damage(WORLD) and aside.state["by"] == 4


def test_a_file_a_folder_and_a_pattern_are_downloaded_until_they_change(bucket):
    root = at_url(bucket)
    for name in ("train/a.jsonl", "train/b.jsonl", "train/c.txt", "training.jsonl"):
        (root / name).write_text(name)
    (folder,) = existing_paths(f"{bucket}/train", "--train_file")
    assert sorted(path.name for path in folder.iterdir()) == ["a.jsonl", "b.jsonl", "c.txt"]
    matched = existing_paths(f"{bucket}/*/*.jsonl", "--train_file")
    assert [path.read_text() for path in matched] == ["train/a.jsonl", "train/b.jsonl"]
    (first,) = existing_paths(f"{bucket}/training.jsonl", "--train_file")
    assert existing_paths(f"{bucket}/training.jsonl", "--train_file") == [first]
    (root / "training.jsonl").write_text("TRAINING.JSONL")
    assert existing_paths(f"{bucket}/training.jsonl", "--train_file")[0].read_text() == "TRAINING.JSONL"
    with pytest.raises(UserError, match="There is nothing at"):
        existing_paths(f"{bucket}/missing.jsonl", "--train_file")


def test_a_changed_file_of_the_same_size_is_downloaded_again_from_any_store(tmp_path):
    for stamp, text in enumerate(("old", "new"), 1):
        (tmp_path / "rows.jsonl").write_text(text)
        os.utime(tmp_path / "rows.jsonl", (stamp, stamp))
        assert existing_paths(f"file://{tmp_path}/rows.jsonl", "--train_file")[0].read_text() == text


@pytest.mark.exhaustive
def test_a_listing_of_more_than_one_page(bucket):
    s3fs.S3FileSystem().pipe({f"{bucket}/checkpoint-{step}/checkpoint.json": b"{}" for step in range(1, 1101)})
    assert folders.steps_in(at_url(bucket)) == [*range(1, 1101)]


def test_a_store_that_ignores_conditions_is_refused(launch, monkeypatch):
    call = objects._call

    def unconditional(file, method, IfMatch=None, IfNoneMatch=None, **arguments):  # noqa: N803 (S3's names)
        return call(file, method, **arguments)

    monkeypatch.setattr(objects, "_call", unconditional)
    with pytest.raises(UserError, match="ignores the headers"):
        launch()


def test_urls_that_cannot_work_are_refused():
    for url in ("s3://name:hunter2@bucket/run", "https://127.0.0.1/rows.jsonl?X-Amz-Signature=hunter2"):
        for flags in ({"output_dir": url}, {"train_file": url}):
            with pytest.raises(UserError, match="may be a secret") as refusal:
                Settings.of(flags)
            assert "hunter2" not in str(refusal.value)
    with pytest.raises(UserError, match="only to a folder or an s3:// URL"):
        Bucket.open("memory://run", WORLD, set(), False, ExitStack())
    with pytest.raises(UserError, match="Give a local path"):
        expanded("s3://bucket/run")
    assert not Path("s3:").exists()
