"""Implement `ds-toolkit config --from`, which converts another fine-tuning tool's settings file to our flags."""

import math

import yaml

from ds_toolkit.config.foreign import axolotl, handbook, llama_factory, trl
from ds_toolkit.config.foreign.conversion import Conversion
from ds_toolkit.config.foreign.methods import METHODS
from ds_toolkit.config.settings import ALL_FLAGS
from ds_toolkit.config.settings_file import read_mapping
from ds_toolkit.errors import UserError
from ds_toolkit.utils.text import one_line


def convert_file(path: str) -> Conversion:
    values = read_mapping(path)
    tool, convert = "TRL", trl.convert
    if "base_model" in values:
        tool, convert = "Axolotl", axolotl.convert
    elif values.keys() & llama_factory.KEYS:
        tool, convert = "LLaMA-Factory", llama_factory.convert
    elif handbook.MIXER in values:
        tool = "alignment-handbook"
    file = Conversion(tool, values)
    try:
        convert(file)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    # Require a model and data, because without them a run would train the default model on the bundled sample.
    for what, flags in (("model", {"model_name_or_path"}), ("training data", {"train_file", "dataset_name"})):
        if not flags & file.settings.keys():
            raise UserError(
                f"{path} names no {what} as {tool} does. Give a training file of LLaMA-Factory, Axolotl, TRL or the "
                "alignment-handbook."
            )
    if (task := file.settings.get("task")) and task not in METHODS:
        file.differences.append(f"The file is for {task}, which `train` refuses.")
    file.settings = {name: file.settings[name] for name in ALL_FLAGS if name in file.settings}
    return file


def report(file: Conversion) -> list[str]:
    """Return the lines of a conversion's report: the keys that were left out, and how the run will still differ."""
    sections = {
        "Not carried over": _by_reason(file.dropped),
        "Differences": file.differences,
        "Not needed": _by_reason(file.needless),
    }
    lines = [f"Converted from {file.tool}."]
    for title, entries in sections.items():
        if entries:
            lines += [f"{title}:", *(f"  {entry}" for entry in entries)]
    # YAML also ends a line at U+2028 and U+2029, which would end a comment there.
    return [one_line(line).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029") for line in lines]


def _by_reason(reasons: dict[str, str]) -> list[str]:
    keys: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        keys.setdefault(reason, []).append(key)
    return [f"{', '.join(names)}: {reason}." for reason, names in keys.items()]


def as_yaml(file: Conversion) -> str:
    comments = "".join(f"# {line}\n" for line in report(file))
    values = {name: int(v) if isinstance(v, float) and v.is_integer() else v for name, v in file.settings.items()}
    return comments + yaml.safe_dump(values, sort_keys=False, allow_unicode=True, width=math.inf)
