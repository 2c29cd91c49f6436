"""Preference rows as people store them, and the flags that do not go with them."""

import pytest

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError
from ds_toolkit.models.source import open_model
from ds_toolkit.tasks.choose import choose_task
from tests.support import tiny
from tests.support.tasks import shown, splits_of, step_of, verified


def turn(role, content):
    return {"role": role, "content": content}


def said(role, value):
    return {"from": role, "value": value}


def in_parts(*turns):
    """Turns as LLaMA-Factory's v1 stores them."""
    return [
        turn(role, [{"type": "text", "value": text}]) | {"loss_weight": float(role == "assistant")}
        for role, text in map(dict.values, turns)
    ]


ASKED, GOOD, BAD = turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")
CUE = "<s>user:Q<pad><s>assistant:"
HISTORY = "<s>user:H<pad><s>assistant:h<pad>" + CUE


@pytest.fixture
def load(model_folder):
    def run(*records, **values):
        values = {
            "model_name_or_path": str(model_folder("llama")),
            "do_train": True,
            "chat_template": tiny.TEMPLATE,
            "apply_chat_template": None if "system_prompt" in values else False,
        } | values
        settings = Settings.of(values)
        task = choose_task(open_model(settings), settings, listed_source("rows", list(records)))
        rows, notices = splits_of(task, train=list(records))
        return task.name, shown(task, rows["train"]), notices

    return run


@pytest.mark.parametrize(
    ("record", "prompt", "end"),
    [
        ({"prompt": "Q", "chosen": "yes", "rejected": "no"}, "Q", "</s>"),
        ({"Question": "Q", "Chosen": "yes", "Rejected": "no"}, "Q\n", "</s>"),
        ({"instruction": "Q", "input": "I", "chosen": "yes", "rejected": "no"}, "Q\nI\n", "</s>"),
        ({"chosen": "Q: yes", "rejected": "Q: no"}, "Q: ", "</s>"),
        ({"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}, CUE, "<pad>"),
        ({"prompt": [ASKED], "chosen": "yes", "rejected": "no"}, CUE, "<pad>"),
        ({"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]}, CUE, "<pad>"),
        ({"chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, CUE, "<pad>"),
        ({"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD]}, CUE, "<pad>"),
        ({"chosen_messages": in_parts(ASKED, GOOD), "rejected_messages": in_parts(ASKED, BAD)}, CUE, "<pad>"),
        (
            {
                f"{side}_messages": in_parts(turn("user", "H"), turn("assistant", "h"), ASKED, answer)
                for side, answer in (("chosen", GOOD), ("rejected", BAD))
            },
            HISTORY,
            "<pad>",
        ),
        ({"prompt_messages": [ASKED], "chosen_messages": [GOOD], "rejected_messages": [BAD]}, CUE, "<pad>"),
        ({"prompt": str([ASKED]), "chosen": str([GOOD]), "rejected": str(BAD)}, CUE, "<pad>"),
        ({"system": "S", "messages": [ASKED], "chosen": GOOD, "rejected": BAD}, "<s>system:S<pad>" + CUE, "<pad>"),
        ({"instruction": "Q", "history": [["H", "h"]], "chosen": GOOD, "rejected": BAD}, HISTORY, "<pad>"),
        (
            {"conversations": [said("human", "H"), said("gpt", "h") | {"weight": 1}, said("human", "Q")]}
            | {"chosen": said("gpt", "yes"), "rejected": said("gpt", "no")},
            HISTORY,
            "<pad>",
        ),
    ],
)
def test_pairs_imply_dpo_and_only_the_answers_count(load, record, prompt, end):
    assert load(record)[:2] == ("dpo", [f"chosen: {prompt}[yes{end}]\n\nrejected: {prompt}[no{end}]"])


def test_the_advice_for_learning_only_chosen_conversations_works(load):
    record = {"chosen_messages": in_parts(ASKED, GOOD), "rejected_messages": in_parts(ASKED, BAD)}
    with pytest.raises(UserError, match=r"give --dataset_text_field chosen_messages\."):
        load(record, task="causal_lm")
    assert load(record, dataset_text_field="chosen_messages")[:2] == ("causal_lm", [f"{CUE}[yes<pad>]"])


def test_tokens_are_used_as_they_are(load):
    ids = dict(zip("Qyn", tiny.tokenizer()("Qyn").input_ids, strict=True))
    record = {"prompt_ids": [ids["Q"]], "chosen_ids": [ids["y"]], "rejected_ids": [ids["n"]] * 2}
    assert load(record)[:2] == ("dpo", ["chosen: Q[y]\n\nrejected: Q[nn]"])


def test_a_supervised_answer_or_a_column_flag_keeps_a_file_supervised(load):
    both = {"prompt": "Q", "chosen": [ASKED, GOOD], "rejected": [ASKED, BAD], "messages": [ASKED, GOOD]}
    plain, flags = (
        {"prompt": [ASKED], "chosen": GOOD, "rejected": BAD},
        {"source_column": "prompt", "target_column": "chosen"},
    )
    for name, rows, notices in (load(both), load(plain, **flags)):
        assert (name, rows) == ("causal_lm", [f"{CUE}[yes<pad>]"]) and "--task dpo" in notices
    assert "rejected: " in load(both, task="dpo")[1][0]
    assert load({"ask": "Q", "chosen": "a", "rejected": "b"}, task="dpo", source_column="ask")[1][0].startswith(
        "chosen: Q\n[a"
    )


@pytest.mark.parametrize("supervised", [{"text": "T"}, {"problem": "P", "solution": "S"}, {"input_ids": [5, 6, 7]}])
def test_rows_that_were_supervised_in_the_first_release_stay_so(load, supervised):
    name, _, notices = load(supervised | {"chosen": "a", "rejected": "b"})
    assert name == "causal_lm" and "--task dpo" in notices


def test_labels_are_read_only_by_kto(load):
    history = [turn("user", "H"), turn("assistant", "h"), ASKED]
    records = [{"messages": [*history, GOOD], "label": "True"}, {"messages": [ASKED, BAD], "label": 0}]
    name, _, notices = load(*records, task="causal_lm")
    assert name == "causal_lm" and "--task kto" in notices
    assert load(*records, task="kto")[1] == [f"desirable: {HISTORY}[yes<pad>]", f"undesirable: {CUE}[no<pad>]"]
    pair = {"prompt": "Q", "chosen": "a", "rejected": "b"}
    assert load(pair, task="kto")[1] == ["desirable: Q[a</s>]", "undesirable: Q[b</s>]"]
    assert "2 of 2 rows are desirable" in load(records[0], records[0], task="kto")[2]


def test_a_reward_model_reads_the_whole_text(load):
    record = {"prompt": [ASKED], "chosen": [GOOD], "rejected": [BAD]}
    assert load(record, task="reward")[1] == [f"chosen: {CUE}yes<pad>\n\nrejected: {CUE}no<pad>"]


@pytest.mark.parametrize("task", ["dpo", "reward"])
def test_pairs_that_nothing_tells_apart_are_left_out_and_counted(load, task):
    usable = {"prompt": "Q", "chosen": "a" * 20, "rejected": "b"}
    late = {"prompt": "Q", "chosen": "x" * 9 + "a", "rejected": "x" * 9 + "b"}
    _, rows, notices = load(usable, late, usable | {"prompt": "Q" * 8}, task=task, max_length=8)
    assert len(rows) == 1 and "Leaving out 2 rows" in notices and "within 8 tokens, nothing tells" in notices
    assert "Leaving out 1 row" in load(usable, usable | {"chosen": "b"}, task=task)[2]
    with pytest.raises(UserError, match="nothing tells"):
        load(late, task=task, max_length=8)


def test_pairs_that_differ_from_their_first_token_are_scheduled():
    passes, _ = verified(tiny.model("llama"), task="simpo")
    step = step_of(passes, [{"chosen": "ab", "rejected": "cde"}, {"chosen": "fg", "rejected": "hi"}])
    (batch,) = step["micro_batches"]
    # With their end tokens, and nothing shared.
    assert batch["inputs"]["input_ids"].numel() == 13


PAIR = {"prompt": "Q", "chosen": "a", "rejected": "b"}


@pytest.mark.parametrize(
    ("records", "values", "phrase"),
    [
        ([{"prompt": "Q", "completion": "a", "label": True}], {"task": "dpo"}, "use --task kto"),
        ([{"prompt": "Q", "completion": "a"}], {"task": "kto"}, "needs a label"),
        ([{"text": "Q", "label": True}], {"task": "kto"}, "needs a prompt"),
        (
            [{"prompt": "Q", "completion": "a", "label": each} for each in (1, "maybe")],
            {"task": "kto"},
            "true or false",
        ),
        ([{"prompt": "Q", "completion": "a", "label": 1}], {"task": "kto"}, "has one row"),
        ([PAIR, PAIR | {"rejected": None}], {}, "'rejected' is missing"),
        ([{"ask": "Q", "chosen": [GOOD], "rejected": [BAD]}], {}, "--source_column"),
        ([{"ask": "Q", "chosen": "a", "rejected": "b"}], {}, "--source_column"),
        ([{"chosen": [ASKED, GOOD], "rejected": [turn("user", "R"), BAD]}], {}, "one prompt"),
        ([PAIR | {"margin": "1,200"}], {"task": "reward"}, "decimals or thousands"),
        ([PAIR], {"task": "causal_lm"}, "--task dpo"),
        ([PAIR], {"task": "dpo", "target_column": "chosen"}, "Drop --target_column"),
        ([PAIR], {"beta": 0}, "above 0"),
        ([PAIR], {"loss_type": "robust"}, "--label_smoothing_factor"),
        ([PAIR], {"label_smoothing_factor": 0.1}, "--loss_type robust"),
        ([PAIR], {"task": "simpo", "reference_model": "m"}, "--reference_model does nothing"),
        ([PAIR], {"task": "orpo", "desirable_weight": 0}, "--desirable_weight does nothing"),
        ([PAIR], {"lora_rank": 2, "lora_dropout": 0.1}, "Drop --lora_dropout"),
        ([PAIR], {"long_rows": "split"}, "in pieces"),
        ([{"text": "a"}], {"task": "distillation"}, "--teacher_model_name_or_path"),
        ([{"text": "a"}], {"beta": 0.1}, "--beta does nothing"),
    ],
)
def test_refusals(load, records, values, phrase):
    with pytest.raises(UserError, match=phrase):
        load(*records, **values)


@pytest.mark.parametrize("flag", ["teacher_model_name_or_path", "reference_model"])
def test_a_second_model_with_another_vocabulary_is_refused(load, flag, tmp_path):
    """It has as many tokens."""
    tiny.model("llama").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    (path := tmp_path / "tokenizer.json").write_text(path.read_text().replace('"Q":', '"QQ":'))
    with pytest.raises(UserError, match="another vocabulary"):
        load(PAIR if flag == "reference_model" else {"text": "a"}, **{flag: str(tmp_path)})


@pytest.mark.parametrize("labels", [(True, False), (1, 0)])
def test_answers_that_are_labelled_false_are_not_learnt_unasked(labels, load):
    records = [{"prompt": "Q", "completion": "a", "label": label} for label in labels]
    with pytest.raises(UserError, match=r"add --task kto\. To learn every answer, add --task causal_lm"):
        load(*records)
    assert load(*records, task="causal_lm")[1] == ["Q[a</s>]"] * 2
