"""Reward functions in TRL's signature: finding them by name, and calling them so that no failure goes unnamed."""

import asyncio
import inspect
import math
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ds_toolkit.config.parsing import NamedFunction
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError, first_line, suggestion
from ds_toolkit.rl import built_in_rewards
from ds_toolkit.rl.reward_model import RewardModel
from ds_toolkit.utils import words
from ds_toolkit.utils.python_files import import_file
from ds_toolkit.utils.text import numbered_repeats

# The arguments that a column of the same name would collide with. TRL leaves out the first two as well.
_RESERVED = ("prompt", "completion", "prompts", "completions", "completion_ids")
# How late a call that has run out of time may be interrupted.
_TICK_SECONDS = 0.1


class RewardInput(NamedTuple):
    """A group to score: where its row is, that row's record, and its completions."""

    place: str
    record: dict[str, Any]
    texts: list[str]
    tokens: list[list[int]]


@dataclass
class Verdict:
    """A group's rewards as (completion, function), with NaN where one does not apply, and what the functions logged."""

    rewards: list[list[float]]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    metrics: list[tuple[str, float]] = field(default_factory=list)


class Rewards:
    """The functions of --reward_funcs. Each is called once for each whole group, wherever its members were sampled."""

    def __init__(self, settings: Settings) -> None:
        names = settings.value("reward_funcs") or []
        self.weights, self.timeout = (
            settings.value("reward_weights") or [1.0] * len(names),
            settings.value("reward_timeout"),
        )
        if len(self.weights) != len(names) or not all(map(math.isfinite, self.weights)):
            raise UserError(
                f"--reward_weights is {self.weights}. Give a number for each of the {len(names)} --reward_funcs."
            )
        found = [_named(name, settings) for name in names]
        self.names = numbered_repeats([name for name, _ in found])
        self.functions = [function for _, function in found]

    @property
    def models(self) -> list[RewardModel]:
        return [each for each in self.functions if isinstance(each, RewardModel)]

    @property
    def needing_answers(self) -> list[str]:
        pairs = zip(self.names, self.functions, strict=True)
        return [name for name, each in pairs if isinstance(each, built_in_rewards.Rule) and each.needs_answer]

    @property
    def need_numbers(self) -> bool:
        """Whether every answer must have a number in it."""
        return any(isinstance(each, built_in_rewards.Rule) and each.needs_number for each in self.functions)

    def score(self, groups: Sequence[RewardInput], trainer_state: Any) -> list[Verdict]:
        """Score these groups. The calls of asynchronous functions all run side by side."""
        verdicts = [Verdict([[math.nan] * len(self.names) for _ in group.texts]) for group in groups]
        waiting: list[tuple[_Call, asyncio.Task[Any]]] = []
        with ExitStack() as cleanup:
            for number, (name, function) in enumerate(zip(self.names, self.functions, strict=True)):
                for group, verdict in zip(groups, verdicts, strict=True):
                    call = _Call(name, number, group, verdict, self.timeout)
                    with call.explained(), _deadline(self.timeout):
                        if isinstance(function, RewardModel | built_in_rewards.Rule):
                            result = function.score(group.record, group.texts)
                        else:
                            result = function(**call.arguments(), trainer_state=trainer_state)
                    if inspect.isawaitable(result):
                        task = asyncio.ensure_future(result, loop=_event_loop())
                        # After a failure, the other calls must not go on when the loop next runs.
                        cleanup.callback(task.cancel)
                        waiting.append((call, task))
                    else:
                        call.keep(result)
            for call, task in waiting:
                with call.explained(), _deadline(self.timeout):
                    result = _result_of(task, self.timeout)
                call.keep(result)
        return verdicts


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole process, since an asynchronous client stays bound to the one that it first ran on."""
    return asyncio.new_event_loop()


def _result_of(task: asyncio.Task[Any], seconds: float) -> Any:
    """Run the loop until this task is done: on this thread, where `_deadline` can interrupt a call that is stuck."""
    done = asyncio.wait([task], timeout=seconds)
    if _has_running_loop():
        # As in a notebook. A thread can run only one loop at a time.
        pool = ThreadPoolExecutor(1, "ds_toolkit-rewards")
        running = pool.submit(_event_loop().run_until_complete, done)
        pool.shutdown(wait=False)
        running.result()
    else:
        _event_loop().run_until_complete(done)
    if not task.done():
        raise _Overdue
    return task.result()


def _has_running_loop() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


class _Overdue(BaseException):
    """A call has run out of time. A function's own `except Exception` lets this pass."""


@dataclass
class _Call:
    """One function's call on one group."""

    name: str
    number: int
    group: RewardInput
    verdict: Verdict
    timeout: float

    def arguments(self) -> dict[str, Any]:
        record, count = self.group.record, len(self.group.texts)
        as_turns = isinstance(record["prompt"], list) and record["turns"]
        columns = {name: value for name, value in record["columns"].items() if name not in _RESERVED}
        return {name: [value] * count for name, value in (columns | {"prompts": record["prompt"]}).items()} | {
            "completions": [
                [{"role": "assistant", "content": text}] if as_turns else text for text in self.group.texts
            ],
            "completion_ids": [list(tokens) for tokens in self.group.tokens],
            "log_extra": lambda name, values: self.verdict.columns.update({str(name): list(values)}),
            "log_metric": lambda name, value: self.verdict.metrics.append((str(name), float(value))),
        }

    def _failure(self, what: str, remedy: str) -> UserError:
        return UserError(f"The reward function {self.name} {what}, on {self.group.place}. {remedy}.")

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except _Overdue:
            remedy = "Correct it, or raise --reward_timeout"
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

    def keep(self, result: Any) -> None:
        count, remedy = len(self.group.texts), "It must return a number or None for each completion"
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != count:
            what = (
                words.counted(len(values), "value")
                if isinstance(values, list | tuple)
                else f"a {type(values).__name__}"
            )
            raise self._failure(f"returned {what} for {count} completions", remedy)
        for own, value in zip(self.verdict.rewards, values, strict=True):
            if value is not None and not _is_number(value):
                raise self._failure(f"returned {str(value)[:40]!r}", remedy)
            own[self.number] = math.nan if value is None else float(value)


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Interrupt the main thread after this time, and each second from then on.

    The call stays on that thread and SIGALRM stays free, since checkers of mathematics time themselves with it. A
    thread sends the signal to a call that waits. No other thread runs while a regular expression is being matched, so
    the kernel sends it too, as the process uses CPU time.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over, caller, due = threading.Event(), threading.get_ident(), time.monotonic() + seconds

    def interrupt(*_: Any) -> None:
        nonlocal due
        if not is_over.is_set() and time.monotonic() >= due:
            due = time.monotonic() + 1
            raise _Overdue

    def ring() -> None:
        while not is_over.wait(max(due - time.monotonic(), _TICK_SECONDS)):
            signal.pthread_kill(caller, signal.SIGRTMIN)

    signal.signal(signal.SIGRTMIN, interrupt)
    signal.signal(signal.SIGVTALRM, interrupt)
    # Any thread may get this one, and its system call must not fail of it.
    signal.siginterrupt(signal.SIGVTALRM, False)
    threading.Thread(target=ring, name="ds_toolkit-reward-timer", daemon=True).start()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        yield
    finally:
        is_over.set()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def _named(name: str, settings: Settings) -> tuple[str, Any]:
    """The function that an entry of --reward_funcs names, with its name for the logs."""
    if isinstance(name, NamedFunction):
        return str(name), name.function
    if rule := built_in_rewards.rule_named(name):
        return name.partition(":")[0], rule
    file, is_file, function = name.rpartition(".py:")
    if is_file:
        return function, _function_in(f"{file}.py", function)
    if name.endswith(".py"):
        raise UserError(f"--reward_funcs names the file {name}, and no function in it. Give {name}:NAME.")
    if "/" not in name and not Path(name).is_dir():
        raise UserError(
            f"--reward_funcs has {name!r}.{suggestion(name, built_in_rewards.NAMES)} Give FILE.py:FUNCTION, a reward "
            "model's folder, exact_match, final_number or regex:PATTERN."
        )
    return Path(name).name, RewardModel(name, settings)


def _function_in(file: str, name: str) -> Callable[..., Any]:
    functions = {key: value for key, value in vars(import_file(file, "--reward_funcs")).items() if callable(value)}
    if name not in functions:
        raise UserError(f"--reward_funcs: {file} has no function {name!r}.{suggestion(name, functions)}")
    return functions[name]  # type: ignore[no-any-return]
