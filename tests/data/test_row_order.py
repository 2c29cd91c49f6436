"""The order of a file's rows, and of a source's files, changes no row and no decision."""

import json
import random
from collections import Counter
from functools import partial

import pandas as pd
import pytest

from ds_toolkit.config.settings import Settings
from ds_toolkit.data import survey
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.records import Source
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.data.schemas.image_rows import with_images
from ds_toolkit.data.schemas.labelled import labelled_columns
from ds_toolkit.data.schemas.preferences import judged_schema, pair_schema
from ds_toolkit.data.schemas.prompts import prompt_schema
from ds_toolkit.data.sources.readers import file_source, listed_source
from ds_toolkit.data.survey import group_by_schema
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import open_model
from ds_toolkit.tasks.choose import choose_task
from tests.support import tiny
from tests.support.ranks import write_lines
from tests.support.tasks import shown, splits_of, task_for

MODEL = tiny.model("gpt2", n_positions=512)
ASKED, GOOD, BAD = (
    {"role": role, "content": text} for role, text in (("user", "q"), ("assistant", "yes"), ("assistant", "no"))
)
QUESTION, INSTRUCTION = {"question": "q", "answer": "a"}, {"instruction": "q", "output": "a"}
CHAT, PAIR = {"messages": [ASKED, GOOD]}, {"prompt": "q", "chosen": "yes", "rejected": "no"}
WHOLE = {"prompt": "q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}
ANSWERS_ALONE = {"prompt": "q", "chosen": [GOOD], "rejected": [BAD]}
SUPERVISED = [
    *(QUESTION | extra for extra in ({}, {"context": "c"}, {"answer": None}, {"system": "s"})),
    *(INSTRUCTION | extra for extra in ({}, {"input": "i"}, {"system": "s"}, {"history": [["p", "r"]]})),
    *(CHAT | extra for extra in ({}, {"tools": [{"name": "add"}]}, {"system": "s"}, {"messages": [{"role": "x"}]})),
    {"text": "t"},
    {"prompt": "q", "completion": "a"},
    {"prompt": [ASKED], "completion": [GOOD]},
    {"input_ids": [5, 6]},
    {"input_ids": [5, 6], "labels": [-100, 6]},
]
PAIRS = [
    *(PAIR | extra for extra in ({}, {"margin": 2}, {"prompt": [ASKED]}, CHAT, {"messages": [ASKED]})),
    WHOLE,
    ANSWERS_ALONE,
    {"chosen": "q r yes", "rejected": "q r no", "note": "n"},
    {"chosen": "yes", "rejected": "no", "note": "n"},
]
PLAIN, AS_CHAT = Settings.of({}), Settings.of({"apply_chat_template": True})


def for_images(fields, source):
    return with_images(partial(recognise, settings=AS_CHAT, source=source, needs_targets=True), fields, AS_CHAT)


# Each way to recognise a file, and the rows that files are drawn from.
READINGS = {
    "text": (lambda fields, source: recognise(fields, PLAIN, source, True), SUPERVISED),
    "chat": (lambda fields, source: recognise(fields, AS_CHAT, source, True), SUPERVISED),
    "test": (lambda fields, source: recognise(fields, PLAIN, source, False), SUPERVISED),
    "grpo": (lambda fields, source: prompt_schema(fields, PLAIN, source), SUPERVISED),
    "reward": (lambda fields, source: pair_schema(fields, Settings.of({"task": "reward"}), source), PAIRS),
    "kto": (
        lambda fields, source: judged_schema(fields, PLAIN, source),
        [QUESTION | extra for extra in ({}, {"label": True}, {"label": "maybe"}, {"kto_tag": 0}, {"label": 3})],
    ),
    "labels": (
        lambda fields, source: labelled_columns(fields, PLAIN, source).schema(None),
        [{"text": "t"} | extra for extra in ({}, {"label": "a"}, {"text_pair": "u"}, {"score": 0.5})],
    ),
    "images": (
        for_images,
        [QUESTION, QUESTION | {"images": []}, QUESTION | {"image": "a.png"}, {"file_name": "a.png", "text": "t"}],
    ),
}


def outcome(path, recognise):
    """The shape of a file with the count of each example and each bad row's problem, or else its refusal."""
    try:
        ((file, shape, columns),) = group_by_schema(file_source(str(path), "--train_file"), recognise)
    except UserError as refusal:
        return str(refusal)
    found = Counter()
    for record in file.read():
        try:
            found[repr(shape.example(record.fields))] += 1
        except BadRowError as problem:
            found[f"bad: {problem}"] += 1
    return shape.description, list(columns), found


def write_csv(path, rows, columns):
    cells = [{name: json.dumps(cell) if isinstance(cell, list) else cell for name, cell in row.items()} for row in rows]
    pd.DataFrame(cells, columns=columns, dtype=object).to_csv(path, index=False)


@pytest.mark.parametrize("reading", READINGS)
def test_any_order_of_a_files_rows_gives_the_same_examples(reading, tmp_path):
    recognise, pool = READINGS[reading]
    draw, read = random.Random(reading), 0
    for _ in range(12):
        # Neighbours in the pool are alike, and so often make a file that can be read.
        start = draw.randrange(len(pool))
        kinds = [*pool[start : start + 2], *draw.sample(pool, draw.choice([0, 1]))]
        rows = [row | {"id": at} for row in kinds for at in range(draw.choice([1, 3, 101]))]
        columns, path = sorted({name for row in rows for name in row}), tmp_path / draw.choice(["a.jsonl", "a.csv"])
        outcomes = []
        for order in (rows, rows[::-1], draw.sample(rows, len(rows))):
            if path.suffix == ".csv":
                write_csv(path, order, columns)
            else:
                write_lines(path, order)
            outcomes.append(outcome(path, recognise))
        assert outcomes[0] == outcomes[1] == outcomes[2]
        read += not isinstance(outcomes[0], str)
    assert read >= 3


def learnt(*sources, split="train", **flags):
    task = task_for(MODEL, **flags)
    return Counter(shown(task, splits_of(task, **{split: sources})[0][split]))


def test_a_column_that_first_appears_in_row_101_is_read(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [QUESTION] * 100 + [QUESTION | {"context": "c"}] * 900)
    assert learnt(path) == {"q\n[a</s>]": 100, "c\nq\n[a</s>]": 900}


def test_a_long_file_is_surveyed_once_and_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(survey, "_CACHED_FROM_ROWS", 5)
    rows = [QUESTION | {"image": None}] * 20 + [QUESTION | {"image": b"bytes"}]
    pd.DataFrame(rows).to_parquet(path := tmp_path / "a.parquet")

    def surveyed():
        file, read = file_source(str(path), "--train_file"), []

        def scan():
            for record in file.scan():
                read.append(record)
                yield record

        return survey.survey_of(Source(file.name, scan, file.digest)), len(read)

    (cold, cold_rows), (warm, warm_rows) = surveyed(), surveyed()
    assert cold == warm and (cold_rows, warm_rows) == (6 + 21, 6)
    assert for_images(warm.fields, "rows").description.startswith("image, ")
    for stored in survey.cache_folder("rows").glob("*.survey"):
        stored.write_text("{")
    assert surveyed() == (cold, cold_rows)


@pytest.mark.parametrize("step", [1, -1])
def test_rows_of_another_layout_are_refused_as_such(step):
    with pytest.raises(UserError, match=r"columns 'question', 'answer', and the file is read as chat in messages\."):
        learnt(([QUESTION] * 101 + [CHAT])[::step])


@pytest.mark.parametrize("step", [1, -1])
def test_any_row_of_a_test_file_may_lack_its_answer(step):
    task = task_for(MODEL)
    rows = splits_of(task, test=([{"question": "q"}] * 101 + [QUESTION])[::step])[0]["test"]
    assert rows.values("reference") == ([None] * 101 + ["a"])[::step]


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("usual", "odd", "phrase"), [(WHOLE, ANSWERS_ALONE, "lacks the prompt's"), (ANSWERS_ALONE, WHOLE, "turns too")]
)
def test_a_pair_is_never_read_without_its_prompt_or_with_it_twice(usual, odd, phrase, step):
    with pytest.raises(UserError, match=f"{phrase}.*unlike in most rows"):
        learnt([usual, usual, odd][::step], task="simpo")


@pytest.mark.parametrize("step", [1, -1])
def test_each_file_of_a_folder_is_read_by_its_own_rows(step, tmp_path):
    def folder(name, *rows):
        (tmp_path / name).mkdir()
        for at, row in enumerate(rows[::step]):
            write_lines(tmp_path / name / f"{at}.jsonl", [row])
        return tmp_path / name

    ids = tiny.tokenizer()("qa").input_ids
    assert learnt(folder("ids", {"input_ids": ids}, {"input_ids": ids, "labels": [-100, ids[1]]})) == (
        learnt([{"input_ids": ids}]) + Counter(["q[a]"])
    )
    assert learnt(folder("pairs", WHOLE, ANSWERS_ALONE), task="simpo") == learnt([WHOLE] * 2, task="simpo")


@pytest.mark.parametrize("step", [1, -1])
def test_the_task_follows_from_all_rows_of_all_files(step, model_folder):
    def task_of(kind, *files):
        settings = Settings.of({"model_name_or_path": str(model_folder(kind)), "do_train": True})
        parts = [listed_source("rows", rows[::step]) for rows in files[::step]]
        return choose_task(open_model(settings), settings, Source.joined(parts)).name

    labelled = [{"text": "t", "label": label} for label in "ab"]
    assert task_of("llama", [PAIR] * 101 + [PAIR | {"completion": "a"}]) == "causal_lm"
    assert task_of("llama", [PAIR], [WHOLE | CHAT]) == "dpo"
    assert task_of("llama", labelled, [{"text": "t"}]) == "causal_lm"
    with pytest.raises(UserError, match="choose with --task"):
        task_of("bert", labelled, [{"anchor": "a", "positive": "b"}])


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    ("name", "header", "lines", "last"),
    [
        # A table, though its first 200 rows are ragged.
        ("a.txt", "question,answer\n", ["q,a,b"] * 200 + ["q,a"] * 201, QUESTION),
        # Prose, though its first 200 rows have two cells each.
        ("a.csv", "text\n", ["a,b"] * 200 + ["c"], {"text": "c"}),
        # A row that begins with the name of a column is no header.
        ("a.csv", "text\n", ["Question, anyone?", "Yes, here", "c"], {"text": "c"}),
        ("a.txt", "", ['{"id2": 1}', "broken", *[json.dumps(QUESTION)] * 3], QUESTION),
    ],
)
def test_a_files_format_follows_from_all_its_lines(name, header, lines, last, step, tmp_path):
    (tmp_path / name).write_text(header + "".join(f"{line}\n" for line in lines[::step]))
    records = list(file_source(str(tmp_path / name), "--train_file").scan())[::step]
    assert len(records) == len(lines) and records[-1].fields == last


def test_rows_whose_columns_never_repeat_meet_a_limit(monkeypatch):
    monkeypatch.setattr(survey, "MOST_COLUMNS", 3)
    with pytest.raises(UserError, match="row 4: the rows have more than 3 columns"):
        survey.survey_of(listed_source("rows", [{str(at): "t"} for at in range(9)]))
