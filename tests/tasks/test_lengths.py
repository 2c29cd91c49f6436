"""With default settings nothing is cut that the model has positions for, and what goes is counted."""

import pytest
import torch

from ds_toolkit.data.examples import IGNORED
from ds_toolkit.errors import UserError
from ds_toolkit.report.overview import describe_rows
from tests.support import tiny
from tests.support.tasks import model_of, rows_of, splits_of, task_for, task_with, verified

SHORT = {"question": "Q", "answer": "A"}


def asking(length, answer="A"):
    return {"question": "x" * length + "why?", "answer": answer}


@pytest.mark.parametrize("task", ["causal_lm", "dpo", "kto", "reward"])
def test_a_row_is_whole_up_to_the_positions(task):
    record = asking(5000) if task == "causal_lm" else {"prompt": "x" * 5000, "chosen": "A", "rejected": "B"}
    rows, said = rows_of(task_with(tiny.tokenizer(), positions=8192, task=task), [record])
    assert all(row["source_size"] > 5000 and not row["tokens_cut"] for row in rows) and not said


def test_a_model_without_positions_cuts_nothing():
    (row,), _ = rows_of(task_for(model_of("bloom"), do_train=True), [asking(5000)])
    assert row["source_size"] == 5007


def test_a_document_is_split_and_loses_no_token():
    rows, _ = rows_of(task_with(tiny.tokenizer(), positions=8192), [{"text": "x" * 5000}])
    assert [row["source_size"] for row in rows] == [2048, 2048, 905] and sum(row["items"] for row in rows) == 5000
    rows, _ = rows_of(task_with(tiny.tokenizer(), positions=8192, max_length=4000), [{"text": "x" * 5000}])
    assert [row["source_size"] for row in rows] == [4000, 1001]


def test_a_rendered_chat_is_no_document():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE
    (row,), _ = rows_of(task_with(tokenizer), [{"text": f"<s>user:{'x' * 3000}<pad><s>assistant:A<pad>"}])
    assert not row["tokens_cut"]


def test_a_row_past_the_positions_is_left_out_and_over_a_tenth_are_refused():
    task = task_with(tiny.tokenizer(), positions=128)
    splits, said = splits_of(task, train=[SHORT] * 9 + [asking(200)])
    assert len(splits["train"]) == 9 and "Leaving out 1 row of rows (row 10) as too long" in said
    assert "1 left out as too long" in describe_rows(splits["train"], counts_learnt=True)
    with pytest.raises(UserError, match="1 of the 9 rows of rows are too long for the model's 128 positions"):
        splits_of(task, train=[SHORT] * 8 + [asking(200)])
    asked_for = task_with(tiny.tokenizer(), positions=128, long_rows="drop")
    assert len(rows_of(asked_for, [SHORT, asking(200)])[0]) == 1


@pytest.mark.parametrize("values", [{}, {"max_length": 40}])
@pytest.mark.parametrize("split", ["test", "validation"])
def test_no_prompt_loses_its_question_or_its_start(values, split):
    cuts = {"long_rows": "cut"} if split == "validation" else {}
    task = verified(tiny.model("llama"), predict_with_generate=True, **values, **cuts)[0].task
    records = [{"question": f"Read: {'x' * 300} {question}", "answer": "A"} for question in ("who?", "how?")]
    rows, said = rows_of(task, [*records, SHORT], split)
    prompts = [task.encoder.spell(task.generator._prompt_of(row)[0]) for row in rows]
    assert [(each[:5], each[-5:]) for each in prompts] == [("Read:", "who?\n"), ("Read:", "how?\n"), ("Q\n", "Q\n")]
    assert len(prompts[0]) == values.get("max_length", 64) and "Of 2 long prompts" in said


def test_a_prompt_is_not_cut_to_make_room_for_its_answer():
    passes, _ = verified(model := tiny.model("gpt2"))
    task = passes.task
    (row,), said = rows_of(task, [{"question": "x" * 119}], "test")
    with torch.no_grad():
        (answer,) = task.predictor.predict(passes.model, [row], synced_gpus=False)
        expected = model.generate(torch.tensor([row["input_ids"]]), max_new_tokens=8, pad_token_id=tiny.END)
    text = task.encoder.decode(expected[0, 120:].tolist()).strip()
    assert task.predictor.present(answer)["prediction"] == text and not said


def test_the_length_that_packing_sets_cuts_no_prompt():
    task = task_with(tiny.tokenizer(), positions=8192)
    (row,), _ = rows_of(task, [asking(3000)], "test")
    task.encoder.settings = task.generator.settings = task.settings.updated({"max_length": 2048})
    assert task.generator._prompt_of(row)[0] == row["input_ids"][:3005]


def test_generation_has_room_for_the_longest_answer():
    task = task_with(tiny.tokenizer(), predict_with_generate=True)
    rows_of(task, [SHORT, asking(1, "y" * 400)], "validation")
    assert task.generator.max_new_tokens == 401


def test_a_target_is_whole_and_one_that_is_cut_never_ends():
    (row,), _ = rows_of(task_with(tiny.tokenizer(True), "t5"), [asking(1, "y" * 600)])
    assert (len(row["labels"]), row["labels"][-1], row["tokens_cut"]) == (601, tiny.END, 0)
    (row,), said = rows_of(task_with(tiny.tokenizer(True), "t5", max_target_length=9), [asking(1, "y" * 600)])
    assert len(row["labels"]) == 9 and not {tiny.END, IGNORED} & {*row["labels"]} and "Cutting loses 592" in said


def test_an_encoder_decoder_cuts_a_source_and_leaves_out_a_target_past_its_positions():
    records = [SHORT] * 8 + [asking(200), asking(1, "y" * 200)]
    rows, said = rows_of(task_with(tiny.tokenizer(True), "bart", positions=128), records)
    assert [row["source_size"] for row in rows[8:]] == [128]
    assert "in 1 row of rows (row 9)" in said and "Leaving out 1 row of rows (row 10)" in said


def test_a_source_that_is_cut_keeps_the_question_after_its_context():
    task = task_with(tiny.tokenizer(True), "t5")
    (row,), _ = rows_of(task, [{"context": "Once " + "x" * 900, "question": "who?", "answer": "A"}])
    text = task.encoder.spell(row["input_ids"])
    assert row["source_size"] == 512 and text.startswith("Once") and text.endswith("\nwho?</s>")


def test_a_limit_takes_the_first_rows_and_says_so_or_a_seeded_sample():
    records = [{"question": "Q", "answer": f"{at // 10}"} for at in range(100)]

    def taken(**values):
        rows = splits_of(task_with(tiny.tokenizer(), max_eval_samples=10, **values), validation=records)[0][
            "validation"
        ]
        assert [record.fields["answer"] for record in rows.records()] == rows.values("reference")
        return rows.values("reference"), describe_rows(rows, counts_learnt=False)

    assert taken()[0] == ["0"] * 10 and "the first 10 (for a sample, add --sample_rows random)" in taken()[1]
    sample, line = taken(sample_rows="random")
    assert len(sample) == 10 and len(set(sample)) > 4 and "a sample of 10" in line
    assert sample == taken(sample_rows="random")[0] != taken(sample_rows="random", seed=1)[0]
