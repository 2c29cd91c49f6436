"""The loss's GPU kernels against autograd in fp64. With --rehearse, Triton's interpreter runs them."""

from importlib.util import find_spec

import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from ds_toolkit.ops.loss import fused_loss, head_loss
from ds_toolkit.ops.loss.head_loss import Supervision, by_chunks
from tests.support.reference import distance

TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2}


@pytest.fixture
def fusing(device, monkeypatch):
    if device.type == "cpu" and find_spec("triton"):
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr(fused_loss, "fusion_disabled_reason", lambda _: None)
    if obstacle := fused_loss.fusion_disabled_reason(device):
        pytest.skip(obstacle)
    torch.manual_seed(0)
    return device


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "width", "smoothing", "is_weighted"),
    [(torch.float32, 259, 0.1, True), (torch.float32, 20_001, 0, False), (torch.bfloat16, 128_256, 0, True)],
)
def test_losses_gradient_and_hits(dtype, width, smoothing, is_weighted, fusing):
    if fusing.type == "cpu" and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bf16")
    logits, targets = (4 * torch.randn(5, width)).to(fusing, dtype), torch.tensor([0, width - 1, 7, 9, 200]).to(fusing)
    # A tie that the target wins, one that it loses, and a row that is nearly certain.
    logits[2, [7, width - 2]] = logits[3, [8, 9]] = logits[4, 200] = 25
    if not smoothing:
        logits[1, : width // 2] = -torch.inf
    counts = torch.tensor([1, -2.5, 3, 1, 2]).to(fusing) if is_weighted else None
    wanted, exact = Supervision(targets, targets, smoothing, counts), logits.double().requires_grad_()
    weights = 1 if counts is None else counts
    expected = weights * cross_entropy(exact, targets, reduction="none", label_smoothing=smoothing)
    expected.sum().backward()

    losses, gradient = wanted.losses_and_gradient(logits, slice(None))
    assert distance(losses.double(), expected.detach()) < 1e-5
    assert distance(gradient.double(), exact.grad) < TOLERANCES[dtype]
    assert torch.equal(wanted.losses(logits, slice(None)), losses)
    assert wanted.hits[0] == wanted.hits[1] == (weights * (logits.argmax(dim=1) == targets)).sum()


@pytest.mark.gpu
def test_a_gradient_scale_leaves_the_losses_alone(fusing):
    logits, targets = torch.randn(5, 259, device=fusing), torch.arange(5, device=fusing)
    losses, gradient = Supervision(targets, targets).losses_and_gradient(logits, slice(None))
    wanted = Supervision(targets, targets, gradient_scale=torch.tensor(256.0, device=fusing))
    torch.testing.assert_close(wanted.losses_and_gradient(logits, slice(None)), (losses, 256 * gradient))


@pytest.mark.gpu
def test_a_logit_that_is_not_a_number_shows_in_the_loss(fusing):
    logits, targets = torch.randn(2, 259, device=fusing), torch.tensor([3, 3], device=fusing)
    logits[0, 100] = torch.nan
    assert Supervision(targets, targets).losses(logits, slice(None)).isnan().tolist() == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_products_in_half_precision_add_up_in_fp32(dtype, fusing, monkeypatch):
    if fusing.type == "cpu":
        pytest.skip("only cuBLAS has this product")
    monkeypatch.setitem(head_loss.CHUNK_ELEMENTS, "cuda", 7 * 259)
    operands = [(torch.randn(shape, device=fusing) / 2).to(dtype).float() for shape in ((50, 32), (259, 32), (259,))]
    targets, exact = torch.randint(259, (50,), device=fusing), [each.double().requires_grad_() for each in operands]
    cross_entropy(linear(*exact), targets, reduction="sum").backward()
    with torch.autocast("cuda", dtype):
        _, gradients = by_chunks(operands, [True] * 3, Supervision(targets, targets), [], dtype)
    for found, expected in zip(gradients, exact, strict=True):
        assert found.dtype == torch.float32 and distance(found.double(), expected.grad) < 2 * TOLERANCES[dtype]
