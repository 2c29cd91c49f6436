"""An embedding that is tied to the output head adds its gradient to the head's tensor."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.ops.lookups import watch_lookups
from ds_toolkit.ops.loss.head_loss import Supervision, log_probabilities, summed_loss

TOKENS, TARGETS = torch.tensor([[3, 0, 3, 7, 0, 3]]), torch.tensor([0, 3, 7, 0, 3, 9])


class Tied(nn.Module):
    def __init__(self, body, **options):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.body = nn.Embedding(4096, 64, **options), nn.Linear(64, 4096, bias=False), body
        self.head.weight = self.table.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self):
        return self.head(self.body(self.table))


BODIES = {
    "one lookup": lambda table: table(TOKENS).tanh(),
    "two lookups, as in an encoder-decoder": lambda table: table(TOKENS).tanh() * table(TOKENS + 1).sin(),
    "a discarded lookup, as on a later stage": lambda table: table(TOKENS).detach().tanh(),
    "a discarded lookup that stays alive": lambda table: vars(table).setdefault("kept", table(TOKENS)).detach(),
}


def toolkit_loss(model, compute):
    loss = compute(model, model, {}, Supervision(torch.arange(6), TARGETS), []).sum()
    return -loss if compute is log_probabilities else loss


@pytest.mark.parametrize("compute", [summed_loss, log_probabilities])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 0}, {"scale_grad_by_freq": True}])
@pytest.mark.parametrize("body", BODIES)
def test_the_gradient_equals_plain_pytorchs(body, options, compute):
    model, plain = Tied(BODIES[body], **options), Tied(BODIES[body], **options)
    watch_lookups(model)
    toolkit_loss(model, compute).backward()
    cross_entropy(plain()[0], TARGETS, reduction="sum").backward()
    torch.testing.assert_close(model.table.weight.grad, plain.table.weight.grad)


def test_only_one_tensor_of_the_tables_size_is_made():
    peaks = []
    for is_watched in (True, False):
        model = Tied(BODIES["one lookup"])
        if is_watched:
            watch_lookups(model)
        with TensorLedger() as ledger:
            ledger.restart_peak()
            toolkit_loss(model, summed_loss).backward()
            peaks.append(ledger.peak_bytes(without=()))
    assert peaks[1] - peaks[0] > 0.6 * model.table.weight.nbytes
