"""A step with the prefix cache against its rows one at a time."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_toolkit.checks.packing import prefix_cache_fault
from ds_toolkit.ops.attention import varlen
from tests.support import tiny
from tests.support.prefixes import assert_cached_steps_are_exact, forests, rows_after, steps_of
from tests.support.tasks import verified


@cache
def checked(kind):
    model = tiny.model(kind)
    return verified(model)[0], model


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "mixtral", "gpt_neox"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rank_computes_a_prefix_once_however_small_its_micro_batches(kind, ranks):
    (passes, model), rows = checked(kind), rows_after([range(10, 70)], 12)
    assert prefix_cache_fault(passes) is None
    steps = steps_of(passes, rows, ranks, budget=14)
    assert assert_cached_steps_are_exact(passes, model, rows, steps) == [14] * 6
    assert steps[0]["computed_tokens"] == ranks * 60 + 12 * 7


def test_documents_after_a_system_prompt_are_cached_as_a_tree():
    passes, model = checked("llama")
    rows = rows_after([[*range(10, 30), *range(start, start + 15)] for start in (100, 150)], 9)
    (step,) = steps = steps_of(passes, rows, 1, budget=50)
    assert max(assert_cached_steps_are_exact(passes, model, rows, steps)) <= 50
    assert step["prefixes"]["inputs"]["input_ids"].numel() == 20 + 2 * 15
    assert step["computed_tokens"] == 20 + 2 * 15 + 18 * 7


def test_learnt_tokens_stay_out_of_the_cache():
    passes, model = checked("llama")
    rows = rows_after([range(10, 70)], 12)
    rows[5]["labels"][45] = rows[5]["input_ids"][45]
    steps = steps_of(passes, rows, 1, budget=30)
    assert_cached_steps_are_exact(passes, model, rows, steps)
    assert steps[0]["prefixes"]["inputs"]["input_ids"].numel() in (44, 60)


@pytest.mark.parametrize(("prefix", "budget", "cost"), [(60, 200, 0), (10, 50, 64), (10, 50, None)])
def test_the_cache_is_not_used_where_it_would_cost_more(prefix, budget, cost):
    (step,) = steps_of(checked("llama")[0], rows_after([range(10, 10 + prefix)], 10), 1, budget, cost)
    assert "prefixes" not in step


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(rows=forests(), ranks=st.integers(1, 3), budget=st.sampled_from([8, 30, 45]))
def test_any_forest_equals_its_rows(rows, ranks, budget):
    passes, model = checked("mistral")
    steps = steps_of(passes, rows, ranks, budget)
    assert len({(len(step["micro_batches"]), "prefixes" in step) for step in steps}) == 1
    assert_cached_steps_are_exact(passes, model, rows, steps)


def test_a_collator_cannot_lose_a_label_in_the_cache():
    passes, _ = checked("llama")
    row = {"input_ids": [5] * 12, "labels": [-100] * 12, "source_size": 12, "shared": 9, "cached": np.arange(9)}
    with pytest.raises(RuntimeError, match="in the prefix cache has a label"):
        passes.task.collator.answers([row], passes.model.batch_format, np.full(12, 5), np.zeros(12, int))


def test_a_layer_that_attends_twice_is_found_by_the_check():
    model = tiny.model("llama")
    passes, _ = verified(model)
    model.model.layers[1].self_attn = model.model.layers[0].self_attn
    with torch.no_grad():
        assert prefix_cache_fault(passes) == "a row would not get its own result from the cache"


def test_a_gpus_calls_cover_rows_whose_cached_prefix_is_far_longer_than_the_pack():
    bounds = torch.tensor([[0, 2, 4], [0, 102, 204]], dtype=torch.int32)
    paths = torch.tensor([*range(4, 104), 0, 1, *range(4, 104), 2, 3])
    (call,) = varlen._flash_calls(varlen.Tree(bounds, bounds, paths, 0, None), torch.zeros(104, 1, 8))
    assert call.queries == slice(0, 4) and torch.equal(call.keys, paths)
