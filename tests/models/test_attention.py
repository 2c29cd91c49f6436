"""The packed-attention operator against attention written out, and the choice between it and slower ways."""

from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ds_toolkit.batching import collate
from ds_toolkit.checks import packing as packing_checks
from ds_toolkit.checks import runner as check_runner
from ds_toolkit.ops.attention import packing
from ds_toolkit.ops.attention import varlen as attention
from ds_toolkit.ops.attention.pack import lay_out
from ds_toolkit.ops.attention.varlen import kernel_disabled_reason, packed_attention
from ds_toolkit.ops.loss import head_loss
from tests.support import reference, tiny
from tests.support.tasks import assert_exact, fast_paths, loss_of, step_of, verified

# Of each row: its tokens, and how many of them it shares with the one before it.
PACKED = [(1, 0), (19, 0), (4, 0), (7, 0)]
TREE = [(40, 0), (43, 40), (45, 38), (45, 45), (39, 38), *[(39 + n % 3, 38) for n in range(9)], (300, 9), (5, 0)]
# Heads for queries, heads for keys and values, their width, and the window.
SHAPES = [(4, 4, 8, 0), (4, 2, 16, 0), (4, 1, 64, 5), (2, 1, 256, 0), (2, 2, 8, 1)]
# The soft cap, whether there are sinks, and whether matrix products replace the kernel.
SCORINGS = {"plain": (0.0, False, False), "capped": (0.8, False, True), "sinks": (0.0, True, False)}
SCORINGS["capped sinks"] = (0.8, True, True)


def operands(rows, heads, shared, width, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    _, pack, _ = lay_out([[0] * length for length, _ in rows], [count for _, count in rows])
    states = [torch.randn(sum(pack.own_lengths), count, width).to(device, dtype) for count in (heads, shared, shared)]
    bounds = torch.tensor(
        [[*accumulate(each, initial=0)] for each in (pack.own_lengths, pack.lengths)], dtype=torch.int32
    )
    return (
        *(each.requires_grad_() for each in states),
        bounds,
        bounds.to(device, copy=True),
        torch.tensor(pack.paths).to(device),
    )


def written_out(query, key, value, rows, window, scale, softcap=0.0, sinks=None):
    query, key, value = (
        each.float().repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (query, key, value)
    )
    seen, path, place = torch.zeros(len(query), len(query), dtype=torch.bool), [], 0
    for length, shared in rows:
        path = path[:shared]
        while len(path) < length:
            path, place = [*path, place], place + 1
            seen[path[-1], path[-window:]] = True
    scores = torch.einsum("qhw,khw->hqk", query, key) * scale
    scores = (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(
        ~seen.to(query.device), -torch.inf
    )
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, len(query), 1)], dim=2)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(query)], value)


def assert_operator_is_exact(rows, shape, device, dtype, tolerance, softcap=0.0, has_sinks=False, uses_tiles=False):
    *sizes, window = shape
    given = operands(rows, *sizes, device, dtype)
    sinks = torch.randn(shape[0]).to(device, dtype).requires_grad_() if has_sinks else None
    states = [each for each in (*given[:3], sinks) if each is not None]
    found = packed_attention(*given, window, 0.2, softcap, sinks, uses_tiles)[0]
    expected = written_out(*given[:3], rows, window, 0.2, softcap, sinks)
    weights = torch.randn_like(expected)

    def with_gradients(output):
        gradients = torch.autograd.grad((output * weights).sum(), states)
        return [each.detach().float().flatten() for each in (output, *gradients)]

    found, expected = with_gradients(found), with_gradients(expected)
    assert reference.distance(torch.cat(found), torch.cat(expected)) < tolerance
    assert not has_sinks or reference.distance(found[-1], expected[-1]) < tolerance


@pytest.mark.parametrize("rows", [PACKED, TREE], ids=["packed", "tree"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_operator_equals_attention_written_out(rows, shape, scoring):
    assert_operator_is_exact(rows, shape, "cpu", torch.float32, 1e-5, *SCORINGS[scoring])


@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_operator_in_bf16(scoring):
    assert_operator_is_exact(TREE, SHAPES[1], "cpu", torch.bfloat16, 2e-2, *SCORINGS[scoring])


@pytest.mark.parametrize("window", [0, 70])
@pytest.mark.parametrize("common", [8, 2000])
def test_matrix_products_in_bf16_keep_the_scores_precise(common, window, monkeypatch):
    """As in real models, the keys have a large common part, so scores would lose much if they were rounded to bf16."""
    rows, errors, calls = [(290, 0), (333, 150), (400, 200), (9, 0)], [], []
    query, key, value, *where = operands(rows, 4, 2, 32)
    states = [each.detach().bfloat16().requires_grad_() for each in (2 * query, key + common * key[:1], value)]
    exact = [each.detach().float().requires_grad_() for each in states]
    weights = torch.randn_like(states[0])

    def with_gradients(output, inputs):
        return [output.detach(), *torch.autograd.grad(output, inputs, weights.to(output.dtype))]

    expected = with_gradients(written_out(*exact, rows, window, 0.2), exact)
    for has_bf16 in (False, True):
        monkeypatch.setattr(attention, "cpu_has_bf16", lambda has_bf16=has_bf16: has_bf16)
        calls.append({type(call) for call in attention._calls(attention.Tree(*where, window, 0.2), states[1])})
        # Autocast is on in a run without DeepSpeed, and must not round the products that need fp32.
        with torch.autocast("cpu", torch.bfloat16):
            found = with_gradients(packed_attention(*states, *where, window, 0.2, 0.0, None, False)[0], states)
        errors.append([reference.distance(own.float(), right) for own, right in zip(found, expected, strict=True)])
    assert calls[1] - calls[0] == {attention.ProductCall}
    # The fused kernel rounds each result once, and the products round it twice.
    assert all(own < 2 * fused for fused, own in zip(*errors, strict=True)), errors


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [PACKED, TREE], ids=["packed", "tree"])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scoring", ["plain", "capped", "sinks"])
def test_the_kernel_equals_attention_written_out(rows, shape, dtype, scoring, device):
    if obstacle := kernel_disabled_reason(attention.capability_of(device), dtype, shape[2], shape[2]):
        pytest.skip(obstacle)
    assert_operator_is_exact(rows, shape, device, dtype, 2e-2, *SCORINGS[scoring])


def test_the_operator_is_declared_as_it_behaves():
    torch.library.opcheck(packed_attention, (*operands(TREE, 4, 2, 8), 3, None, 0.0, None, False))
    sinks = torch.randn(4, requires_grad=True)
    torch.library.opcheck(packed_attention, (*operands(TREE, 4, 2, 8), 3, None, 0.8, sinks, True))


@pytest.mark.parametrize("rows", [PACKED, TREE[:-2]], ids=["packed", "tree"])
def test_the_gpu_kernel_is_called_as_this_torch_declares_it(rows):
    """Meta tensors go through the installed kernel's schema and shape rules."""
    query, key, value, *where = (each.detach() for each in operands(rows, 4, 2, 64, "meta", torch.bfloat16))
    tree = attention.Tree(*where, 5, 0.2)
    output, log_sums = attention.attend(query, key, value, tree)
    gradients = attention.attend_backward(output, query, key, value, output, log_sums, tree)
    assert [each.shape for each in (output, *gradients)] == [each.shape for each in (query, query, key, value)]
    assert (log_sums.shape, log_sums.dtype) == ((4, len(query)), torch.float32)


@pytest.mark.parametrize("window", [0, 5])
def test_the_gpu_kernels_arguments_describe_the_tree(window):
    """Each call is read as flash attention documents it: a row's queries are the last of its keys."""
    query, key, value, *where = (each.detach() for each in operands(TREE[:-2], 2, 2, 8))
    calls = list(attention._flash_calls(attention.Tree(*where, window, 0.2), query))
    outputs = []
    for call in calls:
        queries, keys, *longest = call.rows[:4]
        assert longest == [queries.diff().max(), keys.diff().max()] and queries[0] == keys[0] == 0
        assert len(call.keys) == keys[-1] <= 4 * len(query)
        split = (each[call.keys].split(keys.diff().tolist()) for each in (key, value))
        for own, path, values in zip(query[call.queries].split(queries.diff().tolist()), *split, strict=True):
            whole = torch.cat([path[: -len(own)], own])
            alone = written_out(whole, path, values, [(len(path), 0)], call.options["window_size_left"] + 1, 0.2)
            outputs.append(alone[-len(own) :])
    assert len(calls) > 1
    assert reference.distance(torch.cat(outputs), written_out(query, key, value, TREE[:-2], window, 0.2)) < 1e-5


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
    obstacle = kernel_disabled_reason(capability, dtype, width, width)
    assert phrase in obstacle if phrase else obstacle is None


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_card_without_the_kernel_attends_by_row_and_says_why(kind, monkeypatch):
    monkeypatch.setattr(packing, "capability_of", lambda _device: (7, 0))
    model = tiny.model(kind)
    passes, _ = verified(model)
    assert passes.model.paths.packs and "Ampere" in fast_paths(passes)["packed_attention"]
    assert_exact(passes, model, tiny.token_rows(kind, 5))
    assert_exact(passes, model, tiny.tree_rows())


@pytest.mark.parametrize(
    ("kind", "phrase"), [("doge", "compute with the attention mask"), ("inkling_text", "bias"), ("umt5", "bias")]
)
def test_a_model_that_works_on_the_square_of_its_input_is_padded(kind, phrase):
    passes, _ = verified(tiny.model(kind))
    assert not passes.model.paths.packs and phrase in fast_paths(passes)["packed_rows"]


@pytest.mark.parametrize(("module", "name"), [(packing, "packed_attention"), (head_loss, "by_chunks")])
def test_a_bug_in_a_fast_path_is_an_error(module, name, monkeypatch):
    def broken(*_):
        raise TypeError("unexpected keyword argument 'enable_gqa'")

    monkeypatch.setattr(module, name, broken)
    with pytest.raises(TypeError, match="enable_gqa"):
        verified(tiny.model("llama"))


def test_a_mismatch_turns_packing_off_with_its_reason(monkeypatch):
    def without_positions(*rows):
        inputs, *rest = lay_out(*rows)
        return {"input_ids": inputs["input_ids"]}, *rest

    for module in (collate, check_runner, packing_checks):
        monkeypatch.setattr(module, "lay_out", without_positions)
    passes, _ = verified(tiny.model("gpt2"))
    assert fast_paths(passes)["packed_rows"] == "a packed row would not get its own positions"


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
    passes, _ = verified(model)
    (batch,) = step_of(passes, tiny.tree_rows())["micro_batches"]
    model.train()
    with ReadBacks() as seen:
        loss = loss_of(passes, batch).total
        loss.backward()
        assert seen.names == []
        loss.item()
    assert len(seen.names) == 1
