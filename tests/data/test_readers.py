import csv
import gzip
import io
import json

import datasets
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_toolkit.data.formats import json_rows
from ds_toolkit.data.records import Reading
from ds_toolkit.data.sources.readers import file_source, folder_sources
from ds_toolkit.errors import UserError

ROWS = [{"prompt": 'Say "é", twice\nplease', "completion": "NA"}, {"prompt": "007", "completion": "null"}]
CSV = 'prompt,completion\n"Say ""é"", twice\nplease",NA\n\n007,null\n,\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n\n" for row in ROWS)
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def read(path, split="train", **options):
    return [record.fields for record in file_source(str(path), "--train_file", Reading(**options), split).read()]


def write(folder, **files):
    for name, text in files.items():
        (folder / name.replace("__", ".")).write_text(text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", LINES),
        ("a.json", LINES),
        ("a.txt", LINES),
        ("a.jsonl", "".join(json.dumps(row, indent=2) for row in ROWS)),
        ("a.JSON", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("a.json", f"```json\n// exported\n{json.dumps(ROWS)[:-1]},]\n```\n"),
        ("a.json", json.dumps({"version": 1, "data": ROWS})),
        ("a.json", json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
        *(
            ("a.json", pd.DataFrame(ROWS).to_json(orient=o, indent=n))
            for o in ("columns", "index", "split")
            for n in (0, 2)
        ),
        ("a.json", pd.DataFrame(ROWS).to_json(orient="table", index=False)),
        ("a.csv", CSV),
        ("a.txt", CSV),
        ("a.csv", CSV + CSV.splitlines()[0]),
        ("a.csv", pd.DataFrame(ROWS).to_csv()),
        ("a.csv", f"My prompts,\nExported,today\n,\n{CSV}"),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", CSV.replace(",N", ", N").replace(",n", ", n").replace(",c", ", c")),
        ("a.csv", 'sep=;\nprompt ; completion;\n"Say ""é"", twice\nplease";NA;\n007;null;\n'),
        ("a.tsv", 'prompt\tcompletion\n"Say ""é"", twice\nplease"\tNA\n007\tnull\n'),
    ],
)
def test_the_same_rows_however_they_are_saved(name, text, tmp_path):
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r"), ("utf-16", "\r\n"), ("cp1252", "\r\n")):
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert read(tmp_path / name) == ROWS
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress((tmp_path / name).read_bytes()))
        assert read(tmp_path / f"{name}.gz") == ROWS


CELLS = st.text(st.sampled_from('ab ,;\t|"\n\\é字{[0'), max_size=8).map("x{}".format)
TABLES = st.lists(st.fixed_dictionaries({"source": CELLS, "target": CELLS}), min_size=1, max_size=6)


@seeded
@given(rows=TABLES, mark=st.sampled_from(",;\t|"), quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_any_table_comes_back_as_it_was_written(rows, mark, quoting, tmp_path_factory):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter=mark, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    (path := tmp_path_factory.getbasetemp() / "table.csv").write_bytes(text.getvalue().encode())
    assert read(path, quoting=True if mark == "\t" else None) == rows


@seeded
@given(rows=TABLES, indent=st.sampled_from([None, 1]), is_array=st.booleans(), chunk=st.integers(1, 40))
def test_any_json_comes_back_whatever_the_chunks(rows, indent, is_array, chunk, tmp_path_factory):
    text = "\n".join(json.dumps(each, indent=indent) for each in ([rows] if is_array else rows))
    (path := tmp_path_factory.getbasetemp() / "rows.json").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        assert read(path) == rows


@seeded
@given(
    st.sampled_from(["csv", "tsv", "json", "txt"]),
    st.text('text,\t"\n{}[]:1 \0\ufeff', max_size=40).map(str.encode) | st.binary(),
)
def test_any_bytes_give_rows_or_one_message(tmp_path_factory, suffix, content):
    (path := tmp_path_factory.getbasetemp() / f"noise.{suffix}").write_bytes(content)
    try:
        assert all(isinstance(row, dict) for row in read(path))
    except UserError as error:
        assert path.name in str(error)


def test_quotes_in_a_tsv_that_quotes_nothing_are_text(tmp_path):
    text = 'text\tlabel\n"He left\t1\nsaid Ann."\t1\n'
    write(tmp_path, a__tsv=text + 'a 5" nail\t0\n', b__tsv=text, c__tsv=text + '"a 5"" nail"\t0\n')
    assert [row["text"] for row in read(tmp_path / "a.tsv")] == ['"He left', 'said Ann."', 'a 5" nail']
    assert [row["text"] for row in read(tmp_path / "c.tsv")] == ["He left\t1\nsaid Ann.", 'a 5" nail']
    with pytest.raises(UserError, match="--quoting"):
        read(tmp_path / "b.tsv")
    assert [len(read(tmp_path / "b.tsv", quoting=quoting)) for quoting in (True, False)] == [1, 2]


def test_a_cell_that_reads_like_a_name_is_no_header(tmp_path):
    write(tmp_path, a__csv="body,kind\nWho?,question\ntext,other\n", b__csv="text\nOne, two\nanswer\n")
    assert [row["body"] for row in read(tmp_path / "a.csv")] == ["Who?", "text"]
    assert read(tmp_path / "b.csv") == [{"text": "One, two"}, {"text": "answer"}]


def test_a_header_with_one_known_name(tmp_path):
    write(tmp_path, a__txt="text\tstars\nhello\t1\n", a__csv="Reviews, March\n\ntext,stars\nhello,1\n")
    assert read(tmp_path / "a.txt") == read(tmp_path / "a.csv") == [{"text": "hello", "stars": "1"}]


def test_plain_text_stays_text(tmp_path):
    write(tmp_path, a__txt="[1] one, two\n\n three\nquestion,answer\nfour\nfive\n")
    assert [row["text"] for row in read(tmp_path / "a.txt")][:3] == ["[1] one, two", " three", "question,answer"]


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [1, 2], "labels": [1, 2]},
        {"messages": [{"role": "user"}]},
        {"chosen_messages": [{"role": "user"}], "rejected_messages": [{"role": "user"}]},
        {"translation": {"en": "a", "ro": "b"}},
    ],
)
def test_one_row_is_no_dataframe(row, tmp_path):
    write(tmp_path, a__jsonl=json.dumps(row))
    assert read(tmp_path / "a.jsonl") == [row]


def test_aligned_files(tmp_path):
    write(tmp_path, a__source="one\n\ntwo\u2028!\n", a__target="eins\n\nzwei", b__en="one\n", b__de="eins\n")
    for name in ("a", "a.source", "a.target"):
        assert read(tmp_path / name) == [
            {"source": "one", "target": "eins"},
            {"source": "two\u2028!", "target": "zwei"},
        ]
    assert read(tmp_path / "b.en", languages=("de_DE", "en_XX")) == [{"source": "eins", "target": "one"}]
    with pytest.raises(UserError, match="--source_lang"):
        read(tmp_path / "b.en")
    write(tmp_path, a__target="eins\nzwei\n")
    with pytest.raises(UserError, match=r"3 lines and .* has 2"):
        read(tmp_path / "a.source")


def test_token_arrays(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", np.arange(5), np.arange(2, dtype=np.uint16))
    assert [row["input_ids"] for row in read(tmp_path / "a.npz", block_length=3)] == [[0, 1, 2], [3, 4], [0, 1]]
    np.save(tmp_path / "b.npy", np.arange(6).reshape(3, 2).T)
    assert [row["input_ids"] for row in read(tmp_path / "b.npy")] == [[0, 2, 4], [1, 3, 5]]
    np.savez(tmp_path / "c.npz", labels=[[-100, 2]], input_ids=[[1, 2]])
    assert read(tmp_path / "c.npz") == [{"input_ids": [1, 2], "labels": [-100, 2]}]
    np.savez(tmp_path / "c.npz", train=[1, 2], test=[3, 4])
    with pytest.raises(UserError, match="train, test"):
        read(tmp_path / "c.npz")
    np.save(tmp_path / "d.npy", np.array([[1], [1, 2]], dtype=object))
    with pytest.raises(UserError, match="savez"):
        read(tmp_path / "d.npy")


def test_folders_and_patterns_keep_splits_apart(tmp_path):
    write(tmp_path, train_10__txt="c", train_2__txt="b", dev__txt="d", test__txt="t", README__txt="no")
    assert read(tmp_path) == read(tmp_path / "train*") == [{"text": "b"}, {"text": "c"}]
    assert [record.fields for record in folder_sources(str(tmp_path), Reading())["validation"].read()] == [
        {"text": "d"}
    ]
    write(tmp_path, more__txt="m", train__py="", train__sh="")
    with pytest.raises(UserError, match="not clear which files"):
        read(tmp_path)
    (tmp_path / "more.txt").unlink()
    write(tmp_path, train__csv="text\nb")
    with pytest.raises(UserError, match="several formats"):
        read(tmp_path)


@pytest.mark.parametrize("marker", ["run.json", "metrics.jsonl", "tokenizer_config.json"])
def test_a_run_inside_a_data_folder_is_not_data(tmp_path, marker):
    (tmp_path / "rows.jsonl").write_text('{"text": "mine"}')
    (tmp_path / "out").mkdir()
    for name in (marker, "predictions.jsonl"):
        (tmp_path / "out" / name).write_text('{"text": "a model wrote this"}')
    assert read(tmp_path) == [{"text": "mine"}]
    assert read(tmp_path / "out" / "predictions.jsonl") == [{"text": "a model wrote this"}]


def test_parquet_and_saved_datasets(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == ROWS
    datasets.DatasetDict(train=table.select([0]), dev=table.class_encode_column("completion")).save_to_disk(
        tmp_path / "d"
    )
    assert read(tmp_path / "d", "validation") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": "a", "text": "b"}\n{"text": "a"}', "line 1: it has 'text' twice"),
        ("a.json", b'[{"text": "a"},\n 3]', "row 2 at line 2: a row must be an object"),
        ("a.json", b'[{"text": "a"},\n', "cut short"),
        ("a.json", b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "'train' and under 'test'"),
        pytest.param("a.json", b'{"a":' * 200 + b"1" + b"}" * 200, "nested more than 100", id="deep"),
        pytest.param("a.json", b"[" * 10**6, "nested more than 100", id="deeper"),
        pytest.param("a.txt", b"x" * (2**24 + 1), "line 1: it has more than", id="long"),
        ("a.csv", b"a,b\n1,2\n1,2,3\n", "line 3: 3 cells"),
        ("a.csv", b"text,label,\nyes, indeed,1,\n", "line 2: 4 cells"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', "line 2: a quote opens"),
        ("a.csv", b"a,a\n1,2\n", "two columns"),
        ("a.csv", b"text\ncaf\xc3\xa9\ncaf\xe9\n", "line 3: not UTF-8"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-9], "Cannot unpack"),
        ("a.parquet", b"nothing", "Parquet"),
        ("a.npz", b"nothing", "NumPy"),
        ("a.xlsx", b"", "CSV UTF-8"),
    ],
)
def test_a_broken_file_is_named_with_its_cause(name, content, phrase, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=phrase):
        read(tmp_path / name)
