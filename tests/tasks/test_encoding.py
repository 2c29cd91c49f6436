"""What the model sees of each shape of row, and which part it learns."""

import pytest

from ds_toolkit.batching.batches import BatchFormat
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.schemas.generative import recognise
from ds_toolkit.errors import UserError
from tests.support import tiny
from tests.support.tasks import task_for

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "4"},
]
CUE = "{% if add_generation_prompt %}<s>assistant: {% endif %}"
CLOSED = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>\n{% endfor %}" + CUE


def encode(fields, kind="gpt2", template=None, needs_targets=True, **values):
    task = task_for(tiny.model(kind), **values)
    task.encoder.tokenizer.chat_template = template
    row = task.encoder.encode(recognise(fields, task.settings, "rows", needs_targets).example(fields))
    seen, learnt = (task.encoder.tokenizer.decode([t for t in row[key] if t >= 0]) for key in ("input_ids", "labels"))
    return seen, learnt, row


@pytest.mark.parametrize(
    ("fields", "seen", "learnt"),
    [
        ({"text": "abc"}, "abc</s>", "abc</s>"),
        ({"text": "abc</s>"}, "abc</s>", "abc</s>"),
        ({"prompt": "1+1=", "completion": "2"}, "1+1=2</s>", "2</s>"),
        ({" Question": "Why?", "ANSWER": 7}, "Why?\n7</s>", "7</s>"),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n1 2\n3</s>", "3</s>"),
        ({"instruction": "Wave", "input": "", "output": "o/"}, "Wave\no/</s>", "o/</s>"),
    ],
)
def test_only_the_answer_and_the_end_token_are_learnt(fields, seen, learnt):
    assert encode(fields)[:2] == (seen, learnt)


def test_the_end_token_keeps_its_label_when_it_also_pads():
    task = task_for(tiny.model("gpt2", pad_token_id=tiny.END))
    shape = recognise({"text": ""}, task.settings, "rows", True)
    batch = task.collator([task.encoder.encode(shape.example({"text": text})) for text in ("a", "abcd")], BatchFormat())
    assert (batch["targets"] == tiny.END).sum() == 2 and len(batch["targets"]) == 5


def test_every_assistant_turn_is_learnt():
    seen, learnt, row = encode({"messages": CHAT}, template=CLOSED)
    assert learnt == "Hi</s>4</s>"
    assert seen.startswith("<s>system: Be brief.</s>\n<s>user: Hi</s>\n")
    assert row["reference"] == "4"
    assert tiny.tokenizer().decode(row["input_ids"][: row["prompt_size"]]).endswith("2+2?</s>\n<s>assistant: ")


def test_a_template_without_an_end_token_gets_one():
    template = CLOSED.replace("</s>", "").replace("<s>", "")
    assert [encode({"messages": CHAT[:end]}, template=template)[1] for end in (3, 5)] == ["Hi</s>", "4</s>"]


def test_a_template_that_treats_the_last_turn_apart():
    template = CLOSED.replace(
        "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}[]{% endif %}{{ m.content }}"
    )
    assert encode({"messages": CHAT}, template=template)[1] == "Hi</s>[]4</s>"


def test_an_open_conversation_is_a_prompt():
    seen, _, row = encode({"messages": CHAT[:-1]}, template=CLOSED, needs_targets=False)
    assert seen.endswith("<s>assistant: ") and row["prompt_size"] == len(row["input_ids"]) and row["reference"] is None


def test_chat_needs_a_template():
    with pytest.raises(UserError, match="--chat_template"):
        encode({"messages": CHAT})


def test_a_cut_row_is_not_taught_to_stop():
    seen, learnt, row = encode({"prompt": "ab", "completion": "cdef"}, max_length=4)
    assert (seen, learnt, row["tokens_cut"], row["items"]) == ("abcd", "cd", 3, 2)


def test_tokenised_rows_lose_only_their_padding():
    row = encode({"input_ids": [0, 5, 6, 7], "labels": [-100, -100, 6, 7], "attention_mask": [0, 1, 1, 1]})[2]
    assert (row["input_ids"], row["labels"], row["items"]) == ([5, 6, 7], [-100, 6, 7], 2)


def test_summarisation_with_a_prefix_and_truncation():
    fields = {"dialogue": "hello", "summary": "greeting"}
    seen, learnt, row = encode(fields, "t5", source_prefix="s: ", max_length=6, max_target_length=4)
    assert (seen, learnt, row["tokens_cut"], row["reference"]) == ("s: he</s>", "gree", 8, "greeting")


def test_translation():
    fields = {"translation": {"en": "yes", "ro": "da"}}
    assert encode(fields, "bart", source_lang="ro", target_lang="en")[:2] == ("da</s>", "yes</s>")
    with pytest.raises(UserError, match="--source_lang"):
        encode(fields, "bart")


def test_named_columns():
    assert encode({"a": "x", "b": "y"}, source_column="b", target_column="a")[:2] == ("y\nx</s>", "x</s>")


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"foo": "a"}, "not recognised"),
        ({"question": "a", "answer": "b", "text": "c", "summary": "d"}, "question -> answer or text -> summary"),
    ],
)
def test_unclear_columns_are_refused(fields, phrase):
    with pytest.raises(UserError, match=phrase):
        encode(fields)


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"prompt": "a", "completion": None}, "missing"),
        ({"prompt": "a", "completion": ["b"]}, "not text"),
        ({"text": "\ud800"}, "surrogate"),
        ({"input_ids": [5, 9999]}, "vocabulary"),
        ({"input_ids": [5, 6], "labels": [5]}, "one label per token"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history"),
    ],
)
def test_bad_rows(fields, phrase):
    with pytest.raises(BadRowError, match=phrase):
        encode(fields)


@pytest.mark.parametrize(
    ("fields", "seen"),
    [
        ({"context": "C", "query": "Q", "answer": "A"}, "C\nQ\nA</s>"),
        ({"context": "C", "prompt": "Q:", "completion": "A"}, "C\nQ:A</s>"),
        ({"context": "C", "prompt": "In C, Q:", "completion": "A"}, "In C, Q:A</s>"),
        ({"system": "S", "question": "Q", "answer": "A"}, "S\nQ\nA</s>"),
    ],
)
def test_a_context_and_a_system_text_are_read_beside_any_question(fields, seen):
    assert encode(fields)[0] == seen


def test_an_answer_is_not_put_into_its_own_prompt():
    assert encode({"query": "Q", "context": "C"}, source_column="query", target_column="context")[0] == "Q\nC</s>"


def test_a_row_about_a_video_is_not_learnt_without_it():
    row = {"question": "<video>What happens?", "answer": "A", "videos": ["a.mp4"]}
    with pytest.raises(BadRowError, match="no video is read"):
        encode(row)
    assert encode(row | {"question": "Q"})[0] == "Q\nA</s>"
