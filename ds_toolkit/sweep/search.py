"""Choose each trial's values, and decide when a trial is hopeless. Optuna does both."""

import math
from collections.abc import Callable

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from ds_toolkit.sweep.space import Choice, Range, Space

# A trial's first evaluations are not held against it, because a high learning rate often starts badly and ends well.
_SPARED_EVALUATIONS = 1
# In a range, this many trials are drawn at random before the sampler (TPE) starts to learn from them.
_RANDOM_TRIALS = 4


def _distribution(values: list[str] | Range) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(values)
    if values.is_whole:
        return IntDistribution(int(values.low), int(values.high), log=values.is_logarithmic)
    return FloatDistribution(values.low, values.high, log=values.is_logarithmic)


class Search:
    """An Optuna study that lives in memory. A sweep that resumes plays its recorded trials through it again."""

    def __init__(self, space: Space, greater_is_better: bool, seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._space, self._seed = space, seed
        # A trial is stopped when it is behind the median of the finished trials at the same evaluation. Since weak
        # trials do not finish, that median is of good ones.
        pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=_SPARED_EVALUATIONS)
        self._study = optuna.create_study(direction="maximize" if greater_is_better else "minimize", pruner=pruner)

    def begin(self, choice: Choice | None = None) -> tuple[Choice, Callable[[float], bool]]:
        """Begin a trial with these values, or with the sampler's if `choice` is None.

        Return the values, and a function that takes each evaluation's score and says whether to stop the trial.
        """
        flags = self._space.flags
        if choice is not None:
            self._study.enqueue_trial({name: _value(flags[name], word) for name, word in choice.items()})
        # A seed for each trial gives a resumed sweep the same draws.
        seed = self._seed + len(
            self._study.get_trials(states=(TrialState.COMPLETE, TrialState.PRUNED, TrialState.FAIL))
        )
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed)
        trial = self._trial = self._study.ask({name: _distribution(values) for name, values in flags.items()})
        scores: list[float] = []

        def is_hopeless(score: float) -> bool:
            trial.report(score, len(scores))
            scores.append(score)
            return not math.isfinite(score) or trial.should_prune()

        drawn = {name: _word(values, trial.params[name]) for name, values in flags.items()}
        return choice or drawn, is_hopeless

    def end(self, status: str, score: float | None) -> None:
        if status == "finished":
            self._study.tell(self._trial, score)
        else:
            self._study.tell(self._trial, state=TrialState.PRUNED if status == "stopped" else TrialState.FAIL)


def _value(values: list[str] | Range, word: str) -> str | float:
    if isinstance(values, list):
        return word
    return int(word) if values.is_whole else min(max(float(word), values.low), values.high)


def _word(values: list[str] | Range, value: str | float) -> str:
    return str(value) if isinstance(values, list) else values.word(float(value))
