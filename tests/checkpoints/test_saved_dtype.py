"""A full model is saved in the run's precision and an adapter in fp32, under every strategy."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from ds_toolkit import Model
from ds_toolkit.checkpoints.export import export
from ds_toolkit.models.inspect.fp32_tensors import kept_in_fp32
from tests.support import tiny
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, toolkit


def is_finer_than_bf16(tensor):
    return tensor.dtype == torch.float32 and not torch.equal(tensor, tensor.bfloat16().float())


def assert_in_bf16(folder):
    """DeepSeek-V3 keeps its routers in fp32."""
    weights = load_file(folder / "model.safetensors")
    kept = {name for name in weights if name.endswith((".gate.weight", ".e_score_correction_bias"))}
    assert len(kept) == 4 and read_json(folder / "config.json")["dtype"] == "bfloat16"
    assert all(each.dtype == (torch.float32 if name in kept else torch.bfloat16) for name, each in weights.items())
    return weights


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("t5", torch.float16), ("t5", torch.bfloat16), ("glm4_moe", torch.bfloat16), ("mamba", torch.bfloat16)],
)
def test_what_stays_in_fp32_is_what_transformers_loads_so(kind, dtype, model_folder):
    model = tiny.model(kind)
    loaded = type(model).from_pretrained(model_folder(kind), dtype=dtype)
    expected = {name for name, tensor in loaded.state_dict().items() if tensor.dtype == torch.float32}
    assert kept_in_fp32(model, dtype) == expected


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["single", exhaustive("ddp"), exhaustive("zero3"), exhaustive("pipeline")])
def test_a_full_model_and_its_checkpoint(strategy, job, tmp_path):
    values = job("deepseek_v3")[0] | {"bf16": True, "max_steps": 2, "save_strategy": "steps"}
    toolkit("train", **values, **strategy_flags(strategy, tmp_path)).succeeded()
    saved, checkpoint = assert_in_bf16(values["output_dir"]), str(values["output_dir"] / "checkpoint-2")
    export(checkpoint, tmp_path / "plain", None, trust_remote_code=False)
    torch.testing.assert_close(assert_in_bf16(tmp_path / "plain"), saved, rtol=0, atol=0)

    export(checkpoint, tmp_path / "masters", "fp32", trust_remote_code=False)
    masters = load_file(tmp_path / "masters" / "model.safetensors")
    assert is_finer_than_bf16(masters["lm_head.weight"])
    assert all(torch.equal(masters[name].to(each.dtype), each) for name, each in saved.items())


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "zero3"])
def test_fp16_leaves_t5s_last_projections_in_fp32(strategy, job):
    values = job("t5")[0] | {"fp16": True, "max_steps": 1, "strategy": strategy}
    toolkit("train", **values).succeeded()
    assert read_json(values["output_dir"] / "config.json")["dtype"] == "float16"
    for name, tensor in load_file(values["output_dir"] / "model.safetensors").items():
        assert tensor.dtype == (torch.float32 if ".wo." in name else torch.float16), name


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_parts_of_a_composite_config_name_the_type_too(job):
    values = job("gemma3")[0] | {"bf16": True, "max_steps": 1, "strategy": "single"}
    toolkit("train", **values).succeeded()
    assert '"float32"' not in (values["output_dir"] / "config.json").read_text()
    assert {each.dtype for each in AutoModelForCausalLM.from_pretrained(values["output_dir"]).parameters()} == {
        torch.bfloat16
    }


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "zero3", "pipeline"])
def test_an_adapter_has_its_master_weights(strategy, job, tmp_path):
    values = job()[0] | {"bf16": True, "max_steps": 3, "lora_rank": 2, "lora_modules_to_save": "lm_head"}
    toolkit("train", **values, **strategy_flags(strategy, tmp_path)).succeeded()
    assert all(map(is_finer_than_bf16, load_file(values["output_dir"] / "adapter_model.safetensors").values()))


@pytest.mark.parametrize("strategy", ["single", exhaustive("zero2")])
def test_model_saves_in_the_precision_of_its_fit(strategy, model_folder, tmp_path):
    network = tiny.load(model_folder("deepseek_v3"))
    with Model(network, bf16=True, strategy=strategy, verbose=False) as model:
        model.fit(tiny.token_rows("llama", 3))
        model.save(tmp_path)
    assert torch.equal(assert_in_bf16(tmp_path)["lm_head.weight"], network.lm_head.weight.bfloat16())
    assert is_finer_than_bf16(network.lm_head.weight) and network.config.dtype == torch.float32


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "zero2"])
def test_model_saves_the_masters_of_an_adapter_on_a_bf16_base(strategy, model_folder, tmp_path):
    network = tiny.load(model_folder("llama")).bfloat16()
    flags = {"lora_rank": 2, "lora_modules_to_save": ["lm_head"], "bf16": True, "strategy": strategy}
    with Model(network, verbose=False, **flags) as model:
        model.fit(tiny.token_rows("llama", 3), epochs=2)
        model.save(tmp_path)
    assert all(map(is_finer_than_bf16, load_file(tmp_path / "adapter_model.safetensors").values()))
    assert {each.dtype for each in network.lm_head.parameters()} == {torch.bfloat16}
