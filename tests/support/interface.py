"""The public interface as plain data, to hold against that of a release."""

import inspect
from contextlib import suppress
from unittest.mock import patch

import ds_toolkit
from ds_toolkit.cli import main
from ds_toolkit.cli.flags import Parser


def flags_by_command():
    found = {}

    def note(parser, _arguments):
        found[parser.prog.split()[-1]] = sorted(name for each in parser._actions for name in each.option_strings)
        raise SystemExit

    for run in main._COMMANDS.values():
        with patch.object(Parser, "read", note), suppress(SystemExit):
            run([])
    return found


def signatures():
    """Each function's and method's parameters, with their kinds and defaults."""
    named = {name: getattr(ds_toolkit, name) for name in ds_toolkit.__all__}
    named |= {f"Model.{name}": each for name, each in vars(ds_toolkit.Model).items() if not name.startswith("_")}
    return {
        name: [[p.name, p.kind.name, repr(p.default)] for p in inspect.signature(each).parameters.values()]
        if inspect.isfunction(each) or each is ds_toolkit.Model
        else []
        for name, each in named.items()
    }


def key_paths(value, prefix=""):
    """Such as `ranks[].peak_bytes`."""
    if isinstance(value, list):
        return {path for each in value for path in key_paths(each, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    named = {f"{prefix}.{key}".lstrip("."): each for key, each in value.items()}
    return {path for name, each in named.items() for path in (name, *key_paths(each, name))}
