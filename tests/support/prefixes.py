"""Rows with common prefixes, and steps that run them with the prefix cache in this process."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.ops.attention.prefix_cache import swap_in_gradients, temporary_prefix_cache
from ds_toolkit.tasks.parts.cross_entropy import run_prefixes
from tests.support import reference, tiny
from tests.support.tasks import collated, gradients, loss_of, splits_of


def steps_of(passes, records, ranks, budget, cost=0):
    """Each rank's part of the step that has all these records."""
    rows = splits_of(passes.task, train=records)[0]["train"]
    layout = Layout(ranks, budget, packed=True, micro_batch_cost=cost, shares=True, caches_prefixes=True)
    builders = (StepBuilder(rows, partial(collated, passes), lambda: layout, rank) for rank in range(ranks))
    return [builder[np.arange(len(rows))] for builder in builders]


def assert_cached_steps_are_exact(passes, model, rows, steps):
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


@st.composite
def forests(draw):
    """Rows that each begin with some of an earlier one, and are mostly learnt only at their ends."""
    rows = [[7] * 30]
    for _ in range(draw(st.integers(2, 12))):
        start = draw(st.sampled_from(rows))[: draw(st.sampled_from([0, 12, 30, 30, 40, 70]))]
        rows.append([*start, *draw(st.lists(st.integers(3, 5), min_size=3 * (len(start) < 3), max_size=14))])
    starts = [draw(st.sampled_from([len(row) // 2, len(row) - 2, len(row) - 1, len(row) - 1])) for row in rows[1:]]
    return [{"input_ids": row, "labels": [-100] * at + row[at:]} for row, at in zip(rows[1:], starts, strict=True)]
