"""GRPO samples the same on any layout, and learns from its samples what one plain PyTorch process does."""

import os
import shutil
import signal
from functools import partial

import peft
import pytest
import torch
import transformers

from ds_toolkit import Model
from tests.support import fault_injection, grpo, reference, tiny
from tests.support.grpo_case import METHODS, Case, sharded
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


@pytest.fixture
def case(job):
    return lambda method, kind="llama", **changes: Case(method, kind, job, **changes)


USUAL = {"dapo": "ddp", "grpo": "zero3"}


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        (method, strategy) if USUAL.get(method) == strategy else exhaustive(method, strategy)
        for method in METHODS
        for strategy in ("single", "ddp", "zero3")
    ]
    + [exhaustive("grpo", each) for each in ("zero1", "zero2", "zero2-offload", "zero3-offload")],
)
def test_a_loss_equals_one_process(method, strategy, case, tmp_path):
    run = case(method, tie_word_embeddings=strategy == "zero3")
    result = toolkit("train", **run.values, **strategy_flags(strategy, tmp_path)).succeeded()
    metrics, lines, record = run.check(), run.lines(), read_json(run.output / "run.json")
    assert record["training"]["shared_tokens"] and result.err == ""
    assert {line["is_truncated"] for line in lines} == {line["advantage"] == 0 for line in lines} == {True, False}
    assert any(each["clip_ratio/region_mean"] for each in metrics) == (method in ("iterated", "gspo"))
    for line in lines:
        assert line["reward"] == pytest.approx(line["rewards"]["divisible"] + 0.5 * (line["rewards"]["brief"] or 0))
        assert not set(line["completion_ids"][:-1]) & set(grpo.ENDS)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("bloom", {"strategy": "single"}),
        ("gemma2", {"strategy": "single", "activation_checkpointing": True}),
        ("mamba", {"strategy": "single"}),
        ("qwen3_next", {"ranks": 2, "strategy": "ddp"}),
        ("mixtral", {"ranks": 2, "strategy": "zero3"}),
        ("llama", {"ranks": 3, "strategy": "zero3", "coalesce_grad_reduction": True}),
        ("llama", {"strategy": "single", "torch_compile": True}),
    ],
)
def test_other_models_and_options(kind, flags, case):
    run = case("grpo", kind)
    toolkit("train", **run.values | flags).succeeded()
    run.check()


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["continued", "new", "quantised"])
def test_an_adapters_reference_is_the_starting_policy(kind, case, tmp_path):
    run = case("grpo")
    base = partial(reference.rounded_to_4_bits if kind == "quantised" else tiny.load, run.folder)
    model = reference.with_lora(base(), 4, init_lora_weights=kind != "continued")
    options = {"lora_rank": 4, "load_in_4bit": kind == "quantised" or None}
    if kind == "continued":
        model.save_pretrained(tmp_path / "adapter")
        options = {"model_name_or_path": tmp_path / "adapter"}
    toolkit("train", **run.values | options, **strategy_flags("zero3", tmp_path)).succeeded()
    metrics = run.check(model, lambda output: peft.PeftModel.from_pretrained(base(), output))
    assert metrics[0]["kl"] == 0 < metrics[-1]["kl"]


@pytest.mark.parametrize(("method", "step"), [("iterated", 3), exhaustive("grpo", 2)])
def test_samples_are_the_same_on_any_layout_and_after_a_kill(method, step, case, tmp_path):
    """Step 3 of the iterated run is the first of two on one rollout."""
    run = case(method)
    values = run.values | {"validation_file": write_lines(tmp_path / "held.jsonl", grpo.prompts(30)[-5:])}
    toolkit("train", **values | {"output_dir": tmp_path / "alone", "per_device_eval_batch_size": 1}).succeeded()
    values |= {"save_strategy": "steps", "save_steps": step, "resume_from_checkpoint": "latest"}
    kill = partial(fault_injection.in_step, 2 * step, 0, signal.raise_signal, signal.SIGKILL)
    assert toolkit("train", inject=kill, **values, **sharded(tmp_path)).status
    assert run.lines()[-1]["step"] > step
    with (run.output / "completions.jsonl").open("a") as file:
        file.write('{"step": 1, "torn')
    toolkit("train", **values).succeeded()
    assert run.lines() == run.lines(tmp_path / "alone")
    run.check()
    found, expected = (read_json(each / "eval_results.json") for each in (run.output, tmp_path / "alone"))
    assert found == pytest.approx(expected, rel=1e-4) and {"eval_reward", "eval_rewards/divisible/mean"} < found.keys()


def _block(path):
    path.rename(path.with_suffix(".aside"))
    path.mkdir()


@pytest.mark.parametrize("step", [2, exhaustive(6)])
def test_completions_that_could_not_be_written_are_written_by_the_resumed_run(step, case):
    """The checkpoint after the error includes the step, so the resumed run does not sample that step again."""
    run = case("dapo")
    values, path = run.values | {"resume_from_checkpoint": "latest"}, run.output / "completions.jsonl"
    result = toolkit("train", inject=partial(fault_injection.in_step, step, 0, _block, path), **values)
    result.refused("Cannot write the completions", f"checkpoint-{step}", status=1)
    path.rmdir()
    # A full disk may leave some of the step's lines.
    path.write_text(path.with_suffix(".aside").read_text() + f'{{"step": {step}, "row": "written"}}\n{{"step": ')
    toolkit("train", **values).succeeded()
    assert sorted({line["step"] for line in run.lines()}) == [1, 2, 3, 4, 5, 6]
    run.check()


@pytest.mark.exhaustive
def test_zero3_gathers_once_for_a_rollout_where_it_may(case, tmp_path):
    run, counts = case("dapo"), {}
    for asked in (False, True):
        values = run.values | {"output_dir": tmp_path / str(asked), "ds3_gather_for_generation": asked, "max_steps": 1}
        inject = partial(fault_injection.count_sampling_gathers, tmp_path / "count")
        toolkit("train", inject=inject, **values, **sharded(tmp_path)).succeeded()
        counts[asked] = int((tmp_path / "count").read_text())
    # Two blocks, the embeddings, the last norm and the head.
    assert counts[True] == 5 and counts[False] >= 5 * grpo.LENGTH
    assert run.lines(tmp_path / "True") == run.lines(tmp_path / "False")


FAILING = """
def judge(prompts, completions, trainer_state, **_):
    if trainer_state.global_step == 1 and prompts[0] == {prompt!r}:
        {fault}
    return [len(each) for each in completions]
"""


@pytest.mark.parametrize(
    ("fault", "phrase", "layout"),
    [
        ("1 / 0", "ZeroDivisionError (division by zero) at line 4", {"ranks": 2, "strategy": "zero3"}),
        exhaustive("while True: pass", "gave no result in 1 s", {"ranks": 2, "strategy": "ddp"}),
        exhaustive("__import__('re').match('(a+)+b', 'a' * 99)", "gave no result in 1 s", {"strategy": "single"}),
    ],
)
@pytest.mark.alone
def test_a_failing_reward_saves_on_all_ranks_and_the_run_resumes(fault, phrase, layout, case, tmp_path):
    run, file = case("dapo"), tmp_path / "rewards.py"
    values = run.values | {"reward_funcs": f"{file}:judge", "reward_weights": None, "reward_timeout": 1}
    values |= {"resume_from_checkpoint": "latest"}
    # The second rank scores this row.
    file.write_text(FAILING.format(prompt=grpo.prompts()[14]["prompt"], fault=fault))
    toolkit("train", **values | layout).refused(
        "reward function judge", phrase, "train.jsonl, line 15", f"Saved {run.output / 'checkpoint-1'}."
    )
    file.write_text(FAILING.format(prompt="", fault="pass"))
    assert "checkpoint-1" in toolkit("train", strategy="single", **values).succeeded().out
    run.check()


@pytest.mark.exhaustive
def test_a_reward_that_fails_right_after_a_save_keeps_that_checkpoint(case, tmp_path):
    run, file = case("dapo"), tmp_path / "rewards.py"
    file.write_text(FAILING.format(prompt=grpo.prompts()[14]["prompt"], fault="1 / 0"))
    values = {"reward_funcs": f"{file}:judge", "reward_weights": None, "save_strategy": "steps", "save_steps": 1}
    toolkit("train", strategy="single", **run.values | values).refused(f"Saved {run.output / 'checkpoint-1'}.")
    assert [path.name for path in run.output.glob("*checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.exhaustive
def test_rewards_that_never_differ_are_pointed_out(case):
    values = case("dapo").values | {"reward_funcs": "regex:.*", "reward_weights": None}
    assert "taught nothing" in toolkit("train", ranks=2, strategy="ddp", **values).succeeded().out


@pytest.mark.exhaustive
@pytest.mark.alone
def test_callables_from_python(case):
    run, parent = case("dapo"), os.getpid()

    def in_a_rank(completions, **_):
        return [float(len(each) + 100 * (os.getpid() != parent)) for each in completions]

    network, flags = tiny.load(run.folder), {"num_generations": 3, "max_completion_length": 4, "devices": 2}
    before = reference.weights(network)
    with Model(network, tokenizer=tiny.tokenizer(), reward_funcs=[in_a_rank, grpo.divisible], **flags) as model:
        history = model.fit(grpo.prompts(), validation_data=grpo.prompts(4), batch_size=8, learning_rate=1e-3)
        scores = model.evaluate(grpo.prompts(4))
    assert history["val_reward"] == [scores["reward"]] and scores["rewards/in_a_rank/mean"] > 100
    assert history["reward"][0] > 100 and not torch.equal(before, reference.weights(network))


@pytest.mark.parametrize("strategy", ["pipeline", exhaustive("tp"), exhaustive("zero3-nvme")])
def test_a_strategy_that_cannot_sample_is_refused(strategy, case):
    toolkit("train", ranks=2, strategy=strategy, **case("dapo").values).refused("both grpo and", "Use ddp")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("flags", "is_sampling_fullest"),
    [
        ({"strategy": "single", "num_generations": 16, "lora_rank": 4}, True),
        ({"strategy": "zero3", "ranks": 2, "num_generations": 32, "beta": 0.1, "per_device_train_batch_size": 1}, True),
        ({"strategy": "ddp", "ranks": 2, "num_generations": 2, "beta": 0.1, "per_device_train_batch_size": 4}, False),
    ],
)
@pytest.mark.alone
def test_the_plan_counts_the_cache_and_the_reference(flags, is_sampling_fullest, job):
    """As the plan assumes: prompts of one length, and completions that all run to the end and have an advantage."""
    values, _ = job("llama", hidden_size=128, intermediate_size=256, num_hidden_layers=6, num_key_value_heads=4)
    folder = shutil.copytree(values["model_name_or_path"], values["output_dir"].with_name("model"))
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token = None
    tokenizer.save_pretrained(folder)
    transformers.GenerationConfig(max_length=99).save_pretrained(folder)
    write_lines(values["train_file"], [{"input_ids": [10 + at] * 60} for at in range(8)])
    values |= {"model_name_or_path": folder, "global_batch_size": 4, "max_steps": 2, "max_completion_length": 40}
    toolkit("train", plans=True, reward_funcs=f"{grpo.FILE}:token_sum", **values | flags).succeeded()
    plan = read_json(values["output_dir"] / "run.json")["plan"]
    assert plan["predicted_peak_bytes"] == pytest.approx(plan["measured_peak_bytes"], rel=0.05)
    assert (plan["predicted_parts"]["activations"] > 0.4 * plan["predicted_peak_bytes"]) or not is_sampling_fullest


@pytest.mark.exhaustive
@pytest.mark.alone
def test_the_other_commands(case, tmp_path):
    run = case("dapo")
    values = {name: run.values[name] for name in ("model_name_or_path", "reward_funcs", "max_completion_length")}
    values["reward_funcs"] = f"{grpo.FILE}:token_sum"
    toolkit("benchmark", **values, output_dir=tmp_path / "timed").refused("equal work")
    assert "Running" in toolkit("doctor", **values, max_length=128).succeeded().out
    rows = run.values["train_file"]
    scored = toolkit("evaluate", **values, validation_file=rows, test_file=rows, do_predict=True, output_dir=run.output)
    assert "rewards/token_sum/mean" in scored.succeeded().out
    assert len(read_lines(run.output / "predictions.jsonl")) == len(grpo.prompts())


@pytest.mark.exhaustive
def test_the_best_model_has_the_highest_reward(case):
    run = case("dapo")
    values = run.values | {"validation_split": 5, "eval_steps": 1, "early_stopping_patience": 9, "save_strategy": None}
    toolkit("train", **values).succeeded()
    record = read_json(run.output / "run.json")
    assert record["saved_step"] == max(record["evaluations"], key=lambda each: each["eval_reward"])["step"]
    assert str(grpo.FILE) not in (run.output / "README.md").read_text()


@pytest.mark.exhaustive
def test_a_reward_model_from_here_judges_under_zero3(case, tmp_path):
    pairs = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "cc"}] * 2)
    judge, run = tmp_path / "judge", case("dapo")
    toolkit("train", task="reward", model_name_or_path=run.folder, train_file=pairs, output_dir=judge).succeeded()
    values = run.values | {"reward_funcs": judge, "reward_weights": None, "max_steps": 2}
    toolkit("train", plans=True, **values, **strategy_flags("zero3", tmp_path)).succeeded()
    model = transformers.AutoModelForSequenceClassification.from_pretrained(judge)
    for line in run.lines():
        tokens = [*tiny.tokenizer()(line["prompt"] + line["completion"])["input_ids"], tiny.END]
        assert line["reward"] == pytest.approx(model(torch.tensor([tokens])).logits.item(), abs=1e-5)
    assert read_json(run.output / "run.json")["plan"]
