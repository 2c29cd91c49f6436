"""The errors that end a command with one message instead of a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from importlib.util import find_spec

LONGEST_MESSAGE = 4000


class ToolkitError(Exception):
    """A failure whose message names the cause and the remedy."""

    exit_status = 1
    label = "error"


class UserError(ToolkitError):
    """A mistake in the flags, the files or the environment."""

    exit_status = 2

    def __init__(self, message: str) -> None:
        # What a message quotes from a file may have any length. The place comes before it, and the remedy after.
        super().__init__(shortened(message, LONGEST_MESSAGE))


class OutOfMemoryError(ToolkitError):
    """A device, or the --memory_limit that stands in for one, is too small for the job."""


class NotFiniteError(ToolkitError):
    """Training has diverged, so its weights are not worth saving."""


class OtherRankError(ToolkitError):
    """Stands for another rank's exception, which that rank reports itself."""


class StoppedError(ToolkitError):
    """The run was asked to stop. It did not finish, so it exits as shells report that signal."""

    label = "stopped"

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number, self.exit_status = signal_number, 128 + signal_number

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.signal_number)


def shared(error: Exception) -> Exception:
    """Mark an error as one that all ranks raise at the same point, so that they can still work together after it."""
    vars(error)["is_shared_by_ranks"] = True
    return error


def is_shared(error: BaseException) -> bool:
    return isinstance(error, StoppedError) or "is_shared_by_ranks" in vars(error)


@contextmanager
def explaining_os_errors(failure: str, remedy: str) -> Iterator[None]:
    """Turn a file's error into one message: what failed, the system's reason, and the remedy."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{failure}: {error.strerror or error}. {remedy}") from None


def shortened(text: str, most: int = 200) -> str:
    """A text of at most this length, with dots for what was taken out of its middle."""
    kept = (most - len(" ... ")) // 2
    return text if len(text) <= most else f"{text[:kept]} ... {text[-kept:]}"


def suggestion(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the known word of which this is a misspelling, or nothing."""
    nearest = [each for each in get_close_matches(word, list(known), n=5) if _is_misspelling(word, each)]
    return f" Did you mean {prefix}{nearest[0]}?" if nearest else ""


def _is_misspelling(word: str, known: str) -> bool:
    """Whether two names differ by slips of the hand. With another word or number in it, a name means something else."""
    ours, theirs = (re.findall(r"[^\W\d_]+|\d+", name.casefold()) for name in (word, known))
    if len(ours) != len(theirs):
        lacks_one_word = len(theirs) == len(ours) + 1 > 2 and set(ours) < set(theirs)
        return lacks_one_word or "".join(ours) == "".join(theirs)
    return all(
        one == other or (not one.isdigit() and SequenceMatcher(None, one, other).ratio() >= 0.75)
        for one, other in zip(ours, theirs, strict=True)
    )


def require_extra(module: str, extra: str, user: str = "This task") -> None:
    if find_spec(module) is None:
        raise UserError(f"{user} needs {module}, which is not installed. Run `pip install 'ds_toolkit[{extra}]'`.")


def first_line(error: BaseException) -> str:
    """A library's reason, short enough to quote inside a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].strip().rstrip(".") if lines else type(error).__name__
