"""`ds-toolkit generate`."""

import argparse

from ds_toolkit.cli.flags import Parser, add_flag, add_settings
from ds_toolkit.cli.train import on_ranks
from ds_toolkit.config.legacy_flags import LEGACY_FLAGS
from ds_toolkit.config.parsing import TYPES as TRAINING_FLAGS
from ds_toolkit.config.trainer_flags import REFUSED
from ds_toolkit.errors import UserError
from ds_toolkit.generation.request import FLAGS, OPTIONS, SEARCH, SHARED, TYPES, read_request

GENERATE = "Generate text for many prompts, or for none, on several devices."


def generate(arguments: list[str]) -> int:
    epilog = f"These work as in transformers: --{', --'.join(SEARCH)}."
    parser = Parser("generate", GENERATE, usage="%(prog)s [flags]", epilog=epilog, argument_default=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print the counts as JSON, and nothing else")
    for name in (name for name in FLAGS if name not in SHARED):
        add_flag(parser, parser, name, TYPES.get(name, int), OPTIONS.get(name))
    add_settings(parser, without={*TRAINING_FLAGS, *REFUSED, *LEGACY_FLAGS} - set(SHARED))
    flags = parser.read(arguments)
    wants_json = flags.pop("json", False)
    request, settings = read_request(flags)
    if not request.output_file:
        raise UserError("Name a new file for the outputs with --output_file.")
    return on_ranks("generate", arguments, settings, wants_json, "ds_toolkit.generation.work:run", request=request)
