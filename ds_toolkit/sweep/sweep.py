"""Run a sweep's trials one after another, and keep sweep.json, from which a killed sweep goes on."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.report.screen import Screen
from ds_toolkit.sweep.search import Search
from ds_toolkit.sweep.space import Choice, Space, as_arguments
from ds_toolkit.sweep.trial import Trial
from ds_toolkit.utils import words
from ds_toolkit.utils.files import write_json

RECORD = "sweep.json"
FORMAT_VERSION = 1


@dataclass
class TrialRecord:
    """A trial's entry in sweep.json."""

    folder: str
    values: Choice
    # "running", "finished", "stopped" (early, for a weak score) or "failed".
    status: str = "running"
    # The score at each evaluation, which is None if it was not finite.
    curve: list[float | None] = field(default_factory=list)
    # The saved model's score if the trial finished, and otherwise the last evaluation's.
    score: float | None = None
    steps: int = 0
    error: str | None = None


@dataclass
class Sweep:
    """A sweep's definition, and its trials so far."""

    folder: Path
    space: Space
    # The arguments of `train` that all trials share.
    shared: list[str]
    # A checksum of those flags' values and of the data, which may change while the arguments stay the same.
    inputs: str
    metric: str
    greater_is_better: bool
    seed: int
    # If the user has searched no flag: the learning rates to start with, out of the space's longer list.
    first_rates: list[str]
    trials: list[TrialRecord] = field(default_factory=list)

    def _definition(self) -> dict[str, Any]:
        searched = {
            name: values if isinstance(values, list) else asdict(values) for name, values in self.space.flags.items()
        }
        trials = {"arguments": self.shared, "inputs": self.inputs, "searched": searched, "metric": self.metric}
        return {"format_version": FORMAT_VERSION} | trials

    def is_in(self, folder: Path) -> bool:
        """Return whether `folder` holds this very sweep, finished or not."""
        try:
            stored = json.loads((folder / RECORD).read_bytes())
            return all(stored[key] == value for key, value in self._definition().items())
        except (OSError, ValueError, LookupError, TypeError):
            return False

    def load(self) -> None:
        """Take over the trials in the sweep's folder. Refuse a folder that holds anything else."""
        if self.is_in(self.folder):
            self.trials = [TrialRecord(**trial) for trial in json.loads((self.folder / RECORD).read_bytes())["trials"]]
        elif (self.folder / RECORD).exists():
            raise UserError(
                f"{self.folder} holds a sweep with other flags or data. To go on with it, give it the same as before. "
                "Otherwise choose another --output_dir."
            )
        elif any(path.name != ".lock" for path in self.folder.iterdir()):
            raise UserError(f"{self.folder} is not empty, and holds no sweep. Choose another --output_dir.")

    def record(self, **more: Any) -> dict[str, Any]:
        """Write sweep.json, and return its content."""
        content = self._definition() | {"trials": [*map(asdict, self.trials)]} | more
        write_json(self.folder / RECORD, content)
        return content

    def finished(self) -> list[TrialRecord]:
        """Return the finished trials, best first."""
        done = [trial for trial in self.trials if trial.status == "finished"]
        return sorted(done, key=lambda trial: trial.score or 0, reverse=self.greater_is_better)

    def run(self, count: int, screen: Screen) -> None:
        """Run trials until there are `count`, or until nothing is left to try. Failed trials are tried again."""
        search = Search(self.space, self.greater_is_better, self.seed)
        for number in range(max(count, len(self.trials))):
            if number < len(self.trials):
                trial = self.trials[number]
                _, is_hopeless = search.begin(trial.values)
            elif (untried := self._untried()) == []:
                break
            else:
                # With fewer trials than combinations, the sampler chooses among the listed values.
                is_in_order = untried and (self.first_rates or len(untried) <= count - number)
                values, is_hopeless = search.begin(untried[0] if untried and is_in_order else None)
                if untried and values not in untried:
                    search.end("failed", None)
                    values, is_hopeless = search.begin(untried[0])
                self.trials.append(trial := TrialRecord(f"trial-{number + 1}", values))
            screen.facts({trial.folder: " ".join(f"--{name} {word}" for name, word in trial.values.items())})
            if trial.status in ("running", "failed"):
                self.record()
                self._train(trial, is_hopeless, screen)
                self.record()
            else:
                for score in trial.curve:
                    is_hopeless(math.nan if score is None else score)
            search.end(trial.status, trial.score)
            screen.facts({"": self._outcome(trial)})
        if not self.finished():
            cause = next((trial.error for trial in self.trials if trial.error), "Their scores were not finite.")
            raise ToolkitError(f"No trial has finished. {cause}")

    def _untried(self) -> list[Choice] | None:
        """Return the combinations that are left, in the order in which to try them. Return None for a range."""
        choices = self.space.grid
        if self.first_rates:
            choices, rates = Space({"learning_rate": self.first_rates}).grid or [], self.space.flags["learning_rate"]
            assert isinstance(rates, list)
            # If the best rate so far is at an end of those, the search goes on beyond that end.
            for best in self.finished()[:1]:
                place = rates.index(best.values["learning_rate"])
                choices += [{"learning_rate": rate} for rate in rates[max(0, place - 1) : place + 2]]
        tried = [trial.values for trial in self.trials]
        return None if choices is None else [choice for choice in choices if choice not in tried]

    def _train(self, record: TrialRecord, is_hopeless: Callable[[float], bool], screen: Screen) -> None:
        trial, record.curve = Trial(self.folder / record.folder, [*self.shared, *as_arguments(record.values)]), []

        def note(evaluation: dict[str, Any]) -> float:
            if f"eval_{self.metric}" not in evaluation:
                measured = [name.removeprefix("eval_") for name in evaluation if name.startswith("eval_")]
                raise UserError(
                    f"The trials measure no {self.metric}. Set --metric_for_best_model to one of {', '.join(measured)}."
                )
            score = float(evaluation[f"eval_{self.metric}"])
            record.score, record.steps = score if math.isfinite(score) else None, evaluation["step"]
            return score

        def judge(evaluation: dict[str, Any]) -> bool:
            score = note(evaluation)
            screen.facts({"": f"step {record.steps}: {self.metric} {score:.{words.digits(self.metric)}f}"})
            if not evaluation["step"]:
                return False
            record.curve.append(record.score)
            # After its last step a trial costs nothing more, so it is left to save its model.
            return is_hopeless(score) and (evaluation["step"] < evaluation["max_steps"] or record.score is None)

        record.status = trial.run(judge)
        record.error = trial.last_error() if record.status == "failed" else None
        if record.status == "finished":
            note(trial.final_scores())
        elif record.status == "stopped":
            trial.delete_checkpoints()

    def _outcome(self, trial: TrialRecord) -> str:
        if trial.status == "failed":
            return f"failed: {trial.error}"
        score = "not finite" if trial.score is None else f"{trial.score:.{words.digits(self.metric)}f}"
        verb = "finished" if trial.status == "finished" else "stopped early"
        return f"{verb} at step {trial.steps}, with {self.metric} {score}"
