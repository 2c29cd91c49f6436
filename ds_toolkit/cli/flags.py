"""Command lines and settings files, read into `Settings`."""

import argparse
import json
import re
from collections.abc import Container
from dataclasses import Field
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

import yaml

from ds_toolkit.config.groups import AllGroups
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import TYPES, UniqueKeyLoader, known_settings, plain_type, typed_values
from ds_toolkit.config.settings import FLAGS, Settings
from ds_toolkit.config.trainer_flags import FORWARDED, REFUSED
from ds_toolkit.errors import UserError, first_line, suggestion
from ds_toolkit.utils.files import read_settings_text, require_file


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
        known = [option for action in self._actions for option in action.option_strings]
        for word in spelt:
            flag = re.match(r"--\w+(?==|$)", word)
            if flag and flag[0] not in known:
                self.error(f"There is no flag {flag[0]}.{suggestion(flag[0], known)}".rstrip("."))
        return vars(self.parse_args(spelt))


def settings_parser(command: str, description: str) -> Parser:
    parser = Parser(
        command,
        description,
        usage="%(prog)s [SETTINGS.yaml] [flags]",
        epilog=f"These TrainingArguments work as in transformers: --{', --'.join(FORWARDED)}.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", metavar="SETTINGS", help="a YAML or JSON file of flags; flags override it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    add_settings(parser)
    return parser


def add_settings(parser: Parser, without: Container[str] = (), shows_help: bool = True) -> None:
    sections: dict[str, Any] = {}
    for group in reversed(AllGroups.__bases__) if shows_help else ():
        title = group.__name__.removesuffix("Settings").lower()
        sections |= dict.fromkeys(group.__annotations__, parser.add_argument_group(title))
    for name in (name for name in (*TYPES, *REFUSED, *LEGACY_FLAGS) if name not in without):
        add_flag(parser, sections.get(name, parser), name, TYPES.get(name), FLAGS[name] if name in sections else None)


def add_flag(parser: Parser, group: Any, name: str, annotation: Any, shown: Field[Any] | None) -> None:
    """Add a flag whose value stays text. A flag of no known type may stand alone, like a switch."""
    kind, options = plain_type(annotation), dict[str, Any](help=argparse.SUPPRESS)
    if kind in (bool, None):
        options |= {"nargs": "?", "const": True}
        parser.add_argument(f"--no_{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS)
    elif kind == list[str]:
        options["nargs"] = "+"
    if shown:
        options["help"] = shown.metadata["help"] + (f" (default: {shown.default})" if shown.default else "")
        options["metavar"] = "|".join(get_args(kind)) if get_origin(kind) is Literal else _METAVARS[kind]
    group.add_argument(f"--{name}", **options)


_METAVARS: dict[Any, str] = {int: "N", float: "X", str: "TEXT", bool: "BOOL", list[str]: "TEXT"}


def read_settings(command: str, description: str, arguments: list[str]) -> tuple[Settings, bool]:
    """The settings, and whether --json was given."""
    flags = settings_parser(command, description).read(arguments)
    wants_json = flags.pop("json", False)
    return settings_from(flags), wants_json


def settings_from(flags: dict[str, Any]) -> Settings:
    in_file = {}
    if "file" in flags:
        path = flags.pop("file")
        in_file = known_settings(read_mapping(path), path)
    overridden = {name: value for name, value in in_file.items() if name not in flags}
    return Settings.of(typed_values(overridden) | typed_values(flags))


class _TextLoader(UniqueKeyLoader):
    """A YAML loader that leaves scalars as text, since YAML would read `no`, `007` and `1e-4` by its own rules."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (the library's own attribute)
        start: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_mapping(path: str) -> dict[str, Any]:
    if Path(path).suffix.lower() not in (".yaml", ".yml", ".json"):
        raise UserError(f"{path} follows no flag, and is not a .yaml or .json settings file. Quote values with spaces.")
    require_file(path, "The settings file")
    # Web pages set no-break spaces where YAML wants plain ones.
    text = re.sub(
        r"(?m)^[ \xa0]*(?:-|[\w-]+:)?[ \xa0]*", lambda lead: lead[0].replace("\xa0", " "), read_settings_text(path)
    )
    try:
        content = json.loads(text) if path.lower().endswith(".json") else yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{place}: {getattr(error, 'problem', None) or first_line(error)}. Correct it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must map flag names to values, such as `learning_rate: 1e-4`.")
    return {str(key).replace("-", "_"): value for key, value in content.items()}
