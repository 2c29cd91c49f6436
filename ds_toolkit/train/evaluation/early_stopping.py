"""Stop training when evaluations no longer improve.

The decision depends only on the logged scores, so a resumed run stops at the same step as an uninterrupted run.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ds_toolkit.config.groups import EvaluationSettings


class Standing(NamedTuple):
    """A run's best evaluation so far."""

    metric: str
    step: int
    value: float
    # The number of evaluations since the last improvement by more than the threshold.
    stale: int


def standing(arguments: TrainingArguments, history: list[dict[str, Any]], threshold: float = 0.0) -> Standing | None:
    """Return the best evaluation in the log `history`, and how many evaluations have passed without improvement.

    The rules are those of transformers' `EarlyStoppingCallback`. An evaluation at step 0 is ignored. Return None if no
    evaluation counts.
    """
    metric = (arguments.metric_for_best_model or "loss").removeprefix("eval_")
    sign, best = 1 if arguments.greater_is_better else -1, None
    for entry in history:
        if (value := entry.get(f"eval_{metric}")) is None or not entry["step"]:
            continue
        if best is None:
            # A NaN must not become the best score, since no later score would compare as better.
            best = None if math.isnan(value) else Standing(metric, entry["step"], value, 0)
            continue
        gain = sign * (value - best.value)
        best = best._replace(stale=0 if gain > threshold else best.stale + 1)
        if gain > 0:
            best = best._replace(step=entry["step"], value=value)
    return best


@dataclass(eq=False)
class EarlyStopping(TrainerCallback):
    """Ends training after --early_stopping_patience evaluations in a row without an improvement."""

    settings: EvaluationSettings
    has_stopped: bool = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.has_stopped = False
        self.on_evaluate(args, state, control)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        patience = self.settings.early_stopping_patience
        best = standing(args, state.log_history, self.settings.early_stopping_threshold)
        if patience and best and best.stale >= patience and not control.should_training_stop:
            self.has_stopped = state.global_step < state.max_steps
            control.should_training_stop = True
            # Save a checkpoint, as the Trainer does after a run's last step.
            control.should_save |= args.save_strategy not in ("no", "best")
