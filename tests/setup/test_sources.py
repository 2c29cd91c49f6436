"""Several sources, documents, long rows and the validation split."""

import gzip
import json
from collections import Counter
from itertools import islice

import datasets
import pytest

from ds_toolkit.batching.batches import BatchFormat
from ds_toolkit.batching.steps import StepOrder
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.setup.job import build_job
from ds_toolkit.utils import hardware, notices
from tests.support import tiny
from tests.support.ranks import write_lines
from tests.support.tasks import shown, splits_of, task_for

PAIRS = [{"prompt": f"{number}=", "completion": str(number)} for number in range(20)]


def load(kind="llama", validation=None, train=None, **values):
    task = task_for(tiny.model(kind), do_train=True, **values)
    rows, said = splits_of(task, train=train, **({"validation": validation} if validation else {}))
    return task, rows, said


def job_of(**values):
    settings = Settings.of({"do_train": True, "global_batch_size": 2, "bf16": False} | values)
    with notices.held() as said:
        return build_job(settings, PRESETS["single"], World(hardware.CPU)), "\n".join(said)


def test_each_file_of_a_folder_has_its_own_shape(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"instruction": "I", "output": "O"}])
    write_lines(
        tmp_path / "b.jsonl", [{"conversations": [{"from": "human", "value": "H"}, {"from": "gpt", "value": "G"}]}]
    )
    (tmp_path / "c.csv").write_text("question,answer\nQ,A\n")
    task, rows, _ = load(train=tmp_path)
    assert shown(task, rows["train"]) == [
        "I\n[O</s>]",
        "User:\nH\nAssistant:\n[G</s>]\n".replace("User", "<s>User"),
        "Q\n[A</s>]",
    ]
    assert rows["train"].labels == ["a", "b", "c"]


def test_weights_are_passes_and_half_a_pass_meets_every_row_in_two_epochs():
    rows = load(train=(PAIRS[:4], PAIRS[4:10], PAIRS[10:]), train_weights=[2, 1, 0.5])[1]["train"]

    def epochs(batch_size, seed):
        order = StepOrder.over(rows, batch_size, seed, drop_last=False)
        return [int(row) for step in islice(order.endless(), 2 * len(order)) for row in step]

    drawn = epochs(3, seed=1)
    assert Counter(drawn) == dict.fromkeys(range(4), 4) | dict.fromkeys(range(4, 10), 2) | dict.fromkeys(
        range(10, 20), 1
    )
    assert drawn == epochs(7, seed=1) != epochs(3, seed=2)
    with pytest.raises(UserError, match="2 numbers for 1 source"):
        load(train=PAIRS, train_weights=[1, 2])


@pytest.mark.parametrize(("wanted", "count"), [(0.25, 5), (3, 3), (1, 1), (0.001, 1)])
def test_a_validation_split_depends_on_the_seed_alone(wanted, count):
    def held(**values):
        _, rows, _ = load(train=PAIRS, validation_split=wanted, **values)
        numbers = {split: each.column("number").tolist() for split, each in rows.items()}
        assert sorted(numbers["train"] + numbers["validation"]) == list(range(20))
        return numbers["validation"]

    assert len(held()) == count and held() == held(train_on_inputs=True, global_batch_size=3) != held(seed=1)


def test_a_validation_split_keeps_a_document_whole_and_leaves_rows_to_train_on():
    documents = [{"text": letter * 20} for letter in "abcd"]
    rows = load(train=documents, validation_split=1, long_rows="split", max_length=8)[1]
    assert (len(rows["train"]), len(rows["validation"]), len(set(rows["validation"].column("number")))) == (9, 3, 1)
    with pytest.raises(UserError, match="hold out 4 of 4"):
        load(train=documents, validation_split=4)


@pytest.mark.parametrize("length", [7, 8, 15, 16, 17, 30])
def test_splitting_trains_on_every_token_once(length):
    text = "abcdefghijklmnopqrstuvwxyz0123"[:length]
    task, rows, said = load(train=[{"text": text}], long_rows="split", max_length=8)
    pieces = rows["train"].take(range(len(rows["train"])))
    assert task.encoder.spell([token for piece in pieces for token in piece["input_ids"]]) == f"{text}</s>" and not said
    assert max(piece["source_size"] for piece in pieces) <= 8
    for packs in (False, True):
        batch = task.collator(pieces, BatchFormat(packs))
        assert task.encoder.spell(batch["targets"].tolist()) == f"{text[1:]}</s>"
    assert rows["train"].column("items").sum() == length


def test_cutting_and_dropping_count_what_they_lose():
    documents = [{"text": "a" * 19}, {"text": "b" * 4}]
    _, rows, said = load(train=documents, max_length=8, long_rows="cut")
    assert len(rows["train"]) == 2 and "loses 12 of 25 tokens, in 1 row" in said and "--long_rows split" in said
    _, rows, said = load(train=documents, max_length=8, long_rows="drop")
    assert len(rows["train"]) == 1 and "as too long: 20 of 25 tokens" in said
    with pytest.raises(UserError, match="every row"):
        load(train=documents, max_length=2, long_rows="drop")
    scored = load(train=documents, validation=(documents[:1], documents), max_length=8, long_rows="drop")[1]
    assert len(scored["validation"]) == 1
    with pytest.raises(UserError, match="cannot be learnt in pieces"):
        load("t5", train=PAIRS, long_rows="split")


@pytest.mark.parametrize(
    ("name", "unit", "texts"),
    [
        ("a.txt", None, ["ab", "cd", "ef"]),
        ("a.md", None, ["ab\ncd\n\nef\n"]),
        ("a.md", "line", ["ab", "cd", "ef"]),
        ("a.txt", "paragraph", ["ab\ncd", "ef"]),
        ("a.txt", "file", ["ab\ncd\n\nef\n"]),
    ],
)
def test_documents(tmp_path, name, unit, texts):
    (tmp_path / name).write_bytes(b"ab\r\ncd\r\n\r\nef\r\n")
    task, rows, said = load(train=tmp_path / name, document_per=unit)
    assert [task.encoder.decode(tokens) for tokens in rows["train"].values("input_ids")] == texts
    assert ("--document_per" in said) == (name == "a.txt" and unit is None)


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-200] + bytes(100) + data[-100:]]
)
def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, damage):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    digest = load(train=PAIRS)[1]["train"].digest()
    (path,) = tmp_path.rglob("*.arrow")
    path.write_bytes(damage(path.read_bytes()))
    _, rows, said = load(train=PAIRS)
    assert rows["train"].digest() == digest and "damaged" in said


def test_the_cache_key_covers_the_models_config(model_folder, tmp_path):
    file = write_lines(tmp_path / "pairs.jsonl", [{"sentence1": "a", "sentence2": "b", "label": n} for n in "xy"])
    jobs = [
        job_of(model_name_or_path=str(model_folder("bert", type_vocab_size=size)), train_file=str(file))[0]
        for size in (2, 1)
    ]
    assert [any(job.train.values("segments")) for job in jobs] == [True, False]


def test_labels_are_found_in_each_files_own_column(model_folder, tmp_path):
    files = [write_lines(tmp_path / f"{name}.jsonl", [{"text": "a", name: name}]) for name in ("label", "category")]
    job, _ = job_of(model_name_or_path=str(model_folder("bert")), train_file=[*map(str, files)])
    assert job.task.encoder.space.names == ("category", "label") and job.train.values("labels") == [[1], [0]]


def test_packing_keeps_the_tokens_of_a_step(model_folder, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", [{"text": "abc"}, {"text": "abcde"}])
    job, said = job_of(model_name_or_path=str(model_folder("llama")), train_file=str(file), packing=True, max_length=50)
    assert job.settings.global_batch_size == 2 * 50 // 5 and "20 rows" in said


def test_a_datasets_splits_may_be_named_and_sliced(model_folder, tmp_path):
    splits = {name: datasets.Dataset.from_list([{"body": "abc"}] * 10) for name in ("first", "second")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    values = {
        "dataset_train_split": "first[:20%]+second",
        "dataset_test_split": "first[-3:]",
        "dataset_text_field": "body",
    }
    job, _ = job_of(model_name_or_path=str(model_folder("llama")), dataset_name=str(tmp_path), **values)
    assert (len(job.train), len(job.validation)) == (12, 3)


@pytest.mark.exhaustive
def test_an_endless_line_is_refused_at_its_limit(tmp_path):
    with (tmp_path / "bomb.jsonl.gz").open("wb") as file:
        file.write(gzip.compress(json.dumps({"text": ""})[:-2].encode()) + gzip.compress(b"a" * 2**24) * 256)
    with pytest.raises(UserError, match=r"more than .* characters"):
        load(train=tmp_path / "bomb.jsonl.gz")
