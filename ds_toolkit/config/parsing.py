"""Flags' values, from text or from Python, in the types that `Settings` has."""

import json
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from ds_toolkit.config.legacy_flags import LEGACY_FLAGS, translate_legacy_flags
from ds_toolkit.config.settings import ALL_FLAGS
from ds_toolkit.config.trainer_flags import REFUSED
from ds_toolkit.errors import UserError, suggestion

TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", dict: "a JSON object"}
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, of which YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is set twice")
        return super().construct_mapping(node, deep)


def plain_type(annotation: Any) -> Any:
    if get_origin(annotation) in (Union, UnionType):
        return next(member for member in get_args(annotation) if member is not NoneType)
    return annotation


TYPES = {name: plain_type(flag.type) for name, flag in ALL_FLAGS.items()}


def typed_values(raw: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for name, value in translate_legacy_flags(raw, lambda value: _TRUTH.get(str(value).lower()) is False).items():
        if name in REFUSED:
            refusal = REFUSED[name]
            if _TRUTH.get(str(value).lower(), value) not in (refusal.harmless, None, ""):
                raise UserError(f"--{name} is not supported. {refusal.reason}")
        elif value is not None:
            values[name] = convert(name, value, TYPES[name])
    return values


def known_settings(values: dict[str, Any], path: str) -> dict[str, Any]:
    for name in values:
        if name not in (*TYPES, *REFUSED, *LEGACY_FLAGS):
            hint = (
                " A DeepSpeed file goes after --deepspeed."
                if "zero_optimization" in values
                else suggestion(name, TYPES)
            )
            raise UserError(f"{path}: there is no setting {name!r}.{hint} See `ds-toolkit train --help`.")
    return values


def convert(name: str, value: Any, annotation: Any) -> Any:
    kind = plain_type(annotation)
    wanted = TYPE_NAMES.get(kind, "text")
    try:
        if kind is dict:
            mapping = json.loads(value) if isinstance(value, str) else value
            return {key: _nested(item) for key, item in mapping.items()}
        if kind == list[str]:
            return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
        if get_origin(kind) is Literal:
            wanted = " or ".join(get_args(kind))
            return get_args(kind)[get_args(kind).index(value)]
        if name == "device_map" and isinstance(value, dict):
            return json.dumps(_nested(value))
        if isinstance(value, dict | list):
            raise TypeError
        if kind is bool:
            return _TRUTH[str(value).lower()]
        if kind is int:
            return int(str(value)) if str(value).isdigit() else _whole(float(str(value)))
        return kind(str(value))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"--{name} is {value!r}. Give {wanted}.") from None


def _whole(number: float) -> int:
    if not number.is_integer():
        raise ValueError
    return int(number)


def _nested(value: Any) -> Any:
    """Convert the values inside a mapping.

    Inside a mapping no flag's type applies, so text that reads as a number or a truth value is one.
    """
    if isinstance(value, dict):
        return {key: _nested(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_nested(item) for item in value]
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower())
    except ValueError:
        return value
