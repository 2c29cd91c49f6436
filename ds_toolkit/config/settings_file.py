"""Reading a YAML or JSON file of settings."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils.files import read_settings_text, require_file

SUFFIXES = (".yaml", ".yml", ".json")
# A large suite of benchmarks has a few hundred.
_MOST_VALUES = 100_000


class UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, of which YAML would keep the last, and aliases that never end."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending, count = [node], 0
        while pending:
            members = pending.pop().value
            for member in members if isinstance(members, list) else ():
                pending += member if isinstance(member, tuple) else [member]
            if (count := count + 1) + len(pending) > _MOST_VALUES:
                raise yaml.YAMLError(f"with its aliases written out, it has more than {_MOST_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise yaml.YAMLError(f"{next(key for key in keys if keys.count(key) > 1)} is set twice")
        return super().construct_mapping(node, deep)


class _TextLoader(UniqueKeyLoader):
    """A YAML loader that leaves scalars as text, since YAML would read `no`, `007` and `1e-4` by its own rules."""

    yaml_implicit_resolvers = {  # noqa: RUF012 (the library's own attribute)
        start: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


def read_mapping(path: str) -> dict[str, Any]:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} follows no flag, and is not a .yaml or .json settings file. Quote values with spaces.")
    require_file(path, "The settings file")
    # Web pages set no-break spaces where YAML wants plain ones.
    text = re.sub(
        r"(?m)^[ \xa0]*(?:-|[\w-]+:)?[ \xa0]*", lambda lead: lead[0].replace("\xa0", " "), read_settings_text(path)
    )
    try:
        content = json.loads(text) if path.lower().endswith(".json") else yaml.load(text, _TextLoader)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply for a settings file. Flatten it.") from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise UserError(f"{path}{place}: {getattr(error, 'problem', None) or first_line(error)}. Correct it.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must map flag names to values, such as `learning_rate: 1e-4`.")
    return {str(key).replace("-", "_"): value for key, value in content.items()}
