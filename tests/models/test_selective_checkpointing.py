"""Selective checkpointing keeps the gradient, repeats no matrix product, and saves memory."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from ds_toolkit.ops.lean_lora import lean_layers, lean_lora
from ds_toolkit.ops.selective_checkpointing import checkpointing_selectively, keeps_results_intact, selective_blocks
from ds_toolkit.ops.tiled_mlp import mlps_of, tiled_mlps
from tests.support import reference, tiny
from tests.support.adapters import TOKENS, adapted
from tests.support.kept import kept_by
from tests.support.tasks import gradients


def passes(model, is_selective):
    """The gradient, the bytes that the forward pass keeps, and the operations of both passes."""
    torch.manual_seed(1)
    blocks = selective_blocks(model) if is_selective else []
    with checkpointing_selectively(blocks), FlopCounterMode(display=False) as counter:
        loss, kept = kept_by(lambda: model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss)
        loss.backward()
    gradient = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return gradient, kept, counter.get_total_flops()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5", "gemma2", "granite", "mixtral", "gpt_neox", "lfm2"])
def test_the_gradient_is_the_same_from_less_memory_and_no_more_products(kind):
    model = tiny.model(kind).train()
    (found, kept, flops), (expected, all_kept, all_flops) = passes(model, True), passes(model, False)
    assert reference.distance(found, expected) < 1e-6 and kept < 0.85 * all_kept
    # Unfused attention, as T5 and Gemma 2 have it here, and LFM2's convolution are not kept.
    assert flops == all_flops or kind in ("t5", "gemma2", "lfm2")


@pytest.mark.parametrize("rank", [0, 4])
def test_a_block_keeps_its_input_and_its_products_but_the_last(rank):
    def kept(blocks):
        model = tiny.model("llama", num_hidden_layers=blocks).train()
        model = adapted(model) if rank else model
        with lean_lora(lean_layers(model)):
            return passes(model, True)[1]

    # The input; queries, keys and values; attention and its log-sum-exp; the output projection; gate and up.
    per_token = 32 + (32 + 16 + 16) + (32 + 4) + 32 + 2 * 48 + 7 * rank
    assert kept(3) - kept(2) == 4 * TOKENS.numel() * per_token


def test_dropout_draws_the_same_numbers_in_the_replay():
    model = adapted(tiny.model("llama", attention_dropout=0.3), lora_dropout=0.3)
    with lean_lora(lean_layers(model)):
        assert reference.distance(passes(model, True)[0], passes(model, False)[0]) < 1e-6


def test_a_product_that_the_model_changes_in_place_is_kept_unchanged():
    model = tiny.model("llama").train()
    for block in model.model.layers:
        block.mlp.up_proj.register_forward_hook(lambda _layer, _inputs, output: output.add_(1))
    assert reference.distance(passes(model, True)[0], passes(model, False)[0]) < 1e-6


def test_the_check_sees_a_change_that_bypasses_the_dispatcher():
    def add_one_unseen(_layer, _inputs, output):
        output.numpy()[...] += 1

    model = tiny.model("llama").eval().requires_grad_(False)

    def is_intact():
        return keeps_results_intact(selective_blocks(model), lambda: model(input_ids=TOKENS, use_cache=False))

    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda _layer, _inputs, output: output.add_(1))
    assert is_intact()
    model.model.layers[0].mlp.up_proj.register_forward_hook(add_one_unseen)
    assert not is_intact()


def test_tiled_mlps_keep_none_of_their_products():
    model = tiny.model("llama", intermediate_size=256).train()
    expected = gradients(model, model(input_ids=TOKENS, labels=TOKENS).loss)
    with tiled_mlps(mlps_of(model)):
        found, kept, _ = passes(model, True)
    assert reference.distance(found, expected) < 1e-5
    assert passes(model, True)[1] - kept >= 2 * 4 * TOKENS.numel() * 2 * 256
