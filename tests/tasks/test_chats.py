"""Chats as people store them, and what is learnt of them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from ds_toolkit.errors import UserError
from tests.support import tiny
from tests.support.tasks import shown, splits_of, task_for
from tests.support.templates import REASONS

ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
TURNS = "<s>user:Q<pad><s>assistant:[A<pad>]"
CALLS = tiny.TEMPLATE.replace("<pad>", "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<pad>")


def learnt(rows, template=tiny.TEMPLATE, **values):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    task = task_for(tiny.model("llama"), tokenizer, do_train=True, **values)
    splits, said = splits_of(task, train=rows if not isinstance(rows, dict) else [rows])
    return shown(task, splits["train"]), said


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "completion": "A"},
        {"question": "Q", "answer": "A"},
        {"instruction": "Q", "input": "", "output": "A"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    ],
)
def test_every_shape_becomes_turns_and_gets_the_system_prompt(row):
    assert learnt(row, apply_chat_template=True) == ([TURNS], "")
    assert learnt(row, system_prompt="S")[0] == [f"<s>system:S<pad>{TURNS}"]
    assert learnt(row | {"system": "Own"}, system_prompt="S")[0] == [f"<s>system:Own<pad>{TURNS}"]


def test_an_instruction_keeps_its_history_as_turns():
    row = {"instruction": "Q", "output": "A", "history": [["q", "a"]]}
    assert learnt(row, apply_chat_template=True)[0] == [f"<s>user:q<pad><s>assistant:[a<pad>]{TURNS}"]


def test_plain_rows_go_through_a_template_unless_there_is_none_or_it_is_turned_off():
    row = {"question": "Q", "answer": "A"}
    assert learnt(row) == ([TURNS], "")
    assert learnt(row, apply_chat_template=False) == (["Q\n[A</s>]"], "") == learnt(row, template=None)
    assert "no questions to make a chat of" in learnt({"text": "abc"}, system_prompt="S")[1]


def test_prompts_are_learnt_on_request():
    everything = ["<s>[user:Q<pad><s>assistant:A<pad>]"]
    assert learnt({"prompt": "12", "completion": "3"}, None, train_on_inputs=True)[0] == ["1[23</s>]"]
    assert learnt({"messages": [ASKED, ANSWERED]}, train_on_inputs=True)[0] == everything
    assert learnt({"messages": [ASKED, ANSWERED]}, assistant_only_loss=False)[0] == everything
    # TRL learns the completion alone of such rows, whatever that flag says.
    assert learnt({"prompt": [ASKED], "completion": [ANSWERED]}, assistant_only_loss=False)[0] == [TURNS]


@pytest.mark.parametrize("key", ["text", "value"])
def test_content_in_parts(key):
    turns = [each | {"content": [{"type": "text", key: each["content"]}]} for each in (ASKED, ANSWERED)]
    assert learnt({"messages": [turns[0], turns[1] | {"loss_weight": 1.0}]})[0] == [TURNS]


@pytest.mark.parametrize("off", [{"loss_weight": 0}, {"weight": 0.0}, {"train": False}])
def test_a_turn_of_weight_zero_is_not_learnt(off):
    row = {"messages": [ASKED, ANSWERED | off, ASKED, ANSWERED]}
    assert learnt(row)[0] == [f"<s>user:Q<pad><s>assistant:A<pad>{TURNS}"]
    assert "assistant:]A<pad>[" in learnt(row, train_on_inputs=True)[0][0]


def test_a_question_of_weight_one_is_learnt():
    assert learnt({"messages": [ASKED | {"weight": 1}, ANSWERED]})[0] == ["<s>user:[Q<pad>]<s>assistant:[A<pad>]"]


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"loss_weight": 0.5}, "Give 0 or 1"),
        ({"weight": 1, "train": False}, "weights that differ"),
        ({"content": [{"type": "image", "url": "a.png"}]}, "a model that takes images"),
        ({"tool_calls": [{"name": "f", "arguments": {"a": 1}}]}, "cannot write tool turns"),
    ],
)
def test_what_cannot_be_honoured_is_refused(change, phrase):
    with pytest.raises(UserError, match=phrase):
        learnt({"messages": [ASKED, ANSWERED | change]})


def test_tool_calls_from_parquet_keep_their_own_arguments(tmp_path):
    calls = [{"name": "scan", "arguments": {"port": 1}}, {"name": "add", "arguments": {"left": 2}}]
    rows = [{"messages": [ASKED, ANSWERED | {"content": "", "tool_calls": [{"function": call}]}]} for call in calls]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "calls.parquet")
    assert learnt(tmp_path / "calls.parquet", CALLS)[0] == [TURNS.replace("A", json.dumps(call)) for call in calls]


def test_a_template_may_want_arguments_as_a_string():
    template = CALLS.replace("c.function | tojson", "c.function.name + c.function.arguments")
    call = {"type": "tool_call", "value": '{"name": "f", "arguments": {"a": 1}}'}
    assert learnt({"messages": [ASKED, ANSWERED | {"content": [call]}]}, template)[0] == [
        TURNS.replace("A", 'f{"a": 1}')
    ]


@pytest.mark.parametrize(
    "answer",
    [
        {"reasoning_content": "R"},
        {"content": "<think>R</think>A"},
        {"content": [{"type": "reasoning", "value": "R"}, {"type": "text", "value": "A"}]},
    ],
)
def test_reasoning_is_learnt_in_every_turn(answer):
    thought = TURNS.replace("A", "<think>R</think>A")
    rows, said = learnt({"messages": [ASKED, ANSWERED | answer] * 2}, REASONS)
    assert rows == [f"{thought}\n\nand\n\n<s>user:Q<pad><s>assistant:A<pad>{thought}"] and "as a branch" in said


def test_reasoning_that_a_template_ignores_opens_the_answer():
    rows, said = learnt({"messages": [ASKED, ANSWERED | {"reasoning_content": "R"}]})
    assert rows == [TURNS.replace("A", "<think>\nR\n</think>\n\nA")] and "in 1 row of rows (row 1)" in said


@pytest.mark.parametrize(
    ("content", "reasoning"),
    [("<think>S</think>A", "R\n\nS"), ("S</think>A", "R\n\nS"), ("<think>\n\n</think>A", "R")],
)
def test_reasoning_in_both_a_field_and_the_text_is_all_learnt(content, reasoning):
    row = {"messages": [ASKED, ANSWERED | {"reasoning_content": "R", "content": content}]}
    assert learnt(row)[0] == [TURNS.replace("A", f"<think>\n{reasoning}\n</think>\n\nA")]
    assert learnt(row, REASONS)[0] == [TURNS.replace("A", f"<think>{reasoning}</think>A")]


@pytest.mark.parametrize("template", [tiny.TEMPLATE, REASONS])
def test_reasoning_that_the_text_repeats_is_learnt_once(template):
    row = {"messages": [ASKED, ANSWERED | {"reasoning_content": "R", "content": "<think>R</think>A"}]}
    assert learnt(row, template)[0] == [TURNS.replace("A", "<think>R</think>A")]


def test_tools_that_a_template_has_no_place_for_are_refused():
    with pytest.raises(UserError, match="no place for the tools' descriptions"):
        learnt({"messages": [ASKED, ANSWERED], "tools": [{"name": "f"}]})


def test_a_turn_that_ends_with_the_next_role_learns_that():
    template = "{% for m in messages %}{{ '<pad>' if m.role == 'user' else '<s>' }}{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<s>{% endif %}"
    assert learnt({"messages": [ASKED, ANSWERED] * 2}, template)[0] == ["<pad>Q<s>[A<pad>]Q<s>[A<pad>]"]


def test_only_a_real_answer_is_called_empty():
    assert "An empty answer is learnt from 1 row" in learnt({"prompt": "Q", "completion": ""}, None)[1]
    assert "An empty answer" in learnt({"messages": [ASKED, ANSWERED | {"content": " "}]})[1]
    assert learnt({"text": "a"}, None)[1] == ""


def test_preference_pairs_are_never_taken_for_chats():
    row = {"conversations": [ASKED, ANSWERED, ASKED], "chosen": ANSWERED, "rejected": ANSWERED}
    with pytest.raises(UserError, match="preference pairs, which --task dpo"):
        learnt(row)
