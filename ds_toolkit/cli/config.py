"""Run `ds-toolkit config`."""

import json
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from ds_toolkit.cli.flags import Parser
from ds_toolkit.config.deepspeed import user_file
from ds_toolkit.config.deepspeed.generate import Sizing, generate
from ds_toolkit.config.foreign.convert import as_yaml, convert_file, report
from ds_toolkit.config.settings import parse_size
from ds_toolkit.config.strategy import PRESETS, Strategy, preset, require_nvme
from ds_toolkit.errors import UserError, first_line
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import write_new
from ds_toolkit.utils.text import printable


def config(arguments: list[str]) -> int:
    names = ", ".join(name for name, strategy in PRESETS.items() if _has_file(strategy))
    parser = Parser("config")
    parser.add_argument("--strategy", help=f"the strategy to write: {names} (default: zero3)")
    parser.add_argument("--model_name_or_path", help='size the buckets for this model, instead of leaving them "auto"')
    parser.add_argument(
        "--device_memory", metavar="SIZE", help="also size the buckets for this much memory, such as 24GB"
    )
    parser.add_argument("--nvme_path", help="zero3-nvme: a folder on a fast disk")
    parser.add_argument("--output_file", help="a new file to write (default: standard output)")
    parser.add_argument("--check", metavar="FILE", help="check this DeepSpeed file, and say how it would run here")
    parser.add_argument(
        "--from", metavar="FILE", help="convert a LLaMA-Factory, Axolotl, TRL or alignment-handbook file"
    )
    parser.add_argument("--json", action="store_true", help="with --check or --from: print the findings as JSON")
    flags = parser.read(arguments)
    if flags["from"] is not None:
        if other := [name for name, value in flags.items() if value and name not in ("from", "json", "output_file")]:
            raise UserError(f"--{other[0]} is for DeepSpeed files, and --from converts settings. Drop one of them.")
        return _convert(flags["from"], flags["output_file"], flags["json"])
    if flags["check"] is not None:
        if other := [name for name, value in flags.items() if value and name not in ("check", "json")]:
            raise UserError(f"--{other[0]} is for writing a file, and --check reads one. Drop one of them.")
        return _check(flags["check"], flags["json"])

    strategy = preset(flags["strategy"] or "zero3")
    if not _has_file(strategy):
        raise UserError(f"{strategy.name} has no DeepSpeed file. Train with --strategy, or choose from {names}.")
    if flags["nvme_path"]:
        require_nvme(strategy)
    sizing = None
    if model := flags["model_name_or_path"]:
        memory = parse_size(flags["device_memory"], "--device_memory") if flags["device_memory"] else None
        sizing = Sizing.of(_model_config(model), memory)
        if sizing is None:
            raise UserError(f'The config of {model} gives no hidden size. Drop the model to keep the sizes "auto".')
    elif flags["device_memory"]:
        raise UserError("--device_memory sizes buckets together with the model. Add --model_name_or_path.")

    text = json.dumps(generate(strategy, sizing, flags["nvme_path"]), indent=2)
    with notices.shown(notices.to_standard_error):
        if flags["output_file"] is None:
            print(text)
        else:
            write_new(flags["output_file"], text + "\n")
    return 0


def _convert(path: str, output_file: str | None, wants_json: bool) -> int:
    file = convert_file(path)
    if output_file:
        write_new(output_file, as_yaml(file))
    if wants_json:
        lists = {"not_carried_over": file.dropped, "differences": file.differences, "not_needed": file.needless}
        print(
            json.dumps({"tool": file.tool, "settings": file.settings, "carried_over": file.carried} | lists, indent=2)
        )
    elif output_file:
        print("\n".join([*report(file), f"Run: ds-toolkit train {printable(shlex.quote(output_file))}"]))
    else:
        print(as_yaml(file), end="")
    return 0


def _check(path: str, wants_json: bool) -> int:
    with notices.held() as found, redirect_stdout(sys.stderr):
        # Read the file before the import below, so that a mistake in it is reported without waiting for torch.
        content = user_file.read(path)
        from ds_toolkit.setup.arguments import check_deepspeed_file

        name = check_deepspeed_file(path, content).name
    lines = [*(f"note: {notice}" for notice in found), f"{path} runs as {name} on this machine."]
    print(json.dumps({"strategy": name, "notices": found}, indent=2) if wants_json else printable("\n".join(lines)))
    return 0


def _has_file(strategy: Strategy) -> bool:
    return strategy.uses_deepspeed and not strategy.is_naive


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
