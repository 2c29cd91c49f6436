"""Run the `ds-toolkit` command: dispatch to a subcommand, and turn an error into a message and an exit status."""

import errno
import io
import os
import select
import signal
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn, TextIO

from ds_toolkit import __version__
from ds_toolkit.cli import benchmark, compare, config, doctor, export, generate, plan, sweep, train
from ds_toolkit.cli.help import DESCRIPTIONS
from ds_toolkit.distributed import launch
from ds_toolkit.errors import OtherRankError, ToolkitError, UserError, is_shared, suggestion
from ds_toolkit.utils import notices
from ds_toolkit.utils.text import printable

_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "train": train.train,
    "evaluate": train.evaluate,
    "compare": compare.compare,
    "sweep": sweep.sweep,
    "generate": generate.generate,
    "chat": generate.chat,
    "config": config.config,
    "plan": plan.plan,
    "benchmark": benchmark.benchmark,
    "doctor": doctor.doctor,
    "export": export.export,
}
_USAGE = """usage: ds-toolkit COMMAND [flags]

Fine-tune Hugging Face models on DeepSpeed.

{commands}
`ds-toolkit COMMAND --help` lists a command's flags."""
# How many seconds a failing rank waits for another rank to report the root cause. The first value applies if another
# rank may have failed first, and the second if another rank is known to have failed.
_ECHO_SECONDS, _OTHER_RANK_SECONDS = 2, 30


def entry(arguments: list[str] | None = None) -> NoReturn:
    launch.exit_process(main(arguments))


def main(arguments: list[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    # The deepspeed launcher puts its flag before the command.
    if len(words) > 1 and words[0].startswith(("--local_rank=", "--local-rank=")):
        words[:2] = words[1], words[0]
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's answer must not end a run because the terminal's encoding lacks one of its characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with notices.held():
            return _dispatch(words)
    except ToolkitError as error:
        return _fail(error)
    except KeyboardInterrupt:
        return launch.fail(lambda: None, 130)
    except Exception as error:
        if isinstance(error, BrokenPipeError) and _has_lost_its_reader(sys.stdout):
            # The program that reads the output has exited, as `| head` does. Redirect the output, because Python would
            # fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return launch.fail(lambda: None, 128 + signal.SIGPIPE)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            message = f"Cannot write {error.filename or 'a file'}: {error.strerror}. Make room."
            return _fail(ToolkitError(" ".join([message, *getattr(error, "__notes__", ())])))
        # When one rank fails, the others fail in their next collective. Only the first failure is printed.
        may_be_an_echo = isinstance(error, RuntimeError) and not is_shared(error)
        return launch.fail(traceback.print_exc, 1, _ECHO_SECONDS if may_be_an_echo else 0)


def _has_lost_its_reader(stream: TextIO) -> bool:
    poll = select.poll()
    poll.register(stream, select.POLLERR)
    return bool(poll.poll(0))


def _fail(error: ToolkitError) -> int:
    message = printable(" ".join([f"{error.label}: {error}", *getattr(error, "__notes__", ())]))
    patience = _OTHER_RANK_SECONDS if isinstance(error, OtherRankError) else 0
    return launch.fail(lambda: print(message, file=sys.stderr, flush=True), error.exit_status, patience)


def _dispatch(words: list[str]) -> int:
    if not words or words[0] in ("-h", "--help"):
        print(_USAGE.format(commands="".join(f"  {name:<11}{DESCRIPTIONS[name]}\n" for name in _COMMANDS)))
    elif words[0] == "--version":
        print(__version__)
    elif words[0] in _COMMANDS:
        return _COMMANDS[words[0]](words[1:])
    else:
        raise UserError(f"There is no command {words[0]!r}.{suggestion(words[0], _COMMANDS)} See `ds-toolkit --help`.")
    return 0
