"""Where a micro-batch's budget of tokens is chosen, unless the user has set the micro-batch.

It starts at 8 rows of the usual length, whatever the data's longest row, and is lowered until the run is predicted to
fit. A row above the budget gets a micro-batch of its own. The choice changes memory and speed, and never the result.
"""

from ds_toolkit.config.deepspeed.generate import Config
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import Strategy
from ds_toolkit.engines.job import is_budget_open, usual_sizes
from ds_toolkit.planner.predict import Candidate, Predictor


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
    if found.fits_device or not is_budget_open(settings):
        return found
    if not found.is_hopeless and (budget := predictor.largest_budget(strategy, settings, template)):
        found = predictor.predict(strategy, settings.updated({"micro_batch_tokens": budget}), template)
    if found.fits_device:
        return found
    return predictor.predict(strategy, with_one_row(predictor, found.settings), template)


def with_one_row(predictor: Predictor, settings: Settings) -> Settings:
    """The settings with micro-batches of at most one longest row's tokens."""
    if settings.micro_batch_tokens:
        return settings.updated({"micro_batch_tokens": min(settings.micro_batch_tokens, predictor.row_tokens)})
    return settings.updated({"per_device_train_batch_size": 1})
