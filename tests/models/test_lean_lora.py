"""The lean LoRA layer against peft's own."""

import copy

import peft
import pytest
import torch
from torch import nn

from ds_toolkit.models import four_bit
from ds_toolkit.ops.lean_lora import lean_layers, lean_lora
from tests.support import half, reference, tiny
from tests.support.adapters import TOKENS, adapted
from tests.support.kept import kept_by
from tests.support.tasks import gradients


def loss_of(model, dtype=None):
    torch.manual_seed(1)
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        return model(input_ids=TOKENS, labels=TOKENS).loss


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {}), ("llama", {"lora_dropout": 0.3}), ("qwen2", {"use_rslora": True}), ("gpt2", {}), ("t5", {})],
)
def test_it_has_pefts_loss_and_gradient(kind, options):
    model = adapted(tiny.model(kind), **options)
    expected, layers = loss_of(model), lean_layers(model)
    assert len(layers) == sum(isinstance(module, peft.tuners.lora.Linear) for module in model.modules())
    with lean_lora(layers):
        found = loss_of(model)
    assert found.item() == pytest.approx(expected.item(), rel=1e-6)
    assert reference.distance(gradients(model, found), gradients(model, expected)) < 1e-5
    assert {type(layer) for layer in layers} == {peft.tuners.lora.Linear}


@pytest.mark.parametrize("dtype", half.DTYPES.values())
def test_in_half_precision_it_is_as_near_to_fp32_as_peft_and_keeps_less(dtype):
    model = adapted(tiny.model("llama", intermediate_size=96).to(dtype))
    exact = copy.deepcopy(model).float()
    expected = gradients(exact, loss_of(exact))
    stock, stock_bytes = kept_by(lambda: loss_of(model, dtype))
    with lean_lora(lean_layers(model)):
        lean, lean_bytes = kept_by(lambda: loss_of(model, dtype))
    error, yardstick = (reference.distance(gradients(model, 256 * loss) / 256, expected) for loss in (lean, stock))
    assert error < 1.5 * yardstick
    # peft saves a copy of the input for each of a block's seven projections. They have only four different inputs.
    assert stock_bytes - lean_bytes >= 2 * 3 * TOKENS.numel() * 32 * 2


def test_a_4_bit_weight_is_not_kept_dequantised():
    model = adapted(nn.Sequential(nn.Linear(256, 512)))
    base, states = model.base_model.model[0].base_layer, torch.randn(3, 256, requires_grad=True)
    form = four_bit.Format(tuple(base.weight.shape))
    base.weight = nn.Parameter(four_bit.quantise(base.weight, form, torch.float32), requires_grad=False)
    four_bit.install(base, "weight", form)
    trained = [states, *(weight for weight in model.parameters() if weight.requires_grad)]
    expected = torch.autograd.grad(model(states).square().sum(), trained)
    with lean_lora(lean_layers(model)):
        output, kept = kept_by(lambda: model(states))
    assert kept == 4 * 3 * (512 + 4)
    assert max(map(reference.distance, torch.autograd.grad(output.square().sum(), trained), expected)) < 1e-5


@pytest.mark.parametrize("options", [{"use_dora": True}, {"lora_bias": True}, {"bias": "all"}])
def test_other_adapters_are_left_to_peft(options):
    assert not lean_layers(adapted(tiny.model("llama", attention_bias=True, mlp_bias=True), **options))
