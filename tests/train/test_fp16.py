"""In fp16 a step that overflows runs again at a lower loss scale, so every row is learnt, on any layout."""

import json
from functools import partial

import pytest

from ds_toolkit.train.step.loss_scale import LossScale
from tests.support import fault_injection, preferences, reference, tiny
from tests.support.parity import FP16_TOLERANCE, check, skip_without_libaio, strategy_flags
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines
from tests.support.stopping import stop_after

slow = pytest.mark.slow
# A scale that overflows at once, and is tried again after every good step.
OVERFLOWING = partial(
    fault_injection.together,
    partial(fault_injection.start_loss_scale_at, 2.0**22, window=1),
    fault_injection.as_card_before_ampere,
)


def log_of(values):
    return read_lines(values["output_dir"] / "metrics.jsonl")


@slow
@pytest.mark.parametrize(
    ("strategy", "kind", "more"),
    [
        ("single", "llama", {}),
        ("zero3", "llama", {"coalesce_grad_reduction": True}),
        exhaustive("ddp", "gpt2", {}),
        exhaustive("ddp", "llama", {"lora_rank": 4}),
        exhaustive("zero1", "bart", {}),
        exhaustive("zero2", "llama", {"lora_rank": 4}),
        exhaustive("zero2", "mixtral", {"expert_parallel": 2}),
        exhaustive("zero3", "mixtral", {}),
        exhaustive("zero3", "llama", {"sequence_parallel": 2}),
        exhaustive("zero2-offload", "llama", {}),
        exhaustive("zero3-offload", "gpt2", {}),
        exhaustive("zero3-nvme", "llama", {}),
        exhaustive("pipeline", "gpt2", {}),
        exhaustive("tp", "llama", {}),
    ],
)
def test_a_run_with_overflows_equals_one_process(strategy, kind, more, job, tmp_path):
    values, rows = job(kind)
    values |= more | {"fp16": True}
    result = toolkit("train", inject=OVERFLOWING, **values, **strategy_flags(strategy, tmp_path))
    skip_without_libaio(result).succeeded()
    check(values, rows, tolerance=FP16_TOLERANCE)
    log, record = log_of(values), read_json(values["output_dir"] / "run.json")
    assert log[0]["repeats"] > 1 and sum(line["repeats"] > 0 for line in log) > 2
    assert log[0]["loss_scale"] == 2.0 ** (22 - log[0]["repeats"])
    assert record["loss_scale"] == {"scale": log[-1]["loss_scale"], "repeats": sum(line["repeats"] for line in log)}
    assert "fp16 overflowed" in result.out and "Skipping" not in result.out + result.err
    assert kind != "llama" or "Ampere" in record["fast_paths_off"]["packed_attention"]


@slow
@pytest.mark.exhaustive
def test_one_rank_and_two_have_one_curve_also_across_a_resume(job, tmp_path):
    alone = job()[0] | {"fp16": True}
    toolkit("train", inject=OVERFLOWING, **alone).succeeded()
    spread = alone | {"output_dir": tmp_path / "spread", "resume_from_checkpoint": "latest"}
    stopping = partial(fault_injection.together, OVERFLOWING, stop_after(4))
    toolkit("train", inject=stopping, **spread, **strategy_flags("zero3", tmp_path))
    assert len(log_of(spread)) == 4
    toolkit("train", inject=OVERFLOWING, **spread, **strategy_flags("ddp", tmp_path)).succeeded()
    for key in ("loss", "grad_norm", "tokens"):
        found, expected = ([line[key] for line in log_of(each)] for each in (spread, alone))
        assert found == pytest.approx(expected, rel=FP16_TOLERANCE)
    before, after = log_of(spread)[3:5]
    assert after["loss_scale"] == 2 * before["loss_scale"] / 2 ** after["repeats"]
    total = read_json(spread["output_dir"] / "run.json")["loss_scale"]["repeats"]
    assert total == sum(line["repeats"] for line in log_of(spread))


@slow
@pytest.mark.exhaustive
def test_a_repeated_step_has_the_same_dropout(job, tmp_path):
    values = job("gpt2", resid_pdrop=0.3)[0] | {"fp16": True, "max_steps": 1}
    toolkit("train", inject=OVERFLOWING, **values).succeeded()
    (repeated,) = log_of(values)
    values |= {"output_dir": tmp_path / "direct"}
    inject = partial(fault_injection.start_loss_scale_at, repeated["loss_scale"])
    inject = partial(fault_injection.together, inject, fault_injection.as_card_before_ampere)
    toolkit("train", inject=inject, **values).succeeded()
    (direct,) = log_of(values)
    assert repeated["repeats"] > direct["repeats"] == 0
    for key in ("loss", "grad_norm", "mean_token_accuracy", "tokens"):
        assert repeated[key] == direct[key]


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "zero3"])
def test_dpo_with_a_large_beta_learns_from_its_first_step(strategy, job, tmp_path):
    values = job()[0] | {"task": "dpo", "beta": 20, "max_steps": 5, "warmup_steps": 0, "learning_rate": 1e-4}
    write_lines(values["train_file"], preferences.pairs())
    toolkit("train", fp16=True, **values, **strategy_flags(strategy, tmp_path)).succeeded()
    toolkit("train", **values | {"output_dir": tmp_path / "fp32"}).succeeded()
    log = log_of(values)
    assert log[0]["repeats"] > 0 and len(log) == 5 and all(line["grad_norm"] > 0 for line in log)
    start, half, full = (
        reference.weights(tiny.load(each))
        for each in (values["model_name_or_path"], values["output_dir"], tmp_path / "fp32")
    )
    assert reference.distance(half, full) < reference.distance(start, full) / 2


@slow
@pytest.mark.parametrize(
    ("strategy", "where", "cause"),
    [
        exhaustive("ddp", "forward", "forward pass is not finite"),
        exhaustive("pipeline", "forward", "forward pass is not finite"),
        exhaustive("zero2", "backward", "even at the smallest loss scale"),
    ],
)
def test_a_step_that_no_scale_mends_stops_the_run(strategy, where, cause, job, tmp_path):
    values = job()[0] | {"fp16": True}
    inject = partial(fault_injection.overflow_in, 2, where)
    result = toolkit("train", inject=inject, **values, **strategy_flags(strategy, tmp_path))
    result.refused("Step 2 cannot run in fp16", cause, "without --fp16", status=1)
    assert len(log_of(values)) == 1 and not (values["output_dir"] / "model.safetensors").exists()


def test_the_scale_falls_at_once_and_rises_slowly():
    scale = LossScale.from_config({"loss_scale": 0, "initial_scale_power": 3, "loss_scale_window": 2})
    scale.lower()
    assert (scale.take_log(), scale.take_log()["repeats"]) == ({"loss_scale": 4, "repeats": 1}, 0)
    seen = []
    for _ in range(5):
        scale.double_if_due()
        scale.good_steps += 1
        seen.append(scale.scale)
    assert seen == [4, 4, 8, 8, 16]


def test_a_files_limits_hold():
    scale = LossScale.from_config({"loss_scale": 4, "min_loss_scale": 2, "loss_scale_window": 1})
    scale.good_steps = 1
    scale.double_if_due()
    assert scale.scale == 4 and scale.can_be_lowered
    scale.lower()
    assert scale.scale == 2 and not scale.can_be_lowered


def test_a_checkpoint_restores_the_scale():
    scale, resumed = LossScale(good_steps=7), LossScale()
    scale.lower()
    resumed.restore(json.loads(json.dumps(scale.record())))
    assert resumed == scale
    # As DeepSpeed's scaler was stored, with a window longer than ours.
    resumed.restore({"scale": 64, "good_steps": 900, "hysteresis": 1})
    resumed.double_if_due()
    assert (resumed.scale, resumed.repeats) == (128, 0)
