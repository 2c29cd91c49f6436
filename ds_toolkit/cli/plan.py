"""Run `ds-toolkit plan`."""

import gc
import json
import re
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ds_toolkit.cli.flags import read_flags, settings_from, settings_parser
from ds_toolkit.config import defaults
from ds_toolkit.config.settings import Settings, parse_size
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.utils import notices
from ds_toolkit.utils.files import write_new
from ds_toolkit.utils.text import printable

if TYPE_CHECKING:
    from ds_toolkit.planner.cluster import Cluster

_PLAN_FLAGS = {
    "gpus": "the GPUs of one node, such as 8xV100-16GB or 8GB,24GB (default: this machine's GPUs)",
    "nodes": "the number of nodes (default: 1)",
    "host_memory": "the CPU memory of one node, such as 256GB",
    "interconnect": "the link between a node's GPUs: nvlink, pcie, or a rate such as 25GB/s",
    "network": "the link between nodes: infiniband (the default), ethernet, or a rate such as 400Gb/s",
    "train_tokens": "without a data file: the tokens of the whole run, over all epochs, such as 50M or 2e9",
    "price_per_gpu_hour": "what one GPU costs for an hour, in any currency",
    "output_file": "a new file for the best plan's DeepSpeed JSON",
}
_SURVEY_SECONDS = 600


def plan(arguments: list[str]) -> int:
    parser = settings_parser("plan")
    group = parser.add_argument_group("plan")
    for name, text in _PLAN_FLAGS.items():
        group.add_argument(f"--{name}", metavar="TEXT", help=text)
    group.add_argument(
        "--calibrate", action="store_true", help="measure this machine's compute speed and bandwidths first"
    )
    flags = read_flags(parser, "plan", arguments)
    options = {name: flags.pop(name) for name in (*_PLAN_FLAGS, "calibrate", "json") if name in flags}
    settings = settings_from(flags)
    if settings.has_training_rows or not settings.model_name:
        settings = defaults.complete(settings, trains=True)
    if settings.do_train is False:
        raise UserError("`plan` is for training. Give --train_file, or no data at all.")

    if "train_tokens" in options:
        if sized := settings.given & {"train_file", "dataset_name", "data_dir", "max_steps", "num_train_epochs"}:
            raise UserError(f"--train_tokens and --{min(sized)} both decide the run's length. Drop one.")
        options["train_tokens"] = _token_count(options["train_tokens"])
    if "price_per_gpu_hour" in options:
        if not (settings.has_training_rows or "train_tokens" in options):
            raise UserError("--price_per_gpu_hour needs the run's length. Add --train_tokens or --train_file.")
        options["price_per_gpu_hour"] = _price(options["price_per_gpu_hour"])

    with redirect_stdout(sys.stderr), ExitStack() as undo:
        # Turn garbage collection off, because imports and the planner's traces create millions of long-lived objects,
        # which make it slow.
        gc.disable()
        undo.callback(gc.enable)
        answer = _answer(replace(settings, do_train=True), options)
    if "output_file" in options:
        if answer["deepspeed_config"] is None:
            raise UserError(
                f"The best plan is {answer['candidates'][0]['strategy']}, which has no DeepSpeed file. Drop "
                "--output_file, or name a --strategy."
            )
        write_new(options["output_file"], json.dumps(answer["deepspeed_config"], indent=2) + "\n")
    from ds_toolkit.report.plan import describe

    with notices.shown(notices.to_standard_error):
        print(json.dumps(answer, indent=2) if "json" in options else printable(describe(answer)))
    return 0


def _token_count(text: str) -> float:
    found = re.fullmatch(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,18}(?:\.\d+)?(?:e\+?\d\d?)?) ?([kmbt]?)", text.strip().lower())
    count = float(found[1].replace(",", "")) * 1000 ** " kmbt".index(found[2] or " ") if found else 0
    if count < 1:
        raise UserError(f"--train_tokens is {text!r}. Give a count such as 1500000, 50M, 1.5B or 2e9.")
    return float(count)


def _price(text: str) -> float:
    found = re.fullmatch(r"[$€£]? ?(\d{0,9}\.?\d+)", text.strip())
    if not found:
        raise UserError(f"--price_per_gpu_hour is {text!r}. Give a number such as 2 or 2.49.")
    return float(found[1])


def _answer(settings: Settings, options: dict[str, Any]) -> dict[str, Any]:
    from ds_toolkit.plan import answer, job_for
    from ds_toolkit.planner.fp16_gain import could_use_fp16

    cluster = _cluster(settings, options)
    ranks, gpus_per_rank = len(cluster.devices), 0
    if settings.strategy == "single":
        ranks = 1
    elif cluster.on_gpus and (settings.strategy == "mp" or (settings.device_map and not settings.strategy)):
        stages = settings.pipeline_stages or cluster.per_node
        gpus_per_rank = stages if stages <= cluster.per_node else 1
        ranks //= gpus_per_rank
    settings, strategy, template = defaults.choose_strategy(settings, ranks, gpus_per_rank)
    job = job_for(settings, strategy, cluster)
    if "calibrate" in options:
        precisions: list[str] = ["fp32", "fp16"] if could_use_fp16(cluster, job.settings) else [job.settings.precision]
        cluster = cluster.calibrated(_survey(cluster, precisions))
    return answer(job, cluster, template, options.get("train_tokens"), options.get("price_per_gpu_hour"))


def _cluster(settings: Settings, options: dict[str, Any]) -> "Cluster":
    from ds_toolkit.planner.cluster import described, parse_link, this_machine

    nodes = str(options.get("nodes", 1))
    if not nodes.isdecimal() or not int(nodes):
        raise UserError(f"--nodes is {nodes!r}. Give a whole number of at least 1.")
    if "gpus" in options and (clash := settings.given & {"devices", "use_cpu"} | options.keys() & {"calibrate"}):
        raise UserError(f"--{min(clash)} is about this machine, and --gpus describes another. Drop one.")
    if "gpus" in options:
        cluster = described(options["gpus"], int(nodes))
    else:
        cluster = this_machine(settings.devices, settings.use_cpu).times(int(nodes))
    if "host_memory" in options:
        cluster = cluster.knowing("host", host_bytes=parse_size(options["host_memory"], "--host_memory"))
    if "interconnect" in options:
        cluster = cluster.knowing("link", link=parse_link(options["interconnect"], "--interconnect"))
    if "network" in options:
        cluster = cluster.knowing("network", network=parse_link(options["network"], "--network"), is_network_known=True)
    return cluster


def _survey(cluster: "Cluster", precisions: list[str]) -> dict[str, Any]:
    from ds_toolkit.bench.suite import Suite
    from ds_toolkit.distributed.spawn import Launcher

    suite = Suite({}, [], [cluster.per_node], cluster.on_gpus)
    with tempfile.TemporaryDirectory() as folder:
        launcher, function = Launcher(cluster.on_gpus, cluster.per_node), "ds_toolkit.bench.trial:describe_machine"
        outcome = launcher.run(function, [suite, precisions], cluster.per_node, _SURVEY_SECONDS, Path(folder) / "log")
    if outcome["status"] != "ok":
        raise ToolkitError(f"The machine could not be measured. {outcome['reason']} Run `ds-toolkit doctor`.")
    return dict(outcome["value"], devices=outcome["value"]["devices"] * cluster.nodes)
