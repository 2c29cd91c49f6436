"""One plain PyTorch process in half precision. Its distance from fp32 is the yardstick for a run in that precision."""

import copy

import pytest
import torch

from tests.support import reference

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LOSS_SCALE = 256.0


def cast(model, dtype):
    """A copy with weights in half precision. Its outputs are fp32, so that losses are computed in that."""

    def widen(_model, _inputs, output):
        for name in output.keys() & {"logits", "last_hidden_state"}:
            output[name] = output[name].float()

    network = copy.deepcopy(model)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(dtype)
    network.register_forward_hook(widen)
    return network


class MixedPrecision:
    """Passes run on `network`, a copy in half precision, and the optimizer steps the model's own fp32 weights."""

    def __init__(self, model, dtype):
        self.network = cast(model, dtype).train()
        pairs = zip(model.parameters(), self.network.parameters(), strict=True)
        self.pairs = [(master, own) for master, own in pairs if master.requires_grad]
        for master, own in self.pairs:
            master.data.copy_(own)

    def with_master_gradients(self, loss_of):
        """Turn a loss of `network` into one with the same value, whose backward pass fills the masters' gradients."""

        def loss(rows):
            for master, own in self.pairs:
                own.grad = None
                own.data.copy_(master)
            value = loss_of(rows).float()
            (value * _LOSS_SCALE).backward()
            reached = [(master, own.grad.float() / _LOSS_SCALE) for master, own in self.pairs if own.grad is not None]
            pull = sum((master * gradient).sum() for master, gradient in reached)
            return pull - pull.detach() + value.detach()

        return loss


def assert_log_is_as_near(logged, plain, exact, dtype):
    """A curve has few numbers, so its error varies severalfold by chance. The yardstick is at least one rounding."""
    assert [line["learning_rate"] for line in logged] == pytest.approx([line["learning_rate"] for line in exact])
    for key in ("loss", "grad_norm"):
        found, yardstick, expected = (torch.tensor([line[key] for line in log]) for log in (logged, plain, exact))
        allowed = 4 * max(reference.distance(yardstick, expected), torch.finfo(dtype).eps)
        assert reference.distance(found, expected) <= allowed, (key, found, yardstick, expected)


def assert_weights_are_as_near(found, plain, exact, initial):
    error, yardstick, moved = (reference.distance(each, exact) for each in (found, plain, initial))
    assert error <= 2 * yardstick and error < moved / 2, (error, yardstick, moved)
