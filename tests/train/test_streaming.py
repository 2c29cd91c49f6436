"""--streaming trains the same model as reading the rows beforehand, under any strategy and across a resume."""

import json
import os
from functools import partial

import pytest

from ds_toolkit.data import workers
from ds_toolkit.utils.urls import at_url
from tests.support import object_store, reference, tiny
from tests.support.fault_injection import with_small_windows
from tests.support.parity import check
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


def sharded(rows, folder, size=5):
    folder.mkdir()
    for start in range(0, len(rows), size):
        write_lines(folder / f"part-{start}.jsonl", rows[start : start + size])
    return folder


@pytest.fixture
def streamed(job, tmp_path):
    def make(kind="llama"):
        values, rows = job(kind)
        return values | {"train_file": sharded(rows, tmp_path / "corpus"), "streaming": True, "max_steps": 6}, rows

    return make


def train(values, ranks=1, **changes):
    return toolkit("train", ranks=ranks, inject=with_small_windows, **values | changes)


def weights_in(folder):
    return reference.weights(tiny.load(folder))


@pytest.mark.parametrize(
    ("strategy", "ranks", "kind"), [("zero3", 2, "llama"), ("single", 1, "t5"), exhaustive("pipeline", 2, "llama")]
)
def test_in_file_order_a_stream_equals_one_process(strategy, ranks, kind, streamed):
    values, rows = streamed(kind)
    result = train(values, ranks, strategy=strategy).succeeded()
    check(values, rows)
    assert [line["epoch"] for line in read_lines(values["output_dir"] / "metrics.jsonl")][2::3] == [1, 2]
    stream = read_json(values["output_dir"] / "run.json")["stream"]
    assert (stream["files"], stream["rows"]) == (5, 2 * len(rows)) and "streamed from 5 files" in result.out


@pytest.mark.parametrize("drops_last", [False, exhaustive(True)])
def test_a_shuffled_stream_resumes_at_any_step_on_other_ranks(drops_last, streamed, tmp_path):
    values, rows = streamed()
    values |= {"train_sampling_strategy": "random", "global_batch_size": 5, "max_steps": 8, "seed": 7}
    values |= {"dataloader_drop_last": drops_last}
    train(values, save_strategy="steps", save_steps=1, save_total_limit=8).succeeded()
    whole, epoch = values["output_dir"], 4 if drops_last else 5
    tokens = [line["tokens"] for line in read_lines(whole / "metrics.jsonl")]
    assert drops_last or sum(tokens[:epoch]) == sum(len(row["input_ids"]) for row in rows)
    assert tokens[:3] != tokens[epoch : epoch + 3]
    for step, ranks, strategy in ((2, 2, "zero2"), (epoch, 1, "single"), (epoch + 1, 1, "single")):
        resumed = {"output_dir": tmp_path / str(step), "resume_from_checkpoint": whole / f"checkpoint-{step}"}
        train(values, ranks, strategy=strategy, **resumed).succeeded()
        assert reference.distance(weights_in(resumed["output_dir"]), weights_in(whole)) < reference.TOLERANCE
        assert read_json(resumed["output_dir"] / "run.json")["stream"] == read_json(whole / "run.json")["stream"]


def test_a_remote_corpus_is_never_downloaded_whole(streamed, bucket, store_port):
    values, rows = streamed()
    for path in values["train_file"].iterdir():
        (at_url(bucket) / path.name).write_bytes(path.read_bytes())
    result = train(values, train_file=bucket, environment=object_store.environment(store_port)).succeeded()
    check(values, rows)
    assert "Downloading" not in result.err


def test_a_bad_row_further_on_stops_the_run_and_loses_nothing(streamed):
    values, rows = streamed()
    values |= {"strategy": "ddp", "save_strategy": "steps"}
    with (values["train_file"] / "part-15.jsonl").open("a") as file:
        file.write("{cut off\n")
    train(values, 2).refused("part-15.jsonl, line 6", "--skip_bad_rows", "checkpoint-1")
    result = train(values, 2, skip_bad_rows=True, resume_from_checkpoint="latest").succeeded()
    check(values, rows)
    assert result.out.count("Further on in the stream: Skipped 1 bad row") == 1 and "2 skipped" in result.out


def test_a_column_that_first_comes_further_on_is_read(job, tmp_path):
    rows = [{"instruction": f"task {n}", "output": "done"} | ({"input": "this"} if n > 12 else {}) for n in range(20)]
    values = job()[0] | {"max_steps": 2}
    train(values, train_file=write_lines(tmp_path / "whole.jsonl", rows), output_dir=tmp_path / "whole").succeeded()
    train(values, train_file=sharded(rows, tmp_path / "corpus"), streaming=True).succeeded()
    assert weights_in(values["output_dir"]).equal(weights_in(tmp_path / "whole"))


def test_a_changed_corpus_does_not_resume_unasked(streamed):
    values, rows = streamed()
    train(values, max_steps=1, save_strategy="steps").succeeded()
    write_lines(values["train_file"] / "part-99.jsonl", rows[:1])
    train(values, resume_from_checkpoint="latest").refused("the training rows differ", "--allow_changes")


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"max_steps": None}, "needs --max_steps"),
        ({"train_file": "missing"}, "--train_file"),
        ({"train_file": "s3://key:secret@runs/corpus"}, "may be a secret"),
        ({"validation_split": 0.1}, "a stream does not know"),
        ({"global_batch_size": 24, "dataloader_drop_last": True}, "has no full step"),
    ],
)
def test_what_a_stream_cannot_do_is_refused(changes, phrase, streamed):
    train(streamed()[0], **changes).refused(phrase)


def test_a_task_that_needs_all_rows_is_refused(job, tmp_path):
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    train(job()[0], train_file=pairs, streaming=True, max_steps=1).refused("--streaming and the task dpo")


def record_tokenised_rows(folder):
    """Make each rank write the numbers of the rows that it tokenises to a file of its own."""
    encode, workers._CHUNK_ROWS = workers._encode_chunk, 4

    def recording(function, chunk):
        with (folder / f"rank-{os.environ['RANK']}").open("a") as file:
            file.writelines(f"{number}\n" for number, _ in chunk)
        return encode(function, chunk)

    workers._encode_chunk = recording


def test_the_ranks_share_the_tokenising_of_a_whole_file(job, tmp_path):
    rows = [{"text": f"{tmp_path.name} {number}"} for number in range(30)]
    values = job()[0] | {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "dry_run": True}
    result = toolkit("train", "--json", ranks=3, inject=partial(record_tokenised_rows, tmp_path), **values).succeeded()
    assert json.loads(result.out)["train"]["rows"] == 30
    for rank in range(3):
        assert read_lines(tmp_path / f"rank-{rank}") == [number for number in range(30) if number // 4 % 3 == rank]
