"""The packed-attention operator against attention written out, and the choice between it and slower ways."""

from itertools import accumulate, pairwise

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_toolkit.models import attention, packing
from ds_toolkit.models.attention import kernel_obstacle, packed_attention
from ds_toolkit.tasks import causal_lm, language_model
from tests.models.test_loss import assert_exact, batch_of
from tests.support import reference, tiny
from tests.support.tasks import verified

LENGTHS = [1, 19, 4, 7]
# Heads for queries, heads for keys and values, their width, and the window.
SHAPES = [(4, 4, 8, 0), (4, 2, 16, 0), (4, 1, 64, 5), (2, 1, 256, 0), (2, 2, 8, 1)]


def operands(heads, shared, width, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    states = [torch.randn(sum(LENGTHS), count, width).to(device, dtype) for count in (heads, shared, shared)]
    bounds = torch.tensor([*accumulate(LENGTHS, initial=0)], dtype=torch.int32)
    return *(each.requires_grad_() for each in states), bounds, bounds.to(device, copy=True)


def written_out(query, key, value, bounds, window, scale):
    query, key, value = (
        each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (query, key, value)
    )
    seen = torch.zeros(len(query), len(query), dtype=torch.bool)
    for start, stop in pairwise(bounds.tolist()):
        for at in range(start, stop):
            seen[at, max(start, at - window + 1) if window else start : at + 1] = True
    scores = torch.einsum("qhw,khw->hqk", query, key) * scale
    return torch.einsum("hqk,khw->qhw", scores.masked_fill(~seen.to(query.device), -torch.inf).softmax(-1), value)


def assert_operator_is_exact(shape, device, dtype, tolerance):
    *sizes, window = shape
    *states, bounds, copy = operands(*sizes, device, dtype)
    found, expected = packed_attention(*states, bounds, copy, window, 0.2)[0], written_out(*states, bounds, window, 0.2)
    weights = torch.randn_like(expected)

    def with_gradients(output):
        gradients = torch.autograd.grad((output * weights).sum(), states)
        return torch.cat([each.detach().float().flatten() for each in (output, *gradients)])

    assert reference.distance(with_gradients(found), with_gradients(expected)) < tolerance


@pytest.mark.parametrize("shape", SHAPES)
def test_the_operator_equals_attention_written_out(shape):
    assert_operator_is_exact(shape, "cpu", torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_equals_attention_written_out(shape, dtype, device):
    if obstacle := kernel_obstacle(attention.capability_of(device), dtype, shape[2], shape[2]):
        pytest.skip(obstacle)
    assert_operator_is_exact(shape, device, dtype, 2e-2)


def test_the_operator_is_declared_as_it_behaves():
    torch.library.opcheck(packed_attention, (*operands(4, 2, 8), 3, None))


def test_the_gpu_kernel_is_called_as_this_torch_declares_it():
    """Meta tensors go through the installed kernel's schema and shape rules."""
    query, key, value, bounds, copy = (each.detach() for each in operands(4, 2, 64, "meta", torch.bfloat16))
    output, log_sums = attention.flash_forward(query, key, value, bounds, copy, 5, 0.2)
    gradients = attention.flash_backward((output, query, key, value, output), log_sums, bounds, copy, 5, 0.2)
    assert [each.shape for each in (output, *gradients)] == [each.shape for each in (query, query, key, value)]
    assert (log_sums.shape, log_sums.dtype) == ((4, sum(LENGTHS)), torch.float32)


@pytest.mark.parametrize(
    ("capability", "dtype", "width", "phrase"),
    [
        ((9, 0), torch.bfloat16, 256, None),
        ((8, 6), torch.float16, 256, None),
        (None, torch.float32, 12, None),
        ((7, 0), torch.float16, 64, "Ampere"),
        ((9, 0), torch.float32, 64, "bf16"),
        ((9, 0), torch.bfloat16, 512, "heads of 512"),
        ((8, 9), torch.bfloat16, 224, "heads of 224"),
    ],
)
def test_which_cards_have_the_kernel(capability, dtype, width, phrase):
    obstacle = kernel_obstacle(capability, dtype, width, width)
    assert phrase in obstacle if phrase else obstacle is None


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_card_without_the_kernel_attends_by_row_and_says_why(kind, monkeypatch):
    monkeypatch.setattr(packing, "capability_of", lambda _device: (7, 0))
    model = tiny.model(kind)
    task, _ = verified(model)
    assert task.packs and "Ampere" in task.fast_paths()["packed_attention"]
    assert_exact(task, model, tiny.token_rows(kind, 5))


@pytest.mark.parametrize(("kind", "phrase"), [("doge", "compute with the attention mask"), ("inkling_text", "bias")])
def test_a_model_that_works_on_the_square_of_its_input_is_padded(kind, phrase):
    task, _ = verified(tiny.model(kind))
    assert not task.packs and phrase in task.fast_paths()["packed_rows"]


@pytest.mark.parametrize(("module", "name"), [(packing, "packed_attention"), (language_model, "chunked_loss")])
def test_a_bug_in_a_fast_path_is_an_error(module, name, monkeypatch):
    def broken(*_):
        raise TypeError("unexpected keyword argument 'enable_gqa'")

    monkeypatch.setattr(module, name, broken)
    with pytest.raises(TypeError, match="enable_gqa"):
        verified(tiny.model("llama"))


def test_a_mismatch_turns_packing_off_with_its_reason(monkeypatch):
    def without_positions(rows):
        return {"input_ids": packing.packed_inputs(rows)["input_ids"]}

    monkeypatch.setattr(causal_lm, "packed_inputs", without_positions)
    task, _ = verified(tiny.model("gpt2"))
    assert task.fast_paths()["packed_rows"] == "a packed row would not get its own positions"


class ReadBacks(TorchDispatchMode):
    """The operators whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            # Indexing has the tag for the sake of masks.
            is_by_numbers = func is torch.ops.aten.index.Tensor and all(
                index is None or index.dtype != torch.bool for index in args[1]
            )
            self.names += [str(func)] * (not is_by_numbers)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_a_packed_pass_reads_nothing_back(kind):
    model = tiny.model(kind)
    task, _ = verified(model)
    batch = batch_of(task, tiny.token_rows(kind, 5))
    with ReadBacks() as seen:
        loss = task.compute_loss(model.train(), batch, training=True).total
        loss.backward()
        assert seen.names == []
        loss.item()
    assert len(seen.names) == 1
