"""Mixtures of experts equal one process on all of a step's rows at once, however experts and rows are spread."""

from functools import partial

import pytest
import torch

from tests.support import costs, grpo_case, preference_case, reference, tiny
from tests.support.experts import COEFFICIENT, check, layout_flags
from tests.support.parity import peak_over_shard
from tests.support.ranks import exhaustive, read_json, read_lines, toolkit, write_lines

pytestmark = pytest.mark.slow


USUAL = [("mixtral", "ddp", 1), ("qwen3_moe", "zero3", 1), ("mixtral", "zero2/2/2", 1), ("qwen3_moe", "zero3/2/2", 8)]


@pytest.mark.parametrize(
    ("kind", "layout", "batch"),
    [
        case if case in USUAL else exhaustive(*case)
        for kind in ("mixtral", "qwen3_moe")
        for layout in ("single", "ddp", "zero3", "zero1/2/2", "zero2/2/2", "zero3/2/2")
        for case in ((kind, layout, 1), (kind, layout, 8))
    ]
    + [exhaustive("mixtral", each, 1) for each in ("zero2/4/2", "zero3/4/2", "zero2-offload/2/2", "zero3-offload/2/2")]
    + [
        exhaustive("gpt_oss", "zero3", 1),
        exhaustive("qwen3_next", "zero2", 2),
        exhaustive("qwen2_moe", "zero3/2/2", 2),
        exhaustive("gpt_oss", "zero3/2/2", 2),
        exhaustive("granitemoe", "zero1/2/2", 2),
        exhaustive("qwen3_next", "zero2/2/2", 2),
    ],
)
def test_the_balancing_loss_is_that_of_the_whole_step(kind, layout, batch, job, tmp_path):
    values, rows = job(kind)
    values |= {"per_device_train_batch_size": batch, "router_aux_loss_coef": COEFFICIENT}
    result = toolkit("train", **values, **layout_flags(layout, tmp_path)).succeeded()
    check(values, rows)
    assert result.err == ""


@pytest.mark.parametrize("layout", ["zero2/2/2", exhaustive("zero3/2/2"), exhaustive("zero3"), exhaustive("zero2/4/2")])
def test_one_gradient_exchange_a_step(layout, job, tmp_path):
    values, rows = job("mixtral")
    values |= {"router_aux_loss_coef": COEFFICIENT, "coalesce_grad_reduction": True}
    costs.train(**values, **layout_flags(layout, tmp_path))
    check(values, rows)


@pytest.mark.exhaustive
def test_auto_keeps_the_expert_parallelism_that_is_asked_for(job):
    values, rows = job("mixtral")
    assert " ep2" in toolkit("train", ranks=2, expert_parallel=2, **values).succeeded().out
    check(values, rows, coefficient=0)


def test_shared_prefixes_count_for_each_row_and_the_config_turns_it_on(job, tmp_path):
    values, _ = job("mixtral", output_router_logits=True, router_aux_loss_coef=COEFFICIENT)
    write_lines(values["train_file"], rows := tiny.tree_rows())
    flags = {"activation_checkpointing": True, "per_device_train_batch_size": 2}
    costs.train(**values | flags, **layout_flags("zero2", tmp_path))
    assert check(values, rows).config.output_router_logits
    assert read_json(values["output_dir"] / "run.json")["training"]["shared_tokens"]

    model, first = tiny.load(values["model_name_or_path"]), read_lines(values["output_dir"] / "metrics.jsonl")[0]
    logits = [torch.stack(model(torch.tensor([row["input_ids"]])).router_logits) for row in rows[:11]]
    counts = torch.nn.functional.one_hot(torch.cat(logits, dim=1).topk(2).indices).sum(dim=(1, 2)).float()
    expected = (counts / counts.mean()).aminmax()
    assert (first["expert_load_min"], first["expert_load_max"]) == pytest.approx([each.item() for each in expected])


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("dpo-sft", "zero3"),
        *(exhaustive("kto", "zero2/2/2"), exhaustive("orpo", "ddp"), exhaustive("simpo", "single")),
    ],
)
def test_the_balancing_loss_in_preference_training(method, layout, job, model_folder, tmp_path):
    config = {"output_router_logits": True, "router_aux_loss_coef": COEFFICIENT}
    case = preference_case.Case(method, "qwen3_moe", job, model_folder, tmp_path, **config)
    case.balancing = COEFFICIENT
    toolkit("train", **case.values | {"per_device_train_batch_size": 2}, **layout_flags(layout, tmp_path)).succeeded()
    case.check()


@pytest.mark.parametrize(("method", "layout"), [("dr_grpo", "zero2"), exhaustive("iterated", "zero3")])
def test_the_balancing_loss_in_grpo_counts_every_completion(method, layout, job, tmp_path):
    case = grpo_case.Case(method, "qwen3_moe", job)
    case.values["router_aux_loss_coef"] = COEFFICIENT
    toolkit("train", **case.values, **layout_flags(layout, tmp_path)).succeeded()
    case.check()
    assert any(line["advantage"] == 0 for line in case.lines())


@pytest.mark.exhaustive
def test_a_run_that_began_without_the_configs_balancing_loss_resumes_without(job, model_folder, tmp_path):
    case = preference_case.Case("simpo", "qwen3_moe", job, model_folder, tmp_path, output_router_logits=True)
    toolkit("train", **case.values | {"router_aux_loss_coef": 0, "save_strategy": "steps", "save_steps": 3}).succeeded()
    checkpoint, case.values["output_dir"] = case.values["output_dir"] / "checkpoint-3", tmp_path / "resumed"
    toolkit("train", **case.values, resume_from_checkpoint=checkpoint).succeeded()
    case.check()


@pytest.mark.exhaustive
def test_qlora_with_the_balancing_loss(job, tmp_path):
    pytest.importorskip("bitsandbytes")
    values, rows = job("qwen3_moe")
    flags = {"load_in_4bit": True, "lora_rank": 4, "router_aux_loss_coef": COEFFICIENT}
    toolkit("train", **values, **flags, **layout_flags("zero3", tmp_path)).succeeded()
    base = partial(reference.rounded_to_4_bits, values["model_name_or_path"])
    model = reference.with_lora(base(), 4)
    loss, _ = reference.balanced_loss(model.get_base_model(), COEFFICIENT)
    reference.assert_same_adapter(values["output_dir"], model, base(), rows, loss=loss)


@pytest.mark.parametrize(
    ("kind", "flags", "phrase"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.1, "strategy": "pipeline"}, "routers of all blocks"),
        ("deepseek_v3", {"router_aux_loss_coef": 0.1}, "defines no balancing loss"),
        exhaustive("llama", {"router_aux_loss_coef": 0.1}, "defines no balancing loss"),
        exhaustive("llama", {"expert_parallel": 2}, "no experts to divide"),
        ("llama4_text", {"expert_parallel": 2, "strategy": "zero2"}, "usual way"),
        exhaustive("mixtral", {"expert_parallel": 2, "lora_rank": 4, "lora_modules_to_save": "mlp"}, "a copy of them"),
    ],
)
def test_refusals(kind, flags, phrase, job):
    toolkit("train", ranks=2, **job(kind)[0], **flags).refused(phrase)


@pytest.mark.parametrize("layout", ["zero3", "zero2/2/2", exhaustive("zero2"), exhaustive("ddp")])
def test_ranks_that_use_different_experts(layout, job, tmp_path):
    """Each rank has one row of one repeated token, and so uses one expert in each layer."""
    values, _ = job("mixtral", num_experts_per_tok=1)
    rows = [{"input_ids": [token] * 6, "labels": [token] * 6} for token in (5, 77)]
    model = tiny.load(values["model_name_or_path"])
    outputs = (model(torch.tensor([row["input_ids"]]), output_router_logits=True) for row in rows)
    first, second = (set(each.router_logits[0].argmax(dim=1).tolist()) for each in outputs)
    assert len(first) == len(second) == 1 and first != second
    write_lines(values["train_file"], rows)
    toolkit("train", **values, **layout_flags(layout, tmp_path)).succeeded()
    check(values, rows, coefficient=0)


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("qwen3_moe", "zero2/2/2", "single"),
        exhaustive("qwen2_moe", "zero3/4/2", "zero3"),
        exhaustive("deepseek_v3", "single", "zero3/2/2"),
        exhaustive("deepseek_v3", "zero1/2/2", "zero2/4/4"),
    ],
)
def test_resuming_with_and_without_expert_parallelism(kind, before, after, job, tmp_path):
    values, rows = job(kind)
    coefficient = COEFFICIENT * kind.startswith("qwen")
    values |= {"save_strategy": "steps", "save_steps": 3, "router_aux_loss_coef": coefficient}
    toolkit("train", **values, **layout_flags(before, tmp_path)).succeeded()
    values |= {"resume_from_checkpoint": values["output_dir"] / "checkpoint-3", "output_dir": tmp_path / "resumed"}
    toolkit("train", **values, **layout_flags(after, tmp_path)).succeeded()
    check(values, rows, coefficient)


@pytest.mark.exhaustive
def test_evaluation_and_the_best_model_with_divided_experts(job, tmp_path):
    values, _ = job("qwen3_moe")
    # The loss on other rows gets worse, so the best model is not the last.
    held_out = write_lines(tmp_path / "other.jsonl", others := tiny.token_rows("qwen3_moe", 5))
    values |= {"validation_file": held_out, "eval_strategy": "steps", "eval_steps": 2, "learning_rate": 0.05}
    values |= {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
    values |= {"predict_with_generate": True, "generation_max_length": 3}
    toolkit("train", **values, **layout_flags("zero2/2/2", tmp_path)).succeeded()
    record = read_json(values["output_dir"] / "run.json")
    assert record["saved_step"] < 6 and record["layout"]["expert_parallel"] == 2
    expected = reference.mean_loss(tiny.load(values["output_dir"]), others).item()
    assert read_json(values["output_dir"] / "eval_results.json")["eval_loss"] == pytest.approx(expected, rel=1e-4)
    assert min(each["eval_loss"] for each in record["evaluations"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", ["zero3", "zero2/2/2"])
def test_bf16(layout, job, tmp_path):
    values, rows = job("qwen3_moe")
    values |= {"bf16": True, "router_aux_loss_coef": COEFFICIENT, "activation_checkpointing": True}
    toolkit("train", **values, **layout_flags(layout, tmp_path)).succeeded()
    check(values, rows, tolerance=5e-2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [{"lora_rank": 1, "lora_target_modules": "q_proj"}, {"lora_rank": 1}])
@pytest.mark.alone
def test_zero3_keeps_no_copy_of_the_experts_for_the_backward_pass(flags, job, tmp_path):
    values, _ = job("mixtral", hidden_size=64, intermediate_size=256, num_hidden_layers=12)
    # All experts would be twice the shard, beside it.
    assert peak_over_shard(values | flags, tmp_path) < 2
