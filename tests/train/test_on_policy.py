"""On-policy distillation learns from the student's samples what one plain PyTorch process does."""

import shutil
import signal
from functools import partial
from itertools import groupby

import pytest
import transformers

from tests.support import fault_injection, grpo, preferences, reference, tiny
from tests.support.grpo_case import sharded
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow
OPTIONS = {"beta": 0.5, "temperature": 0.8}


@pytest.fixture
def values(job, model_folder, tmp_path):
    values, _ = job("llama")
    student = shutil.copytree(values["model_name_or_path"], tmp_path / "student")
    transformers.GenerationConfig(eos_token_id=grpo.ENDS).save_pretrained(student)
    write_lines(values["train_file"], grpo.prompts())
    teacher = model_folder("granite", num_hidden_layers=3)
    return values | {"model_name_or_path": student, "teacher_model_name_or_path": teacher, "lmbda": 1} | OPTIONS


def test_it_equals_one_process_on_any_layout_and_after_a_kill(values, tmp_path):
    output, alone = values["output_dir"], tmp_path / "alone"
    values |= {"max_completion_length": grpo.LENGTH}
    values["validation_file"] = write_lines(tmp_path / "held.jsonl", grpo.prompts(30)[-5:])
    toolkit("train", **values | {"output_dir": alone}).succeeded()
    values |= {"save_strategy": "steps", "save_steps": 2, "resume_from_checkpoint": "latest"}
    kill = partial(fault_injection.in_step, 4, 0, signal.raise_signal, signal.SIGKILL)
    assert toolkit("train", inject=kill, **values, **sharded(tmp_path)).status
    toolkit("train", **values).succeeded()
    lines = read_lines(output / "completions.jsonl")
    assert lines == read_lines(alone / "completions.jsonl") and len(lines) == 2 * len(grpo.prompts())
    found, expected = (read_json(each / "eval_results.json") for each in (output, alone))
    assert found == pytest.approx(expected, rel=1e-4) and found["eval_loss"] > 0

    model, teacher = (tiny.load(values[name]) for name in ("model_name_or_path", "teacher_model_name_or_path"))
    steps = groupby(lines, lambda line: line["step"])

    def loss(_rows):
        return preferences.distillation(model, teacher, [*map(grpo.sampled_row, next(steps)[1])], **OPTIONS)[0]

    log = reference.train(model, grpo.prompts(), loss=loss, must_clip=False)
    for line, wanted in zip(read_lines(output / "metrics.jsonl"), log, strict=True):
        assert {name: line[name] for name in wanted} == pytest.approx(wanted, rel=reference.TOLERANCE)
    assert reference.distance(reference.weights(tiny.load(output)), reference.weights(model)) < reference.TOLERANCE


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"lmbda": 0.5}, "--lmbda is 0 or 1"),
        ({"lmbda": 0, "top_p": 0.9}, "add --lmbda 1"),
        ({"predict_with_generate": True}, "reads only their prompts"),
    ],
)
def test_mistakes(changes, phrase, values):
    toolkit("train", **values | changes).refused(phrase)
