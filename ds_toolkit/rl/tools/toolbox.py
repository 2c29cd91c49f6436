"""Load what --tools and --environment_factory name, describe the tools to the model, and start their processes."""

import inspect
import os
import socket
import subprocess
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from ds_toolkit.config.parsing import NamedFunction
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.rl.tools.worker import Code, Source, loaded, methods_of

# The server and its workers outlast a signal that a scheduler sends to the whole job, so that the rank can finish its
# step and save. Unlike SIG_IGN, a handler is not passed on to the programs that a tool starts.
_SERVE = """
import pickle, signal, sys
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda *_: None)
sys.path[:] = pickle.load(sys.stdin.buffer)
from ds_toolkit.rl.tools.worker import serve
serve(pickle.load(sys.stdin.buffer), int(sys.argv[1]))
"""


class WorkerDiedError(Exception):
    """An episode's process ended before it answered."""


class Session:
    """The connection to one episode's process. It sends a request without waiting, and reads the answer later."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._unanswered = connection, 0

    def ask(self, request: str, *arguments: Any) -> None:
        self._unanswered += 1
        # If the process has ended, `answer` says so.
        with suppress(ConnectionError):
            self._connection.send((request, *arguments))

    def answer(self) -> Any:
        """Wait for the answer to the last request. The process itself keeps the time limit."""
        count, self._unanswered = self._unanswered, 0
        try:
            return [self._connection.recv() for _ in range(count)][-1]
        except (EOFError, OSError):
            raise WorkerDiedError from None

    def close(self) -> None:
        self._connection.close()


class Toolbox:
    """The run's tools: plain functions, and the public methods of an environment."""

    def __init__(self, settings: Settings) -> None:
        factory = settings.value("environment_factory")
        self._code = Code(
            [*map(_source_of, settings.value("tools") or ())],
            factory and _source_of(factory),
            settings.value("tool_timeout"),
        )
        functions = [loaded(source, "--tools") for source in self._code.tools]
        # The name of the environment's class, and whether it has `get_reward`.
        self.environment, self.has_reward = "", False
        if self._code.factory:
            example = _example_environment(loaded(self._code.factory, "--environment_factory"))
            self.environment, self.has_reward = type(example).__name__, hasattr(type(example), "get_reward")
            functions += methods_of(example).values()
        self.schemas = [*map(_schema_of, functions)]
        if not functions:
            raise UserError(f"{self.environment} has no public method for the model to call. Add one, or give --tools.")
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise UserError(f"Two tools are called {repeated[0]}, so the model cannot tell them apart. Rename one.")

    @property
    def names(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas]

    def open_session(self) -> Session:
        """Start a process for one episode."""
        own, other = socket.socketpair()
        with other:
            try:
                socket.send_fds(self._server, [b"."], [other.fileno()])
            except ConnectionError:
                own.close()
                raise UserError(
                    "The process that starts the tools was killed, perhaps for lack of memory. Resume the run."
                ) from None
        return Session(Connection(own.detach()))

    @cached_property
    def _server(self) -> socket.socket:
        """Start the process that forks the episodes' processes. It ends when the returned socket is closed."""
        own, other = socket.socketpair()
        # A fixed hash seed gives sets the same order on every rank. In a new session, Ctrl-C reaches only the rank.
        with other:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _SERVE, str(other.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[other.fileno()],
                env=os.environ | {"PYTHONHASHSEED": "0"},
                start_new_session=True,
            )
        weakref.finalize(self, _stop, own, process)
        assert process.stdin
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(cloudpickle.dumps(sys.path) + cloudpickle.dumps(self._code))
        if not own.recv(1):
            raise UserError("The tools could not be loaded in a process of their own. Correct the error above.")
        return own

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_server"}


def _stop(control: socket.socket, process: subprocess.Popen[bytes]) -> None:
    control.close()
    # A dataloader's forked workers may still hold the socket, and the server then ends with them.
    with suppress(subprocess.TimeoutExpired):
        process.wait(1)


def _source_of(name: str) -> Source:
    return name.function if isinstance(name, NamedFunction) else str(name)


def _example_environment(factory: Callable[..., Any]) -> Any:
    """Return an environment whose methods can be listed. A class is not initialised, since that may start a sandbox."""
    try:
        example = factory.__new__(factory) if inspect.isclass(factory) else factory()
    except Exception as error:
        raise UserError(
            f"--environment_factory raised {type(error).__name__} ({first_line(error)}). It must make an environment "
            "without arguments."
        ) from error
    if not callable(getattr(type(example), "reset", None)):
        raise UserError(f"The environment {type(example).__name__} has no method reset(self, **row). Add one.")
    return example


def _schema_of(function: Any) -> dict[str, Any]:
    if not inspect.isroutine(function):
        raise UserError(f"--tools has a {type(function).__name__}, and a tool is a function. Wrap it in one.")
    try:
        return dict(get_json_schema(function))
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(
            f"The tool {function.__name__} cannot be described to the model ({first_line(error)}). Give it type "
            'hints, and a docstring that lists each argument under "Args:".'
        ) from None
