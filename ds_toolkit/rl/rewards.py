"""Find the reward functions that --reward_funcs or --metrics names, and call them as TRL does.

Any failure is reported with the function's name and the row.
"""

import asyncio
import inspect
import math
import pickle
import traceback
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds_toolkit.config.parsing import NamedFunction
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError, first_line, suggestion
from ds_toolkit.metrics import answer_labels
from ds_toolkit.metrics import text as text_metrics
from ds_toolkit.rl.built_in_rewards import NAMES, Rule, rule_named
from ds_toolkit.rl.episodes import Transcript
from ds_toolkit.rl.reward_model import RewardModel
from ds_toolkit.utils import words
from ds_toolkit.utils.deadline import Overdue, deadline
from ds_toolkit.utils.python_files import function_in
from ds_toolkit.utils.text import numbered_repeats

# Columns with these names are not passed on, since they would collide with arguments. TRL drops the first two too.
_RESERVED = ("prompt", "completion", "prompts", "completions", "completion_ids")
# How long a function of --metrics may take for one answer.
_METRIC_SECONDS = 600
_BUILT_IN_SCORES = ("loss", "mean_token_accuracy", *answer_labels.NAMES, *text_metrics.NAMES)


class RewardInput(NamedTuple):
    """One prompt and its sampled completions, as the reward functions need them.

    `place` names the prompt's row for error messages, and `record` holds that row's data. `texts` and `tokens` are the
    completions, as text and as token ids. With tools, a text is an episode's last turn, and `transcripts` has the rest.
    """

    place: str
    record: dict[str, Any]
    texts: list[str]
    tokens: list[list[int]]
    transcripts: Sequence[Transcript] = ()


@dataclass
class Verdict:
    """The rewards of one prompt's completions, and the extra columns and metrics that the reward functions logged.

    `rewards[i][j]` is the reward that function j gave to completion i. It is NaN if the function returned None for that
    completion.
    """

    rewards: list[list[float]]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)


class Rewards:
    """Loads and calls the reward functions that `flag` names, which is --reward_funcs or --metrics.

    A function gets all completions of one prompt in a single call, even if several ranks sampled them.
    """

    def __init__(self, settings: Settings, flag: str = "reward_funcs", environment: str | None = None) -> None:
        """`environment` is the name of an environment whose `get_reward` counts as one more function."""
        names, self._are_metrics = settings.value(flag) or [], flag == "metrics"
        if self._are_metrics:
            # Every evaluation of generated answers reports exact_match, so that one needs no function.
            names = [name for name in names if name != "exact_match"]
        self.weights = (not self._are_metrics and settings.value("reward_weights")) or [1.0] * len(names)
        self.timeout = _METRIC_SECONDS if self._are_metrics else settings.value("reward_timeout")
        if len(self.weights) != len(names) or not all(map(math.isfinite, self.weights)):
            raise UserError(
                f"--reward_weights is {self.weights}. Give a number for each of the {len(names)} --reward_funcs."
            )
        found = [_named(name, settings, f"--{flag}") for name in names]
        if environment:
            found, self.weights = [*found, (environment, _environment_reward)], [*self.weights, 1.0]
        self.names = numbered_repeats([name for name, _ in found])
        self.functions = [function for _, function in found]
        if self._are_metrics and self.models:
            raise UserError("--metrics takes no reward model. Give FILE.py:FUNCTION, final_number or regex:PATTERN.")
        if self._are_metrics and (taken := [name for name in self.names if _is_taken(name)]):
            raise UserError(f"--metrics has a function {taken[0]}, and that name is kept for evaluation. Rename it.")

    @property
    def models(self) -> list[RewardModel]:
        return [function for function in self.functions if isinstance(function, RewardModel)]

    @property
    def needing_answers(self) -> list[str]:
        pairs = zip(self.names, self.functions, strict=True)
        return [name for name, function in pairs if isinstance(function, Rule) and function.needs_answer]

    @property
    def need_numbers(self) -> bool:
        """Whether a reward function, such as `final_number`, requires each row's answer to contain a number."""
        return any(isinstance(function, Rule) and function.needs_number for function in self.functions)

    def of_answers(
        self, answers: Iterable[tuple[str, dict[str, Any], str]], tokenizer: Any, trainer_state: Any = None
    ) -> NDArray[np.float64]:
        """Return each function's value for each (place, record, answer), with shape (answers, functions)."""
        inputs = [
            RewardInput(place, record, [text], [tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]])
            for place, record, text in answers
        ]
        return np.array([verdict.rewards[0] for verdict in self.score(inputs, trainer_state)])

    def score(self, groups: Sequence[RewardInput], trainer_state: Any) -> list[Verdict]:
        """Call every reward function on each group (one prompt's completions), and return each group's rewards.

        The calls of `async` reward functions all run concurrently.
        """
        verdicts = [Verdict([[math.nan] * len(self.names) for _ in group.texts]) for group in groups]
        waiting: list[tuple[_Call, asyncio.Task[Any]]] = []
        with ExitStack() as cleanup:
            for number, (name, function) in enumerate(zip(self.names, self.functions, strict=True)):
                for group, verdict in zip(groups, verdicts, strict=True):
                    call = _Call(name, number, group, verdict, self.timeout, self._are_metrics)
                    with call.explained(), deadline(self.timeout):
                        if isinstance(function, RewardModel | Rule):
                            result = function.score(group.record, group.texts)
                        elif function is _environment_reward:
                            result = function(group)
                        else:
                            result = function(**call.arguments(), trainer_state=trainer_state)
                    if inspect.isawaitable(result):
                        task = asyncio.ensure_future(result, loop=_event_loop())
                        # If a call fails, cancel the other tasks, or they would continue the next time that the loop
                        # runs.
                        cleanup.callback(task.cancel)
                        waiting.append((call, task))
                    else:
                        call.store(result)
            for call, task in waiting:
                with call.explained(), deadline(self.timeout):
                    result = _result_of(task, self.timeout)
                call.store(result)
        return verdicts


def _environment_reward(group: RewardInput) -> list[float | None]:
    return [transcript.reward for transcript in group.transcripts]


def _is_taken(name: str) -> bool:
    """Whether evaluation has a score of this name. A name that ends in "rows" would be read as a count of rows."""
    return name in _BUILT_IN_SCORES or name.endswith("rows")


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop on which all `async` reward functions of this process run.

    The loop is reused, because an asynchronous client stays bound to the loop that it first ran on.
    """
    return asyncio.new_event_loop()


def _result_of(task: asyncio.Task[Any], seconds: float) -> Any:
    """Run the event loop until `task` is done, and return its result.

    The loop runs on this thread if possible, so that `deadline` can interrupt a call that is stuck.
    """
    done = asyncio.wait([task], timeout=seconds)
    if _has_running_loop():
        # A loop is already running, as in a notebook. A thread can run only one loop, so use another thread.
        pool = ThreadPoolExecutor(1, "ds_toolkit-rewards")
        running = pool.submit(_event_loop().run_until_complete, done)
        pool.shutdown(wait=False)
        running.result()
    else:
        _event_loop().run_until_complete(done)
    if not task.done():
        raise Overdue
    return task.result()


def _has_running_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


@dataclass
class _Call:
    """One call of one reward function on one prompt's completions. It builds the arguments and checks the result."""

    name: str
    number: int
    group: RewardInput
    verdict: Verdict
    timeout: float
    is_metric: bool

    def arguments(self) -> dict[str, Any]:
        record, count = self.group.record, len(self.group.texts)
        as_turns = isinstance(record["prompt"], list) and record["turns"]
        columns = {name: value for name, value in record["columns"].items() if name not in _RESERVED}
        return (
            {name: [value] * count for name, value in (columns | {"prompts": record["prompt"]}).items()}
            | {
                "completions": [
                    [{"role": "assistant", "content": text}] if as_turns else text for text in self.group.texts
                ],
                "completion_ids": [list(tokens) for tokens in self.group.tokens],
                "log_extra": lambda name, values: self.verdict.columns.update({str(name): list(values)}),
                "log_metric": lambda name, value: self.verdict.metrics.append((str(name), float(value))),
            }
            | self._episode_arguments()
        )

    def _episode_arguments(self) -> dict[str, Any]:
        """With tools, a completion is the list of its turns. An environment is a copy of its attributes."""
        if not (transcripts := self.group.transcripts):
            return {}
        is_text = isinstance(self.group.record["prompt"], str)
        return {
            "prompts": [played.prompt[-1]["content"] if is_text else played.prompt for played in transcripts],
            "completions": [transcript.messages for transcript in transcripts],
            "environments": [
                SimpleNamespace(**{name: pickle.loads(value) for name, value in transcript.environment.items()})
                for transcript in transcripts
            ],
        }

    def _failure(self, what: str, remedy: str) -> UserError:
        kind = "metric" if self.is_metric else "reward function"
        return UserError(f"The {kind} {self.name} {what}, on {self.group.place}. {remedy}.")

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turn a timeout or any error in the block into a `UserError` that names the function and the row."""
        try:
            yield
        except Overdue:
            remedy = "Correct it" if self.is_metric else "Correct it, or raise --reward_timeout"
            raise self._failure(f"gave no result in {self.timeout:g} s", remedy) from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = "" if frame.filename == __file__ else f" at line {frame.lineno} of {frame.filename}"
            remedy = (
                "Correct it"
                if place
                else "It must take prompts, completions and **kwargs, and rows must have its columns"
            )
            raise self._failure(f"raised {type(error).__name__} ({first_line(error)}){place}", remedy) from error

    def store(self, result: Any) -> None:
        """Check that `result` has a number or None for each completion, and store these rewards in `verdict`."""
        count, remedy = len(self.group.texts), "It must return a number or None for each completion"
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != count:
            what = (
                words.counted(len(values), "value")
                if isinstance(values, list | tuple)
                else f"a {type(values).__name__}"
            )
            raise self._failure(f"returned {what} for {count} completions", remedy)
        for rewards, value in zip(self.verdict.rewards, values, strict=True):
            if value is not None and not _is_number(value):
                raise self._failure(f"returned {str(value)[:40]!r}", remedy)
            rewards[self.number] = math.nan if value is None else float(value)


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _named(name: str, settings: Settings, flag: str) -> tuple[str, Any]:
    """Resolve one entry of `flag`. Return its name for the logs, and its reward function."""
    if isinstance(name, NamedFunction):
        return str(name), name.function
    if rule := rule_named(name, flag):
        return name.partition(":")[0], rule
    if ".py:" in name or name.endswith(".py"):
        return name.rpartition(".py:")[2], function_in(name, flag)
    if "/" not in name and not Path(name).is_dir():
        raise UserError(
            f"{flag} has {name!r}.{suggestion(name, NAMES)} Give FILE.py:FUNCTION, a reward "
            "model's folder, exact_match, final_number or regex:PATTERN."
        )
    return Path(name).name, RewardModel(name, settings)
