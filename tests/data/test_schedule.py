import os
import threading
import time
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ds_toolkit.batching.schedule import Groups, Layout, schedule
from ds_toolkit.batching.steps import Position, StepOrder
from ds_toolkit.data.prefixes import tree_order
from ds_toolkit.train.step.loader import StepLoader


def decoder(*lengths):
    return np.array([(length, 0) for length in lengths])


def computed_tokens(group, sizes, packed, links=None):
    """Counted row by row, as a reference for `Groups`."""
    if packed or not group:
        return sizes[group].sum() - sum(shared_within(group, links))
    return len(group) * sizes[group].max(axis=0).sum()


def shared_within(group, links):
    return [0 if links is None else min(links[before + 1 : row + 1]) for before, row in pairwise(group)]


def each_group(measure):
    return lambda groups: np.array([*map(measure, groups)])


def loads(plan, sizes, packed):
    return [[computed_tokens(group, sizes, packed) for group in share] for share in plan]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 200), st.integers(0, 50)), min_size=1, max_size=70),
    ranks=st.integers(1, 9),
    batch=st.integers(1, 8),
    packed=st.booleans(),
    least=st.sampled_from([1, 8]),
    cost=st.sampled_from([None, 0, 64]),
)
def test_each_row_once_within_the_budget_and_in_step(sizes, ranks, batch, packed, least, cost):
    sizes, budget = np.array(sizes), batch * max(map(sum, sizes))
    plan = schedule(sizes, Layout(ranks, budget, packed, cost, least))
    assert sorted(row for share in plan for group in share for row in group) == list(range(len(sizes)))
    assert len(plan) == ranks and len({len(share) for share in plan}) == 1
    assert len(plan[0]) >= min(least, len(sizes) // ranks)
    assert max(map(max, loads(plan, sizes, packed))) <= budget
    assert all(any(groups) for groups in zip(*plan, strict=True)), "a round in which no rank works"
    assert [Groups(share).computed_tokens(sizes, packed).tolist() for share in plan] == loads(plan, sizes, packed)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    rows=st.lists(st.tuples(st.sampled_from([5, 20, 21]), st.sampled_from([0, 0, 300, 900])), min_size=1, max_size=30),
    ranks=st.integers(1, 5),
    batch=st.integers(1, 8),
    packed=st.booleans(),
)
def test_images_move_rows_only_to_even_out_the_work(rows, ranks, batch, packed):
    sizes, layout = decoder(*(length for length, _ in rows)), Layout(ranks, batch * 21, packed)

    def tower(group):
        return sum(rows[row][1] for row in group)

    def heaviest(plan):
        return max(computed_tokens(group, sizes, packed) + tower(group) for share in plan for group in share)

    plan = schedule(sizes, layout, tower=each_group(tower))
    assert sorted(row for share in plan for group in share for row in group) == list(range(len(rows)))
    assert max(map(max, loads(plan, sizes, packed))) <= layout.token_budget
    assert heaviest(plan) <= heaviest(schedule(sizes, layout))


def test_ranks_share_the_images_of_rows_that_are_equally_long():
    tower = each_group(lambda group: 500 * sum(row % 2 for row in group))
    plan = schedule(decoder(*[10] * 8), Layout(2, 80, True), tower=tower)
    assert [sum(row % 2 for row in group) for (group,) in plan] == [2, 2]


def test_packing_balances_ranks_in_one_micro_batch():
    sizes = decoder(300, 300, 200, 200, 200)
    assert loads(schedule(sizes, Layout(2, 600, packed=True)), sizes, True) == [[600], [600]]


def test_a_step_that_overflows_takes_one_more_round():
    sizes = decoder(*[100] * 9)
    assert [len(share) for share in schedule(sizes, Layout(2, 400, packed=True))] == [2, 2]


def test_padded_rows_are_grouped_by_length():
    sizes = decoder(100, *[10] * 10)
    assert loads(schedule(sizes, Layout(2, 2000)), sizes, False) == [[100], [100]]


def test_the_strategy_decides_whether_less_padding_is_worth_a_micro_batch():
    sizes = decoder(500, 500, *[20] * 10)
    assert loads(schedule(sizes, Layout(1, 6000)), sizes, False) == [[6000]]
    assert sum(loads(schedule(sizes, Layout(1, 6000, micro_batch_cost=64)), sizes, False)[0]) == 1200


def test_a_cut_that_saves_nothing_does_not_end_the_search():
    sizes = decoder(400, 400, 400, 100)
    assert sum(loads(schedule(sizes, Layout(1, 6000, micro_batch_cost=64)), sizes, False)[0]) == 1300


def test_a_finer_cut_leaves_a_pipeline_its_micro_batches():
    (share,) = schedule(decoder(*[1] * 10), Layout(1, 2, micro_batch_cost=64, least_micro_batches=8))
    assert len(share) == 8


@settings(derandomize=True, deadline=None, max_examples=200, database=None)
@given(
    rows=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 120)), min_size=1, max_size=40),
    ranks=st.integers(1, 6),
    budget=st.integers(1, 200),
    kind=st.sampled_from(["padded", "packed", "shared"]),
    least=st.sampled_from([1, 8]),
)
def test_only_a_row_that_runs_alone_is_above_the_budget(rows, ranks, budget, kind, least):
    tokens, links, packed = [np.full(length, token, np.int32) for token, length in rows], None, kind != "padded"
    if kind == "shared":
        order, links = tree_order(tokens)
        tokens = [tokens[at] for at in order]
    sizes = decoder(*map(len, tokens))
    plan = schedule(sizes, Layout(ranks, budget, packed, least_micro_batches=least), links)
    groups = [group for share in plan for group in share]
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    assert len(plan) == ranks and len({len(share) for share in plan}) == 1
    assert all(len(group) == 1 or computed_tokens(group, sizes, packed, links) <= budget for group in groups)


def test_the_short_rows_run_beside_a_long_one_on_the_other_ranks():
    sizes = decoder(30_000, *[50] * 15)
    assert loads(schedule(sizes, Layout(2, 1000, packed=True)), sizes, True) == [[30_000], [750]]


def test_an_epoch_has_each_row_once_and_its_own_order():
    first, second = (list(StepOrder(21, 8, seed=1, epoch=epoch)) for epoch in (0, 1))
    assert [len(step) for step in first] == [8, 8, 5]
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(21))
    assert first[0].tolist() != second[0].tolist()
    assert [step.tolist() for step in StepOrder(21, 8, seed=1, start=Position(0, 16))] == [first[2].tolist()]


def test_the_order_of_rows_is_fixed_for_good():
    """Checkpoints hold a step number, which must mean the same rows in every release."""
    assert next(iter(StepOrder(10, 10, seed=42))).tolist() == [5, 0, 6, 4, 2, 7, 3, 1, 8, 9]


def test_drop_last():
    assert [len(step) for step in StepOrder(21, 8, seed=None, drop_last=True)] == [8, 8]


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(lengths=st.lists(st.integers(1, 99), min_size=1, max_size=60), batch=st.integers(1, 70), ranks=st.integers(1, 9))
def test_an_epoch_has_every_row_once_on_some_rank(lengths, batch, ranks):
    seen = []
    for step in StepOrder(len(lengths), batch, seed=1):
        plan = schedule(decoder(*(lengths[row] for row in step)), Layout(ranks, 2 * max(lengths)))
        seen += [step[at] for share in plan for group in share for at in group]
    assert sorted(seen) == list(range(len(lengths)))


def test_the_next_step_is_built_on_another_thread_and_its_error_arrives_in_turn():
    built = [threading.Event() for _ in range(3)]

    class Steps:
        def __getitem__(self, index):
            built[index].set()
            if index == 2:
                raise ValueError("a bad step")
            return {"thread": threading.get_ident()}

    steps = iter(StepLoader(Steps(), ahead_for=torch.device("cpu"), sampler=range(3), batch_size=None))
    assert next(steps)["thread"] != threading.get_ident()
    assert built[1].wait(10) and not built[2].is_set()
    next(steps)
    with pytest.raises(ValueError, match="a bad step"):
        next(steps)


def in_tree_order(sequences):
    order, links = tree_order([np.array(each, np.int32) for each in sequences])
    return [sequences[at] for at in order], links


def tree_loads(sequences, layout):
    ordered, links = in_tree_order(sequences)
    sizes = decoder(*map(len, ordered))
    return [[computed_tokens(group, sizes, True, links) for group in share] for share in schedule(sizes, layout, links)]


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    paths=st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=6), min_size=1, max_size=40),
    ranks=st.integers(1, 5),
    batch=st.integers(1, 4),
    stages=st.sampled_from([1, 2]),
    isolation_length=st.sampled_from([None, 0, 30]),
    root=st.sampled_from([0, 3, 7, 8, 20]),
)
def test_a_tree_has_each_row_once_and_shares_only_what_is_common(paths, ranks, batch, stages, isolation_length, root):
    rows, links = in_tree_order([[9] * root + [256 * node for node in path for _ in range(5 * node)] for path in paths])
    sizes, budget = decoder(*map(len, rows)), batch * max(map(len, rows))
    plan = schedule(sizes, Layout(ranks, budget, True, 64, 4 * stages - 3, stages, True, isolation_length), links)
    groups = [group for share in plan for group in share]
    assert sorted(row for group in groups for row in group) == list(range(len(rows)))
    assert len({len(share) for share in plan}) == 1 and all(map(any, zip(*plan, strict=True)))
    laid = Groups(groups, links)
    for group, span, computed in zip(groups, laid.spans(), laid.computed_tokens(sizes, True), strict=True):
        assert computed == computed_tokens(group, sizes, True, links) <= budget
        assert isolation_length is None or len(group) == 1 or all(len(rows[row]) <= isolation_length for row in group)
        for before, row, shared in zip(group, group[1:], laid.shared[span][1:], strict=False):
            common = len(os.path.commonprefix([rows[before], rows[row]]))  # noqa: RUF071 (these are tokens)
            assert shared == (common if common >= 8 else 0)


def test_ranks_divide_a_common_prompts_rows_and_keep_a_documents_together():
    assert tree_loads([[1] * 400 + [n] * 20 for n in range(2, 18)], Layout(2, 1000, True)) == [[560], [560]]
    questions = [[size] * size + [n] * 10 for n in range(4) for size in (100, 200, 300, 400)]
    assert tree_loads(questions, Layout(2, 1000, True)) == [[580], [580]]


def test_a_pipeline_does_not_repeat_a_long_prefix_to_fill_its_stages():
    rows = [[1] * 400 + [n] * 5 for n in range(2, 18)]
    assert tree_loads(rows, Layout(1, 1000, True, 64, least_micro_batches=8, stages=2)) == [[480]]


def test_a_prefix_too_short_to_pay_is_not_shared():
    assert in_tree_order([[1] * 7 + [2], [1] * 7 + [3]])[1].tolist() == [0, 0]
    assert in_tree_order([[1] * 9 + [2] * 999, [1] * 9 + [3] * 999])[1].tolist() == [0, 0]


def test_the_loaders_thread_rests_when_a_cpu_rank_begins_its_first_step():
    built = []

    def build(number):
        time.sleep(0.05)
        built.append(number)
        return {"number": number}

    steps = iter(StepLoader(range(3), collate_fn=build, batch_size=None, ahead_for=torch.device("cpu")))
    assert next(steps) == {"number": 0} and built == [0, 1]
    assert [step["number"] for step in steps] == [1, 2]
