"""From a user's bytes to text."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ds_toolkit.config.parsing import typed_values
from ds_toolkit.data.records import Reading
from ds_toolkit.data.sources.readers import file_source
from ds_toolkit.errors import UserError
from ds_toolkit.report.overview import describe_rows
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import open_text, read_settings_text
from tests.support import tiny
from tests.support.tasks import splits_of, task_for

POLISH = ("Gdzie jest mój portfel?", "Leży na stole w dużym pokoju, obok książki. Zażółć gęślą jaźń")
RUSSIAN = ("Где мой кошелёк?", "Он лежит на столе")
ROWS = {
    "cp1250": POLISH,
    "iso8859-2": POLISH,
    "cp1251": RUSSIAN,
    "koi8-r": RUSSIAN,
    "cp1252": ("Où est la crème brûlée ?", "Er sagte „Spaß“ für 5 €"),
    "mac-roman": ("Où est la crème brûlée ?", "Là, à côté du café"),
    "cp1254": ("Cüzdanım nerede?", "Masanın üstünde, kitabın yanında. Bir şey değil"),  # noqa: RUF001
    "shift_jis": ("財布はどこですか", "机の上にあります"),
    "gbk": ("我的钱包在哪里", "在桌子上"),
    "big5": ("我的錢包在哪裡", "在桌子上"),
    "euc_kr": ("지갑이 어디에 있어요", "책상 위에 있어요"),
    **dict.fromkeys(("utf-8", "utf-8-sig", "utf-16", "utf-32"), POLISH),
    **dict.fromkeys(("utf-16-le", "utf-16-be"), ("Where?", "Here")),
}


def table(path, rows, encoding):
    path.write_text("question;answer\n" + "".join(f"{';'.join(row)}\n" for row in rows), encoding, newline="\r\n")
    return path


def read(path, **options):
    return [tuple(record.fields.values()) for record in file_source(str(path), "--f", Reading(**options)).read()]


@pytest.mark.parametrize("encoding", ROWS)
def test_a_table_is_read_in_its_encoding(encoding, tmp_path):
    assert read(table(tmp_path / "a.csv", [ROWS[encoding]], encoding)) == [ROWS[encoding]]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250", "cp1251", "gbk"])
def test_the_only_row_beyond_ascii_may_be_anywhere_in_a_large_file(encoding, tmp_path):
    plain = [("Where is my wallet? " * 500, "It is on the table")] * 150
    for rows in ([*plain, ROWS[encoding]], [ROWS[encoding], *plain]):
        assert read(table(tmp_path / "a.csv", rows, encoding)) == rows


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from("ab \n~{}+-\x1b$(B")))
@example("~{ab~} +AGE-")
@example("<meta charset='iso-8859-2'> é")
@example("%PDF-1.4 é")
def test_valid_utf8_is_read_as_utf8(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "utf8.txt").write_bytes(text.encode())
    with notices.held() as said, open_text(path) as file:
        assert (file.read(), said) == (text, [])


@pytest.mark.parametrize("before", [0, 1, 5000])
def test_a_stray_byte_in_utf8_is_named_and_garbles_nothing(before, tmp_path):
    line = f"{POLISH[1]}\n".encode()
    (path := tmp_path / "a.txt").write_bytes(line * before + b"caf\xe9 au lait\n" + line * (5000 - before))
    with pytest.raises(UserError, match=rf"(?i)a\.txt, line {before + 1}: not UTF-8 text"):
        read(path)


def test_the_flag_overrules_and_the_overview_names_what_is_not_utf8(tmp_path):
    def overview(saved_in, **flags):
        task = task_for(tiny.model("gpt2", n_positions=512), **flags)
        rows, _ = splits_of(task, train=table(tmp_path / "a.csv", [POLISH], saved_in))
        text = task.encoder.decode(rows["train"].values("input_ids")[0])
        return describe_rows(rows["train"], counts_learnt=False), text

    described, text = overview("cp1250")
    assert described.endswith(", read as cp1250") and text == "\n".join(POLISH)
    described, text = overview("cp1250", encoding="latin-1")
    assert described.endswith(", read as latin-1") and text == "\n".join(POLISH).encode("cp1250").decode("latin-1")
    assert overview("utf-16")[0].endswith(", read as utf-16")
    assert "read as" not in overview("utf-8-sig")[0] + overview("utf-8", encoding="UTF8")[0]


def test_each_file_of_a_source_has_its_own_encoding(tmp_path):
    table(tmp_path / "a.csv", [POLISH], "cp1250")
    table(tmp_path / "b.csv", [RUSSIAN], "cp1251")
    table(tmp_path / "c.csv", [RUSSIAN], "utf-8")
    assert read(tmp_path) == [POLISH, RUSSIAN, RUSSIAN]
    assert file_source(str(tmp_path), "--f").other_encodings() == ["cp1250", "cp1251"]


def test_prompts_and_settings_are_read_the_same_way(tmp_path):
    (path := tmp_path / "prompt.txt").write_text(POLISH[1], "cp1250")
    with notices.held() as said:
        assert typed_values({"system_prompt": f"@{path}"}) == {"system_prompt": POLISH[1]}
    assert "is read as cp1250" in said[0]
    assert read_settings_text(str(path), 1000) == POLISH[1]
