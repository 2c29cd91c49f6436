"""Each row is scored once, whatever the layout, and predictions are plain transformers' own, in order."""

import json

import pytest
import torch

from ds_toolkit.metrics.text import text_scores
from tests.support import reference, tiny
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines


def own_prediction(model, tokenizer, source, beams):
    inputs = tokenizer(source, return_tensors="pt")
    output = model.generate(inputs.input_ids, max_new_tokens=12, num_beams=beams)[0]
    new = output[1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1] :]
    text = tokenizer.decode(new, skip_special_tokens=True).strip()
    return {"prediction": text, "finish_reason": "stop" if tiny.END in new else "length"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "ranks", "kind"),
    [("single", 1, "gpt2"), ("ddp", 3, "t5"), ("zero3", 2, "llama"), ("zero2", 2, "bart"), ("pipeline", 2, "t5")],
)
def test_evaluate_alone(strategy, ranks, kind, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = tiny.token_rows(kind, 9)
    path = write_lines(tmp_path / "rows.jsonl", rows)
    values = {"model_name_or_path": model_folder(kind), "validation_file": path, "per_device_eval_batch_size": 2}
    values |= {"strategy": strategy, "max_eval_samples": 7, "prediction_loss_only": True}
    scores = json.loads(toolkit("evaluate", "--json", ranks=ranks, **values).succeeded().out)
    expected = reference.mean_loss(tiny.load(model_folder(kind)), rows[:7]).item()
    assert scores == {"eval_loss": pytest.approx(expected, rel=1e-5), "eval_rows": 7}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "kind", "beams", "lora_rank"),
    [
        ("zero3", "bart", 3, 0),
        exhaustive("zero3", "llama", 1, 2),
        exhaustive("zero3-offload", "t5", 1, 0),
        exhaustive("ddp", "gpt2", 2, 0),
        ("pipeline", "t5", 2, 0),
        exhaustive("mp", "gpt2", 2, 2),
        exhaustive("tp", "llama", 2, 0),
    ],
)
def test_training_then_scores_and_predictions(strategy, kind, beams, lora_rank, job, tmp_path):
    """Answers of 1 to 11 tokens make the ranks stop at different times, and the fifth row leaves one idle."""
    answers = {"a": "x", "bb": "y y y y y y", "ccc": "z z", "d": "w w w w", "eeeee": "v"}
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()]
    values, _ = job(kind)
    write_lines(values["train_file"], rows)
    test_rows = [{"prompt": prompt, "id": f"00{number}"} for number, prompt in enumerate(answers)]
    values |= {"validation_file": values["train_file"], "test_file": write_lines(tmp_path / "test.jsonl", test_rows)}
    values |= {"num_train_epochs": 24, "learning_rate": 2e-2, "per_device_train_batch_size": 8, "lora_rank": lora_rank}
    values |= {"generation_max_length": 12, "generation_num_beams": beams, "per_device_eval_batch_size": 2}
    values |= {"eval_strategy": "steps", "eval_steps": 12, "predict_with_generate": True, "do_predict": True}
    toolkit("train", ranks=2, strategy=strategy, **values).succeeded()

    folder = values["output_dir"]
    if lora_rank:
        toolkit("export", folder, output_dir=tmp_path / "merged").succeeded()
    model = tiny.load(tmp_path / "merged" if lora_rank else folder)
    tokenizer = tiny.tokenizer(appends_end=model.config.is_encoder_decoder)
    with torch.no_grad():
        outputs = [own_prediction(model, tokenizer, prompt, beams) for prompt in answers]
    expected = [output["prediction"] for output in outputs]
    assert len(set(map(len, expected))) > 1
    predicted = [row | output for row, output in zip(test_rows, outputs, strict=True)]
    assert read_lines(folder / "predictions.jsonl") == predicted
    scores = read_json(folder / "eval_results.json")
    for name, score in text_scores(expected, list(answers.values()), None).items():
        assert scores[f"eval_{name}"] == pytest.approx(score)
    assert [entry["step"] for entry in read_json(folder / "run.json")["evaluations"]] == [12, 24]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", "zero3-nvme"])
def test_evaluating_in_between_changes_nothing(strategy, job):
    values, rows = job("t5")
    values |= {"validation_file": values["train_file"], "max_eval_samples": 3, "generation_max_length": 3}
    result = toolkit("train", ranks=2, strategy=strategy, eval_strategy="steps", eval_steps=2, **values)
    if "libaio" in result.err:
        pytest.skip("NVMe offload needs libaio-dev")
    result.succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


def test_scores_on_a_worked_example():
    scores = text_scores(["the cat sat on a mat"], ["the cat sat on a rug"], None)
    bleu = 100 * (5 / 6 * 4 / 5 * 3 / 4 * 2 / 3) ** 0.25
    assert scores == pytest.approx({"rouge1": 500 / 6, "rouge2": 80, "rougeL": 500 / 6, "bleu": bleu, "exact_match": 0})
