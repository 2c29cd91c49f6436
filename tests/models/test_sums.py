"""Sums within one pass in bf16 and fp16, against fp64. Their error must not grow with the number of terms.

The yardstick is the error of rounding the exact result once.
"""

import copy
from functools import partial

import peft
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, linear

from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.ops import lookups
from ds_toolkit.ops.attention import packing
from ds_toolkit.ops.attention.pack import lay_out
from ds_toolkit.ops.attention.paired_packing import Band, PairedRows, attend_by_band
from ds_toolkit.ops.loss import head_loss, head_products
from ds_toolkit.ops.loss.divergence import Divergence, TeacherHead
from ds_toolkit.ops.loss.head_loss import Supervision, log_probabilities, summed_loss
from ds_toolkit.ops.tiled_mlp import tiled_mlps
from tests.support import tiny
from tests.support.ranks import on_ranks
from tests.support.tasks import verified

in_half_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def roundings(found, exact):
    """The error, as a multiple of that of the exact value in the same type."""
    return float((found.double() - exact).norm() / (exact.to(found.dtype).double() - exact).norm())


def gradients(output, module, incoming=None):
    return torch.autograd.grad(output, [each for each in module.parameters() if each.requires_grad], incoming)


class HeadOnly(nn.Module):
    """A model that is its output head. Its input is a parameter too."""

    def __init__(self, states, weight, bias=None):
        super().__init__()
        self.states, self.head = nn.Parameter(states), nn.Linear(*weight.shape[::-1], bias=False)
        self.head.weight, self.head.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)

    def get_output_embeddings(self):
        return self.head

    def forward(self):
        return self.head(self.states)


@in_half_precision
@pytest.mark.parametrize("weighting", ["mean", "log-probabilities"])
def test_the_heads_gradient_over_341_chunks(dtype, weighting, monkeypatch):
    monkeypatch.setitem(head_loss.CHUNK_ELEMENTS, "cpu", 4 * 259)
    monkeypatch.setattr(head_products, "SLAB_ELEMENTS", 100 * 32)
    count = 4 * 341
    model = HeadOnly(torch.randn(count, 32) + 1, torch.randn(259, 32) / 16, torch.randn(259) / 16).to(dtype)
    exact, targets = copy.deepcopy(model).double(), torch.randint(8, (count,))
    wanted, losses = Supervision(torch.arange(count), targets), cross_entropy(exact(), targets, reduction="none")
    if weighting == "mean":
        found, expected = summed_loss(model, model, {}, wanted, []) / count, losses.mean()
    else:
        weights = torch.rand(count)
        found, expected = log_probabilities(model, model, {}, wanted, []) @ weights, -losses @ weights.double()
    for own, right in zip(gradients(found, model)[1:], gradients(expected, exact)[1:], strict=True):
        assert own.dtype == dtype and roundings(own, right) < 1.5


def test_a_head_whose_gradient_is_kept_in_fp32_gets_it_unrounded():
    model = HeadOnly(torch.randn(6, 8), torch.randn(50, 8)).bfloat16()
    model.head.weight.grad_dtype = torch.float32
    (summed_loss(model, model, {}, Supervision(torch.arange(6), torch.arange(6)), []) / 3).backward()
    assert not torch.equal(model.head.weight.grad, model.head.weight.grad.bfloat16().float())


def test_fp16_keeps_the_gradient_of_unlikely_tokens():
    """Their probability of 2e-9 is zero in fp16. With the loss scale, their gradient is well within its range."""
    bias = torch.full((50,), -20.0).index_fill(0, torch.tensor([0]), 0)
    model = HeadOnly(torch.rand(6, 8) + 1, torch.zeros(50, 8), bias).half()
    exact, targets = copy.deepcopy(model).double(), torch.ones(6, dtype=torch.long)
    found = gradients(4096 * summed_loss(model, model, {}, Supervision(torch.arange(6), targets), []), model)[1]
    expected = gradients(4096 * cross_entropy(exact(), targets, reduction="sum"), exact)[1]
    torch.testing.assert_close(found[2:].double(), expected[2:], rtol=0.05, atol=0)


@pytest.mark.parametrize("large", ["states", "weight", "counts"])
def test_fp16_overflows_only_where_the_scaled_gradient_does(large):
    """Otherwise no lower loss scale could mend the step."""
    sizes = {"states": (2000, 1e-3, 1), "weight": (1e-3, 2000, 1), "counts": (1, 1, 100_000)}[large]
    model = HeadOnly(sizes[0] * torch.rand(200, 8), sizes[1] * torch.rand(50, 8)).half()
    exact, targets = copy.deepcopy(model).double(), torch.ones(200, dtype=torch.long)
    wanted = Supervision(torch.arange(200), targets, counts=torch.full((200,), sizes[2]))
    found = gradients(summed_loss(model, model, {}, wanted, []) / (200 * sizes[2]), model)
    expected = gradients(cross_entropy(exact(), targets), exact)
    own, right = (torch.cat([each.flatten() for each in both]).double() for both in (found, expected))
    assert (own - right).norm() < 1e-2 * right.norm()


def test_fp16_has_room_for_a_divergence_at_a_low_temperature():
    model = HeadOnly(torch.ones(1, 1), torch.zeros(2, 1)).half()
    teacher, first = TeacherHead(torch.tensor([[0.0], [20.0]]).half(), None, []), torch.tensor([0])
    wanted = Divergence(first, first, states=model.states.detach(), head=teacher, temperature=0.1, beta=1)
    # 0.5 x (200 - 100) / 0.1
    assert gradients(summed_loss(model, model, {}, wanted, []), model)[1].flatten().tolist() == [500, -500]


@in_half_precision
def test_no_chunk_has_a_temporary_of_the_heads_size(dtype, monkeypatch):
    monkeypatch.setitem(head_loss.CHUNK_ELEMENTS, "cpu", 2 * 4096)
    monkeypatch.setattr(head_products, "SLAB_ELEMENTS", 256 * 128)
    model = HeadOnly(torch.randn(6, 128), torch.randn(4096, 128)).to(dtype)
    with TensorLedger() as ledger:
        summed_loss(model, model, {}, Supervision(torch.arange(6), torch.arange(6)), [])
    # The weight's 2 bytes, and its gradient's 4.
    assert 6 < ledger.peak_bytes(without=()) / model.head.weight.numel() < 6.5


@in_half_precision
@pytest.mark.parametrize("kind", ["plain", "scaled", "positions", "adapter", "expert biases"])
def test_a_table_whose_entries_are_read_thousands_of_times(kind, dtype):
    tokens = torch.randint(3, (1, 4096))
    if kind == "scaled":
        module, arguments = tiny.model("gemma2").get_input_embeddings(), (tokens,)
        module.embed_scale.fill_(4)
    elif kind == "positions":
        module, arguments = tiny.model("bart").get_encoder().embed_positions, (tokens, 0, tokens[0])
    elif kind == "adapter":
        config = peft.LoraConfig(target_modules=["0"], r=32, lora_alpha=32)
        module, arguments = peft.inject_adapter_in_model(config, nn.Sequential(nn.Embedding(5, 32))), (tokens,)
        module[0].lora_embedding_B["default"].requires_grad_(False).copy_(torch.eye(32))
    elif kind == "expert biases":
        module = tiny.model("gpt_oss").model.layers[0].mlp.experts.requires_grad_(False)
        module.down_proj_bias.requires_grad_()
        arguments = (torch.randn(4096, 32), tokens.T, torch.ones(4096, 1))
    else:
        module, arguments = nn.Embedding(5, 32, padding_idx=0), (tokens,)
    # The experts' product takes no fp64.
    exact, module = copy.deepcopy(module), module.to(dtype)
    lookups.watch_lookups(module)
    output = module(*(each.to(dtype) if getattr(each, "dtype", 0) == torch.float32 else each for each in arguments))
    incoming = (torch.randn(output.shape) + 1).to(dtype)
    (found,), (expected,) = gradients(output, module, incoming), gradients(exact(*arguments), exact, incoming.float())
    assert roundings(found, expected.double()) < 1.1


@in_half_precision
def test_a_prefix_that_200_rows_share_with_and_without_the_kernel(dtype, monkeypatch):
    """Cards before Ampere attend row by row, and gather each row's keys and values for that."""
    model = tiny.model("llama", num_hidden_layers=1)
    verified(model)
    inputs, pack, _ = lay_out([[5, 6, 7, 8 + at] for at in range(200)], [0, *[3] * 199])
    incoming = (torch.randn(1, 203, 32) + 1).to(dtype)

    def gradient_of_values(model):
        attention, seen = model.model.layers[0].self_attn, []
        with (
            packing.rows_of(model, pack, obstacles := set()),
            attention.v_proj.register_forward_hook(lambda _module, _inputs, output: seen.append(output)),
            attention.o_proj.register_forward_pre_hook(lambda _module, inputs: seen.append(inputs[0])),
        ):
            model.model(**inputs, use_cache=False)
        return torch.autograd.grad(seen[1], seen[0], incoming.to(model.dtype))[0][0, :3], obstacles

    exact = gradient_of_values(copy.deepcopy(model).to(dtype).float())[0].double()
    for capability in (None, (7, 5)):
        monkeypatch.setattr(packing, "capability_of", lambda _, capability=capability: capability)
        found, obstacles = gradient_of_values(model.to(dtype))
        assert bool(obstacles) == bool(capability) and roundings(found, exact) < 3


@in_half_precision
def test_t5s_bias_over_64_bands(dtype):
    bands, module = [Band(3)] * 64, nn.Module()
    # Equal rows make equal terms, which a sum in half precision loses soonest.
    states = [torch.randn(1, 2, 3, 8).to(dtype).repeat(1, 1, 64, 1) for _ in "qkv"]
    bias, incoming = torch.randn(1, 2, 3, 3).to(dtype).requires_grad_(), torch.randn(1, 3, 2, 8).to(dtype)

    def gradient(count):
        rows, own = PairedRows(bands[:count], bands[:count], False, 3), [each[:, :, : 3 * count] for each in states]
        output = attend_by_band(module, own, rows, {"position_bias": bias})
        return torch.autograd.grad(output, bias, incoming.repeat(1, count, 1, 1))[0]

    assert torch.equal(gradient(64), 64 * gradient(1))


@in_half_precision
@pytest.mark.parametrize("tokens", [64, 4096])
def test_an_mlp_has_eight_slices_at_any_length(tokens, dtype):
    """Autograd adds the slices' gradients in half precision, which costs about one more rounding."""
    mlp, (states, incoming) = nn.Linear(32, 32, bias=False).to(dtype), (torch.randn(2, 1, tokens, 32) + 1).to(dtype)
    weight = mlp.weight.detach().double().requires_grad_()
    (exact,) = torch.autograd.grad(linear(states.double(), weight), weight, incoming.double())
    with tiled_mlps([mlp]):
        assert roundings(gradients(mlp(states), mlp, incoming)[0], exact) < 2.5


def _sum_over_tensor_shards():
    import torch.distributed as dist

    from ds_toolkit.compat.deepspeed.autotp import sum_partial_results_in_fp32
    from ds_toolkit.compat.startup import init_deepspeed

    dist.init_process_group("gloo")
    init_deepspeed()
    from deepspeed.module_inject.layers import ColumnParallel, RowParallel

    sum_partial_results_in_fp32()
    for dtype in (torch.bfloat16, torch.float16):
        parts = torch.randn(4, 500, generator=torch.Generator().manual_seed(0)).to(dtype)
        own, expected = parts[dist.get_rank()], parts.double().sum(dim=0).to(dtype)
        add_up = partial(RowParallel.apply, dist.group.WORLD)
        assert torch.equal(add_up(own.clone(), True), expected)
        assert torch.equal(add_up(own.clone().requires_grad_() * 1, False), expected)
        states = torch.zeros_like(own, requires_grad=True)
        ColumnParallel.apply(dist.group.WORLD, states).backward(own.clone())
        assert torch.equal(states.grad, expected)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_four_tensor_shards_round_their_sum_once():
    on_ranks(_sum_over_tensor_shards, [], ranks=4).succeeded()
