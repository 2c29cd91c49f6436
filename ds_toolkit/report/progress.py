"""Show a progress bar, and print a line for each logged step and each evaluation."""

from typing import Any

from transformers import TrainerCallback, TrainerState

from ds_toolkit.report.records import STEP_KEYS
from ds_toolkit.report.screen import Screen
from ds_toolkit.train.step.meter import Meter
from ds_toolkit.utils import words


def _is_shown(name: str) -> bool:
    """Return whether to add a logged metric to the end of the line that the terminal shows for a training step.

    The result is false for the metrics that every run logs, such as the loss. It is also false for details such as
    standard deviations. metrics.jsonl has every metric.
    """
    is_detail = name.endswith(("_std", "/std", "low_mean", "high_mean", "_seconds"))
    return name not in (*STEP_KEYS, "loss_scale", "repeats") and not is_detail


class ProgressReport(TrainerCallback):
    """A Trainer callback that updates the progress bar, and prints a line for each logged step and each evaluation."""

    def __init__(self, screen: Screen, meter: Meter) -> None:
        self.screen, self.meter = screen, meter

    def _status(self, state: TrainerState) -> str:
        steady = self.meter.steady
        if not steady.steps:
            # A run that resumes at its last step trains no step, but may still print a log line.
            return ""
        left = (state.max_steps - state.global_step) * steady.seconds / steady.steps
        return (
            f"{steady.tokens_per_second:,.0f} tokens/s  {words.size(self.meter.peak_bytes())}  "
            f"{words.duration(left)} left"
        )

    def on_train_begin(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        self.bar = self.screen.bars.add_task("training", total=state.max_steps, completed=state.global_step, status="")

    def on_step_end(self, args: Any, state: TrainerState, *_: Any, **__: Any) -> None:
        if self.screen.shows_bars:
            self.screen.bars.update(self.bar, completed=state.global_step, status=self._status(state))

    def on_log(self, args: Any, state: TrainerState, *_: Any, **details: Any) -> None:
        logs = details["logs"]
        if "loss" in logs:
            norm = f"{logs['grad_norm']:6.3f}" if "grad_norm" in logs else "     -"
            if logs.get("repeats"):
                self.screen.say(
                    f"fp16 overflowed. After {words.counted(logs['repeats'], 'repeat')} of a step, the loss scale is "
                    f"{logs['loss_scale']:g}."
                )
            self.screen.say(
                f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}  loss {logs['loss']:.4f}  "
                f"grad norm {norm}  lr {logs['learning_rate']:.2e}"
                + "".join(f"  {name} {value:.4g}" for name, value in logs.items() if _is_shown(name))
                + ("" if self.screen.shows_bars else f"  {self._status(state)}")
            )

    def on_evaluate(self, args: Any, state: TrainerState, *_: Any, **details: Any) -> None:
        self.screen.say(f"validation at step {state.global_step}: {words.scores(details['metrics'])}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.screen.bars.remove_task(self.bar)
