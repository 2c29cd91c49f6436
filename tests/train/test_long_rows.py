"""Tokens split over ranks, MLPs in slices and offloaded activations each train the model that one process would."""

import json

import pytest

from ds_toolkit import Model
from tests.support import costs, reference, tiny
from tests.support.parity import check, strategy_flags
from tests.support.preference_case import Case
from tests.support.ranks import exhaustive, read_json, toolkit, write_lines

pytestmark = pytest.mark.slow
ALL = {"tiled_mlp": True, "activation_offloading": True}


@pytest.mark.parametrize(
    ("strategy", "ranks", "size", "kind", "options"),
    [
        ("zero3", 2, 2, "llama", ALL),
        ("zero2", 2, 2, "gpt_oss", {}),
        exhaustive("zero3", 2, 2, "gemma2", {}),
        exhaustive("zero3", 4, 4, "gpt_oss", {}),
        exhaustive("zero2", 2, 2, "llama", {}),
        exhaustive("zero3", 2, 2, "llama", {}),
        exhaustive("zero2", 4, 2, "llama", {}),
        exhaustive("zero3", 4, 2, "qwen3", {"lora_rank": 4, **ALL}),
        # More ranks than heads of keys.
        exhaustive("zero1", 4, 4, "mistral", {}),
        exhaustive("ddp", 2, 2, "gpt2", {"lora_rank": 4, "dataloader_num_workers": 1}),
        exhaustive("zero2-offload", 2, 2, "granite", {"tiled_mlp": True}),
        exhaustive("zero3-offload", 2, 2, "mixtral", ALL),
        exhaustive("zero2", 2, 2, "llama", {"torch_compile": True}),
    ],
)
def test_split_tokens_equal_one_process(strategy, ranks, size, kind, options, job, tmp_path):
    values, rows = job(kind)
    lengths = [(len(row["labels"]), row["labels"].count(-100)) for row in rows]
    assert any(length % 2 and prompt > length / 2 + 1 for length, prompt in lengths), "odd, with an unlearnt half"
    values |= strategy_flags(strategy, tmp_path) | options | {"ranks": ranks, "sequence_parallel": size}
    values |= {"validation_file": values["train_file"], "per_device_eval_batch_size": 3}
    result = costs.train(**values)
    saved, record = check(values, rows), read_json(values["output_dir"] / "run.json")
    assert record["evaluations"][-1]["eval_loss"] == pytest.approx(reference.mean_loss(saved, rows).item(), rel=1e-4)
    assert (record["layout"]["replicas"], record["layout"]["sequence_parallel"]) == (ranks // size, size)
    assert record["fast_paths"]["tiled_mlp"] == ("tiled_mlp" in options) and result.err == ""


@pytest.mark.exhaustive
def test_split_tokens_share_prefixes_and_resume_without_the_split(job, tmp_path):
    values, _ = job()
    write_lines(values["train_file"], rows := tiny.tree_rows())
    values |= {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 3}
    toolkit("train", ranks=2, strategy="zero3", sequence_parallel=2, **values).succeeded()
    check(values, rows)
    assert read_json(values["output_dir"] / "run.json")["training"]["shared_tokens"]
    checkpoint, values["output_dir"] = values["output_dir"] / "checkpoint-3", tmp_path / "resumed"
    toolkit("train", resume_from_checkpoint=checkpoint, **values).succeeded()
    check(values, rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        ("dpo-sft", "zero3"),
        ("kto", "zero2"),
        ("orpo", "ddp"),
        ("simpo", "zero1"),
        ("reward", "zero2"),
        ("mixed", "zero3"),
    ],
)
def test_preferences_on_split_tokens(method, strategy, job, model_folder, tmp_path):
    case = Case(method, "llama", job, model_folder, tmp_path)
    options = strategy_flags(strategy, tmp_path) | ALL | {"validation_file": case.values["train_file"]}
    toolkit("train", sequence_parallel=2, **options, **case.values).succeeded()
    loss, _ = case.loss(case.check(), case.with_partners(case.rows))
    if method != "kto":
        scores = read_json(case.values["output_dir"] / "run.json")["evaluations"][-1]
        assert scores["eval_loss"] == pytest.approx(loss.item(), rel=1e-3)


@pytest.mark.exhaustive
def test_evaluation_alone_on_split_tokens(job):
    values, rows = job()
    flags = {"model_name_or_path": values["model_name_or_path"], "validation_file": values["train_file"]}
    result = toolkit("evaluate", "--json", ranks=2, sequence_parallel=2, tiled_mlp=True, **flags).succeeded()
    expected = reference.mean_loss(tiny.load(values["model_name_or_path"]), rows).item()
    assert json.loads(result.out)["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        exhaustive("llama", {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 36}, "one of 3, 9"),
        exhaustive("lfm2", {}, "passes its state from token to token"),
        exhaustive("mamba2", {}, "passes its state from token to token"),
        exhaustive("bloom", {}, "cannot split this model's rows"),
        exhaustive("phi3", {}, "by the length of its rank's part"),
        exhaustive("llama4_text", {}, "by the length of its rank's part"),
        exhaustive("t5", {}, "supports only causal_lm"),
    ],
)
def test_what_cannot_be_split_is_refused(kind, changes, reason, job):
    toolkit("train", ranks=2, strategy="zero2", sequence_parallel=2, **job(kind, **changes)[0]).refused(reason)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strategy", "kind", "options"),
    [
        ("single", "t5", {}),
        ("ddp", "gpt2", {"activation_offloading": None}),
        ("zero3", "llama", {"lora_rank": 4, "activation_offloading": None}),
        ("pipeline", "llama", {}),
        ("tp", "llama", {}),
    ],
)
def test_tiles_and_offloading_equal_one_process(strategy, kind, options, job, tmp_path):
    values, rows = job(kind)
    values |= strategy_flags(strategy, tmp_path) | ALL | options
    costs.train(**values)
    check(values, rows)
    assert read_json(values["output_dir"] / "run.json")["fast_paths"]["tiled_mlp"]


@pytest.mark.exhaustive
@pytest.mark.alone
def test_split_tokens_from_python(model_folder):
    model, rows = tiny.load(model_folder("llama")), tiny.token_rows("llama")
    expected = reference.mean_loss(model, rows).item()
    with Model(model, devices=2, sequence_parallel=2, strategy="zero2", verbose=False) as split:
        assert split.evaluate(rows)["loss"] == pytest.approx(expected, rel=1e-4)
        split.fit(rows, batch_size=11, learning_rate=1e-2)
        assert split.evaluate(rows)["loss"] < expected
