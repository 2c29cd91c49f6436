"""Run `ds-toolkit compare`."""

import argparse
import os
from pathlib import Path

from ds_toolkit.cli.flags import Parser, read_flags, settings_from
from ds_toolkit.cli.help import HELP, NOT_FOR_COMPARE
from ds_toolkit.cli.train import as_json, on_ranks
from ds_toolkit.errors import UserError


def compare(arguments: list[str]) -> int:
    parser = Parser(
        "compare",
        usage="%(prog)s RUN [RUN ...] [flags]",
        epilog=HELP["compare"].epilog,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run's folder, a checkpoint, or any model's name")
    parser.add_argument("--no_base", action="store_true", help="leave out the models that the runs started from")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    flags = read_flags(parser, "compare", arguments)
    names, with_base = [*map(os.path.expanduser, flags.pop("runs"))], not flags.pop("no_base", False)
    if idle := flags.keys() & {*NOT_FOR_COMPARE, "config_name", "train_file"}:
        raise UserError(f"`compare` takes no --{min(idle)}. Name the runs first, and the rows with --validation_file.")
    if len({Path(name).resolve() for name in names}) < len(names):
        raise UserError("The same run is named twice. Name each run once.")
    settings, show = settings_from(flags | {"model_name_or_path": names[0]}), as_json if "json" in flags else None
    work = "ds_toolkit.comparison.compare:compare"
    return on_ranks("compare", arguments, settings, show, work, names=names, with_base=with_base)
