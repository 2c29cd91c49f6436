"""Under autocast, a mixture's experts compute in its type."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations import moe

from ds_toolkit import Model
from ds_toolkit.compat.torch import grouped_mm
from ds_toolkit.compat.torch.grouped_mm import autocast_grouped_products
from ds_toolkit.ops.attention.packing import enable_packing
from ds_toolkit.ops.decoding.requests import Group, Rules
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler
from tests.support import tiny
from tests.support.ranks import exhaustive


class ExpertOperators(TorchDispatchMode):
    """Notes the types of grouped products, and counts the casts of tensors with the experts' shape."""

    def __init__(self, shape=None):
        super().__init__()
        self.dtypes, self.casts, self.shape = set(), 0, shape

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "grouped_mm" in func.name():
            self.dtypes |= {args[0].dtype, args[1].dtype}
        self.casts += func is torch.ops.aten._to_copy.default and sorted(args[0].shape) == self.shape
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_before_ampere", [False, True])
def test_experts_compute_what_a_cast_model_does(dtype, is_before_ampere, monkeypatch):
    if is_before_ampere:
        monkeypatch.setattr(moe, "_can_use_grouped_mm", lambda *_: False)
    autocast_grouped_products()
    experts = tiny.model("mixtral").model.layers[0].mlp.experts
    cast = copy.deepcopy(experts).to(dtype)
    states, chosen, weights = torch.randn(9, 32).to(dtype), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
    with torch.autocast("cpu", dtype):
        found = experts(states, chosen, weights)
    expected = cast(states, chosen, weights)
    assert torch.equal(found, expected)
    (found.sum() + expected.sum()).backward()
    for own, other in zip(experts.parameters(), cast.parameters(), strict=True):
        assert own.grad.dtype == torch.float32 and torch.equal(own.grad, other.grad.float())
    with ExpertOperators() as seen:
        experts(states.float(), chosen, weights)
    assert seen.dtypes == {torch.float32}


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), exhaustive("fp16", torch.float16)])
def test_a_run_trains_evaluates_and_generates_with_experts_in_its_precision(flag, dtype, model_folder, monkeypatch):
    # An earlier test may have made the change that the run must make itself.
    monkeypatch.setattr(moe, "_grouped_mm", grouped_mm._stock_grouped_mm)
    rows = tiny.token_rows("mixtral", 3)
    with Model(tiny.load(model_folder("mixtral")), generation_max_length=2, verbose=False, **{flag: True}) as model:
        for call in (model.fit, model.evaluate, model.predict):
            with ExpertOperators() as seen:
                call(rows)
            assert seen.dtypes == {dtype}


def test_sampling_casts_the_experts_once():
    autocast_grouped_products()
    model = tiny.model("mixtral").eval()
    weights = list(model.parameters())
    enable_packing(model)
    sampler = SharedCacheSampler(model, torch.device("cpu"), Rules(()), slots=2)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), ExpertOperators([4, 32, 96]) as seen:
        sampler.sample([Group([5, 6], [0, 1], 5)])
    assert seen.dtypes == {torch.bfloat16} and seen.casts == model.config.num_hidden_layers
    assert all(now is before for now, before in zip(model.parameters(), weights, strict=True))
