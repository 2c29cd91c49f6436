"""Packed rows, shared prefixes and the prefix cache in recurrent and convolutional layers, against each row alone."""

import sys
from collections import Counter
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from torch.utils._pytree import tree_leaves

from ds_toolkit.checks.packing import prefix_cache_fault
from ds_toolkit.compat.transformers.mixers import mixers_of
from ds_toolkit.models.inspect.recurrent_state import state_size
from ds_toolkit.ops.attention.recurrent import layout, mixers
from tests.support import prefixes, tiny
from tests.support.tasks import assert_exact, fast_paths, verified

HYBRIDS = ["qwen3_next", "qwen3_5_moe_text", "granitemoehybrid", "lfm2", "falcon_h1", "nemotron_h", "mamba2"]
SCANS = {"qwen3_next": "torch_chunk_gated_delta_rule", "mamba2": "mamba2_chunk_scan"}


@cache
def checked(kind):
    model = tiny.model(kind)
    with torch.no_grad():
        for mixer in mixers_of(model).values():
            # A state that decays slowly, and a convolution that counts, so that a wrong one would show.
            for name, weight in mixer.named_parameters():
                if name == "A_log":
                    weight.fill_(-3)
                elif "conv" in name:
                    weight.normal_(std=0.7)
    return verified(model)[0], model


@pytest.mark.parametrize("kind", [*HYBRIDS, "gemma2", "gpt_oss"])
def test_a_tree_has_the_loss_and_gradient_of_its_rows(kind):
    passes, model = checked(kind)
    step = assert_exact(passes, model, tiny.tree_rows()[:11])
    assert (step["tokens"], step["computed_tokens"]) == (277, 107) and not fast_paths(passes)["packed_attention"]


@pytest.mark.parametrize("kind", [*HYBRIDS, "gemma2", "gpt_oss"])
def test_a_rank_computes_a_prefix_once_however_small_its_micro_batches(kind):
    passes, model = checked(kind)
    rows = prefixes.rows_after([[*range(10, 30), *range(start, start + 15)] for start in (100, 150)], 9)
    assert prefix_cache_fault(passes) is None
    (step,) = steps = prefixes.steps_of(passes, rows, 1, budget=50)
    prefixes.assert_cached_steps_are_exact(passes, model, rows, steps)
    assert step["computed_tokens"] == 20 + 2 * 15 + 18 * 7


@pytest.mark.parametrize("kind", SCANS)
@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(rows=prefixes.forests())
def test_any_forest_equals_its_rows(kind, rows):
    passes, model = checked(kind)
    for budget in (8, 45, 500):
        prefixes.assert_cached_steps_are_exact(passes, model, rows, prefixes.steps_of(passes, rows, 1, budget))


def with_scan(kind, monkeypatch, change):
    """Replace transformers' own scan function, beneath the toolkit's interception, with `change(function)`."""
    passes, model = checked(kind)
    file = sys.modules[type(model).__module__]
    dispatch = getattr(file, SCANS[kind])
    monkeypatch.setattr(file, SCANS[kind], type(dispatch)(dispatch.func, change(dispatch.args[0]), dispatch.args[1]))
    return passes, model


@pytest.mark.parametrize("kind", SCANS)
def test_the_scan_reads_a_shared_prefix_once(kind, monkeypatch):
    shapes = []

    def noting(scan):
        return lambda *inputs, **options: shapes.append(inputs[0].shape[:2]) or scan(*inputs, **options)

    passes, model = with_scan(kind, monkeypatch, noting)
    rows = prefixes.rows_after([range(10, 110)], 12)
    (step,) = prefixes.steps_of(passes, rows, 1, budget=500)
    shapes.clear()
    with torch.no_grad():
        passes.task.objective.loss(passes.model, model, step["micro_batches"][0], training=True)
    # The prefix's 100 tokens take one call for each chunk. The rows' 7 own tokens are padded to 16.
    *of_prefix, of_rows = shapes[: len(shapes) // len(mixers_of(model))]
    assert sum(rows * length for rows, length in of_prefix) + of_rows[1] <= 100 + 16 and of_rows == (12, 16)


@pytest.mark.parametrize("kind", SCANS)
def test_a_variable_length_kernel_gets_joined_rows(kind, monkeypatch):
    """The stand-in reads `cu_seqlens` as flash-linear-attention documents it, and `seq_idx` as mamba_ssm does."""
    joined = Counter()

    def as_kernel(scan):
        def kernel(*inputs, cu_seqlens=None, seq_idx=None, **options):
            if cu_seqlens is None and seq_idx is None:
                return scan(*inputs, **options)
            lengths = (seq_idx[0].bincount() if cu_seqlens is None else cu_seqlens.diff()).tolist()
            assert len(inputs[0]) == 1 and (cu_seqlens if seq_idx is None else seq_idx).dtype == torch.int32
            joined[len(lengths)] += 1
            parts = zip(*(x.split(lengths, 1) if x.dim() > 1 else [x] * len(lengths) for x in inputs), strict=True)
            if cu_seqlens is None:
                assert options["initial_states"] is None and not options["return_final_states"]
                return torch.cat([scan(*part, **options) for part in parts], dim=1)
            first = options.pop("initial_state")
            starts = [None] * len(lengths) if first is None else first.split(1)
            results = [scan(*part, initial_state=state, **options) for part, state in zip(parts, starts, strict=True)]
            outputs, states = zip(*results, strict=True)
            return torch.cat(outputs, dim=1), torch.cat(states) if options["output_final_state"] else None

        return kernel

    monkeypatch.setattr(mixers, "has_kernel", lambda *_: True)
    passes, model = with_scan(kind, monkeypatch, as_kernel)
    assert_exact(passes, model, tiny.tree_rows()[:11] + prefixes.rows_after([range(10, 70)], 3))
    assert max(joined) > 3


@pytest.mark.parametrize("kind", [*HYBRIDS, "mamba"])
def test_the_size_of_the_state_is_that_of_transformers_cache(kind):
    model = tiny.model(kind)
    with torch.no_grad():
        layers = model(input_ids=torch.arange(3, 12)[None], use_cache=True).cache.layers
    held = (tree_leaves([getattr(layer, name, []) for layer in layers]) for name in ("conv_states", "recurrent_states"))
    assert state_size(model) == tuple(sum(each.numel() for each in states if each is not None) for states in held)


def test_padding_adds_at_most_a_quarter_or_one_chunk():
    for length in range(1, 5000):
        padded = layout.padded_length(length, 64)
        assert length <= padded <= max(length + 63, 1.25 * length) and padded % min(padded, 64) == 0


@pytest.mark.parametrize("kind", ["mamba", "jamba"])
def test_mamba_1_is_padded(kind):
    passes, (notice,) = verified(tiny.model(kind))
    assert "Mamba-1" in notice and not passes.model.paths.packs


def test_a_convolution_that_misses_the_rows_is_found_by_the_check():
    model = tiny.model("lfm2")
    model.model.layers[0].register_forward_pre_hook(
        lambda _block, arguments, options: (arguments, options | {"packed_rows": None}), with_kwargs=True
    )
    assert fast_paths(verified(model)[0])["packed_rows"] == "packed rows would see each other"
