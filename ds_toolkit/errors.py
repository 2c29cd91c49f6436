"""The errors that end a command with one message instead of a traceback."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from importlib.util import find_spec

LONGEST_MESSAGE = 4000
_NETWORK_LIBRARIES = ("botocore", "aiobotocore", "aiohttp", "fsspec")


class ToolkitError(Exception):
    """An error that is shown as one message, without a traceback. The message names the cause and the remedy."""

    exit_status = 1
    label = "error"


class UserError(ToolkitError):
    """A mistake in the user's flags, files or environment. The command exits with status 2."""

    exit_status = 2

    def __init__(self, message: str) -> None:
        # A message may quote any amount of text from a file. Cutting the middle keeps the location, which comes first,
        # and the remedy, which comes last.
        super().__init__(shortened(message, LONGEST_MESSAGE))


class OutOfMemoryError(ToolkitError):
    """The job does not fit in a device's memory, or within --memory_limit."""


class NotFiniteError(ToolkitError):
    """Training has diverged to NaN or infinite values, so the weights are not worth saving."""


class OtherRankError(ToolkitError):
    """Another rank raised an unexpected exception. That rank prints the traceback itself."""


class StoppedError(ToolkitError):
    """A signal asked the run to stop. The exit status is 128 plus the signal's number, as in a shell."""

    label = "stopped"

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number, self.exit_status = signal_number, 128 + signal_number

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.signal_number)


def shared(error: Exception) -> Exception:
    """Mark an error as one that all ranks raise at the same point, and return the error.

    Code that catches a marked error may still run collectives, because every rank reaches that code.
    """
    vars(error)["is_shared_by_ranks"] = True
    return error


def is_shared(error: BaseException) -> bool:
    """Return whether all ranks raise this error at the same point, so that code that catches it may run collectives."""
    return isinstance(error, StoppedError) or "is_shared_by_ranks" in vars(error)


@contextmanager
def converting_io_errors() -> Iterator[None]:
    """Raise an `OSError` when a library reports a failed read or write with an error of another class.

    safetensors and tokenizers are written in Rust, and have "(os error 28)" in the message when the disk is full.
    """
    try:
        yield
    except Exception as error:
        if type(error).__module__.partition(".")[0] in _NETWORK_LIBRARIES:
            raise OSError(first_line(error)) from error
        if isinstance(error, ToolkitError) or not (found := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(found[1]), os.strerror(int(found[1]))) from error


@contextmanager
def explaining_os_errors(failure: str, remedy: str) -> Iterator[None]:
    """Turn an `OSError` into a `UserError` that gives what failed, the system's reason, and the remedy."""
    try:
        with converting_io_errors():
            yield
    except OSError as error:
        raise UserError(f"{failure}: {error.strerror or error}. {remedy}") from None


def shortened(text: str, max_length: int = 200) -> str:
    """Cut a text to at most `max_length` characters, by replacing its middle with dots."""
    kept = (max_length - len(" ... ")) // 2
    return text if len(text) <= max_length else f"{text[:kept]} ... {text[-kept:]}"


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Return " Did you mean ...?" if `word` is a misspelling of a known word, and otherwise an empty string."""
    nearest = [match for match in get_close_matches(word, list(known), n=5) if _is_misspelling(word, match)]
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def _is_misspelling(word: str, known: str) -> bool:
    """Return whether the name `word` looks like a mistyped form of the name `known`.

    Three things count as mistyping: a typo, a different separator such as "-" for "_", and one missing word. Replacing
    a whole word or a number, as in "zero4" for "zero3", does not count, because the user probably meant something else.
    """
    parts, known_parts = (re.findall(r"[^\W\d_]+|\d+", name.casefold()) for name in (word, known))
    if len(parts) != len(known_parts):
        lacks_one_word = len(parts) > 1 and len(known_parts) == len(parts) + 1 and set(parts) < set(known_parts)
        return lacks_one_word or "".join(parts) == "".join(known_parts)
    return all(
        part == known_part or (not part.isdigit() and SequenceMatcher(None, part, known_part).ratio() >= 0.75)
        for part, known_part in zip(parts, known_parts, strict=True)
    )


def require_extra(module: str, extra: str, feature: str = "This task") -> None:
    """Raise a `UserError` if an optional dependency is missing. The message has the command that installs it."""
    if find_spec(module) is None:
        raise UserError(f"{feature} needs {module}, which is not installed. Run `pip install 'ds_toolkit[{extra}]'`.")


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, to quote in a toolkit message."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".") if lines else type(error).__name__
