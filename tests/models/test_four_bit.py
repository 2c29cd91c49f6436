"""Weights in 4 bits have bitsandbytes' values, whatever they are stored as."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.models import four_bit
from ds_toolkit.models.census import census
from ds_toolkit.models.load.build import build_meta_model, build_model
from ds_toolkit.models.source import open_model
from tests.support import reference, tiny

bnb = pytest.importorskip("bitsandbytes")


def restored(stored, form):
    return four_bit.values_of(stored, form, torch.float32)


def rounded(weight, form):
    options = {"quant_type": form.kind, "compress_statistics": form.is_nested}
    return bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(weight.reshape(1, -1), **options)).view_as(
        weight
    )


def built(folder, **flags):
    settings = Settings(model_name_or_path=str(folder), **flags)
    return build_model(open_model(settings, with_tokenizer=False), settings, engine_keeps_masters=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "form", [four_bit.Format((130, 260)), four_bit.Format((7, 9), "fp4", is_nested=False), four_bit.Format((3, 8, 24))]
)
# bitsandbytes would spend 20 seconds compiling its fallback for the odd shape.
@torch.compiler.set_stance("force_eager")
def test_the_values_are_bitsandbytes(form, dtype):
    weight = torch.randn(form.shape)
    stored = four_bit.quantise(weight, form, dtype)
    assert (stored.dtype, stored.nbytes) == (dtype, form.nbytes)
    assert torch.equal(restored(stored, form), rounded(weight, form))
    # As ZeRO-3 may gather it.
    assert torch.equal(restored(torch.cat([stored[:1], stored])[1:], form), rounded(weight, form))


def test_a_weight_too_large_for_the_kernels_is_quantised_in_pieces(monkeypatch):
    monkeypatch.setattr(four_bit, "PIECE_ELEMENTS", 256)
    weight, form = torch.randn(3, 8, 24), four_bit.Format((3, 8, 24))
    expected = torch.cat([rounded(piece, form) for piece in weight.flatten().split(256)]).view_as(weight)
    assert torch.equal(restored(four_bit.quantise(weight, form, torch.float32), form), expected)


def test_a_cast_cannot_go_unseen():
    form = four_bit.Format((8, 8))
    with pytest.raises(RuntimeError, match="was cast"):
        restored(four_bit.quantise(torch.randn(8, 8), form, torch.float32).bfloat16(), form)


def test_bitsandbytes_own_layer_still_keeps_the_weight_that_it_was_given():
    layer = bnb.nn.Linear4bit(64, 64, quant_storage=torch.float32).to("cpu").train()
    assert layer(torch.randn(2, 64, requires_grad=True)).grad_fn.tensors[1]._base is not None


def test_the_base_is_the_same_in_any_precision(model_folder):
    folder = model_folder("mixtral")
    first, second = (four_bit.stored_weights(built(folder, load_in_4bit=True, bf16=bf16)) for bf16 in (False, True))
    assert len(first) == 12
    assert all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("kind", ["gpt2", "qwen3_moe"])
def test_generation_is_that_of_the_dequantised_model(kind, model_folder):
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    models = (built(model_folder(kind), load_in_4bit=True), reference.rounded_to_4_bits(model_folder(kind)))
    found, expected = (torch.stack(each.generate(torch.arange(3, 9).view(2, 3), **options).logits) for each in models)
    # On some CPUs the fused kernel computes in bf16.
    assert reference.distance(found, expected) < 1e-2


def test_the_meta_model_has_the_real_ones_parameters(model_folder):
    settings = Settings(
        model_name_or_path=str(model_folder("gpt_oss")),
        load_in_4bit=True,
        lora_rank=2,
        lora_modules_to_save=["k_proj"],
        lora_target_modules=["q_proj"],
    )
    source = open_model(settings)
    real, meta = build_model(source, settings, engine_keeps_masters=True), build_meta_model(source, settings)
    assert {n: p.shape for n, p in real.named_parameters()} == {n: p.shape for n, p in meta.named_parameters()}
    assert not any("k_proj.weight_4bit" in name for name, _ in real.named_parameters())


def test_the_census_of_a_mixture(model_folder):
    # Two layers of four experts, each with three matrices of 32 x 48, of which a token takes two.
    experts, attention = 2 * 4 * 3 * 32 * 48, 2 * 32 * (32 + 16 + 16 + 32)
    total = tiny.model("mixtral").num_parameters()
    counts = census(built(model_folder("mixtral"), load_in_4bit=True))
    assert (counts.total, counts.active, counts.quantised) == (total, total - experts // 2, experts + attention)


def with_stored_quantisation(folder, tmp_path, config, change):
    """A copy of a model's folder, with this `quantization_config` and its tensors changed."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    tmp_path.mkdir(exist_ok=True)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    whole = json.loads((folder / "config.json").read_text()) | ({"quantization_config": config} if config else {})
    (tmp_path / "config.json").write_text(json.dumps(whole))
    return tmp_path


@pytest.mark.parametrize("load_in_4bit", [None, True])
def test_gpt_oss_is_dequantised_from_mxfp4(load_in_4bit, model_folder, tmp_path):
    def change(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            # Each byte is the values 0.5 and -1, and each scale is 2 ** -3.
            tensors[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xA1, dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 124, dtype=torch.uint8)

    folder = with_stored_quantisation(model_folder("gpt_oss"), tmp_path, {"quant_method": "mxfp4"}, change)
    experts = built(folder, load_in_4bit=load_in_4bit).model.layers[1].mlp.experts
    with four_bit.dequantised(experts):
        assert experts.down_proj.dtype == torch.float32
        assert experts.down_proj[0, :2, 0].tolist() == pytest.approx([1 / 16, -1 / 8], rel=0.15 * bool(load_in_4bit))


@pytest.mark.parametrize("load_in_4bit", [None, True])
def test_a_model_is_dequantised_from_fp8(load_in_4bit, model_folder, tmp_path):
    def change(tensors, has_scales):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            values = (tensors[name] * 64).to(torch.float8_e4m3fn)
            scales = {f"{name}_scale_inv": torch.full([size // 16 for size in values.shape], 1 / 64)}
            tensors |= {name: values, **scales} if has_scales else {name: values.float() / 64}

    config = {"quant_method": "fp8", "weight_block_size": [16, 16], "activation_scheme": "dynamic"}
    plain, stored = (
        with_stored_quantisation(
            model_folder("qwen3_moe"), tmp_path / str(bool(each)), each, partial(change, has_scales=bool(each))
        )
        for each in (None, config)
    )
    expected = reference.rounded_to_4_bits(plain) if load_in_4bit else tiny.load(plain)
    reference.assert_same_logits(built(stored, load_in_4bit=load_in_4bit), expected)


def test_other_formats_are_refused_where_they_cannot_be_trained(model_folder, tmp_path):
    folder = with_stored_quantisation(model_folder("llama"), tmp_path, {"quant_method": "gptq", "bits": 4}, len)
    with pytest.raises(UserError, match="quantised with gptq"):
        built(folder, do_train=True)
    with pytest.raises(UserError, match=r"--load_in_4bit and training without an adapter.*Add --lora_rank 16"):
        built(model_folder("llama"), do_train=True, load_in_4bit=True)
