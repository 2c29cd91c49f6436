"""Search for the largest sizes with which a job is predicted to fit in memory under a given strategy.

The sizes are a micro-batch's rows, a micro-batch's tokens, and a row's length. Each result is accurate to within 5%.
"""

from typing import Any

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.planner.predict import Planner
from ds_toolkit.planner.search import largest_batch
from ds_toolkit.tokenize.encoder import USUAL_LENGTH

_LARGEST_BATCH, _LONGEST_ROW = 4096, 2**24


def max_batch_size(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None = None) -> int:
    """Return the largest number of rows per micro-batch that is predicted to fit in memory.

    The prediction assumes that every row has the maximum length, and that a step has many micro-batches.
    """
    case = planner.case(strategy, settings, template)
    source, target = planner.longest_sizes
    row = (max(settings.max_length or 0, source), settings.max_target_length or target)

    def attempt(batch: int) -> dict[str, Any]:
        shape = planner.steps.micro_batch(row, batch * planner.job.task.sequences_per_row, case.timeline.trace.packs)
        return _outcome(case.fills(case.worst_case([shape] * max(2, strategy.least_micro_batches)))[0])

    return int(largest_batch(attempt, 1, 1, _LARGEST_BATCH)["rows"])


def max_token_budget(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None) -> int:
    """Return the largest number of tokens per micro-batch that is predicted to fit in memory, or 0 if none fits.

    The result is at most `settings.micro_batch_tokens`.
    """
    assert settings.micro_batch_tokens
    rows, together = planner.steps.job.rows, planner.job.task.sequences_per_row
    # Budgets are multiples of this unit: a power of two that is about a quarter of a row.
    unit = 2 ** max(0, min(planner.row_tokens, USUAL_LENGTH, settings.micro_batch_tokens).bit_length() - 3)

    def attempt(units: int) -> dict[str, Any]:
        # With pipeline stages, each budget gets its own assignment of blocks to stages.
        case = planner.case(strategy, settings.updated({"micro_batch_tokens": units * unit}), template)
        packs = case.timeline.trace.packs
        full = planner.steps.full_micro_batch(units * unit, packs)
        if full is None:
            return _outcome(0)
        shapes = [full] * max(2, strategy.least_micro_batches)
        # A row that exceeds the budget runs alone. Only a pipeline holds it in memory beside other micro-batches.
        if strategy.is_pipelined and planner.row_tokens > units * unit:
            shapes[0] = planner.steps.micro_batch(planner.longest_sizes, together, packs)
        return _outcome(case.fills(case.worst_case(shapes))[0])

    shortest = together * int(rows.sequences.sizes.sum(axis=1).min())
    start = max(4, -(-shortest // unit))
    budget = unit * int(largest_batch(attempt, 1, start, settings.micro_batch_tokens // unit)["rows"])
    if shortest == planner.row_tokens:
        # All rows have the same length, so only a whole number of rows can be used.
        budget -= budget % shortest
    return budget if budget >= shortest else 0


def max_row_length(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None = None) -> int:
    """Return the largest --max_length that is predicted to fit in memory.

    The prediction assumes one row per micro-batch, and a loss on every token.
    """
    case, count = planner.case(strategy, settings, template), planner.job.task.sequences_per_row
    source, target = planner.longest_sizes
    rows_per_replica = -(-(settings.global_batch_size or 1) // case.job.dims.data)

    def attempt(length: int) -> dict[str, Any]:
        shape = planner.steps.micro_batch((length, target), count, case.timeline.trace.packs)
        shapes = [shape] * min(rows_per_replica, max(2, strategy.least_micro_batches))
        return _outcome(max(case.fills(case.worst_case(shapes))))

    if attempt(2)["status"] != "ok":
        return 0
    return int(largest_batch(attempt, 1, source, _LONGEST_ROW)["rows"])


def _outcome(fill: float) -> dict[str, Any]:
    """Return the dict that tells the search in `largest_batch` whether the size that it tried fits in memory.

    `fill` is the needed memory divided by the available memory.
    """
    return {"status": "ok" if fill <= 1 else "out of memory", "value": fill}
