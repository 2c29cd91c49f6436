"""LoRA's variants equal plain peft in one process, and merge into the same model."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import reference, tiny
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, read_json, toolkit

pytestmark = pytest.mark.slow
WHOLE = ["embed_tokens", "lm_head", "input_layernorm"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# By name: the model, our flags, and peft's.
VARIANTS = {
    "dora": ("gpt2", {"use_dora": True, "use_rslora": True}, {"use_dora": True, "use_rslora": True}),
    "plus": ("llama", {"loraplus_lr_ratio": 4}, {}),
    "whole": ("llama", {"lora_modules_to_save": WHOLE}, {"modules_to_save": WHOLE}),
    "experts": (
        "gpt_oss",
        {"lora_target_parameters": EXPERTS},
        {"target_parameters": EXPERTS, "target_modules": ATTENTION},
    ),
    "default": ("mixtral", {}, {}),
}
USUAL = {"dora": "zero3", "plus": "pipeline", "whole": "zero3", "experts": "zero3", "default": "ddp"}


@pytest.mark.parametrize(
    ("variant", "strategy"),
    [
        (variant, strategy) if USUAL[variant] == strategy else exhaustive(variant, strategy)
        for variant in VARIANTS
        for strategy in ("ddp", "zero2-offload", "zero3", "pipeline")
    ],
)
def test_variant_equals_peft(variant, strategy, job, tmp_path):
    kind, ours, theirs = VARIANTS[variant]
    values, rows = job(kind, tie_word_embeddings=True)
    folder, output = values["model_name_or_path"], values["output_dir"]
    result = toolkit("train", lora_rank=4, **values, **ours, **strategy_flags(strategy, tmp_path)).succeeded()
    assert "LoRA leaves out" not in result.out and result.err == ""
    model = reference.with_lora(tiny.load(folder), 4, **theirs)
    reference.assert_same_adapter(output, model, tiny.load(folder), rows, ratio_of_b=ours.get("loraplus_lr_ratio", 1))
    assert read_json(output / "run.json")["fast_paths"]["chunked_loss"]
    toolkit("export", output, output_dir=tmp_path / "merged").succeeded()
    reference.assert_same_logits(tiny.load(tmp_path / "merged"), model)


def test_layers_that_are_trained_whole_keep_steps_that_bf16_would_round_away(job, tmp_path):
    values = job("llama")[0] | {"bf16": True, "strategy": "single", "learning_rate": 1e-4, "weight_decay": 0}
    first, second, name = values["output_dir"], tmp_path / "further", "base_model.model.model.norm.weight"
    toolkit("train", lora_rank=4, lora_modules_to_save=["model.norm"], **values).succeeded()
    toolkit("train", **values | {"model_name_or_path": first, "output_dir": second, "learning_rate": 0}).succeeded()
    trained, kept = (load_file(each / "adapter_model.safetensors")[name] for each in (first, second))
    start = tiny.load(values["model_name_or_path"]).model.norm.weight.bfloat16()
    assert 1e-4 < (trained - start).abs().max() < 1e-3 and torch.equal(kept, trained)


@pytest.mark.exhaustive
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_resumes_and_is_evaluated_under_zero3(variant, job, tmp_path):
    kind, ours, theirs = VARIANTS[variant]
    values, rows = job(kind, tie_word_embeddings=True)
    values |= ours | {"lora_rank": 4, "save_strategy": "steps", "save_steps": 3}
    folder, first, output = values["model_name_or_path"], values["output_dir"], tmp_path / "resumed"
    toolkit("train", **values).succeeded()
    values |= {"resume_from_checkpoint": first / "checkpoint-3", "output_dir": output}
    toolkit("train", **values, **strategy_flags("zero3", tmp_path)).succeeded()
    model = reference.with_lora(tiny.load(folder), 4, **theirs)
    reference.assert_same_adapter(output, model, tiny.load(folder), rows, ratio_of_b=ours.get("loraplus_lr_ratio", 1))
    flags = {"model_name_or_path": output, "validation_file": values["train_file"], "output_dir": tmp_path / "e"}
    toolkit("evaluate", **flags, **strategy_flags("zero3", tmp_path)).succeeded()
    expected = reference.mean_loss(model, rows).item()
    assert read_json(tmp_path / "e" / "eval_results.json")["eval_loss"] == pytest.approx(expected, rel=1e-4)
