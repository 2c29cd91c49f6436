"""Run `ds-toolkit export`."""

import os
from functools import partial

from ds_toolkit.cli.flags import Parser
from ds_toolkit.errors import UserError
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import expanded

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


def export(arguments: list[str]) -> int:
    parser = Parser("export")
    parser.add_argument("folder", nargs="?", help="a run's output folder, or one of its checkpoints")
    parser.add_argument("--model_name_or_path", help="the folder to export, given as a flag")
    parser.add_argument("--output_dir", required=True, help="a new or empty folder to write the model to")
    parser.add_argument(
        "--dtype",
        choices=[*_PRECISIONS, *_PRECISIONS.values()],
        help="the type of the saved weights (default: the run's precision; for an adapter, the base model's type, or "
        "float32 if rounding to that type would lose the adapter's changes)",
    )
    parser.add_argument(
        "--base",
        choices=["dequantized", "original"],
        help="QLoRA: the base weights to merge the adapter into (default: dequantized)",
    )
    parser.add_argument(
        "--trust_remote_code", action="store_true", help="allow running the Python code that comes with the model"
    )
    flags = parser.read(arguments)
    if bool(flags["folder"]) == bool(flags["model_name_or_path"]):
        raise UserError("Name one folder to export: `ds-toolkit export RUN --output_dir NEW`.")

    from ds_toolkit.checkpoints.export import export as write
    from ds_toolkit.compat.startup import quiet_libraries
    from ds_toolkit.report.export_card import write_export_card

    quiet_libraries(is_main=True)
    precision = _PRECISIONS.get(flags["dtype"], flags["dtype"])
    name = os.path.expanduser(flags["folder"] or flags["model_name_or_path"])
    folder, is_trusted = expanded(flags["output_dir"]), flags["trust_remote_code"]
    card = partial(write_export_card, origin=name, title=folder.resolve().name, trust_remote_code=is_trusted)
    with notices.shown(notices.to_standard_error):
        write(name, folder, precision, is_trusted, flags["base"], card)
    print(f"Wrote {flags['output_dir']}.")
    return 0
