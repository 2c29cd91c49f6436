import runpy
import shutil
import sys

import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import encoders, reference, tiny
from tests.support.ranks import ROOT, exhaustive, on_ranks, read_json, read_lines, shell, toolkit, write_lines

pytestmark = pytest.mark.slow


def run_script(name, model):
    sys.argv = [name, str(model)]
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.fixture
def launched(model_folder, tmp_path, monkeypatch):
    """As under a launcher, which spares the ranks their imports."""
    monkeypatch.chdir(tmp_path)
    return lambda name, kind: on_ranks(run_script, [name, model_folder(kind)], 2).succeeded().out


def test_every_example_has_a_test():
    assert {f"test_{path.stem}" for path in (ROOT / "examples").glob("*.py")} <= globals().keys()


@pytest.mark.exhaustive
def test_classify(launched):
    assert "step 8/8" in launched("classify.py", "bert")
    assert AutoConfig.from_pretrained("runs/topics").id2label == {0: "billing", 1: "login"}


@pytest.mark.exhaustive
def test_embed(launched):
    assert "step 4/4" in launched("embed.py", "bert")
    assert SentenceTransformer("runs/search").encode("text").shape == (32,)


@pytest.mark.exhaustive
def test_generate(launched):
    assert "6 outputs for 2 prompts" in launched("generate.py", "llama")


@pytest.mark.parametrize("strategy", ["zero3", "pipeline", exhaustive("ddp")])
def test_ranking_task(strategy, tmp_path):
    """A task from outside the package, with its own flag, equals one plain process. Its metrics reach the logs."""
    margin = 0.7
    folder, rows, output = tmp_path / "model", encoders.text_rows("better", "worse"), tmp_path / "out"
    encoders.save(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    model.save_pretrained(folder)
    tokenizer, file, steps = AutoTokenizer.from_pretrained(folder), write_lines(tmp_path / "rows.jsonl", rows), []

    def margins(rows):
        scores = [[model(tokenizer(text, return_tensors="pt").input_ids).logits for text in r.values()] for r in rows]
        return torch.cat([better - worse for better, worse in scores])

    def loss(rows):
        steps.append(margins(rows))
        return -torch.nn.functional.logsigmoid(steps[-1] - margin).mean()

    values = reference.RECIPE | {"model_name_or_path": folder, "train_file": file, "validation_file": file}
    values |= {"task": ROOT / "examples" / "ranking_task.py", "margin": margin, "strategy": strategy, "ranks": 2}
    result = toolkit("train", plans=True, output_dir=output, **values).succeeded()
    log = reference.train(model, rows, loss=loss)
    reference.assert_same_log(output, log)
    saved = AutoModelForSequenceClassification.from_pretrained(output)
    assert reference.distance(reference.weights(saved), reference.weights(model)) < reference.TOLERANCE
    for line, step in zip(read_lines(output / "metrics.jsonl"), steps, strict=True):
        assert line["margin"] == pytest.approx(step.mean().item(), abs=1e-4)
        assert line["accuracy"] == pytest.approx((step > 0).double().mean().item())
    assert read_json(output / "eval_results.json")["eval_margin"] == pytest.approx(
        margins(rows).mean().item(), abs=1e-4
    )
    assert "  margin " in result.out and read_json(output / "run.json")["plan"] and result.err == ""


@pytest.mark.exhaustive
def test_grpo(model_folder, tmp_path):
    folder, tokenizer = shutil.copytree(model_folder("llama"), tmp_path / "model"), tiny.tokenizer()
    tokenizer.chat_template = tiny.TEMPLATE
    tokenizer.save_pretrained(folder)
    out = on_ranks(run_script, ["grpo.py", folder], 2).succeeded().out
    assert "step 20/20" in out and "held-out rewards/final_number/mean: 0." in out


SHORT_CALCULATOR = """
import runpy, sys
run = runpy.run_path(sys.argv[1])["run"]
run.__globals__.update(MODEL=sys.argv[2], LESSONS=16, STEPS=2, HELD_OUT=4)
print("accuracies", *run(seed=0, bf16=False))
"""


@pytest.mark.exhaustive
@pytest.mark.alone
def test_calculator(tmp_path):
    """Both stages, shortened, on a tiny model that cannot learn the task. docs/results.md has the real model's."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    for part in (tokenizer, tiny.model("llama", vocab_size=len(tokenizer), max_position_embeddings=512)):
        part.save_pretrained(tmp_path)
    out = shell(sys.executable, "-c", SHORT_CALCULATOR, ROOT / "examples" / "calculator.py", tmp_path).succeeded().out
    assert out.count("step 2/2") == 2 and "tools/call_frequency" in out and "accuracies 0.0 0.0" in out


@pytest.mark.exhaustive
@pytest.mark.alone
def test_recommend(tmp_path):
    """From plain Python, with classes that exist only in the script, and no `__main__` guard."""
    result = shell(sys.executable, ROOT / "examples" / "recommend.py", cwd=tmp_path).succeeded()
    assert "step 48/48" in result.out and "accuracy 1.00" in result.out and result.err == ""
    assert not list(tmp_path.iterdir())
