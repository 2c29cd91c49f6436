"""Choose a micro-batch's token budget: the largest number of tokens that one micro-batch may have.

The planner chooses the budget only if the user has not set the micro-batch size. Every micro-batch has a fixed cost, so
a larger budget is faster, but the gain levels off while the memory keeps growing. The planner therefore takes the
smallest budget that is nearly as fast as the best, and lowers it further only if the run would not fit in memory.

A row that exceeds the budget gets a micro-batch to itself. The budget affects memory and speed, but never the training
result.
"""

from dataclasses import replace

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.planner.limits import max_token_budget
from ds_toolkit.planner.predict import Candidate, Planner
from ds_toolkit.tokenize.encoder import USUAL_LENGTH
from ds_toolkit.train.job import is_budget_open

# Predicted speeds within this fraction of each other count as a tie. The simpler strategy, or the smaller budget, wins.
SPEED_TIE = 0.05
# An option that spends memory on speed is turned on only if at most this fraction of the memory is then in use.
COMFORTABLE_FILL = 0.8


def _budgets(planner: Planner, replicas: int) -> list[int]:
    """Return the budgets to try, from one that holds a replica's whole step down to one that holds the longest row.

    Those in between are powers of two, and one and a half times those. A budget below the longest row would not lower
    the peak memory. An unusually long row must not raise the budget of all steps, so only the first steps' rows count,
    and only up to a usual length.
    """
    steps = planner.steps
    smallest, rows = min(steps.row_tokens, USUAL_LENGTH), -(-steps.job.step_order().global_batch_size // replicas)
    whole_step = max(rows * steps.row_tokens, max(steps.tokens) // replicas)
    round_sizes = (factor << power for power in range(whole_step.bit_length()) for factor in (2, 3))
    return sorted({smallest, whole_step, *(size for size in round_sizes if smallest < size < whole_step)}, reverse=True)


def tuned_budget(
    planner: Planner, strategy: Strategy, settings: Settings, template: Config | None, best: float = 0.0
) -> tuple[int, float]:
    """Return the smallest budget whose predicted speed ties with the best speed, and that best speed.

    `best` is a speed that other settings reach. If no budget ties with it, the budget is 0. Memory is not considered.
    """
    # With pipeline stages, every budget is tried with the stages that suit the largest.
    case = planner.case(strategy, settings.updated({"micro_batch_tokens": None}), template)
    chosen = 0
    for budget in _budgets(planner, case.job.dims.data):
        speed = planner.speed(case, settings.updated({"micro_batch_tokens": budget})).tokens_per_second
        if speed < (1 - SPEED_TIE) * best:
            break
        chosen, best = budget, max(best, speed)
    return chosen, best


def fit_budget(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None = None) -> Candidate:
    """Choose --micro_batch_tokens for `strategy`, unless the user has set the micro-batch size. Return the prediction.

    The flag gets the value from `tuned_budget`, or a lower one if the job would not fit in memory. If the job fits with
    no value, the flag is lowered to the number of tokens in the longest row, because a row is never split.
    """
    if not is_budget_open(settings):
        return planner.predict(strategy, settings, template)
    tuned, _ = tuned_budget(planner, strategy, settings, template)
    settings = settings.updated({"micro_batch_tokens": tuned})
    found = planner.predict(strategy, settings, template)
    if not (found.fits_device or found.is_hopeless):
        budget = max_token_budget(planner, strategy, settings, template)
        found = _with_budget(planner, found, budget, template) if budget else found
    if not found.fits_device:
        found = planner.predict(strategy, with_one_row(planner, found.settings), template)
    # A nearly full pipeline may fit only with unbalanced, slow stages. Smaller micro-batches allow a better balance.
    while (
        strategy.is_pipelined and found.fits_device and found.device_fill > COMFORTABLE_FILL and found.used_budget > 1
    ):
        smaller = _with_budget(planner, found, found.used_budget // 2, template)
        if not (smaller.fits and smaller.tokens_per_second > (1 + SPEED_TIE) * found.tokens_per_second):
            break
        found = smaller
    return replace(found, is_budget_lowered=found.token_budget < tuned)


def _with_budget(planner: Planner, candidate: Candidate, budget: int, template: Config | None) -> Candidate:
    return planner.predict(candidate.strategy, candidate.settings.updated({"micro_batch_tokens": budget}), template)


def with_one_row(planner: Planner, settings: Settings) -> Settings:
    """Return the settings with micro-batches that have no more tokens than the longest row."""
    if settings.micro_batch_tokens:
        return settings.updated({"micro_batch_tokens": min(settings.micro_batch_tokens, planner.row_tokens)})
    return settings.updated({"per_device_train_batch_size": 1})
