"""Each save is read back. Faults that are planted in the writing are found, and no work is lost."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from torch import nn
from transformers import AutoModelForCausalLM

from ds_toolkit import Model
from ds_toolkit.checkpoints.export import export
from ds_toolkit.checkpoints.model import adapter_files, model_files, read_back
from ds_toolkit.errors import ToolkitError
from tests.support import reference, saving, tiny
from tests.support.parity import strategy_flags
from tests.support.ranks import exhaustive, toolkit


def changing(suffix, change):
    return lambda tensors: {name: change(each) if name.endswith(suffix) else each for name, each in tensors.items()}


def swapping_experts(tensors):
    swapped = {".experts.0.": ".experts.1.", ".experts.1.": ".experts.0."}
    return {
        next((name.replace(old, new) for old, new in swapped.items() if old in name), name): tensor
        for name, tensor in tensors.items()
    }


FAULTS = {
    "left out": (saving.without_head, "lm_head.weight is missing"),
    "misnamed": (lambda tensors: {key.replace("lm_head", "head"): each for key, each in tensors.items()}, "is missing"),
    "other values": (changing("model.norm.weight", lambda tensor: tensor * 2), "norm.weight was written with other"),
    "transposed": (changing("lm_head.weight", torch.t), "lm_head.weight was written with the shape"),
    "rounded": (
        changing("_bias", torch.Tensor.bfloat16),
        "bias was written as torch.bfloat16 instead of torch.float32",
    ),
    "experts swapped": (swapping_experts, r"experts.\w+_proj was written with other values"),
    "an expert left out": (
        lambda tensors: {key: each for key, each in tensors.items() if ".experts.3.up_proj" not in key},
        "the files do not load",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_export_finds_a_planted_fault(fault, model_folder, tmp_path, monkeypatch):
    change, phrase = FAULTS[fault]
    saving.spoil_conversion(change, monkeypatch.setattr)
    with pytest.raises(ToolkitError, match=f"Nothing was exported, since .*{phrase}"):
        export(str(model_folder("deepseek_v3")), tmp_path / "plain", "bf16", False)
    assert not list(tmp_path.iterdir())


def test_a_config_that_unties_a_head_which_was_not_saved_is_found(model_folder, tmp_path, monkeypatch):
    def untying(path, dtype):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"tie_word_embeddings": False}))

    monkeypatch.setattr(model_files, "write_config_dtype", untying)
    with pytest.raises(ToolkitError, match=r"lm_head\.weight is missing"):
        export(str(model_folder("gpt2")), tmp_path / "plain", None, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_sound_model_of_any_architecture_passes(kind, model_folder, tmp_path):
    export(str(model_folder(kind)), tmp_path / "plain", "bf16", False)
    found, stored = (tiny.load(each).state_dict() for each in (tmp_path / "plain", model_folder(kind)))
    # Qwen's tokenizer class adds a token to the tiny one.
    for name, tensor in stored.items():
        exported = found[name][: len(tensor)] if tensor.dim() else found[name]
        assert torch.equal(exported.bfloat16(), tensor.bfloat16()), name


def adapter_with_embeddings(folder, output):
    """As peft saves an adapter whose run has trained the embeddings."""
    model = reference.with_lora(tiny.load(folder), 2, init_lora_weights=False)
    model.get_input_embeddings().weight.data.normal_()
    model.save_pretrained(output, save_embedding_layers=True)
    return model


def test_model_saves_the_embeddings_of_an_earlier_adapter_again(model_folder, tmp_path):
    folder = model_folder("llama")
    first = adapter_with_embeddings(folder, tmp_path / "first")
    Model(peft.PeftModel.from_pretrained(tiny.load(folder), tmp_path / "first")).save(tmp_path / "second")
    reference.assert_same_logits(peft.PeftModel.from_pretrained(tiny.load(folder), tmp_path / "second"), first)
    assert not any("lm_head" in key for key in load_file(tmp_path / "second" / "adapter_model.safetensors"))


def test_model_saves_what_trains_beside_an_adapter_or_says_that_it_did_not(model_folder, tmp_path, monkeypatch):
    folder = model_folder("llama")
    model = Model(tiny.load(folder), lora_rank=2, verbose=False)
    model.model.get_base_model().model.norm.weight.requires_grad_(True).data.normal_()
    model.save(tmp_path / "whole")
    reference.assert_same_logits(peft.PeftModel.from_pretrained(tiny.load(folder), tmp_path / "whole"), model.model)

    monkeypatch.setattr(adapter_files, "complete_adapter", lambda *_: None)
    with pytest.raises(ToolkitError, match=r"model\.norm\.weight is missing .* unchanged in memory"):
        model.save(tmp_path / "short")
    assert not list((tmp_path / "short").iterdir())


@pytest.mark.parametrize("kind", ["llama", exhaustive("mixtral")])
def test_transformers_and_peft_both_load_doras_magnitudes(kind, model_folder, tmp_path):
    model = Model(tiny.load(model_folder(kind)), lora_rank=2, use_dora=True, verbose=False)
    for name, parameter in model.model.named_parameters():
        if "magnitude" in name:
            parameter.data *= 2
    model.save(tmp_path)
    for loader in (AutoModelForCausalLM, peft.AutoPeftModelForCausalLM):
        reference.assert_same_logits(loader.from_pretrained(tmp_path), model.model)


def test_model_saves_positions_that_transformers_would_leave_out(model_folder, tmp_path):
    network = tiny.load(model_folder("marian"))
    network.model.encoder.embed_positions.weight.data.normal_()
    Model(network).save(tmp_path)
    assert torch.equal(saving.logits(tiny.load(tmp_path)), saving.logits(network))


@pytest.mark.parametrize("adapts", [False, True])
def test_a_sentence_transformer_is_read_back(adapts, model_folder, tmp_path):
    layers = [modules.Transformer(str(model_folder("bert"))), modules.Pooling(32), modules.Dense(32, 16)]
    network = SentenceTransformer(modules=layers)
    if adapts:
        network.add_adapter(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    Model(network).save(tmp_path)
    assert SentenceTransformer(str(tmp_path)).encode("abc") == pytest.approx(network.encode("abc"), abs=1e-6)


def test_a_plain_module_is_read_back(tmp_path, monkeypatch):
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    model = Model(network, loss=nn.MSELoss())
    model.save(tmp_path / "whole")
    assert len(load_file(tmp_path / "whole" / "model.safetensors")) == 3

    monkeypatch.setattr("ds_toolkit.api.saved_values.save_model", lambda module, path: save_model(module[:1], path))
    with pytest.raises(ToolkitError, match=r"1\.bias is missing"):
        model.save(tmp_path / "short")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "strategy"),
    [
        exhaustive(saving.lose_the_head, "single"),
        (saving.save_a_stale_checkpoint, "zero3"),
        exhaustive(saving.save_a_stale_checkpoint, "pipeline"),
        exhaustive(saving.save_a_stale_checkpoint, "tp"),
    ],
)
def test_a_run_that_fails_the_check_keeps_its_weights(fault, strategy, job, tmp_path):
    values, rows = job()
    if fault is saving.save_a_stale_checkpoint:
        values |= {"save_strategy": "steps", "save_steps": 2}
    output = values["output_dir"]
    result = toolkit("train", inject=fault, **values, **strategy_flags(strategy, tmp_path))
    result.refused("The model was not saved", f"are in {output / 'weights-6'}", status=1)
    assert not (output / "config.json").exists()

    export(str(output / "weights-6"), tmp_path / "plain", None, False)
    reference.train(model := tiny.load(values["model_name_or_path"]), rows)
    assert reference.distance(*map(reference.weights, (tiny.load(tmp_path / "plain"), model))) < reference.TOLERANCE


def test_a_lack_of_memory_is_not_blamed_on_the_files():
    with pytest.raises(torch.OutOfMemoryError), read_back._reading():
        raise torch.OutOfMemoryError("while the files were read")
