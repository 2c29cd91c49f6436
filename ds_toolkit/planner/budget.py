"""Choose a micro-batch's token budget: the largest number of tokens that one micro-batch may have.

The planner chooses the budget only if the user has not set the micro-batch size. The planner first tries a budget with
room for 8 rows of an assumed typical length, however long the data's rows really are. It then lowers the budget until
the run is predicted to fit in memory. A row that exceeds the budget gets a micro-batch to itself. The budget affects
memory and speed, but never the training result.
"""

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.planner.limits import max_token_budget
from ds_toolkit.planner.predict import Candidate, Planner
from ds_toolkit.train.job import is_budget_open, usual_sizes

# Predicted speeds within this fraction of each other count as a tie, and the simpler strategy wins.
SPEED_TIE = 0.05
# An option that spends memory on speed is turned on only if at most this fraction of the memory is then in use.
COMFORTABLE_FILL = 0.8


def with_initial_budget(planner: Planner, settings: Settings) -> Settings:
    """Return the settings with --micro_batch_tokens set to the value that the planner tries first.

    The settings are returned unchanged if --micro_batch_tokens already has a value, or if the user has set the
    micro-batch size.
    """
    if settings.micro_batch_tokens or not is_budget_open(settings):
        return settings
    task = planner.job.task
    row = task.sequences_per_row * sum(usual_sizes(task))
    return settings.updated({"micro_batch_tokens": settings.per_device_train_batch_size * row})


def fit_budget(planner: Planner, strategy: Strategy, settings: Settings, template: Config | None = None) -> Candidate:
    """Lower --micro_batch_tokens until the job fits in memory under `strategy`, and return the prediction.

    The search starts from the value that `with_initial_budget` gives. If the job fits with no value, the flag is
    lowered to the number of tokens in the longest row. Going lower would not reduce the peak memory, because a row is
    never split. If the user has set the micro-batch size, nothing is lowered.
    """
    settings = with_initial_budget(planner, settings)
    found = planner.predict(strategy, settings, template)
    if not is_budget_open(settings):
        return found
    if not (found.fits_device or found.is_hopeless):
        budget = max_token_budget(planner, strategy, settings, template)
        found = _with_budget(planner, found, budget, template) if budget else found
    if not found.fits_device:
        return planner.predict(strategy, with_one_row(planner, found.settings), template)
    # A nearly full pipeline may fit only with unbalanced, slow stages. Smaller micro-batches allow a better balance.
    while strategy.is_pipelined and found.device_fill > COMFORTABLE_FILL and found.used_budget > 1:
        smaller = _with_budget(planner, found, found.used_budget // 2, template)
        if not (smaller.fits and smaller.tokens_per_second > (1 + SPEED_TIE) * found.tokens_per_second):
            break
        found = smaller
    return found


def _with_budget(planner: Planner, candidate: Candidate, budget: int, template: Config | None) -> Candidate:
    return planner.predict(candidate.strategy, candidate.settings.updated({"micro_batch_tokens": budget}), template)


def with_one_row(planner: Planner, settings: Settings) -> Settings:
    """Return the settings with micro-batches that have no more tokens than the longest row."""
    if settings.micro_batch_tokens:
        return settings.updated({"micro_batch_tokens": min(settings.micro_batch_tokens, planner.row_tokens)})
    return settings.updated({"per_device_train_batch_size": 1})
