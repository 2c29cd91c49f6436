"""The steps of a run that take the most memory. The plan counts them, and the trial runs them."""

from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import plan_step
from ds_toolkit.train.job import Job

# The steps that are looked at where an epoch has fewer.
_STEPS_AHEAD = 1000
# The steps that are scheduled, by each measure of a step's size.
_CANDIDATES = 3


class StepsAhead:
    """The sizes of a job's next `count` steps, or of an epoch of them."""

    def __init__(self, job: Job, count: int) -> None:
        order, index = job.step_order(), job.rows.sequences
        self._rows = job.rows
        self._steps = list(islice(order.endless(), min(count, max(len(order), _STEPS_AHEAD))))
        rows, starts = np.concatenate(self._steps), np.cumsum([0, *map(len, self._steps[:-1])])
        # The scheduler may part a chat's branches, but never the sequences of a pair.
        undivided = index.row_tokens
        if job.task.sequences_per_row == 1:
            undivided = np.maximum.reduceat(index.sizes.sum(axis=1), np.flatnonzero(index.branches == 0))
        self._totals = np.add.reduceat(index.row_tokens[rows], starts)
        self._longest = np.maximum.reduceat(undivided[rows], starts)

    def worst(self, layout: Layout) -> list[NDArray[np.int64]]:
        """The rows of the step with the largest micro-batch, and of any step that may take more memory than that."""
        totals, longest = self._totals, self._longest

        @cache
        def micro_batches(at: int) -> list[list[int]]:
            """Each replica's micro-batches in a step, as their counts of tokens, largest first."""
            plan = plan_step(self._rows, self._steps[at], layout)
            return [[each.computed_tokens for each in share] for share in plan]

        def second_largest(at: int) -> int:
            return max(sum(share[1:2]) for share in micro_batches(at))

        # A step that just fits in its micro-batches fills them more than one that needs another round of them.
        per_round = totals / np.ceil(totals / (layout.token_budget * layout.ranks))
        measures = (totals, longest, per_round)
        candidates = np.concatenate([each.argsort(kind="stable")[-_CANDIDATES:] for each in measures])
        fullest = max(candidates, key=lambda at: (max(map(max, micro_batches(at))), longest[at]))
        chosen = [fullest]
        # Without a pack's kernel, attention may take the square of a row's length.
        if not layout.packed and longest[fullest] < longest.max():
            chosen.append(longest.argmax())
        # Only a step of several micro-batches holds gradients beside a pass, or coalesces them. A row above the budget
        # says nothing of how full those are.
        if not second_largest(fullest) or longest[fullest] > layout.token_budget:
            accumulating = max(candidates, key=second_largest)
            if second_largest(accumulating) > second_largest(fullest):
                chosen.append(accumulating)
        return [self._steps[at] for at in dict.fromkeys(chosen)]
