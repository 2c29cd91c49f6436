"""Command lines and settings files, read into `Settings`."""

import argparse
import logging
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import Field
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from ds_toolkit.cli.help import HELP
from ds_toolkit.config.groups import AllGroups, TrainingSettings
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import KNOWN, TYPES, known_settings, plain_type, typed_values, unknown_names
from ds_toolkit.config.settings import ALL_FLAGS, Settings
from ds_toolkit.config.settings_file import read_mapping
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.errors import UserError

logger = logging.getLogger(__name__)

# Each use of these adds to the others.
_REPEATABLE = ("train_file", "train_weights", "validation_file")
_LARGEST_SETTINGS_FILE = 2**20


class Parser(argparse.ArgumentParser):
    """A parser in which `--some-flag` is `--some_flag`, nothing is abbreviated, and a mistake is one message."""

    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(prog=f"ds-toolkit {command}", description=description, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")

    def read(self, arguments: list[str]) -> dict[str, Any]:
        spelt = [
            re.sub(r"^--([\w-]+)(?==|$)", lambda flag: "--" + flag[1].replace("-", "_"), word) for word in arguments
        ]
        known = {name[2:]: action for name, action in self._option_string_actions.items() if name.startswith("--")}
        flags = [flag[1] for word in spelt if (flag := re.match(r"--(\w+)(?==|$)", word))]
        if unknown := [name for name in flags if name not in known]:
            listed = [name for name, action in known.items() if action.help != argparse.SUPPRESS]
            # A legacy or a refused flag is no advice.
            advised = listed + [name for name in known if name not in (*listed, *LEGACY_FLAGS, *REFUSED)]
            raise UserError(
                f"There is no flag {unknown_names(unknown, advised, '--', listed)} See `{self.prog} --help`."
            )
        self._earlier: dict[str, Any] = {}
        return vars(self.parse_args(spelt))

    def _get_values(self, action: argparse.Action, arg_strings: list[str]) -> Any:
        """Convert one use of a flag, with a notice if it overrides an earlier one. argparse has no public hook."""
        value = super()._get_values(action, arg_strings)
        if action.option_strings and action.dest not in _REPEATABLE:
            meant = action.const if action.nargs == 0 else value
            if (earlier := self._earlier.setdefault(action.dest, meant)) != meant:
                logger.info(f"--{action.dest} is given twice. The later {meant!r} counts, and not {earlier!r}.")
        return value


def settings_parser(command: str, description: str) -> Parser:
    parser = Parser(
        command,
        description,
        usage="%(prog)s [SETTINGS.yaml] [flags]",
        epilog=HELP[command].epilog,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", metavar="SETTINGS", help="a YAML or JSON file of flags; flags override it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    add_settings(parser, listed=HELP[command].flags)
    return parser


def add_settings(
    parser: Parser, without: Container[str] = (), shows_help: bool = True, listed: Container[str] = ALL_FLAGS
) -> None:
    """Add the flags of `Settings`. With `shows_help`, --help describes the `listed` ones."""
    sections: dict[str, Any] = {}
    for group in reversed(AllGroups.__bases__):
        names, title = list(group.__annotations__), group.__name__.removesuffix("Settings").lower()
        if group is TrainingSettings:
            # Commands that do not train have some of these too, such as --seed.
            names, title = [*names, *FORWARDED], "run"
        sections |= dict.fromkeys(names, parser.add_argument_group(title))
    for name in (name for name in (*TYPES, *REFUSED, *LEGACY_FLAGS) if name not in without):
        is_described = shows_help and name in listed and ALL_FLAGS[name].metadata["help"]
        add_flag(parser, sections.get(name, parser), name, TYPES.get(name), ALL_FLAGS[name] if is_described else None)


def add_flag(parser: Parser, group: Any, name: str, annotation: Any, shown: Field[Any] | None) -> None:
    """Add a flag whose value stays text. A flag of no known type may stand alone, like a switch."""
    kind, options = plain_type(annotation), dict[str, Any](help=argparse.SUPPRESS)
    if kind in (bool, None):
        options |= {"nargs": "?", "const": True}
        parser.add_argument(f"--no_{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS)
    elif get_origin(kind) is list:
        options |= {"nargs": "+"} | ({"action": "extend"} if name in _REPEATABLE else {})
    if shown:
        options["help"] = shown.metadata["help"].replace("%", "%%") + (
            f" (default: {shown.default})" if shown.default else ""
        )
        options["metavar"] = "|".join(get_args(kind)) if get_origin(kind) is Literal else _METAVARS.get(kind, "JSON")
    group.add_argument(f"--{name}", **options)


_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT", bool: "BOOL", list[str]: "TEXT", list[float]: "X"}


def read_settings(command: str, description: str, arguments: list[str]) -> tuple[Settings, bool]:
    """The settings, and whether --json was given."""
    flags = settings_parser(command, description).read(arguments)
    wants_json = flags.pop("json", False)
    return settings_from(flags), wants_json


def take_settings_file(flags: dict[str, Any]) -> str | None:
    """Take a settings file out of the list of values that it followed, and that has swallowed it."""
    for values in (each for each in flags.values() if isinstance(each, list)):
        for word in values[1:]:
            if _is_settings_file(word):
                values.remove(word)
                return str(word)
    return None


def _is_settings_file(word: str) -> bool:
    """Whether a name is that of settings, and not of rows, which may be JSON too."""
    path = Path(word)
    if path.suffix.lower() == ".json" and path.is_file() and path.stat().st_size < _LARGEST_SETTINGS_FILE:
        with suppress(UserError):
            names = read_mapping(word).keys()
            return 2 * len(names & KNOWN) >= len(names)
    return path.suffix.lower() in (".yaml", ".yml")


def settings_from(flags: dict[str, Any]) -> Settings:
    in_file = {}
    if path := flags.pop("file", None) or take_settings_file(flags):
        in_file = known_settings(read_mapping(path), path)
    overridden = {name: value for name, value in in_file.items() if name not in flags}
    return Settings.of(typed_values(overridden) | typed_values(flags))
