"""From records to cached rows: shapes, bad rows, and what a dry run shows."""

import json

import pytest

from ds_toolkit.data import cache, workers
from ds_toolkit.data.records import Reading
from ds_toolkit.data.sources.readers import file_source, listed_source
from ds_toolkit.errors import UserError
from ds_toolkit.setup.rows import load_splits
from ds_toolkit.utils.notices import held
from tests.support import tiny
from tests.support.ranks import toolkit, write_lines
from tests.support.tasks import task_for

MODEL = tiny.model("gpt2", n_positions=512)
CALL = {"name": "add", "arguments": {"a": 1}}
CALLED = 'User:\nq\nAssistant:\n⟦{"name": "add", "arguments": {"a": 1}}</s>⟧\nTool:\n2\nAssistant:\n⟦a</s>⟧\n'


def load(source, **values):
    task = task_for(MODEL, **values)
    return task, load_splits({"train": [source]}, task)["train"]


def turns(*pairs, keys=("role", "content")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


def shared(*pairs):
    return {"conversations": turns(*pairs, keys=("from", "value"))}


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({" Source Text": "q", "TARGET-TEXT": "007"}, "q\n⟦007</s>⟧"),
        ({"question": "e\u0301", "context": "c", "answer": 5}, "c\né\n⟦5</s>⟧"),
        ({"instruction": "q", "context": "", "response": "a", "history": [["p", "r"]]}, "p\nr\nq\n⟦a</s>⟧"),
        (
            {"messages": [each | {"weight": float("nan")} for each in turns(("user", "q"), ("assistant", "a"))]},
            "<s>User:\nq\nAssistant:\n⟦a</s>⟧\n",
        ),
        (shared(("human", "q"), ("gpt", "a")) | {"system": "s"}, "<s>System:\ns\nUser:\nq\nAssistant:\n⟦a</s>⟧\n"),
        (
            {"messages": str(turns(("user", [{"type": "text", "text": "q"}]), ("assistant", "a")))},
            "<s>User:\nq\nAssistant:\n⟦a</s>⟧\n",
        ),
        (
            {
                "prompt": turns(("user", "q"), ("assistant", "b"), ("user", "r")),
                "completion": turns(("assistant", "a")),
            },
            "<s>User:\nq\nAssistant:\nb</s>\nUser:\nr\nAssistant:\n⟦a</s>⟧\n",
        ),
        (
            shared(("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "2"), ("gpt", "a")),
            f"<s>{CALLED}",
        ),
        (
            {
                "messages": turns(
                    ("user", "q"),
                    ("assistant", [{"type": "tool_calls", "value": json.dumps([CALL])}]),
                    *(("tool", "2"), ("assistant", "a")),
                )
            },
            f"<s>{CALLED}",
        ),
        (
            {
                "messages": [
                    *turns(("user", "q")),
                    {
                        "role": "assistant",
                        "content": None,
                        "tool_calls": [{"function": CALL | {"arguments": '{"a": 1}'}}],
                    },
                    *turns(("tool", "2"), ("assistant", "a")),
                ]
            },
            f"<s>{CALLED}",
        ),
    ],
)
def test_what_the_model_sees(row, shown):
    task, rows = load(listed_source("rows", [row]))
    assert task.encoder.show(rows.take([0])[0]) == shown


def test_a_call_is_learnt_where_the_template_rewrites_its_turn_and_a_weight_of_zero_is_not():
    task = task_for(MODEL)
    task.encoder.tokenizer.chat_template = (
        "{% for t in messages %}{{ t.role[0] }}:{{ '<think>' if loop.last and t.role == 'assistant' }}{{ t.content }}"
        "{% for call in t.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}</s>{% endfor %}"
        "{{ 'a:' if add_generation_prompt }}"
    )
    calling, last = {"role": "assistant", "tool_calls": [CALL]}, {"role": "assistant", "content": "b", "weight": 0}
    row = {"messages": [*turns(("user", "q")), calling, *turns(("tool", "2")), last]}
    rows = load_splits({"train": [listed_source("rows", [row])]}, task)["train"]
    text = task.encoder.show(rows.take([0])[0])
    assert text == 'u:q</s>a:⟦{"name": "add", "arguments": {"a": 1}}</s>⟧t:2</s>a:<think>b</s>'


def test_naming_one_column_of_an_instruction_keeps_the_others():
    source = listed_source("rows", [{"instruction": "q", "input": "i", "output": "a"}])
    for named in ({"source_column": "instruction"}, {"target_column": "output"}):
        task, rows = load(source, **named)
        assert task.encoder.show(rows.take([0])[0]) == "q\ni\n⟦a</s>⟧"


def test_what_a_template_or_a_text_model_would_lose_is_refused():
    task = task_for(MODEL)
    task.encoder.tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{% endfor %}"
    for turn, phrase in (({"tool_calls": [CALL]}, "tool turns"), ({"content": [{"type": "image"}]}, "'image'")):
        row = {"messages": [*turns(("user", "q")), {"role": "assistant"} | turn]}
        with pytest.raises(UserError, match=phrase):
            load_splits({"train": [listed_source("rows", [row])]}, task)["train"]


def test_bad_rows_stop_the_run_or_are_counted(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text('{"prompt": "a"}\n{"prompt": "b", "completion": ""}\n{broken\n{"prompt": "c", "completion": "d"}\n')
    with pytest.raises(UserError, match=r"a\.jsonl, line 1: 'completion' is missing.*--skip_bad_rows"):
        load(file_source(str(path), "--train_file"))
    with held() as notices:
        _, rows = load(file_source(str(path), "--train_file", Reading(skips_bad_rows=True)))
    assert [record.fields["prompt"] for record in rows.records()] == ["b", "c"]
    assert "Skipped 2 bad rows" in notices[0] and "line 1: 'completion' is missing" in notices[0]
    assert "empty answer" in notices[1] and "line 2" in notices[1]


def test_rows_are_tokenised_once_and_again_when_anything_changes(tmp_path, monkeypatch):
    path, calls, write = write_lines(tmp_path / "a.jsonl", [{"text": "cached"}]), [], cache._write
    monkeypatch.setattr(cache, "_write", lambda *arguments: calls.append(1) or write(*arguments))

    def size(**values):
        return load(file_source(str(path), "--train_file"), **values)[1].take([0])[0]["source_size"]

    assert (size(), size(), len(calls), size(max_length=3)) == (7, 7, 1, 3)
    write_lines(path, [{"text": "new"}])
    assert size() == 4


def test_a_tokenizers_last_call_is_no_part_of_the_key():
    """Only the rank that tokenises would have another, and the ranks would take each other for different machines."""
    task = task_for(MODEL)
    task.encoder.tokenizer.backend_tokenizer.enable_padding(length=8)
    before = task.encoder.identity()
    task.encoder.tokenise(2, text="some words")
    assert task.encoder.identity() == before


def test_workers_keep_the_order_and_find_the_first_bad_row(monkeypatch):
    monkeypatch.setattr(workers, "_CHUNK_ROWS", 3)
    records = [{"text": f"row {number}"} for number in range(50)]
    task, rows = load(listed_source("rows", records), preprocessing_num_workers=3)
    assert [{"text": task.encoder.decode(tokens)} for tokens in rows.values("input_ids")] == records
    records[20] = records[40] = {"text": None}
    with pytest.raises(UserError, match="row 21: 'text' is missing"):
        load(listed_source("rows", records), preprocessing_num_workers=3)


@pytest.mark.slow
def test_a_dry_run_shows_rows_and_needs_no_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    MODEL.config.save_pretrained("model")
    tiny.tokenizer().save_pretrained("model")
    write_lines("a.jsonl", [{"id": 1, "prompt": "q", "completion": "a" * length} for length in (1, 2, 3, 30)])
    result = toolkit(
        "train", "--dry_run", "--json", ranks=2, model_name_or_path="model", train_file="a.jsonl", max_length=9
    )
    figures = json.loads(result.succeeded().out)["train"]
    assert [each["text"] for each in figures["examples"]] == ["q⟦a</s>⟧", "q⟦aa</s>⟧", "q⟦aaaaaaaa⟧"]
    assert (figures["rows_cut"], figures["tokens_per_row"]["most"], figures["learnt_tokens"]) == (1, 9, 17)
    assert "prompt -> completion; not read: id" in result.err and not (tmp_path / "runs").exists()
