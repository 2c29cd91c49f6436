"""Where a micro-batch's budget of tokens is chosen, unless the user has set the micro-batch.

It starts at 8 rows of the usual length, whatever the data's longest row, and is lowered until the run is predicted to
fit. A row above the budget gets a micro-batch of its own. The choice changes memory and speed, and never the result.
"""

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.planner.predict import Candidate, Predictor
from ds_toolkit.train.job import is_budget_open, usual_sizes

# Estimates this close are a tie, which the plainer strategy wins.
TIE = 0.05
# The share of a device that a run may fill with what it could do without.
ROOMY = 0.8


def with_first_budget(predictor: Predictor, settings: Settings) -> Settings:
    """The settings with the budget that is tried first."""
    if settings.micro_batch_tokens or not is_budget_open(settings):
        return settings
    task = predictor.job.task
    row = task.sequences_per_row * sum(usual_sizes(task))
    return settings.updated({"micro_batch_tokens": settings.per_device_train_batch_size * row})


def fitted(predictor: Predictor, strategy: Strategy, settings: Settings, template: Config | None = None) -> Candidate:
    """Predict a strategy with the largest budget that fits, up to the first one.

    If none fits, the prediction is for micro-batches of one longest row, since smaller ones would not lower the peak.
    """
    settings = with_first_budget(predictor, settings)
    found = predictor.predict(strategy, settings, template)
    if not is_budget_open(settings):
        return found
    if not (found.fits_device or found.is_hopeless):
        budget = predictor.largest_budget(strategy, settings, template)
        found = _with_budget(predictor, found, budget, template) if budget else found
    if not found.fits_device:
        return predictor.predict(strategy, with_one_row(predictor, found.settings), template)
    # A full pipeline may fit only because its stages are uneven, which smaller micro-batches would mend.
    while strategy.is_pipelined and found.device_fill > ROOMY and found.used_budget > 1:
        smaller = _with_budget(predictor, found, found.used_budget // 2, template)
        if not (smaller.fits and smaller.tokens_per_second > (1 + TIE) * found.tokens_per_second):
            break
        found = smaller
    return found


def _with_budget(predictor: Predictor, candidate: Candidate, budget: int, template: Config | None) -> Candidate:
    return predictor.predict(candidate.strategy, candidate.settings.updated({"micro_batch_tokens": budget}), template)


def with_one_row(predictor: Predictor, settings: Settings) -> Settings:
    """The settings with micro-batches of at most one longest row's tokens."""
    if settings.micro_batch_tokens:
        return settings.updated({"micro_batch_tokens": min(settings.micro_batch_tokens, predictor.row_tokens)})
    return settings.updated({"per_device_train_batch_size": 1})
