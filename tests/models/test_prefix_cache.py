"""A step with the prefix cache against its rows one at a time."""

from functools import cache, partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.checks.packing import prefix_cache_fault
from ds_toolkit.ops.attention import varlen
from ds_toolkit.ops.attention.prefix_cache import swap_in_gradients, temporary_prefix_cache
from ds_toolkit.tasks.parts.cross_entropy import run_prefixes
from tests.support import reference, tiny
from tests.support.tasks import collated, gradients, loss_of, splits_of, verified


@cache
def checked(kind):
    model = tiny.model(kind)
    return verified(model)[0], model


def steps_of(passes, records, ranks, budget, cost=0):
    """Each rank's part of the step that has all these records."""
    rows = splits_of(passes.task, train=records)[0]["train"]
    layout = Layout(ranks, budget, packed=True, micro_batch_cost=cost, shares=True, caches_prefixes=True)
    builders = (StepBuilder(rows, partial(collated, passes), lambda: layout, rank) for rank in range(ranks))
    return [builder[np.arange(len(rows))] for builder in builders]


def assert_exact(passes, model, rows, steps):
    model.zero_grad()
    total, lengths = 0, []
    for step in steps:
        with temporary_prefix_cache(model):
            if "prefixes" in step:
                with torch.no_grad():
                    run_prefixes(passes.model, model, step["prefixes"], "fill")
            for batch in step["micro_batches"]:
                (loss := loss_of(passes, batch).total).backward()
                total += loss.item()
                lengths.append(batch["inputs"]["input_ids"].numel())
            if "prefixes" in step:
                stored = [each for layer in model.modules() for each in vars(layer).get("cached_prefix_states", ())]
                swap_in_gradients(model)
                # `loss` still refers to these tensors.
                assert stored and not any(each.untyped_storage().nbytes() for each in stored)
                run_prefixes(passes.model, model, step["prefixes"], "backpropagate").backward()
    expected = sum(reference.row_loss(model, row)[0] for row in rows)
    found = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert total == pytest.approx(expected.item(), rel=1e-5)
    assert reference.distance(found, gradients(model, expected)) < 1e-5
    assert steps[0]["computed_tokens"] == steps[0]["tokens"] - steps[0]["shared_tokens"]
    return lengths


def rows_after(prefixes, count, length=6):
    """After each prefix, `count` rows whose last tokens are learnt."""
    generator = torch.Generator().manual_seed(0)
    rests = iter(torch.randint(3, tiny.VOCABULARY, (len(prefixes) * count, length), generator=generator).tolist())
    sequences = [[*prefix, 3 + number, *next(rests)] for prefix in prefixes for number in range(count)]
    return [{"input_ids": tokens, "labels": [-100] * (len(tokens) - 4) + tokens[-4:]} for tokens in sequences]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "mixtral", "gpt_neox"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rank_computes_a_prefix_once_however_small_its_micro_batches(kind, ranks):
    (passes, model), rows = checked(kind), rows_after([range(10, 70)], 12)
    assert prefix_cache_fault(passes) is None
    steps = steps_of(passes, rows, ranks, budget=14)
    assert assert_exact(passes, model, rows, steps) == [14] * 6
    assert steps[0]["computed_tokens"] == ranks * 60 + 12 * 7


def test_documents_after_a_system_prompt_are_cached_as_a_tree():
    passes, model = checked("llama")
    rows = rows_after([[*range(10, 30), *range(start, start + 15)] for start in (100, 150)], 9)
    (step,) = steps = steps_of(passes, rows, 1, budget=50)
    assert max(assert_exact(passes, model, rows, steps)) <= 50
    assert step["prefixes"]["inputs"]["input_ids"].numel() == 20 + 2 * 15
    assert step["computed_tokens"] == 20 + 2 * 15 + 18 * 7


def test_learnt_tokens_stay_out_of_the_cache():
    passes, model = checked("llama")
    rows = rows_after([range(10, 70)], 12)
    rows[5]["labels"][45] = rows[5]["input_ids"][45]
    steps = steps_of(passes, rows, 1, budget=30)
    assert_exact(passes, model, rows, steps)
    assert steps[0]["prefixes"]["inputs"]["input_ids"].numel() in (44, 60)


@pytest.mark.parametrize(("prefix", "budget", "cost"), [(60, 200, 0), (10, 50, 64), (10, 50, None)])
def test_the_cache_is_not_used_where_it_would_cost_more(prefix, budget, cost):
    (step,) = steps_of(checked("llama")[0], rows_after([range(10, 10 + prefix)], 10), 1, budget, cost)
    assert "prefixes" not in step


@st.composite
def forests(draw):
    """Rows that each begin with some of an earlier one, and are mostly learnt only at their ends."""
    rows = [[7] * 30]
    for _ in range(draw(st.integers(2, 12))):
        start = draw(st.sampled_from(rows))[: draw(st.sampled_from([0, 12, 30, 30, 40, 70]))]
        rows.append([*start, *draw(st.lists(st.integers(3, 5), min_size=3 * (len(start) < 3), max_size=14))])
    starts = [draw(st.sampled_from([len(row) // 2, len(row) - 2, len(row) - 1, len(row) - 1])) for row in rows[1:]]
    return [{"input_ids": row, "labels": [-100] * at + row[at:]} for row, at in zip(rows[1:], starts, strict=True)]


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(rows=forests(), ranks=st.integers(1, 3), budget=st.sampled_from([8, 30, 45]))
def test_any_forest_equals_its_rows(rows, ranks, budget):
    passes, model = checked("mistral")
    steps = steps_of(passes, rows, ranks, budget)
    assert len({(len(step["micro_batches"]), "prefixes" in step) for step in steps}) == 1
    assert_exact(passes, model, rows, steps)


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
