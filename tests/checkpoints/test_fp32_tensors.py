"""What a model keeps in fp32 is never rounded: not in training, evaluation, checkpoints or an export."""

from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file

from ds_toolkit.checkpoints.export import export
from tests.support import architectures, reference, saving, tiny
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, toolkit, write_lines

ERNIE = architectures.DENSE | {
    "moe_intermediate_size": 16,
    "moe_k": 2,
    "moe_num_experts": 4,
    "moe_layer_start_index": 0,
}


def stored_in_bf16(kind, folder):
    """Save a model whose routing biases differ by less than bf16 can tell. ERNIE's are parameters, and not buffers."""
    config = transformers.AutoConfig.for_model(kind, **(ERNIE if kind == "ernie4_5_moe" else tiny.KINDS[kind]))
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.state_dict().items():
        if "e_score" in name:
            tensor.copy_(8 + torch.rand(tensor.shape) / 100)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def routers(folder, part):
    found = {name: each for name, each in load_file(folder / "model.safetensors").items() if part in name}
    assert len(found) == 2 and not any(torch.equal(each, each.bfloat16().float()) for each in found.values())
    return found


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_used_unrounded(tmp_path, folder):
    expected = {tuple(each.flatten().tolist()) for each in routers(folder, "e_score").values()}
    seen = [each for path in tmp_path.glob("biases-*.pt") for each in torch.load(path).values()]
    assert {tuple(each.flatten().tolist()) for each in seen} == expected


def test_the_export_of_an_adapter(tmp_path):
    base = stored_in_bf16("deepseek_v3", tmp_path / "base")
    reference.with_lora(transformers.AutoModelForCausalLM.from_pretrained(base), 2).save_pretrained(
        tmp_path / "adapter"
    )
    export(str(tmp_path / "adapter"), tmp_path / "plain", None, False)
    for part in ("e_score", ".gate.weight"):
        assert_same(routers(tmp_path / "plain", part), routers(base, part))
    assert load_file(tmp_path / "plain" / "model.safetensors")["lm_head.weight"].dtype == torch.bfloat16


LORA = {"lora_rank": 2, "lora_target_modules": ["o_proj"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "strategy", "flags"),
    [
        ("ernie4_5_moe", "zero2", {}),
        *(exhaustive("deepseek_v3", strategy, {}) for strategy in ("zero1", "zero3", "zero3-offload", "pipeline")),
        exhaustive("deepseek_v3", "zero3", {"expert_parallel": 2}),
        exhaustive("deepseek_v3", "zero2", LORA),
        exhaustive("deepseek_v3", "pipeline", LORA | {"lora_modules_to_save": ["mlp.gate"]}),
        *(exhaustive("ernie4_5_moe", strategy, {}) for strategy in ("zero3-offload", "pipeline")),
        exhaustive("ernie4_5_moe", "zero3", LORA | {"load_in_4bit": True}),
    ],
)
def test_a_run_in_bf16(kind, strategy, flags, tmp_path):
    """Its learning rate is 0, so the routers' trained weights must come out as they went in."""
    base, output = stored_in_bf16(kind, tmp_path / "base"), tmp_path / "out"
    rows = write_lines(tmp_path / "rows.jsonl", tiny.token_rows("llama", 4))
    flags = flags | {"model_name_or_path": base, "train_file": rows, "validation_file": rows, "output_dir": output}
    flags |= {"bf16": True, "max_steps": 1, "learning_rate": 0, "save_strategy": "steps", "prediction_loss_only": True}
    inject = partial(saving.keep_routing_biases, tmp_path)
    toolkit("train", inject=inject, **flags, **strategy_flags(strategy, tmp_path)).succeeded()
    assert_used_unrounded(tmp_path, base)
    for number, origin in enumerate((output, output / "checkpoint-1")):
        export(str(origin), plain := tmp_path / f"plain-{number}", None, False)
        for part in ("e_score", ".gate.weight"):
            assert_same(routers(plain, part), routers(base, part))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["zero3-offload", "pipeline"])
def test_an_evaluation_in_bf16(strategy, tmp_path):
    base = stored_in_bf16("ernie4_5_moe", tmp_path / "base")
    rows = write_lines(tmp_path / "rows.jsonl", tiny.token_rows("llama", 4))
    flags = {"model_name_or_path": base, "validation_file": rows, "bf16": True, "prediction_loss_only": True}
    inject = partial(saving.keep_routing_biases, tmp_path)
    toolkit("evaluate", inject=inject, **flags, **strategy_flags(strategy, tmp_path)).succeeded()
    assert_used_unrounded(tmp_path, base)
