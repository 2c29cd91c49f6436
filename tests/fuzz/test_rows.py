"""Files of rows: what a library wrote is read back, and anything else gives rows or one message."""

import bz2
import csv
import gzip
import io
import json
import lzma

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from ds_toolkit.data import fields
from ds_toolkit.data.formats import json_rows
from ds_toolkit.data.records import Reading
from ds_toolkit.data.sources.readers import file_source
from ds_toolkit.errors import UserError
from tests.fuzz.support import ODD_VALUES, array_header, damaged, fuzzed, mistyped, nested, outcome, saved, written

ROWS = [{"prompt": 'Say "é", twice\nplease', "completion": "NA"}, {"prompt": "007", "completion": "a\tb"}] * 2
FRAME = pd.DataFrame(ROWS)
EXPORTS = [json.loads(FRAME.to_json(orient=layout)) for layout in ("records", "columns", "index", "split", "table")]
JSON_FILES = [
    *(json.dumps(export, indent=indent) for export in EXPORTS for indent in (None, 1)),
    FRAME.to_json(orient="records", lines=True),
    '```json\n// mine\n[{"input_ids": [1, -2.5e+3]},\n# more\n"a text", 12345, true]\n```\n',
]
TABLE_FILES = [
    *(FRAME.to_csv(sep=mark, index=False) for mark in ",;\t|"),
    f"My title\n\n{FRAME.to_csv()}",
    f"```\nsep=;\n{FRAME.to_csv(sep=';', index=False)}```\n",
    'text\tlabel\n"He left\t1\na 5" nail\t0\n',
]


def scan(path, **options):
    """Every record, the bad ones too, or the refusal of the file."""
    return outcome(lambda: list(file_source(str(path), "--train_file", Reading(**options), "train").scan()), path.name)


def read(path, **options):
    return [record.fields for record in file_source(str(path), "--train_file", Reading(**options), "train").read()]


def assert_rows_or_message(path, **options):
    records = scan(path, **options)
    for place, row, problem in [] if isinstance(records, UserError) else records:
        assert place.startswith(("line ", "row ")) and all(isinstance(name, str) for name in row)
        assert problem is None or (not row and ". " in f"{problem}. " and len(problem) < 300 and "sys." not in problem)


def in_chunks(path, size):
    with pytest.MonkeyPatch.context() as patch, path.open(encoding="utf-8") as text:
        patch.setattr(json_rows, "_CHUNK", size)
        found = outcome(lambda: list(json_rows._Stream(text, path.name).records()), path.name)
    return repr(found)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@fuzzed(30)
@given(
    rows=st.lists(st.fixed_dictionaries({"text": st.text(max_size=6), "more": VALUES}), min_size=1, max_size=4),
    layout=st.sampled_from(["lines", "array", "keyed"]),
    indent=st.sampled_from([None, 0, "\t"]),
    chunk=st.integers(1, 64),
)
def test_any_values_that_json_wrote_come_back(rows, layout, indent, chunk, tmp_path):
    parts = {"lines": rows, "array": [rows], "keyed": [{"rows": rows}]}[layout]
    if layout == "lines":
        # Alone, a row that holds a list of objects is an export of those.
        rows = parts = [*rows, {"text": "the last"}]
    path = saved(tmp_path / "rows.json", "\n".join(json.dumps(part, indent=indent) for part in parts))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK", chunk)
        # As text, since NaN equals nothing.
        assert json.dumps(read(path)) == json.dumps(rows)


@fuzzed(60)
@given(content=damaged(JSON_FILES), chunk=st.integers(1, 40))
@example(content=b'[{"text": "a"}, 12345, -2.5e+3]', chunk=1)
@example(content=b'// mine\n```\n[{"text": "a"}]', chunk=1)
@example(content=b'[{"text": "a"}, {"text": "b"}, {"text": oops}, {"text": "a long one at the end"}]', chunk=8)
def test_chunks_change_neither_rows_nor_messages(content, chunk, tmp_path):
    path = saved(tmp_path / "rows.json", content.decode(errors="replace"))
    assert in_chunks(path, chunk) == in_chunks(path, 2**20)


@fuzzed(30)
@given(lines=st.lists(damaged([json.dumps(ROWS[0])]), min_size=1, max_size=3))
def test_a_broken_line_costs_no_other(lines, tmp_path):
    good = json.dumps(ROWS[1])
    broken = [line.decode(errors="replace").replace("\n", " ").replace("\r", " ") for line in lines]
    path = saved(tmp_path / "rows.jsonl", "".join(f"{good}\n{line}\n" for line in broken) + f"{good}\n")
    records = {record.place: record for record in scan(path, skips_bad_rows=True)}
    assert all(records[f"line {2 * at + 1}"].fields == ROWS[1] for at in range(len(lines) + 1))


@fuzzed(80)
@given(
    content=damaged(JSON_FILES) | mistyped(EXPORTS).map(json.dumps),
    suffix=st.sampled_from(["json", "txt"]),
    skips=st.booleans(),
)
@example(content='{"columns": [["a"]], "data": [[1]]}', suffix="json", skips=False)
@example(content='{"columns": [0], "data": [[1]]}', suffix="txt", skips=False)
@example(content=f'{{"{"k" * 5000}": 1, "{"k" * 5000}": 2}}\n{{"text": "a"}}', suffix="json", skips=False)
@example(content=f'[{{"text": {"9" * 5000}}}]', suffix="json", skips=False)
def test_damaged_json_gives_rows_or_one_message(content, suffix, skips, tmp_path):
    assert_rows_or_message(saved(tmp_path / f"rows.{suffix}", content), skips_bad_rows=skips)


def test_an_export_with_a_repeated_column_loses_none_in_silence(tmp_path):
    refusal = scan(saved(tmp_path / "rows.json", '{"columns": ["text", "text"], "data": [["a", "b"]]}'))
    assert "two columns are named 'text'" in str(refusal)


# Line ends become "\n", and a byte-order mark at the start of a line is taken for that of a joined file.
CELLS = st.text(st.sampled_from(',;|\t"\n \0\\#`\u2028\x85') | st.characters(codec="utf-8"), max_size=6).map(
    lambda text: text.replace("\r", "").replace("\ufeff", "")
)


@fuzzed(50)
@given(
    cells=st.lists(st.tuples(CELLS, CELLS, st.integers(0, 9).map(str)), min_size=1, max_size=4),
    mark=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_cells_that_csv_wrote_come_back_without_a_flag(cells, mark, quoting, end, encoding, tmp_path):
    names = ("source", "target", "id")
    csv.writer(text := io.StringIO(), delimiter=mark, quoting=quoting, lineterminator=end).writerows([names, *cells])
    found = outcome(lambda: read(saved(tmp_path / "rows.csv", text.getvalue().encode(encoding))))
    if isinstance(found, UserError):
        assert mark == "\t" and "--quoting" in str(found)
    else:
        assert found == [dict(zip(names, row, strict=True)) for row in cells]


@fuzzed(80)
@given(
    content=damaged(TABLE_FILES, ["sep=", 'sep="\n', "text", "\x1f"]),
    suffix=st.sampled_from(["csv", "tsv", "txt", "md"]),
    quoting=st.sampled_from([None, True, False]),
)
@example(content=f"{'n' * 5000},{'n' * 5000}\n1,2\n", suffix="csv", quoting=None)
def test_a_damaged_table_gives_rows_or_one_message(content, suffix, quoting, tmp_path):
    assert_rows_or_message(saved(tmp_path / f"rows.{suffix}", content), quoting=quoting)


TOKENS = np.arange(12).reshape(3, 4)
BINARY_FILES = {
    "npy": [written(np.save, array) for array in (TOKENS, TOKENS.T, TOKENS.ravel())],
    "npz": [written(np.savez, TOKENS, TOKENS), written(np.savez_compressed, input_ids=TOKENS, labels=TOKENS)],
    "parquet": [written(FRAME.assign(turns=[[{"role": "user"}]] * len(ROWS)).to_parquet, compression=None)],
    "csv.gz": [gzip.compress(TABLE_FILES[0].encode(), mtime=0)],
    "json.bz2": [bz2.compress(JSON_FILES[0].encode())],
    "json.xz": [lzma.compress(JSON_FILES[0].encode())],
}


@fuzzed(80)
@given(file=st.one_of(st.tuples(st.just(suffix), damaged(files)) for suffix, files in BINARY_FILES.items()))
@example(file=("npy", BINARY_FILES["npy"][0].replace(b"}", b" ")))
@example(file=("npz", BINARY_FILES["npz"][0].replace(b"PK\x01\x02-\x03-", b"PK\x01\x02-\x03\xff")))
@example(file=("parquet", BINARY_FILES["parquet"][0].replace(b"twice", b"tw\xffce")))
@example(file=("npy", array_header((1, 10**12))))
@example(file=("npy", array_header((2**32, 2**32))))
@example(file=("npy", array_header((2, 10**30), is_by_column=True)))
def test_a_damaged_binary_file_gives_rows_or_one_message(file, tmp_path):
    assert_rows_or_message(saved(tmp_path / f"rows.{file[0]}", file[1]))


def test_damaged_bzip2_is_not_blamed_on_permissions(tmp_path):
    assert "Cannot unpack" in str(scan(saved(tmp_path / "rows.json.bz2", b"BZh9 and no more")))


@pytest.mark.parametrize("first", [[], [1], ["a"]], ids=str)
def test_a_row_may_have_a_hundred_levels_whatever_comes_first(first, tmp_path):
    rows = [{"text": "a", "more": [*first, nested(levels - 2, "x")]} for levels in (100, 101)]
    allowed, refused = scan(saved(tmp_path / "rows.json", json.dumps(rows)))
    assert allowed.fields == rows[0] and "nested more than 100" in refused.problem


def test_a_cell_may_have_a_hundred_levels():
    assert fields.structured(json.dumps(nested(100, "x"))) == nested(100, "x")
    assert fields.structured(text := json.dumps(nested(101, "x"))) == text


@fuzzed(50)
@given(
    members=st.lists(st.integers(-(2**40), 2**40), min_size=1, max_size=30) | st.lists(CELLS, min_size=1, max_size=4)
)
def test_a_list_comes_back_from_a_cell_however_it_was_printed(members):
    for text in (json.dumps(members), str(members), str(np.array(members, dtype=object))):
        assert fields.structured(text) == members


@fuzzed(60)
@given(
    st.sampled_from(ODD_VALUES)
    | damaged(["[1 2 3]", "['a' \"b\"]", "[{'role': 'user', 'n': -1.5}]", "1,5e3"], ["0x", "...", "1j"]).map(
        lambda content: content.decode(errors="replace")
    )
)
@example(10**400)
def test_any_cell_gives_a_value_or_a_short_problem(value):
    number = fields.number_of(value)
    assert number is None or np.isfinite(number)
    for take, kind in ((fields.text_in, str), (fields.integers_in, list)):
        try:
            assert isinstance(take({"cell": value}, "cell"), kind)
        except fields.BadRowError as problem:
            assert "'cell'" in str(problem) and len(str(problem)) < 300
