"""Run `ds-toolkit generate` and `ds-toolkit chat`."""

import argparse
from typing import Any

from ds_toolkit.cli.flags import Parser, add_settings
from ds_toolkit.cli.train import as_json, on_ranks
from ds_toolkit.config.parsing import KNOWN
from ds_toolkit.errors import UserError
from ds_toolkit.generation.request import FLAGS, OPTIONS, SEARCH, SHARED, TYPES, read_request
from ds_toolkit.utils.text import printable

# The flags that `chat` does not take, because they concern files of prompts or several ranks.
_NOT_FOR_CHAT = (
    *OPTIONS,
    *("num_return_sequences", "per_device_eval_batch_size", "source_column", "document_per", "encoding", "quoting"),
    *("skip_bad_rows", "devices", "ddp_backend", "ddp_timeout"),
)


def generate(arguments: list[str]) -> int:
    parser = _parser("generate", "[flags]")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON, and nothing else")
    flags = parser.read(arguments)
    wants_json = flags.pop("json", False)
    request, settings = read_request(flags)
    if not request.output_file and request.prompt is None:
        raise UserError("Name a new file for the outputs with --output_file.")
    show = as_json if wants_json else None if request.output_file else _as_texts
    return on_ranks("generate", arguments, settings, show, "ds_toolkit.generation.work:run", request=request)


def _as_texts(result: dict[str, Any]) -> str:
    return printable("\n\n".join(result["texts"]))


def chat(arguments: list[str]) -> int:
    parser = _parser("chat", "FOLDER [flags]", _NOT_FOR_CHAT)
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help="a run's folder, a checkpoint or a hub name")
    flags = parser.read(arguments)
    if ("folder" in flags) == ("model_name_or_path" in flags):
        raise UserError("Name one model to talk to: `ds-toolkit chat FOLDER`.")
    request, settings = read_request({"model_name_or_path": flags.pop("folder", None)} | flags)
    return on_ranks("chat", arguments, settings, None, "ds_toolkit.generation.conversation:run", request=request)


def _parser(command: str, usage: str, without: tuple[str, ...] = ()) -> Parser:
    epilog = f"These work as in transformers: --{', --'.join(SEARCH)}."
    parser = Parser(command, usage=f"%(prog)s {usage}", epilog=epilog, argument_default=argparse.SUPPRESS)
    for name in (name for name in FLAGS if name not in (*SHARED, *without)):
        parser.add_flag(parser, name, TYPES.get(name, int), OPTIONS.get(name))
    add_settings(parser, listed=SHARED, without=(KNOWN - set(SHARED)) | set(without))
    return parser
