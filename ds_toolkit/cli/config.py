"""`ds-toolkit config`."""

import json
from pathlib import Path
from typing import Any

from ds_toolkit.cli.flags import Parser
from ds_toolkit.ds_config.generate import Sizing, generate
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.files import write_new
from ds_toolkit.settings import parse_size
from ds_toolkit.strategy import PRESETS, Strategy, preset

CONFIG = "Write the DeepSpeed JSON of a strategy."


def config(arguments: list[str]) -> int:
    names = ", ".join(name for name, strategy in PRESETS.items() if _has_file(strategy))
    parser = Parser("config", CONFIG)
    parser.add_argument("--strategy", default="zero3", help=f"{names} (default: zero3)")
    parser.add_argument("--model_name_or_path", help='size the buckets to this model, instead of leaving them "auto"')
    parser.add_argument("--device_memory", metavar="SIZE", help="and to a device of this size, such as 24GB")
    parser.add_argument("--nvme_path", help="zero3-nvme: a folder on a fast disk")
    parser.add_argument("--output_file", help="a new file to write (default: standard output)")
    parser.add_argument("--json", action="store_true", help="accepted for symmetry: the output is always JSON")
    flags = parser.read(arguments)

    strategy = preset(flags["strategy"])
    if not _has_file(strategy):
        raise UserError(f"{strategy.name} has no DeepSpeed file. Train with --strategy, or choose from {names}.")
    if flags["nvme_path"] and not strategy.uses_nvme:
        raise UserError(f"--nvme_path does nothing under {strategy.name}. Use --strategy zero3-nvme, or drop it.")
    sizing = None
    if model := flags["model_name_or_path"]:
        memory = parse_size(flags["device_memory"], "--device_memory") if flags["device_memory"] else None
        sizing = Sizing.of(_model_config(model), memory)
        if sizing is None:
            raise UserError(f'The config of {model} gives no hidden size. Drop the model to keep the sizes "auto".')
    elif flags["device_memory"]:
        raise UserError("--device_memory sizes buckets together with the model. Add --model_name_or_path.")

    text = json.dumps(generate(strategy, sizing, flags["nvme_path"]), indent=2)
    if flags["output_file"] is None:
        print(text)
    else:
        write_new(flags["output_file"], text + "\n")
    return 0


def _has_file(strategy: Strategy) -> bool:
    return strategy.uses_deepspeed and strategy.split != "mp"


def _model_config(name: str) -> dict[str, Any]:
    path = Path(name) / "config.json" if Path(name).is_dir() else Path(name)
    try:
        if not Path(name).exists():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(name, "config.json"))
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot read the config of {name}: {first_line(error)}. Give a hub name or a folder with a config.json."
        ) from error
