"""Convert flags' values, given as text or as Python objects, to the types that the flags declare."""

import json
import os
from collections.abc import Callable, Collection, Iterable
from typing import Any, Literal, get_args, get_origin

from ds_toolkit.config.facts import plain_type
from ds_toolkit.config.guesses import guess
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS, translate_legacy_flags
from ds_toolkit.config.limits import require_within_limits, whole_number
from ds_toolkit.config.settings import ALL_FLAGS, flags_for
from ds_toolkit.config.trainer_flags import REFUSED
from ds_toolkit.errors import UserError, shortened
from ds_toolkit.utils.files import open_text, require_file

TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
# A message lists at most this many unknown names, because each guess compares a name with all flags.
_MOST_UNKNOWN_NAMES = 20
# Keys that mark a settings file as one of LLaMA-Factory, Axolotl, TRL or the alignment-handbook.
_OF_OTHER_TOOLS = {
    "base_model",
    "stage",
    "finetuning_type",
    "dataset_mixer",
    "dataset_mixture",
    "datasets",
    "torch_dtype",
}


class NamedFunction(str):
    """A string that holds a Python function's name, and keeps the function itself as an attribute.

    This lets a user pass a Python function as a reward function or a tool. The run calls the function, and run.json
    records only the name.
    """

    function: Callable[..., Any]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "NamedFunction":
        named = getattr(function, "func", function)
        text = cls(getattr(named, "__name__", type(named).__name__))
        text.function = function
        return text


TYPES = {name: plain_type(flag.type) for name, flag in ALL_FLAGS.items()}
KNOWN = frozenset((*TYPES, *REFUSED, *LEGACY_FLAGS))


def typed_values(raw: dict[str, Any], task: object = None) -> dict[str, Any]:
    """Convert each value to its flag's type, rename legacy flags, and refuse unsupported flags.

    `raw` maps flags' names to their unconverted values. A task-specific flag has the type that the run's task declares.
    That task is `task` if given, and otherwise `raw["task"]`.
    """
    values, flags = {}, flags_for(task or raw.get("task"))
    for name, value in translate_legacy_flags(raw, lambda value: _TRUTH.get(str(value).lower()) is False).items():
        if name in REFUSED:
            if _TRUTH.get(str(value).lower(), value) not in (REFUSED[name].harmless, None, ""):
                raise UserError(f"--{name} is not supported. {REFUSED[name].reason}")
        elif value is not None:
            values[name] = convert(name, value, flags[name].type)
    if values.get("system_prompt", "").startswith("@"):
        require_file(path := os.path.expanduser(values["system_prompt"][1:]), "--system_prompt")
        with open_text(path) as text:
            values["system_prompt"] = text.read().strip()
        if not values["system_prompt"]:
            raise UserError(f"--system_prompt: {path} is empty. Write the prompt in it.")
    return values


def known_settings(values: dict[str, Any], path: str, task: object = None) -> dict[str, Any]:
    """Return the `values` read from the settings file `path`, but refuse the file if any key is not a flag.

    The flags that the run's task declares count too. That task is `task` if given, and otherwise `values["task"]`.
    """
    flags = flags_for(task or values.get("task"))
    if unknown := [name for name in values if name not in KNOWN and name not in flags]:
        advice = "See `ds-toolkit train --help`."
        if "zero_optimization" in values:
            advice = "A DeepSpeed file goes after --deepspeed."
        elif values.keys() & _OF_OTHER_TOOLS:
            advice = f"To convert another tool's file, run `ds-toolkit config --from {path}`."
        raise UserError(f"{path}: there is no setting {unknown_names(unknown, flags)} {advice}")
    return values


def unknown_names(
    names: Iterable[str], known: Collection[str], dashes: str = "", preferred: Collection[str] = ()
) -> str:
    """Return the part of an error message that lists the unknown `names` and suggests a `known` name for each.

    A match among the `preferred` names wins over a match among the other known names.
    """
    names = list(dict.fromkeys(names))
    shown = {name: shortened(dashes + name if dashes else repr(name)) for name in names[:_MOST_UNKNOWN_NAMES]}
    others = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    guesses = (guess(name, known, dashes, preferred) for name in shown)
    return f"{', '.join(shown.values())}{others}.{''.join(guesses)}"


def convert(name: str, value: Any, annotation: Any) -> Any:
    """Convert the value of the flag `name` to the type `annotation`. Raise `UserError` if that is not possible."""
    kind = plain_type(annotation)
    expected = TYPE_NAMES.get(get_origin(kind) or kind, "text")
    try:
        if dict in (kind, get_origin(kind)):
            mapping = json.loads(value, parse_int=whole_number) if isinstance(value, str) else value
            mapping = {key: _nested(item) for key, item in mapping.items()}
            require_within_limits(mapping, f"--{name}")
            return mapping
        if get_origin(kind) is list:
            members = value if isinstance(value, list | tuple) else [value]
            items = [convert(name, member, get_args(kind)[0]) for member in members]
            return items[0] if len(items) == 1 and kind is not annotation and str in get_args(annotation) else items
        if name == "scale_rewards" and str(value).lower() in _TRUTH:
            # TRL also accepts true and false for this flag.
            return "group" if _TRUTH[str(value).lower()] else "none"
        if get_origin(kind) is Literal:
            expected = " or ".join(get_args(kind))
            return get_args(kind)[get_args(kind).index(value)]
        if name in ("reward_funcs", "tools", "environment_factory") and (
            callable(value) or isinstance(value, NamedFunction)
        ):
            return NamedFunction.of(value) if callable(value) else value
        if name == "device_map" and isinstance(value, dict):
            return json.dumps(_nested(value))
        if isinstance(value, dict | list):
            raise TypeError
        if kind is bool:
            return _TRUTH[str(value).lower()]
        if kind is int:
            return whole_number(str(value)) if str(value).isdigit() else _whole(float(str(value)))
        return kind(str(value))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UserError(f"--{name} is {shortened(repr(value))}. Give {expected}.") from None


def _whole(number: float) -> int:
    if not number.is_integer():
        raise ValueError
    return int(number)


def _nested(value: Any) -> Any:
    """Convert text that spells a number or a boolean to that value, at any depth of a flag's JSON value.

    The types are guessed from the text, because the entries of a JSON value have no declared types.
    """
    if isinstance(value, dict):
        return {key: _nested(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nested(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.lower(), parse_int=whole_number)
    except (ValueError, RecursionError):
        return value
    return value if isinstance(parsed, str | list | dict) else parsed
