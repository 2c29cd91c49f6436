"""The processes in which the user's tools and environments run.

A rank starts one server, which imports the user's code and then forks a worker for each episode. So an episode has
state of its own, and a tool that never returns, crashes or fills the memory ends only its own worker. This module does
not import torch, which keeps forking cheap.
"""

import asyncio
import faulthandler
import inspect
import json
import os
import pickle
import random
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from ds_toolkit.errors import first_line
from ds_toolkit.utils.deadline import Overdue, deadline
from ds_toolkit.utils.python_files import function_in

# How long a tool has to react to its time limit, before its worker is ended.
_GRACE_SECONDS = 2
_REAPING_SECONDS = 0.5
# Reward functions do not get an attribute of an environment that is larger than this when pickled.
LARGEST_ATTRIBUTE = 2**20
_LONGEST_ERROR = 300
TOO_LONG = "The result is too long."

# FILE.py:NAME, or the object itself.
Source = str | Callable[..., Any]


class Code(NamedTuple):
    """The user's tools and the maker of environments, with the seconds that one call of either may take."""

    tools: list[Source]
    factory: Source | None
    timeout: float


class Result(NamedTuple):
    """What the model is told about one of its calls."""

    text: str
    is_error: bool = False

    @classmethod
    def error(cls, message: str) -> "Result":
        return cls(json.dumps({"error": message[:_LONGEST_ERROR]}, ensure_ascii=False), True)


class Failure(NamedTuple):
    """Says how an environment's `reset` or `get_reward` failed."""

    what: str


def loaded(source: Source, flag: str) -> Callable[..., Any]:
    return function_in(source, flag) if isinstance(source, str) else source


def methods_of(environment: Any) -> dict[str, Callable[..., Any]]:
    """Return an environment's tools, which are its public methods apart from `reset` and `get_reward`."""
    names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
    return {
        name: getattr(environment, name) for name in names if name[0] != "_" and name not in ("reset", "get_reward")
    }


class _Worker:
    """Answers the requests of one episode. Each public method is a request."""

    def __init__(self, code: Code, tools: dict[str, Callable[..., Any]], factory: Callable[..., Any] | None) -> None:
        self._timeout, self._tools, self._factory = code.timeout, tools, factory
        self._environment: Any = None

    def begin(self, seed: int, columns: dict[str, Any]) -> tuple[str | None, dict[str, bytes]] | Failure:
        """Seed the process, and make and reset the environment. Return its first observation and its attributes."""
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        if not self._factory:
            return None, {}
        try:
            self._environment = self._limited(self._factory, {})
            self._tools |= methods_of(self._environment)
            observation = self._limited(self._environment.reset, columns)
        except BaseException as error:
            return Failure(self._described(error))
        if not isinstance(observation, str | None):
            return Failure(f"returned a {type(observation).__name__}, and not text or None")
        return observation, self._attributes()

    def call(self, functions: list[dict[str, Any]], most_characters: int) -> list[Result]:
        """Run one turn's calls in order."""
        results = [self._call(function["name"], function["arguments"], most_characters) for function in functions]
        # The tokenizer refuses a lone surrogate.
        return [result._replace(text=result.text.encode(errors="replace").decode()) for result in results]

    def finish(self) -> tuple[float | None, dict[str, bytes]] | Failure:
        """Return the environment's reward and its attributes."""
        try:
            reward = self._limited(getattr(self._environment, "get_reward", lambda: None), {})
            return None if reward is None else float(reward), self._attributes()
        except BaseException as error:
            return Failure(self._described(error))

    def _call(self, name: str, arguments: dict[str, Any], most_characters: int) -> Result:
        if name not in self._tools:
            return Result.error(f"There is no tool {name}.")
        try:
            text = self._limited(str, {"object": self._limited(self._tools[name], arguments)})
        except Overdue:
            return Result.error(f"No result after {self._timeout:g} seconds.")
        except BaseException as error:
            return Result.error(f"{type(error).__name__}: {error}")
        return Result(text) if len(text) <= most_characters else Result.error(TOO_LONG)

    def _limited(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Call the user's function. After the time limit it is interrupted, and if that fails the process ends."""
        # This timer's thread does not need the interpreter's lock, which a stuck extension may be holding.
        faulthandler.dump_traceback_later(self._timeout + _GRACE_SECONDS, exit=True, file=self._nowhere)
        try:
            with deadline(self._timeout):
                result = function(**arguments)
                return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result
        finally:
            faulthandler.cancel_dump_traceback_later()

    @cached_property
    def _nowhere(self) -> int:
        return os.open(os.devnull, os.O_WRONLY)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def _described(self, error: BaseException) -> str:
        if isinstance(error, Overdue):
            return f"gave no result in {self._timeout:g} s (see --tool_timeout)"
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if frame.filename == __file__ else f" at line {frame.lineno} of {frame.filename}"
        return f"raised {type(error).__name__} ({first_line(error)}){place}"

    def _attributes(self) -> dict[str, bytes]:
        found = {}
        for name, value in getattr(self._environment, "__dict__", {}).items():
            # An open file or a connection cannot leave its process.
            with suppress(Exception):
                found[name] = pickle.dumps(value)
        return {name: value for name, value in found.items() if len(value) <= LARGEST_ATTRIBUTE}


def _work(worker: _Worker, connection: Connection) -> None:
    # If a tool fills the memory, the kernel must end this process and not the rank. Some sandboxes forbid the setting.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(EOFError, ConnectionError):
        while True:
            request, *arguments = connection.recv()
            connection.send(getattr(worker, request)(*arguments))


def _end_finished(workers: set[int]) -> None:
    """Reap the workers that have exited, and kill any processes that their tools left behind."""
    for worker in list(workers):
        # Until a worker is reaped, no other process can get its number.
        if os.waitid(os.P_PID, worker, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            os.killpg(worker, signal.SIGKILL)
            os.waitpid(worker, 0)
            workers.remove(worker)


def serve(code: Code, descriptor: int) -> None:
    """Fork a worker for each socket that the rank sends. When the rank has gone, end all workers."""
    control, workers = socket.socket(fileno=descriptor), set[int]()
    control.set_inheritable(False)
    tools = {tool.__name__: tool for tool in (loaded(source, "--tools") for source in code.tools)}
    factory = None if code.factory is None else loaded(code.factory, "--environment_factory")
    control.sendall(b".")
    while True:
        _end_finished(workers)
        if not select.select([control], [], [], _REAPING_SECONDS)[0]:
            continue
        if not (received := socket.recv_fds(control, 1, 1)[1]):
            break
        if not (child := os.fork()):
            try:
                control.close()
                os.set_inheritable(received[0], False)
                os.setpgid(0, 0)
                _work(_Worker(code, tools, factory), Connection(received[0]))
            finally:
                os._exit(0)
        # Both sides set the group, so that it exists whichever of them runs first.
        os.setpgid(child, child)
        workers.add(child)
        os.close(received[0])
    for worker in workers:
        os.killpg(worker, signal.SIGKILL)
