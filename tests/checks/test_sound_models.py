"""However its products are summed, a sound model gets the verdicts in half precision that it gets in fp32."""

import pytest
import torch

from ds_toolkit.errors import UserError
from tests.checks.margins import measure
from tests.checks.orders import ENOUGH, ORDERS, OtherOrder
from tests.checks.running import check, loaded
from tests.support import tiny
from tests.support.ranks import exhaustive


@pytest.mark.parametrize("order", ["rounded", exhaustive("split"), exhaustive("random")])
@pytest.mark.parametrize("precision", ["bf16", exhaustive("fp16")])
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("granitemoe", {"router_aux_loss_coef": 0.1}),
        ("t5", {}),
        ("gpt2", {"task": "grpo"}),
        exhaustive("mixtral", {"task": "grpo"}),
        exhaustive("mixtral", {"task": "reward"}),
        exhaustive("mixtral", {"autocast": True}),
        exhaustive("llama", {"lora_rank": 2, "load_in_4bit": True}),
        ("bert", {"task": "classification"}),
        exhaustive("bert", {"task": "embedding"}),
    ],
)
def test_a_sound_model_keeps_its_fast_paths(kind, values, precision, order, model_folder):
    task, model = loaded(model_folder(kind), precision, **values)
    products = OtherOrder(order)
    off = check(task, model, products, lengths=(40, 100))
    assert products.changed or order == "split" or values.get("load_in_4bit")
    packs_an_encoder = kind == "t5" or values.get("task") == "classification"
    assert set(off) == ({"shared_prefixes"} if packs_an_encoder else set()) and model.paths.isolation_length is None


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_each_architecture_gets_fp32s_verdicts(kind, model_folder):
    def verdicts(precision):
        task, model = loaded(model_folder(kind), precision)
        try:
            return check(task, model, OtherOrder("rounded"), lengths=(40, 100)), model.paths.isolation_length
        except UserError as error:
            return str(error)[:24]

    assert verdicts("bf16") == verdicts("fp32")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
    ],
)
@pytest.mark.parametrize("order", ORDERS)
def test_a_published_model_keeps_its_fast_paths(name, order):
    found = measure(name, order)
    assert found["changed products"] == ENOUGH and found["isolation length"] is None
    assert set(found["fast paths off"]) == ({"shared_prefixes"} if "t5" in name else set())


@pytest.mark.exhaustive
def test_outputs_that_underflow_fp16_turn_nothing_off(model_folder):
    task, model = loaded(model_folder("llama"), "fp16")
    # The logits are then a few steps of fp16's smallest number.
    model.module.model.norm.weight.data.mul_(1e-6)
    assert not check(task, model, OtherOrder("rounded"), lengths=(40, 100))


def test_the_checks_leave_gradients_and_the_random_state_alone(model_folder):
    task, model = loaded(model_folder("mixtral"), "bf16")
    state = torch.get_rng_state()
    check(task, model, OtherOrder("rounded"))
    assert torch.equal(torch.get_rng_state(), state) and all(each.grad is None for each in model.module.parameters())
