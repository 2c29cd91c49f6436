import json

import datasets
import pytest

from ds_toolkit.data.readers import dataset_sources, file_source
from ds_toolkit.data.rows import load_rows
from ds_toolkit.errors import UserError
from tests import tiny
from tests.ranks import write_lines
from tests.tasks import task_for

ROWS = [{"prompt": 'Say "é", twice\nplease', "completion": "NA"}, {"prompt": "007", "completion": "null"}]
CSV = 'prompt,completion\n"Say ""é"", twice\nplease",NA\n\n007,null\n,\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS)


def read(path):
    return [record.fields for record in file_source(str(path), "--train_file").read()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.json", LINES),
        ("a.JSON", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.csv", CSV),
        ("a.csv", CSV.replace(",N", ", N").replace(",n", ", n").replace(",c", ", c")),
        ("a.csv", 'prompt ; completion\n"Say ""é"", twice\nplease";NA\n007;null\n'),
        ("a.tsv", 'prompt\tcompletion\n"Say ""é"", twice\nplease"\tNA\n007\tnull\n'),
    ],
)
def test_the_same_rows_however_they_are_saved(name, text, encoding, newline, tmp_path):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read(tmp_path / name) == ROWS


def test_parquet_text_and_saved_datasets(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS
    datasets.DatasetDict(validation=table).save_to_disk(tmp_path / "saved")
    assert [record.fields for record in dataset_sources(str(tmp_path / "saved"), None)["validation"].read()] == ROWS
    (tmp_path / "a.txt").write_text("one\n\n two\n")
    assert read(tmp_path / "a.txt") == [{"text": "one"}, {"text": " two"}]


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.json", b'[{"text": "a"},\n 3]', "row 2: a row must be an object"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "line 3: 3 cells"),
        ("a.csv", b'a,b\n1,"2\n', "double quotes"),
        ("a.csv", b"a,a\n1,2\n", "two columns"),
        ("a.csv", b"text\ncaf\xe9\n", "not UTF-8"),
        ("a.parquet", b"nothing", "Parquet"),
        ("a.xlsx", b"", "format"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(name, content, phrase, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=phrase):
        read(tmp_path / name)


def test_rows_are_tokenised_once_and_again_when_anything_changes(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "cached"}])
    calls = []

    def load(**values):
        task = task_for(tiny.model("gpt2"), **values)
        source = file_source(str(path), "--train_file")
        return load_rows(
            source,
            lambda fields: task.recognise(fields, source.name, "train"),
            lambda row: calls.append(row) or task.encode(row),
            task.identity(),
        )

    assert load().take([0]) == load().take([0]) and len(calls) == 1
    assert load(max_length=3).take([0])[0]["source_size"] == 3
    write_lines(path, [{"text": "cached"}, {"text": None}])
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: 'text' is missing"):
        load()
