"""Define a benchmark suite, which runs each workload under each strategy and device count.

A workload is a model with its data and training flags. This module does not import torch.
"""

import glob
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ds_toolkit.config.facts import Fact, flag, flags_of, require_in_range
from ds_toolkit.config.groups import DataSettings
from ds_toolkit.config.settings import Settings, flags_with, with_paths
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.errors import UserError, suggestion
from ds_toolkit.utils.files import require_file

Flags = dict[str, Any]

SUITES = Path(__file__).parent / "suites"
# The name of the `nn.DataParallel` baseline. Only the benchmark offers it.
DATA_PARALLEL = "dataparallel"
_DEFAULT_STRATEGIES = (
    "single",
    DATA_PARALLEL,
    "mp",
    "ddp",
    "zero1",
    "zero2",
    "zero3",
    "zero2-offload",
    "zero3-offload",
    "pipeline",
)
_NEED_SEVERAL_DEVICES = (DATA_PARALLEL, "mp", "pipeline", "tp")
# Flags that are passed only to the listed strategies, because they would turn any other strategy into a different one.
_STRATEGY_FLAGS = {
    "pipeline_stages": ("mp", "pipeline"),
    "device_map": ("mp", "pipeline"),
    "tensor_parallel": ("tp",),
    "nvme_path": ("zero3-nvme",),
}
# Flags that divide work among ranks that each run the whole model. `_WITHOUT_REPLICAS` lists the strategies that have
# no such ranks.
REPLICA_FLAGS = ("expert_parallel", "sequence_parallel")
_WITHOUT_REPLICAS = ("single", *_NEED_SEVERAL_DEVICES)
# The data flags that are kept with synthetic rows, because they apply to tokenised rows or the tokenizer needs them.
# The other data flags describe data sources.
_KEPT_DATA_FLAGS = {
    *("task", "max_length", "max_target_length", "train_on_inputs", "preprocessing_num_workers"),
    *("chat_template", "source_lang", "target_lang"),
}
# The flags for a short timed run that saves nothing.
TIMED_RUN: Flags = {"save_strategy": "no", "logging_steps": 1, "do_eval": False, "disable_tqdm": True}


@dataclass(frozen=True)
class Cell:
    """One entry of a benchmark: a workload (a model with its data) under one strategy, on a given number of devices."""

    workload: str
    strategy: str
    devices: int

    @property
    def name(self) -> str:
        return f"{self.workload}: {self.strategy} x{self.devices}"


@dataclass(frozen=True)
class Suite:
    """A benchmark's definition: the models, strategies and device counts to compare, and how long to measure each."""

    # Each workload's name, with its flags for `train`.
    workloads: dict[str, Flags]
    strategies: list[str]
    devices: list[int]
    on_gpus: bool
    repeats: int = flag(
        3, "runs of each cell (a workload, a strategy and a device count), each in new processes", at_least=1
    )
    steps: int = flag(4, "timed steps in each run", at_least=1)
    eval_rows: int = flag(8, "rows on which generation is timed, with 1 and with 4 beams; 0 for none", at_least=0)
    max_batch_size: int = flag(
        1024, "upper limit of the search for the largest batch that fits; 0 for no search", at_least=0
    )
    timeout: int = flag(900, "seconds that one run may take", at_least=1)

    def cells(self) -> list[Cell]:
        """List the combinations of workload, strategy and device count to run.

        Every workload also runs on a single device, to provide the reference for speed and loss.
        """
        layouts = [("single", 1)] + [
            (strategy, count)
            for count in self.devices
            for strategy in self.strategies
            if strategy != "single" and (count > 1 or strategy not in _NEED_SEVERAL_DEVICES)
        ]
        return [Cell(workload, *layout) for workload in self.workloads for layout in layouts]

    def ranks(self, cell: Cell) -> int:
        """Return the number of processes to start for this workload, strategy and device count.

        There can be fewer processes than devices, because one process drives several GPUs under naive model parallelism
        (`mp`) and under `nn.DataParallel`.
        """
        if cell.strategy == "mp" and self.on_gpus:
            return max(1, cell.devices // int(self.workloads[cell.workload].get("pipeline_stages", cell.devices)))
        return 1 if cell.strategy == DATA_PARALLEL else cell.devices

    def flags(self, cell: Cell) -> Flags:
        """Return the flags for `train` that run one workload under one strategy and device count.

        If the strategy is not a built-in name, such as `zero2`, it is passed as the path of a DeepSpeed config file.
        """
        given = self.workloads[cell.workload]
        flags = {
            name: value for name, value in given.items() if cell.strategy in _STRATEGY_FLAGS.get(name, (cell.strategy,))
        }
        if cell.devices == 1 or cell.strategy in _WITHOUT_REPLICAS:
            flags = {name: value for name, value in flags.items() if name not in REPLICA_FLAGS}
        # Losses are compared, so all dropout is off.
        flags.pop("lora_dropout", None)
        if cell.strategy == "mp" and "device_map" not in flags:
            flags.setdefault("pipeline_stages", cell.devices)
        name = "single" if cell.strategy == DATA_PARALLEL else cell.strategy
        flags |= {"strategy": name} if name in PRESETS else {"deepspeed": name}
        return flags | TIMED_RUN | {"disable_dropout": True, "use_cpu": not self.on_gpus}


def without_sources(flags: Flags) -> Flags:
    """Return the flags without those that name data files or say how to read them.

    The caller can then train on synthetic rows in place of the user's data.
    """
    about_sources = flags_of(DataSettings).keys() - _KEPT_DATA_FLAGS
    return {name: value for name, value in flags.items() if name not in about_sources}


def is_on_disk(name: str, folder: Path = Path()) -> bool:
    """Return whether `name`, relative to `folder`, is an existing path or a glob pattern with a match."""
    return os.path.exists(folder / name) or any(glob.iglob(name, root_dir=folder, recursive=True))


def make_suite(
    workloads: dict[str, Flags], strategies: list[str], devices: list[int], gpus: int, options: dict[str, int]
) -> Suite:
    """Validate a suite, and fill in its defaults.

    `gpus` is the number of usable GPUs. If `strategies` or `devices` is empty, it gets a default that suits the
    machine.
    """
    devices = sorted(set(devices)) or [gpus or 2]
    if devices[0] < 1 or devices[-1] > gpus > 0:
        upper_limit = f" to {gpus}, the GPUs that are visible" if gpus else " up"
        raise UserError(
            f"--devices has {devices[0] if devices[0] < 1 else devices[-1]}. Give counts from 1{upper_limit}."
        )
    known = (*PRESETS, DATA_PARALLEL)
    for name in strategies:
        if name.endswith(".json"):
            require_file(name, "--strategies")
        elif name not in known:
            raise UserError(
                f"There is no strategy {name!r}.{suggestion(name, known)} Choose from {', '.join(known)}, or name a "
                "DeepSpeed .json file."
            )
    if DATA_PARALLEL in strategies and not gpus:
        raise UserError(f"{DATA_PARALLEL} needs GPUs. Drop it from --strategies.")
    require_in_range(options, OPTIONS)
    default_strategies = [name for name in _DEFAULT_STRATEGIES if gpus or name != DATA_PARALLEL]
    complete = {name: _with_global_batch(_checked(flags), devices[-1]) for name, flags in workloads.items()}
    return Suite(complete, list(dict.fromkeys(strategies)) or default_strategies, devices, gpus > 0, **options)


def _checked(flags: Flags) -> Flags:
    for name in (*flags_with(Fact.FULL_RUN), "strategy", "deepspeed", "devices"):
        if name in flags:
            raise UserError(f"The benchmark sets --{name} itself. Drop it; see `ds-toolkit benchmark --help`.")
    if not (flags.get("model_name_or_path") or flags.get("config_name")):
        raise UserError("A workload has no model. Give it a model_name_or_path or a config_name.")
    return flags


def _with_global_batch(flags: Flags, devices: int) -> Flags:
    """Return a workload's flags with a fixed global batch size, the same for every strategy and device count.

    Otherwise `train` would scale the global batch with the number of devices.
    """
    if "global_batch_size" in flags:
        return flags
    batch = flags.get("per_device_train_batch_size", Settings.per_device_train_batch_size)
    rows = batch * flags.get("gradient_accumulation_steps", 1) * devices
    return {name: flags[name] for name in flags if name != "gradient_accumulation_steps"} | {"global_batch_size": rows}


OPTIONS = flags_of(Suite)


def as_record(suite: Suite) -> dict[str, Any]:
    """Return the suite as JSON values, to be stored in results.json.

    Each local path is reduced to its file name, so that a suite whose files have moved still matches its old results.
    """

    def short(flags: Flags) -> Flags:
        return with_paths(flags, lambda name: Path(name).name if is_on_disk(name) else name)

    return asdict(suite) | {"workloads": {name: short(flags) for name, flags in suite.workloads.items()}}
