"""Find the steps of a run that need the most memory.

The planner estimates their memory, and `trial.try_worst_case` runs them before training starts.
"""

from functools import cache
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.batching.schedule import Layout
from ds_toolkit.batching.steps import plan_step
from ds_toolkit.train.job import Job

# The search covers one epoch, or this many steps if an epoch has fewer.
_STEPS_AHEAD = 1000
# Scheduling a step is slow, so only this many of the largest steps by each measure of size are scheduled.
_CANDIDATES = 3


class StepsAhead:
    """Finds which of a job's next `count` optimizer steps need the most memory, from their token counts.

    In a long run, only about one epoch of steps is examined.
    """

    def __init__(self, job: Job, count: int) -> None:
        order, index = job.step_order(), job.rows.sequences
        self._rows = job.rows
        self._steps = list(islice(order.endless(), min(count, max(len(order), _STEPS_AHEAD))))
        rows, starts = np.concatenate(self._steps), np.cumsum([0, *map(len, self._steps[:-1])])
        # The scheduler may put a chat's branches into different micro-batches, but never the sequences of a pair.
        undivided = index.row_tokens
        if job.task.sequences_per_row == 1:
            undivided = np.maximum.reduceat(index.sizes.sum(axis=1), np.flatnonzero(index.branches == 0))
        self._totals = np.add.reduceat(index.row_tokens[rows], starts)
        self._longest = np.maximum.reduceat(undivided[rows], starts)

    def worst(self, layout: Layout) -> list[NDArray[np.int64]]:
        """Return up to three steps that may need the most memory, each as an array of its row indices.

        The step with the largest micro-batch is always among them.
        """
        totals, longest = self._totals, self._longest

        @cache
        def micro_batches(number: int) -> list[list[int]]:
            """Return the token count of each micro-batch of the step with index `number`.

            The result has one list for each data-parallel replica, with the largest micro-batch first.
            """
            plan = plan_step(self._rows, self._steps[number], layout)
            return [[batch.computed_tokens for batch in share] for share in plan]

        def second_largest(number: int) -> int:
            return max(sum(share[1:2]) for share in micro_batches(number))

        # A step that just fits into n micro-batches per rank fills them more than a larger step that needs n + 1.
        per_round = totals / np.ceil(totals / (layout.token_budget * layout.ranks))
        candidates = np.concatenate(
            [measure.argsort(kind="stable")[-_CANDIDATES:] for measure in (totals, longest, per_round)]
        )
        largest = max(candidates, key=lambda number: (max(map(max, micro_batches(number))), longest[number]))
        chosen = [largest]
        # Without packing, attention's memory may grow with the square of a row's length.
        if not layout.packed and longest[largest] < longest.max():
            chosen.append(longest.argmax())
        # Only a step of several micro-batches holds gradients during a pass, or coalesces them. Add the largest such
        # step if the chosen one has a single micro-batch, or was chosen only for a row that exceeds the budget.
        if not second_largest(largest) or longest[largest] > layout.token_budget:
            accumulating = max(candidates, key=second_largest)
            if second_largest(accumulating) > second_largest(largest):
                chosen.append(accumulating)
        return [self._steps[number] for number in dict.fromkeys(chosen)]
