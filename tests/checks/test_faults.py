"""Each fault that the checks find in fp32, they find in half precision too, on kernels that round differently."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from ds_toolkit.checks import images
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import UserError
from ds_toolkit.train.engine.kernels import Kernels
from tests.checks import faults
from tests.checks.orders import OtherOrder
from tests.checks.running import check, loaded
from tests.support import vision
from tests.support.ranks import exhaustive


@pytest.fixture(params=["bf16", *map(exhaustive, ("fp32", "fp16", "bf16 autocast", "fp16 autocast"))])
def load(request, model_folder):
    precision, _, autocast = request.param.partition(" ")

    def make(kind, plant=None, **values):
        task, model = loaded(model_folder(kind) if isinstance(kind, str) else kind, precision, autocast, **values)
        if plant:
            plant(model.module)
        return task, model

    return make


@pytest.mark.parametrize(
    ("kind", "plant", "values", "phrase"),
    [
        ("llama", faults.see_the_next_token, {}, "sees later tokens"),
        ("granitemoe", faults.see_the_next_token, {}, "sees later tokens"),
        exhaustive("llama", faults.see_the_next_token, {"task": "reward"}, "sees later tokens"),
        ("llama", faults.let_experts_choose_their_tokens, {"task": "reward"}, "sees later tokens"),
        exhaustive("llama", partial(faults.see_the_first_row, size=0.3), {}, "beside other rows"),
        exhaustive("llama", faults.see_the_first_row, {"task": "reward"}, "beside other rows"),
        exhaustive("bert", faults.see_the_first_row, {"task": "embedding"}, "beside other rows"),
        ("bert", faults.see_the_first_row, {"task": "classification"}, "beside other rows"),
        ("bert", faults.see_the_padding, {"task": "classification"}, "beside other rows"),
        exhaustive("bert", faults.see_the_padding, {"task": "embedding"}, "beside other rows"),
        ("t5", faults.see_the_padding, {}, "beside other rows"),
        ("t5", faults.add_to_the_loss, {}, "not the cross-entropy"),
        exhaustive("llama", faults.add_to_the_loss, {}, "not the cross-entropy"),
        ("mixtral", faults.add_to_the_balancing_loss, {"router_aux_loss_coef": 0.1}, "not the usual one"),
        ("gpt2", faults.misplace_cached_tokens, {"task": "grpo", "share_prefixes": False}, "With its cache"),
    ],
)
def test_a_fault_is_refused(kind, plant, values, phrase, load):
    with pytest.raises(UserError, match=phrase):
        check(*load(kind, plant, **values), OtherOrder("rounded"))


@pytest.mark.parametrize(
    ("kind", "plant", "path", "phrase"),
    [
        ("llama", faults.see_the_previous_token, "packed_rows", "see each other"),
        ("granitemoe", faults.see_the_previous_token, "packed_rows", "see each other"),
        ("gpt2", faults.count_positions_through_the_pack, "packed_rows", "own positions"),
        ("llama", faults.see_the_previous_token_of_the_row, "shared_prefixes", "after a shared prefix"),
        exhaustive("mixtral", faults.see_the_previous_token_of_the_row, "shared_prefixes", "after a shared prefix"),
        ("llama", faults.scale_the_logits_of_three_tokens, "chunked_loss", "differs from the model's own"),
    ],
)
def test_a_fault_turns_its_fast_path_off(kind, plant, path, phrase, load):
    assert phrase in check(*load(kind, plant), OtherOrder("rounded"))[path]


@pytest.mark.parametrize(
    ("plant", "phrase"),
    [(faults.see_the_previous_embedding, "see each other"), (faults.classify_by_the_first_two_tokens, "first token")],
)
def test_a_fault_turns_an_encoders_packing_off(plant, phrase, load):
    assert phrase in check(*load("bert", plant, task="classification"), OtherOrder("rounded"))["packed_rows"]


@pytest.mark.parametrize("kind", [exhaustive("llama"), "mixtral"])
def test_a_row_that_sees_another_by_less_than_the_noise_is_refused(kind, model_folder):
    """fp32 compares the rows' loss here, which a fault as small as this hardly moves."""
    task, model = loaded(model_folder(kind), "bf16")
    faults.see_the_first_row(model.module)
    with pytest.raises(UserError, match="beside other rows"):
        check(task, model, OtherOrder("rounded"))


@pytest.mark.parametrize("precision", ["fp16", exhaustive("bf16")])
def test_an_overflow_is_named_as_such(precision, model_folder):
    """Only the rows that test causality overflow, so the model's loss is finite."""
    task, model = loaded(model_folder("llama"), precision)
    model.module.lm_head.register_forward_hook(lambda *call: call[-1] * (1e6 if call[-1].shape[1:2] == (5,) else 1))
    with pytest.raises(UserError, match="overflows fp16") if precision == "fp16" else nullcontext():
        check(task, model, OtherOrder("rounded"))


def test_a_length_that_switches_the_frequencies_is_found(load):
    task, model = load("phi3")
    check(task, model, OtherOrder("rounded"), lengths=(60, 60))
    assert model.paths.isolation_length == 24


@pytest.mark.parametrize("is_declared", [exhaustive(True), False])
def test_a_scale_by_the_place_in_the_pack_is_found(is_declared, load):
    task, model = load("llama4_text")
    # The built layers keep their scale.
    task.source.config.attn_temperature_tuning = is_declared
    assert "its place" in check(task, model, OtherOrder("rounded"), lengths=(12, 200))["packed_rows"]


@pytest.mark.parametrize("plant", [exhaustive(None), faults.mix_the_mlps_tokens])
def test_mlps_are_tiled_only_if_that_changes_nothing(plant, load):
    task, model = load("llama", plant, tiled_mlp=True)
    check(task, model)
    kernels = Kernels()
    job = SimpleNamespace(task=task, loaded=model, settings=task.settings, train=None, world=World(torch.device("cpu")))
    dtype = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}[task.settings.precision]
    with torch.no_grad(), torch.autocast("cpu", dtype, enabled=bool(dtype)), OtherOrder("rounded"):
        kernels.choose(job, model.module)
    assert kernels.disabled_reasons["tiled_mlp"] == ("in slices the model computes something else" if plant else None)


@pytest.mark.exhaustive
def test_an_image_that_depends_on_its_batch_is_refused(load, tmp_path, monkeypatch):
    task, model = load(vision.save(tmp_path, "llava"), images=True)
    assert not check(task, model, OtherOrder("rounded"))
    faults.dim_images_beside_other_rows(model.module)
    # A refused model gets no fast paths, so the reason for unpacking its rows is read on the way.
    monkeypatch.setattr(images, "without_packing", without_packing := Mock(wraps=images.without_packing))
    with pytest.raises(UserError, match="a row with an image"):
        check(task, model, OtherOrder("rounded"))
    assert "with an image" in without_packing.call_args.args[1]
