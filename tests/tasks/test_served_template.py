"""A saved tokenizer prompts the model as training did, for plain transformers and for the next stage."""

import pytest
from transformers import AutoTokenizer

from ds_toolkit import Model
from ds_toolkit.errors import UserError
from ds_toolkit.tokenize.prompt_format import KEY, PromptFormat, save_as_served
from tests.support import tiny
from tests.support.tasks import rows_of, shown, splits_of, task_with
from tests.support.templates import TEMPLATES, prompts, tokenizer_for, turn

# As SmolLM2's, it has a system prompt of its own.
OWN_SYSTEM = "{% if messages[0].role != 'system' %}<s>system:Base<pad>{% endif %}" + tiny.TEMPLATE
AWKWARD = "Say \"yes\" or 'no'. {{ x }} {% if %} \\n \\ %} #}\r\n\t你\U0001f600"
ASKED = {"question": "Q", "answer": "A"}


def instruct(template=OWN_SYSTEM):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def trained(tokenizer, records, folder, **values):
    """The prompt of the first row, and the tokenizer as it was saved."""
    task = task_with(tokenizer, **values)
    (row, *_), _ = rows_of(task, records)
    save_as_served(tokenizer, folder)
    return task.encoder.spell(row["input_ids"][: row["prompt_size"]]), AutoTokenizer.from_pretrained(folder)


def served(tokenizer, *turns):
    return tokenizer.apply_chat_template([*turns, turn("user", "Q")], tokenize=False, add_generation_prompt=True)


@pytest.mark.parametrize(
    ("template", "records", "values"),
    [
        (OWN_SYSTEM, [ASKED], {"system_prompt": AWKWARD}),
        (OWN_SYSTEM, [ASKED | {"system": "In each row"}] * 2, {}),
        (OWN_SYSTEM, [ASKED], {"source_prefix": AWKWARD}),
        ("{{ mode | tojson }}" + OWN_SYSTEM, [ASKED], {"chat_template_kwargs": {"mode": {"a": {"b": [None, True]}}}}),
        ({"default": OWN_SYSTEM, "tool_use": OWN_SYSTEM}, [ASKED], {"system_prompt": "Sort."}),
        (OWN_SYSTEM, [ASKED], {"apply_chat_template": False, "source_prefix": "Sort: "}),
        (None, [ASKED], {}),
        (None, [{"prompt": "Q", "completion": "A"}], {}),
        (None, [ASKED], {"system_prompt": "Sort."}),
    ],
)
def test_a_bare_question_gets_the_prompt_of_training(template, records, values, tmp_path):
    prompt, saved = trained(instruct(template), records, tmp_path / "first", **values)
    assert served(saved) == prompt
    # The next stage needs no flag, and leaves the same template.
    template = saved.chat_template
    later, again = trained(saved, [records[0] | {"system": None}], tmp_path / "second")
    assert (later, again.chat_template) == (prompt, template)


def test_a_system_turn_or_a_flag_replaces_the_trained_one(tmp_path):
    trained(instruct(), [ASKED], tmp_path, system_prompt="Sort.")
    assert served(AutoTokenizer.from_pretrained(tmp_path), turn("system", "Own")).startswith(
        "<s>system:Own<pad><s>user"
    )
    for flag, expected in (("New", "New"), ("", "Base")):
        prompt, saved = trained(AutoTokenizer.from_pretrained(tmp_path), [ASKED], tmp_path / "next", system_prompt=flag)
        assert prompt == served(saved) == f"<s>system:{expected}<pad><s>user:Q<pad><s>assistant:"


def test_a_template_that_the_user_has_edited_is_kept(tmp_path):
    trained(instruct(), [ASKED], tmp_path, system_prompt="Sort.")
    (tmp_path / "chat_template.jinja").write_text("Edited" + tiny.TEMPLATE)
    prompt, _ = trained(AutoTokenizer.from_pretrained(tmp_path), [ASKED], tmp_path / "next")
    assert prompt.startswith("Edited<s>system:Sort.")


@pytest.mark.parametrize(
    ("values", "prompt"),
    [
        ({"system_prompt": "Sort."}, "<s>system:Sort.<pad><s>user:Q<pad><s>assistant:"),
        ({"apply_chat_template": False}, "Q\n"),
    ],
)
def test_preference_training_inherits_the_format_and_hands_on_the_columns(values, prompt, tmp_path):
    table, columns = [{"text": "Q", "category": "A"}], {"source_column": "text", "target_column": "category"}
    _, saved = trained(instruct(), table, tmp_path / "sft", **values, **columns)
    found, saved = trained(saved, [{"prompt": "Q", "chosen": "A", "rejected": "B"}], tmp_path / "dpo", task="dpo")
    assert found == prompt
    task = task_with(saved, do_train=False)
    assert shown(task, splits_of(task, validation=table)[0]["validation"])[0].startswith(f"{prompt}[A")


def test_documents_leave_the_format_as_it_was(tmp_path):
    prompt, saved = trained(instruct(), [ASKED], tmp_path / "sft", system_prompt="Sort.")
    assert served(trained(saved, [{"text": "More."}], tmp_path / "documents")[1]) == prompt


def test_a_model_that_learnt_to_reason_is_prompted_in_the_thinking_mode(tmp_path):
    cue = "{% if enable_thinking is defined and enable_thinking %}<think>{% endif %}"
    template = tiny.TEMPLATE.replace("assistant:{% endif %}", f"assistant:{cue}{{% endif %}}")
    chat = [turn("user", "Q"), turn("assistant", "A", reasoning_content="R")]
    prompt, saved = trained(instruct(template), [{"messages": chat}], tmp_path)
    assert served(saved) == prompt and prompt.endswith("<think>")


def test_documents_get_no_prefix_of_prompts_and_hide_no_later_answers(tmp_path):
    _, saved = trained(instruct(None), [{"text": "More."}], tmp_path / "documents", dataset_text_field="text")
    prompt, saved = trained(saved, [{"text": "Q", "summary": "A"}], tmp_path / "sft", source_prefix="Sum: ")
    task = task_with(saved)
    assert prompt == "Sum: Q\n" and shown(task, splits_of(task, train=[{"text": "ab"}])[0]["train"]) == ["a[b</s>]"]


def test_a_column_of_prompts_is_not_taken_for_documents(tmp_path):
    pairs = [{"ticket": "Q", "chosen": "A", "rejected": "B"}]
    _, saved = trained(instruct(), pairs, tmp_path, task="dpo", source_column="ticket")
    with pytest.raises(UserError, match="not recognised"):
        rows_of(task_with(saved), [{"ticket": "Q", "reply": "A"}])


@pytest.mark.parametrize("template", [None, OWN_SYSTEM])
def test_a_model_of_plain_prompts_gets_chats_as_its_server_writes_them(template, tmp_path):
    values = {"apply_chat_template": False, "source_prefix": "Sort: "}
    prompt, _ = trained(instruct(template), [ASKED], tmp_path, **values)
    task = task_with(AutoTokenizer.from_pretrained(tmp_path), do_train=False)
    assert task.encoder.spell(rows_of(task, [{"messages": [turn("user", "Q")]}], "test")[0][0]["input_ids"]) == prompt
    pairs = [{"prompt": [turn("user", "Q")], "chosen": [turn("assistant", "A")], "rejected": [turn("assistant", "B")]}]
    found, saved = trained(AutoTokenizer.from_pretrained(tmp_path), pairs, tmp_path / "dpo", task="dpo")
    assert found == served(saved) == prompt


def test_the_prefix_goes_after_an_image_and_before_a_question_that_is_answered(tmp_path):
    text = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text or '@' }}{% endfor %}"
    )
    template = tiny.TEMPLATE.replace("{{ m.content }}", text + "{% endif %}")
    _, saved = trained(instruct(template), [ASKED], tmp_path, source_prefix="P:")
    chat = [turn("user", [{"type": "image"}, {"type": "text", "text": "Q"}]), turn("assistant", "A")]
    assert saved.apply_chat_template(chat, tokenize=False) == "<s>user:@P:Q<pad><s>assistant:A<pad>"


def test_a_released_model_that_was_trained_without_its_template_is_saved_with_its_own_prompts(tmp_path):
    tokenizer = instruct()
    tokenizer.init_kwargs[KEY] = {"flags": {}, "columns": {}, "asks": "source"}
    save_as_served(tokenizer, tmp_path)
    assert served(AutoTokenizer.from_pretrained(tmp_path)) == "Q\n" and tokenizer.chat_template == OWN_SYSTEM


def test_the_python_model_is_saved_with_its_system_prompt(tmp_path):
    with Model(tiny.model("llama"), tokenizer=instruct(), system_prompt="Sort.", verbose=False) as model:
        model.fit([ASKED])
        model.save(tmp_path)
    assert served(AutoTokenizer.from_pretrained(tmp_path)) == "<s>system:Sort.<pad><s>user:Q<pad><s>assistant:"


def test_a_template_writes_the_date_that_it_is_given():
    task = task_with(instruct("{{ strftime_now('%d %b %Y') }}" + tiny.TEMPLATE), template_date="2024-02-29")
    assert shown(task, splits_of(task, train=[ASKED])[0]["train"])[0].startswith("29 Feb 2024<s>user")


@pytest.mark.exhaustive
def test_every_public_template_takes_the_defaults():
    flags = {"system_prompt": "Sort.", "source_prefix": "Ask: ", "chat_template_kwargs": {"enable_thinking": False}}
    refused = []
    for path in TEMPLATES:
        tokenizer = tokenizer_for(path)
        try:
            rows, _ = rows_of(task := task_with(tokenizer, **flags), [ASKED])
        except UserError as error:
            assert "refuses it" in str(error) or "cannot write system" in str(error), path.name
            refused.append(path.name)
            continue
        assert PromptFormat.from_tokenizer(tokenizer).prompt_kind == "chat"
        tokenizer.chat_template = PromptFormat.from_tokenizer(tokenizer).template_for_servers(tokenizer)
        assert task.encoder.spell(rows[0]["input_ids"][: rows[0]["prompt_size"]]) in prompts(
            tokenizer, [turn("user", "Q")]
        )
    print(f"{len(TEMPLATES) - len(refused)} of {len(TEMPLATES)} take a system prompt; not: {refused}")
    assert len(refused) < len(TEMPLATES) / 10
