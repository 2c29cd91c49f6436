"""The comparison of a compiled block with the eager one, with functions that stand for a faulty compiler."""

import pytest
import torch
from torch import nn

from ds_toolkit.errors import ToolkitError
from ds_toolkit.ops.compiled_check import require_same_pass


@pytest.fixture
def block():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def test_rounding_passes_and_leaves_no_gradient(block):
    require_same_pass(block, block, torch.autocast("cpu", torch.bfloat16)(block.forward), torch.ones(1, 9, 16))
    assert all(weight.grad is None for weight in block.parameters())


def test_a_block_with_dropout_is_not_compared_and_draws_nothing(block):
    block[1], before = nn.Dropout(0.5), torch.get_rng_state()
    require_same_pass(block, block, lambda _: pytest.fail("compared"), torch.ones(1, 9, 16))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        (lambda block, states: block(states) * torch.nan, "wrong output"),
        (lambda block, states: block(states.detach()), "gradient for its input"),
        (lambda block, states: (output := block(states)).detach() + 0 * output, "gradient for its input"),
        (lambda block, states: block(states) + (block[2].bias - block[2].bias.detach()), "gradient for 2.bias"),
    ],
)
def test_a_wrong_output_or_gradient_ends_the_run(fault, phrase, block):
    with pytest.raises(ToolkitError, match=f"{phrase}.*--torch_compile false"):
        require_same_pass(block, block, lambda states: fault(block, states), torch.randn(1, 9, 16))
