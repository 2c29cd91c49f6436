"""Read a command line and its settings file into `Settings`."""

import argparse
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import Field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from ds_toolkit.cli.help import DESCRIPTIONS, HELP
from ds_toolkit.config.facts import plain_type
from ds_toolkit.config.groups import AllGroups, TrainingSettings
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import KNOWN, known_settings, typed_values, unknown_names
from ds_toolkit.config.settings import Settings, flags_for
from ds_toolkit.config.settings_file import SUFFIXES, read_mapping
from ds_toolkit.config.task_flags import flags_of_task
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices

# Repeating one of these flags adds to its values. Repeating any other flag replaces its value.
_REPEATABLE = ("train_file", "train_weights", "validation_file")
_LARGEST_SETTINGS_FILE = 2**20
_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT", bool: "BOOL"}


class Parser(argparse.ArgumentParser):
    """The argument parser of all `ds-toolkit` commands.

    Unlike argparse's default, the parser reads `--some-flag` as `--some_flag`, accepts no abbreviated flags, and raises
    `UserError` for a mistake instead of printing the usage.
    """

    def __init__(self, command: str, **options: Any) -> None:
        super().__init__(prog=f"ds-toolkit {command}", description=DESCRIPTIONS[command], allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def add_flag(self, group: Any, name: str, annotation: Any, shown: Field[Any] | None) -> None:
        """Add the flag `name` to the argparse `group`. The flag's value is left as text, to be converted later.

        `annotation` is the flag's type. If the type is `bool` or None, the flag may be given without a value. `shown`
        is the flag's declaration, which supplies the text for --help. If `shown` is None, --help hides the flag.
        """
        kind, options = plain_type(annotation), dict[str, Any](help=argparse.SUPPRESS)
        if kind in (bool, None):
            options |= {"nargs": "?", "const": True}
            self.add_argument(f"--no_{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS)
        elif get_origin(kind) is list:
            options |= {"nargs": "+", "action": "extend" if name in _REPEATABLE else "store"}
            kind = get_args(kind)[0]
        if shown:
            text = shown.metadata["help"] + (f" (default: {shown.default})" if shown.default else "")
            metavar = "|".join(map(str, get_args(kind))) if get_origin(kind) is Literal else _METAVARS.get(kind, "JSON")
            options |= {"help": text.replace("%", "%%"), "metavar": metavar}
        group.add_argument(f"--{name}", **options)

    def read(self, arguments: list[str]) -> dict[str, Any]:
        """Parse the arguments. An unknown flag is refused, with a guess at the flag that was meant."""
        spelt = [
            re.sub(r"^--([\w-]+)(?==|$)", lambda flag: "--" + flag[1].replace("-", "_"), word) for word in arguments
        ]
        known = {name[2:]: action for name, action in self._option_string_actions.items() if name.startswith("--")}
        flags = [flag[1] for word in spelt if (flag := re.match(r"--(\w+)(?==|$)", word))]
        if unknown := [name for name in flags if name not in known]:
            listed = [name for name, action in known.items() if action.help != argparse.SUPPRESS]
            # Never suggest a legacy or a refused flag.
            advised = listed + [name for name in known if name not in (*listed, *LEGACY_FLAGS, *REFUSED)]
            raise UserError(
                f"There is no flag {unknown_names(unknown, advised, '--', listed)} See `{self.prog} --help`."
            )
        self._earlier: dict[str, Any] = {}
        return vars(self.parse_args(spelt))

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Parse a flag's values, and tell the user if the flag was given earlier with a different value.

        This overrides a private method of argparse, because argparse has no public hook for repeated flags.
        """
        value = super()._get_values(action, arg_strings)
        if action.option_strings and action.dest not in _REPEATABLE:
            meant = action.const if action.nargs == 0 else value
            if (earlier := self._earlier.setdefault(action.dest, meant)) != meant:
                notices.notify(f"--{action.dest} is given twice. The later {meant!r} counts, and not {earlier!r}.")
        return value


def settings_parser(command: str) -> Parser:
    """Return a parser that takes an optional settings file and --json. Add the other flags with `add_settings`."""
    parser = Parser(
        command,
        usage="%(prog)s [SETTINGS.yaml] [flags]",
        epilog=HELP[command].epilog,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", metavar="SETTINGS", help="a YAML or JSON file of flags; flags override it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    return parser


def add_settings(parser: Parser, listed: Container[str], task: str | None = None, without: Container[str] = ()) -> None:
    """Add the flags of `Settings`, and those that the task named `task` declares, to a parser.

    The flags in `without` are not added. The flags in `listed` appear in --help, and the others are accepted but
    hidden. Add the command's other flags, such as --json, before calling this function.
    """
    sections: dict[str, Any] = {}
    for group in reversed(AllGroups.__bases__):
        names, title = list(group.__annotations__), group.__name__.removesuffix("Settings").lower()
        if group is TrainingSettings:
            # The title is not "training", because other commands have some of these flags too, such as --seed.
            names, title = [*names, *FORWARDED], "run"
        sections |= dict.fromkeys(names, parser.add_argument_group(title))
    sections |= dict.fromkeys(flags_of_task(task), parser.add_argument_group(f"task {task}"))
    declarations = flags_for(task) | dict.fromkeys((*REFUSED, *LEGACY_FLAGS))
    try:
        for name, declared in declarations.items():
            if name not in without:
                shown = declared if declared and name in listed and declared.metadata["help"] else None
                parser.add_flag(sections.get(name, parser), name, declared and declared.type, shown)
    except argparse.ArgumentError:
        raise UserError(f"--task: {task} declares --{name}, which `{parser.prog}` has already. Rename it.") from None


def read_flags(parser: Parser, command: str, arguments: list[str]) -> dict[str, Any]:
    """Add the flags of `Settings` to a parser from `settings_parser`, and return the parsed command line."""
    task = named_task(arguments)
    add_settings(parser, HELP[command].listed(task), task)
    return parser.read(arguments)


def read_settings(command: str, arguments: list[str]) -> tuple[Settings, bool]:
    """Parse a command's arguments. Return the `Settings`, and whether --json was given."""
    flags = read_flags(settings_parser(command), command, arguments)
    return settings_from(flags), "json" in flags


def named_task(arguments: list[str]) -> str | None:
    """Return the value of --task in a command line or in its settings file, or None.

    This runs before the arguments are parsed, because the task may add flags to the parser.
    """
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    if tasks := [word for before, word in pairwise(words) if before == "--task" and not word.startswith("--")]:
        return tasks[-1]
    for index, word in enumerate(words):
        # The file's mistakes and notices are reported later, when it is read as the settings file.
        with suppress(UserError, OSError), notices.held():
            # A word after any flag is usually a flag's value, such as a JSON file of rows.
            follows_flag = any(earlier.startswith("--") for earlier in words[:index])
            may_be_settings = _is_settings_file(word) if follows_flag else word.lower().endswith(SUFFIXES)
            if may_be_settings and (task := read_mapping(word).get("task")):
                return str(task)
    return None


def take_settings_file(flags: dict[str, Any]) -> str | None:
    """Find a settings file that argparse has mistaken for a value of a list flag, and remove it from `flags`.

    That happens in a command line such as `--train_file a.jsonl run.yaml`. Return the file's path, or None.
    """
    for values in flags.values():
        if isinstance(values, list) and (path := next(filter(_is_settings_file, values[1:]), None)):
            values.remove(path)
            return str(path)
    return None


def _is_settings_file(word: str) -> bool:
    """Return whether a path names a settings file.

    Any YAML file counts. A JSON file might instead be a dataset, so it counts only if at least half of its keys are
    flags.
    """
    path = Path(word)
    if path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size < _LARGEST_SETTINGS_FILE:
        with suppress(UserError):
            names = read_mapping(word).keys()
            return 2 * len(names & KNOWN) >= len(names)
    return path.suffix.lower() in (".yaml", ".yml")


def settings_from(flags: dict[str, Any]) -> Settings:
    """Build `Settings` from a parsed command line and its settings file. The command line overrides the file."""
    path = flags.get("file") or take_settings_file(flags)
    given = {name: value for name, value in flags.items() if name not in ("file", "json")}
    in_file = known_settings(read_mapping(path), path, given.get("task")) if path else {}
    task = given.get("task") or in_file.get("task")
    not_overridden = {name: value for name, value in in_file.items() if name not in given}
    return Settings.of(typed_values(not_overridden, task) | typed_values(given, task))
