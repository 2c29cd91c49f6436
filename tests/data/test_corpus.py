"""The windows of a streamed corpus, and the files that they come from."""

import gzip
import tempfile
from itertools import islice, takewhile

import pytest

from ds_toolkit.data.records import Reading
from ds_toolkit.data.streaming import corpus as corpora
from ds_toolkit.data.streaming.corpus import Corpus, Cursor
from ds_toolkit.data.streaming.shards import find_shards
from ds_toolkit.errors import UserError
from ds_toolkit.utils.urls import at_url
from tests.support.ranks import write_lines

SIZES = (9, 1, 0, 14, 6, 3, 8)
TEXTS = [f"{file}-{row}" for file, size in enumerate(SIZES) for row in range(size)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(corpora, "WINDOW_CHARACTERS", 1500)
    (folder := tmp_path / "corpus").mkdir()
    for file, size in enumerate(SIZES):
        write_lines(folder / f"train-{file}.jsonl", [{"text": f"{file}-{row}"} for row in range(size)])
    return folder


def corpus_at(name, seed=0):
    return Corpus("corpus", find_shards(str(name), Reading()), Reading(), seed)


def texts_of(windows):
    return [record.fields["text"] for window in windows for _, record in window.records]


def epoch_of(corpus, epoch=0):
    return [*takewhile(lambda window: window.start.epoch == epoch, corpus.windows(Cursor(epoch)))]


def test_an_epoch_has_every_record_once_in_an_order_of_its_own(folder):
    orders = [texts_of(epoch_of(corpus_at(folder, seed), epoch)) for seed, epoch in ((0, 0), (0, 1), (1, 0), (None, 1))]
    assert all(sorted(order) == sorted(TEXTS) for order in orders)
    assert len({*map(tuple, orders)}) == 4 and orders[-1] == TEXTS


def test_the_order_never_changes(folder):
    """A stored cursor must find the same records in every release."""
    window = epoch_of(corpus_at(folder))[1]
    assert (window.start, texts_of([window])) == (
        Cursor(epoch=0, window=1, lanes=((0, 2), (0, 2), (0, 2), (1, 0))),
        ["0-2", "0-3", "0-4", "6-2", "6-3", "6-4", "3-2", "3-3", "3-4"],
    )


def test_a_cursor_finds_its_window_without_the_finished_files(folder):
    corpus = corpus_at(folder)
    windows = [*islice(corpus.windows(Cursor()), 14)]
    assert windows[-1].start.epoch > 0
    for number, window in enumerate(windows[:-2]):
        assert [*islice(corpus.windows(window.start), 3)] == windows[number : number + 3]
    last = epoch_of(corpus)[-1]
    for path in {*map(str, folder.iterdir())} - {name for name, _ in last.records} - {str(folder / "train-2.jsonl")}:
        (folder / path).unlink()
    assert next(corpus.windows(last.start)) == last


@pytest.mark.parametrize("ending", ["", "/", "/train-*"])
def test_a_remote_corpus_equals_the_local_one_and_leaves_no_copy(ending, folder, bucket, tmp_path, monkeypatch):
    packed = folder / "train-3.jsonl"
    packed.with_suffix(".jsonl.gz").write_bytes(gzip.compress(packed.read_bytes()))
    packed.unlink()
    (folder / "README.md").write_text("About this corpus.")
    write_lines(folder / "test.jsonl", [{"text": "held out"}])
    for path in folder.iterdir():
        (at_url(bucket) / path.name).write_bytes(path.read_bytes())
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))

    local, remote = corpus_at(folder), corpus_at(bucket + ending)
    assert remote.digest() == local.digest() and remote.shards[0].name == f"{bucket}/train-0.jsonl"
    assert texts_of(epoch_of(remote)) == texts_of(epoch_of(local))
    assert not any(scratch.iterdir())


def test_a_remote_folder_without_data_is_named_by_its_url(bucket):
    (at_url(bucket) / "picture.bmp").write_bytes(b"")
    with pytest.raises(UserError, match=f"cannot tell the format of {bucket}"):
        corpus_at(bucket)
