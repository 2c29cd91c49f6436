"""Run `ds-toolkit export`."""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ds_toolkit.cli.flags import Parser
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings
from ds_toolkit.errors import UserError
from ds_toolkit.setup.rank import init_rank
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import expanded
from ds_toolkit.utils.urls import download, is_url, refuse_credentials

_PRECISIONS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# The types of llama-quantize that need no importance matrix, from the largest to the smallest.
_QUANTIZATIONS = (
    *("q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1", "q4_0", "iq4_nl", "iq4_xs"),
    *("q3_k_l", "q3_k_m", "q3_k_s", "q2_k"),
)
# The subfolders of a run that its final model does not need.
_OF_OTHER_MODELS = r"(checkpoint|weights|replaced|set-aside)-\d"
_VERIFIED_ROWS = 20
# Only the rows' prompts are needed. These tasks read them from a run's data, and load no second model.
_READING_TASKS: dict[str, dict[str, Any]] = {
    **{task: {"task": "orpo"} for task in ("dpo", "simpo", "orpo")},
    "grpo": {"task": "grpo", "reward_funcs": ["regex:."]},
}


def _parser() -> Parser:
    parser = Parser("export")
    parser.add_argument("folder", nargs="?", help="a run's output folder, or one of its checkpoints")
    parser.add_argument("--model_name_or_path", help="the folder to export, given as a flag")
    parser.add_argument("--output_dir", required=True, help="a new or empty folder to write the model to")
    parser.add_argument(
        "--format",
        choices=["hf", "gguf", "ollama"],
        default="hf",
        help="hf: for transformers and vLLM (the default); gguf: for llama.cpp; ollama: GGUF with a Modelfile",
    )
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
    served = parser.add_argument_group("gguf and ollama")
    served.add_argument(
        "--quantization",
        type=str.lower,
        choices=_QUANTIZATIONS,
        metavar="TYPE",
        help=f"one of {', '.join(_QUANTIZATIONS)} (default: none)",
    )
    served.add_argument("--llama_cpp_dir", metavar="FOLDER", help="a checkout of llama.cpp (default: use the PATH)")
    served.add_argument("--validation_file", metavar="FILE", help="rows to verify the server on (default: the run's)")
    served.add_argument(
        "--max_eval_samples", type=int, metavar="N", help=f"verify on this many rows (default: {_VERIFIED_ROWS})"
    )
    return parser


def export(arguments: list[str]) -> int:
    flags = _parser().read(arguments)
    if bool(flags["folder"]) == bool(flags["model_name_or_path"]):
        raise UserError("Name one folder to export: `ds-toolkit export RUN --output_dir NEW`.")
    served_only = ("quantization", "llama_cpp_dir", "validation_file", "max_eval_samples")
    if flags["format"] == "hf" and (idle := [name for name in served_only if flags[name] is not None]):
        raise UserError(f"--{idle[0]} is for --format gguf and --format ollama. Add one of those, or drop the flag.")
    name, folder = os.path.expanduser(flags["folder"] or flags["model_name_or_path"]), expanded(flags["output_dir"])
    if not is_url(name):
        return _export(name, folder, flags)
    refuse_credentials(name, "The folder to export")
    with tempfile.TemporaryDirectory(prefix="ds_toolkit-export-") as scratch:
        copy, *others = download(name, Path(scratch), lambda file: not re.match(_OF_OTHER_MODELS, str(file)))
        if others or not copy.is_dir():
            raise UserError(f"{name} is not one folder. Name a run's folder or one of its checkpoints.")
        return _export(str(copy), folder, flags)


def _export(name: str, folder: Path, flags: dict[str, Any]) -> int:
    def write_plain(target: Path) -> None:
        from ds_toolkit.checkpoints.export import export as write
        from ds_toolkit.report.export_card import write_export_card

        def write_card(staged: Path) -> None:
            write_export_card(staged, origin=name, title=folder.resolve().name, trust_remote_code=is_trusted)

        precision, is_trusted = _PRECISIONS.get(flags["dtype"], flags["dtype"]), flags["trust_remote_code"]
        write(name, target, precision, is_trusted, flags["base"], write_card)

    if flags["format"] == "hf":
        from ds_toolkit.compat.startup import quiet_libraries

        quiet_libraries(is_main=True)
        with notices.shown(notices.to_standard_error):
            write_plain(folder)
    else:
        _export_for_server(name, folder, flags, write_plain)
    print(f"Wrote {flags['output_dir']}.")
    return 0


def _export_for_server(name: str, folder: Path, flags: dict[str, Any], write_plain: Callable[[Path], None]) -> None:
    from ds_toolkit.serving.export import ServedExport
    from ds_toolkit.serving.programs import Programs
    from ds_toolkit.setup.earlier_run import EarlierRun

    if flags["base"] == "original":
        raise UserError(
            "--base original makes another model than the trained one, so a server cannot be verified against the run. "
            "Export it without --format first, and then export that folder with --validation_file."
        )
    programs = Programs(expanded(flags["llama_cpp_dir"]) if flags["llama_cpp_dir"] else None)
    served = ServedExport(flags["format"], flags["quantization"], folder, programs, write_plain)
    served.require_programs()
    run = EarlierRun.at(name)
    rows = {"validation_file": flags["validation_file"]} if flags["validation_file"] else run.any_rows_flags()
    if not rows:
        raise UserError(
            f"The server is verified on the model's own rows, and {name} has no run.json that names them. Give "
            "--validation_file."
        )
    count = _VERIFIED_ROWS if flags["max_eval_samples"] is None else flags["max_eval_samples"]
    values = {"model_name_or_path": name, "trust_remote_code": flags["trust_remote_code"], "task": "causal_lm"}
    values |= {"max_eval_samples": count, "sample_rows": "random", "devices": 1}
    if not flags["validation_file"]:
        # On-policy distillation reads the same rows as GRPO.
        values |= _READING_TASKS.get("grpo" if run.settings.get("lmbda") else run.settings.get("task", ""), {})
    # Leave through the `with` blocks, which end the server and delete the unfinished files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with init_rank(defaults.complete(Settings.of(values | rows), trains=False)) as context:
        context.screen.shows_phases = True
        served.write(context)
