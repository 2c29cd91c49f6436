"""Read a YAML or JSON settings file, and refuse a file that exceeds the size limits in `config.limits`.

YAML may contain only mappings, lists, strings, numbers, booleans and nulls.
"""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from ds_toolkit.config.limits import (
    MOST_BYTES,
    MOST_DIGITS,
    MOST_LEVELS,
    MOST_VALUES,
    TOO_DEEP,
    TOO_MANY,
    require_within_limits,
    too_deep,
    whole_number,
)
from ds_toolkit.errors import UserError, first_line, shortened
from ds_toolkit.utils.files import read_settings_text, require_file
from ds_toolkit.utils.notices import notify

SUFFIXES = (".yaml", ".yml", ".json")
_TAG = "tag:yaml.org,2002:"
_PLAIN_KINDS = ("map", "seq", "str", "int", "float", "bool", "null")


def read_mapping(path: str) -> dict[str, Any]:
    """Read a YAML or JSON settings file into a dict, and replace dashes in the top-level keys with underscores."""
    if Path(path).suffix.lower() not in SUFFIXES:
        raise UserError(f"{path} follows no flag, and is not a .yaml or .json settings file. Quote values with spaces.")
    require_file(path, "The settings file")
    text = read_settings_text(path, MOST_BYTES)
    # Text that is copied from a web page may have no-break spaces where YAML needs plain spaces.
    text = re.sub(r"(?m)^[ \xa0]*(?:-|[\w-]+:)?[ \xa0]*", lambda lead: lead[0].replace("\xa0", " "), text)
    is_json = path.lower().endswith(".json")
    content = _load_json(text, path) if is_json else load_yaml(text, path, "Correct it.", keeps_text=True)
    if not isinstance(content, dict):
        raise UserError(f"{path} must map flag names to values. Write lines such as `learning_rate: 1e-4`.")
    return {key.replace("-", "_"): value for key, value in content.items()}


def _load_json(text: str, path: str) -> Any:
    repeated: list[str] = []

    def noting_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        repeated.extend(key for key, count in Counter(key.replace("-", "_") for key, _ in pairs).items() if count > 1)
        return dict(pairs)

    try:
        content = json.loads(text, object_pairs_hook=noting_repeats, parse_int=whole_number)
    except RecursionError:
        raise too_deep(path) from None
    except ValueError as error:
        raise UserError(f"{path}: {first_line(error)}. Correct it.") from None
    require_within_limits(content, path)
    if repeated:
        notify(f"{path} sets {shortened(', '.join(repeated))} twice. The later value counts.")
    return content


class _Loader(yaml.SafeLoader):
    """A YAML loader that stops as soon as the document exceeds a limit on its size or nesting depth.

    The loader also refuses a repeated key, whereas PyYAML would silently keep the last value.
    """

    _levels = _values = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        opens = isinstance(event, yaml.CollectionStartEvent)
        self._levels, self._values = self._levels + opens, self._values + 1
        if self._levels > MOST_LEVELS:
            raise _problem(TOO_DEEP, event)
        if self._values > MOST_VALUES:
            raise _problem(TOO_MANY, event)
        node = super().compose_node(parent, index)
        self._levels -= opens
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Read a YAML mapping, and refuse a key that is repeated or is not a scalar.

        A key that overrides an entry merged in with `<<` is not a repeat, because YAML allows that. So the check runs
        before the merge.
        """
        node = super().compose_mapping_node(anchor)
        names = set[str]()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _problem("a list or a mapping stands in the place of a key", key)
            if (name := key.value.replace("-", "_")) in names:
                raise _problem(f"{shortened(name)} is set twice", key)
            names.add(name)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        """Build the Python value of a YAML document. Refuse the document if it is too large with its aliases expanded.

        Aliases let a tiny file describe a huge value. Merging that value with `<<`, or quoting it in an error message,
        would expand it in memory.
        """
        pending, values, characters = [node], 0, 0
        while pending:
            members = pending.pop().value
            if isinstance(members, str):
                characters += len(members)
            else:
                pending += (part for member in members for part in (member if isinstance(member, tuple) else [member]))
            if (values := values + 1) + len(pending) > MOST_VALUES:
                raise yaml.YAMLError(f"with its aliases written out, {TOO_MANY}")
            if characters > MOST_BYTES:
                raise yaml.YAMLError(f"with its aliases written out, it has more than {MOST_BYTES:,} characters")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.removeprefix(_TAG)
        if kind not in _PLAIN_KINDS:
            raise _problem(f"no setting takes a value of the type {shortened(kind)}", node)
        if kind == "int" and len(node.value) > MOST_DIGITS:
            raise _problem(f"a number has more than {MOST_DIGITS} digits", node)
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, OverflowError):
            # PyYAML does not check that a value suits its explicit tag, and raises various errors if it does not.
            raise _problem(f"this is not a valid {kind}", node) from None


class _TextLoader(_Loader):
    """A YAML loader that leaves scalars as text, so that each flag's declared type can decide how to convert them.

    Plain YAML would guess the types, and would read `no` as false, `007` as 7 and `1e-4` as a string.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012 (the library's own attribute)
        start: [resolver for resolver in resolvers if resolver[0].endswith((":null", ":merge"))]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return {str(key): value for key, value in super().construct_mapping(node, deep).items()}


def _problem(problem: str, place: yaml.Node | yaml.Event) -> yaml.YAMLError:
    mark: Any = place.start_mark
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def load_yaml(text: str, name: str, remedy: str, keeps_text: bool = False) -> Any:
    """Parse one YAML document, or raise a `UserError` whose message starts with `name` and ends with `remedy`."""
    try:
        content = yaml.load(text, _TextLoader if keeps_text else _Loader)
    except RecursionError:
        # A long chain of YAML merge keys (`<<`) recurses too deeply, even in a document without nesting.
        raise too_deep(name) from None
    except (ValueError, OverflowError):
        raise UserError(f"{name}: a \\U escape or the %YAML version is out of range. {remedy}") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f", line {mark.line + 1}" if mark else ""
        if isinstance(error, yaml.reader.ReaderError):
            place = f", line {len(text[: error.position + 1].splitlines())}"
        raise UserError(f"{name}{place}: {getattr(error, 'problem', None) or first_line(error)}. {remedy}") from None
    require_within_limits(content, name)
    return content
