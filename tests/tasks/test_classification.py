import numpy as np
import peft
import pytest
import torch
from sklearn import metrics
from transformers import AutoConfig, AutoTokenizer
from transformers import AutoModelForSequenceClassification as Classifier

from ds_toolkit.config.settings import Settings
from ds_toolkit.data.fields import BadRowError
from ds_toolkit.data.labels import MULTIPLE, REGRESSION, SINGLE, survey
from ds_toolkit.data.sources.readers import listed_source
from ds_toolkit.errors import UserError
from ds_toolkit.models.load.build import build_model
from ds_toolkit.models.source import open_model
from ds_toolkit.tasks.choose import choose_task
from tests.support import reference
from tests.support.encoders import text_rows
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

ROWS = {
    "binary": text_rows("text", label=["no", "yes", "yes"]),
    "pairs": text_rows("premise", "hypothesis", label=["maybe", "no", "yes"]),
    "multiple": text_rows("text", tags=[["a"], [], ["a", "c"], ["b"]]),
    "numbers": text_rows("sentence1", "sentence2", score=[1.5, -2.0, 3.25]),
}


def task_of(folder, rows, **values):
    settings = Settings.of({"model_name_or_path": str(folder), "do_train": True} | values)
    return choose_task(open_model(settings), settings, listed_source("rows", rows))


def initial(folder, rows, **values):
    """A new head has no stock value, so the reference starts from the one that a lone process draws."""
    task = task_of(folder, rows, **values)
    return build_model(task.source, task.settings, engine_keeps_masters=False)


def output_of(model, tokenizer, row, labelled=True):
    *texts, label = row.values()
    inputs = tokenizer(*texts, return_tensors="pt")
    if model.config.problem_type == MULTIPLE:
        label = [float(name in label) for name in model.config.label2id]
    elif model.config.problem_type == SINGLE:
        label = model.config.label2id[label]
    return model(**inputs, labels=torch.tensor([label]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        "ddp 2 bert multiple",
        "zero2 2 llama numbers",
        "zero3 2 bert pairs",
        "pipeline 2 bert binary",
        "zero3 2 bert binary lora",
        *map(exhaustive, ("single 1 t5 binary", "zero1 3 roberta pairs", "zero3 3 gpt2 multiple", "tp 2 llama binary")),
        *map(exhaustive, ("mp 2 deberta-v2 numbers", "pipeline 2 bart binary", "pipeline 4 gpt2 pairs lora")),
        *map(exhaustive, ("zero2-offload 2 bert pairs", "zero3-offload 2 roberta numbers", "zero3-nvme 2 bert binary")),
        # Only the last stage trains a bias.
        *map(exhaustive, ("pipeline 2 bert binary lora", "pipeline 4 bert pairs lora")),
        exhaustive("zero3 2 bert pairs compile"),
    ],
)
def test_classifier_equals_one_process(case, model_folder, tmp_path):
    strategy, ranks, kind, problem, *options = case.split()
    lora = "lora" in options
    folder, rows, output = model_folder(kind), ROWS[problem], tmp_path / "out"
    file = write_lines(tmp_path / "rows.jsonl", rows)
    values = reference.RECIPE | {"train_file": file, "validation_file": file, "output_dir": output}
    values |= {"lora_rank": 4 * lora, "pipeline_stages": 2 if ranks == "4" else None}
    values["torch_compile"] = "compile" in options
    result = toolkit("train", ranks=int(ranks), model_name_or_path=folder, strategy=strategy, **values).succeeded()
    assert result.err == "" or "nvme" in strategy

    model, tokenizer = initial(folder, rows, lora_rank=4 * lora), AutoTokenizer.from_pretrained(folder)
    log = reference.train(
        model, rows, loss=lambda step: sum(output_of(model, tokenizer, r).loss for r in step) / len(step)
    )
    reference.assert_same_log(output, log)
    steps = [line for line in read_lines(output / "metrics.jsonl") if "computed_tokens" in line]
    is_packed = kind in ("bert", "roberta") and "compile" not in options
    assert read_json(output / "run.json")["fast_paths"]["packed_rows"] == is_packed
    assert not is_packed or all(line["computed_tokens"] == line["tokens"] for line in steps)
    if lora:
        base = Classifier.from_pretrained(folder, config=AutoConfig.from_pretrained(output))
        saved = peft.PeftModel.from_pretrained(base, output)
        toolkit("export", output, output_dir=tmp_path / "merged").succeeded()
        reference.assert_same_logits(Classifier.from_pretrained(tmp_path / "merged"), saved)
    else:
        saved, report = Classifier.from_pretrained(output, output_loading_info=True)
        assert not any(report.values())
        assert reference.distance(reference.weights(saved), reference.weights(model)) < reference.TOLERANCE
    with torch.no_grad():
        found, wanted = ([output_of(each.eval(), tokenizer, row) for row in rows] for each in (saved, model))
    logits = torch.cat([each.logits for each in wanted])
    assert reference.distance(torch.cat([each.logits for each in found]), logits) < 1e-3

    scores = read_json(output / "eval_results.json")
    assert scores["eval_loss"] == pytest.approx(np.mean([each.loss for each in wanted]), rel=1e-3)
    if problem == "binary":
        assert saved.config.id2label == {0: "no", 1: "yes"}
        truth = [row["label"] == "yes" for row in rows]
        assert scores["eval_accuracy"] == pytest.approx(metrics.accuracy_score(truth, logits.argmax(1)))
        assert scores["eval_f1"] == pytest.approx(metrics.f1_score(truth, logits.argmax(1)))
        assert scores["eval_auc"] == pytest.approx(metrics.roc_auc_score(truth, logits.softmax(1)[:, 1]), abs=0.02)
    elif problem == "numbers":
        pearson = np.corrcoef(logits[:, 0], [row["score"] for row in rows])[0, 1]
        assert scores["eval_pearson"] == pytest.approx(pearson, abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_head_for_other_labels_is_replaced_resumed_and_exported(model_folder, tmp_path):
    stored, output, rows = tmp_path / "stored", tmp_path / "out", ROWS["pairs"]
    initial(model_folder("bert"), ROWS["binary"]).save_pretrained(stored)
    tokenizer = AutoTokenizer.from_pretrained(model_folder("bert"))
    tokenizer.save_pretrained(stored)
    values = reference.RECIPE | {"train_file": write_lines(tmp_path / "rows.jsonl", rows), "model_name_or_path": stored}
    first = toolkit("train", ranks=2, strategy="zero3", output_dir=output, **values | {"save_strategy": "epoch"})
    assert "so it is replaced" in first.succeeded().out
    model = initial(stored, rows)
    reference.train(model, rows, loss=lambda step: sum(output_of(model, tokenizer, r).loss for r in step) / len(step))

    test_file = write_lines(tmp_path / "test.jsonl", [{"premise": "ab", "hypothesis": "c"}])
    values |= {"resume_from_checkpoint": output / "checkpoint-3", "test_file": test_file, "do_predict": True}
    toolkit("train", output_dir=tmp_path / "again", **values).succeeded()
    toolkit("export", output / "checkpoint-6", output_dir=tmp_path / "exported").succeeded()
    for folder in (output, tmp_path / "again", tmp_path / "exported"):
        saved = Classifier.from_pretrained(folder)
        assert reference.distance(reference.weights(saved), reference.weights(model)) < reference.TOLERANCE
    (line,) = read_lines(tmp_path / "again" / "predictions.jsonl")
    chances = model.eval()(**tokenizer("ab", "c", return_tensors="pt")).logits[0].softmax(0).tolist()
    assert line["probabilities"] == pytest.approx(dict(zip(("maybe", "no", "yes"), chances, strict=True)), rel=1e-3)
    assert line["prediction"] == max(line["probabilities"], key=line["probabilities"].get)


def test_a_new_head_is_drawn_as_the_config_says(model_folder):
    model = initial(model_folder("bert"), ROWS["pairs"])
    for layer in (model.classifier, model.bert.pooler.dense):
        assert layer.weight.std().item() == pytest.approx(0.3, rel=0.2) and not layer.bias.any()


def test_a_trained_head_is_kept_for_rows_that_it_knows(model_folder, tmp_path):
    initial(model_folder("bert"), ROWS["pairs"]).save_pretrained(tmp_path)
    for labels in (["YES", "no"], [2, 1]):
        task = task_of(tmp_path, text_rows("text", label=labels))
        assert not task.source.replaces_head and [task.encoder.space.indices(each) for each in labels] == [[2], [1]]


@pytest.mark.parametrize(
    ("values", "options", "problem", "names"),
    [
        (["10", "2", "2"], {}, SINGLE, ("2", "10")),
        ([1, 0.0, "1", "1.0"], {}, SINGLE, ("0", "1")),
        (["007", "NA", "null"], {}, SINGLE, ("007", "NA", "null")),
        (["4,5", "3", "0,25"], {}, REGRESSION, ()),
        ([1, 2], {"problem": REGRESSION}, REGRESSION, ()),
        (["['a', 'b']", "[]"], {}, MULTIPLE, ("a", "b")),
        (["['joy' 'anger']", "['joy']"], {}, MULTIPLE, ("anger", "joy")),
        (["[0 1 0]", "[1 1 0]"], {}, MULTIPLE, ("0", "1", "2")),
        ([[0, 1, 1], [1, 0, 0]], {}, MULTIPLE, ("0", "1", "2")),
        (["a;b", "", "c"], {"separator": ";"}, MULTIPLE, ("a", "b", "c")),
    ],
)
def test_what_a_column_of_labels_means(values, options, problem, names):
    space = survey(values, options.get("problem"), options.get("separator"), "The column")
    assert (space.problem, space.names) == (problem, names)


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        (["a", "b", "a;b"], "--label_separator ';'"),
        (["1", "2", "1,2"], "two classes"),
        (["1,250", "12,500"], "thousands"),
    ],
)
def test_labels_with_two_readings_are_refused(values, phrase):
    with pytest.raises(UserError, match=phrase):
        survey(values, None, None, "The column")


def test_a_number_is_never_taken_for_an_index_among_numbers():
    assert [survey(["-1.0", "0.0", "1.0"], None, None, "").indices(label) for label in (0, "1")] == [[1], [2]]


def test_an_unknown_label_is_a_bad_row():
    with pytest.raises(BadRowError, match="Did you mean positive"):
        survey(["positive", "negative"], None, None, "").indices("postive")


@pytest.mark.parametrize(
    ("kind", "rows", "values", "task"),
    [
        ("bert", ROWS["pairs"], {}, "classification"),
        ("bert", text_rows("query", "positive"), {}, "embedding"),
        ("bert", ROWS["pairs"], {"embedding_loss": "softmax"}, "embedding"),
        ("gpt2", ROWS["binary"], {}, "classification"),
        ("gpt2", text_rows("text", score=[0.5]), {}, "causal_lm"),
        ("gpt2", text_rows("prompt", "completion", label=["news"]), {}, "causal_lm"),
        ("t5", ROWS["binary"], {"source_column": "text", "target_column": "label"}, "seq2seq"),
    ],
)
def test_the_task_follows_from_model_and_columns(kind, rows, values, task, model_folder):
    assert task_of(model_folder(kind), rows, **values).name == task


@pytest.mark.parametrize(
    ("rows", "values", "phrase"),
    [
        (text_rows("text", label=["a"]), {}, "Every training row has the label 'a'"),
        (text_rows("text"), {}, "--target_column"),
        (text_rows("text", topic="ab", intent="cd"), {}, "intent or topic"),
        (ROWS["binary"], {"sample_every": 2}, "--sample_every does nothing in classification"),
        (ROWS["binary"], {"task": "causal_lm"}, "cannot generate text"),
        (ROWS["binary"], {"task": "embedding"}, "pairs or triplets"),
    ],
)
def test_mistakes_are_named(rows, values, phrase, model_folder):
    with pytest.raises(UserError, match=phrase):
        task_of(model_folder("bert"), rows, **values)
