"""What a benchmark compares: workloads x strategies x device counts. None of this imports torch."""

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
# `nn.DataParallel`, which the toolkit itself never trains with.
DATA_PARALLEL = "dataparallel"
_USUAL = ("single", DATA_PARALLEL, "mp", "ddp", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload", "pipeline")
_NEED_SEVERAL = (DATA_PARALLEL, "mp", "pipeline", "tp")
# Flags that belong to some strategies, and would turn the others into something else.
_ONLY_FOR = {
    "pipeline_stages": ("mp", "pipeline"),
    "device_map": ("mp", "pipeline"),
    "tensor_parallel": ("tp",),
    "nvme_path": ("zero3-nvme",),
}
# Flags that divide work among ranks that each run the whole model, and the strategies that have no such ranks.
AMONG_REPLICAS = ("expert_parallel", "sequence_parallel")
_WITHOUT_REPLICAS = ("single", *_NEED_SEVERAL)
# The flags about data that also apply to tokenised rows, or that a tokenizer needs. The others describe the sources.
_FOR_ANY_ROWS = {
    *("task", "max_length", "max_target_length", "train_on_inputs", "preprocessing_num_workers"),
    *("chat_template", "source_lang", "target_lang"),
}
# For a few timed steps that leave nothing behind.
TIMED_RUN: Flags = {"save_strategy": "no", "logging_steps": 1, "do_eval": False, "disable_tqdm": True}


@dataclass(frozen=True)
class Cell:
    """One workload under one strategy on one count of devices."""

    workload: str
    strategy: str
    devices: int

    @property
    def name(self) -> str:
        return f"{self.workload}: {self.strategy} x{self.devices}"


@dataclass(frozen=True)
class Suite:
    """The workloads, strategies and device counts to compare, and how long to measure each."""

    # By name, the flags of `train` that each has.
    workloads: dict[str, Flags]
    strategies: list[str]
    devices: list[int]
    on_gpus: bool
    repeats: int = flag(3, "fresh runs of each cell", at_least=1)
    steps: int = flag(4, "timed steps in each run", at_least=1)
    eval_rows: int = flag(8, "rows to generate for, with 1 and with 4 beams; 0 for none", at_least=0)
    max_batch_size: int = flag(1024, "search for the largest batch that fits up to this; 0 for no search", at_least=0)
    timeout: int = flag(900, "seconds that one run may take", at_least=1)

    def cells(self) -> list[Cell]:
        """List the cells to run. Every workload also runs on one device, which the other cells are held against."""
        layouts = [("single", 1)] + [
            (strategy, count)
            for count in self.devices
            for strategy in self.strategies
            if strategy != "single" and (count > 1 or strategy not in _NEED_SEVERAL)
        ]
        return [Cell(workload, *layout) for workload in self.workloads for layout in layouts]

    def ranks(self, cell: Cell) -> int:
        if cell.strategy == "mp" and self.on_gpus:
            return max(1, cell.devices // int(self.workloads[cell.workload].get("pipeline_stages", cell.devices)))
        return 1 if cell.strategy == DATA_PARALLEL else cell.devices

    def flags(self, cell: Cell) -> Flags:
        """A cell's flags for `train`. A strategy that is not a preset is a DeepSpeed file."""
        given = self.workloads[cell.workload]
        flags = {name: value for name, value in given.items() if cell.strategy in _ONLY_FOR.get(name, (cell.strategy,))}
        if cell.devices == 1 or cell.strategy in _WITHOUT_REPLICAS:
            flags = {name: value for name, value in flags.items() if name not in AMONG_REPLICAS}
        # Losses are compared, so all dropout is off.
        flags.pop("lora_dropout", None)
        if cell.strategy == "mp" and "device_map" not in flags:
            flags.setdefault("pipeline_stages", cell.devices)
        name = "single" if cell.strategy == DATA_PARALLEL else cell.strategy
        flags |= {"strategy": name} if name in PRESETS else {"deepspeed": name}
        return flags | TIMED_RUN | {"disable_dropout": True, "use_cpu": not self.on_gpus}


def without_sources(flags: Flags) -> Flags:
    """The flags without those that name data or say how to read it, for made-up rows to take its place."""
    about_sources = flags_of(DataSettings).keys() - _FOR_ANY_ROWS
    return {name: value for name, value in flags.items() if name not in about_sources}


def is_on_disk(name: str, folder: Path = Path()) -> bool:
    """Whether a name is that of a file or a folder, or a pattern that matches some, when it starts at this folder."""
    return os.path.exists(folder / name) or any(glob.iglob(name, root_dir=folder, recursive=True))


def make_suite(
    workloads: dict[str, Flags], strategies: list[str], devices: list[int], gpus: int, options: dict[str, int]
) -> Suite:
    """Check a suite and fill in its defaults.

    `gpus` is how many there are to use. Empty lists get what suits the machine.
    """
    devices = sorted(set(devices)) or [gpus or 2]
    if devices[0] < 1 or devices[-1] > gpus > 0:
        most = f" to {gpus}, the GPUs that are visible" if gpus else " up"
        raise UserError(f"--devices has {devices[0] if devices[0] < 1 else devices[-1]}. Give counts from 1{most}.")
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
    usual = [name for name in _USUAL if gpus or name != DATA_PARALLEL]
    complete = {name: _with_global_batch(_checked(flags), devices[-1]) for name, flags in workloads.items()}
    return Suite(complete, list(dict.fromkeys(strategies)) or usual, devices, gpus > 0, **options)


def _checked(flags: Flags) -> Flags:
    for name in (*flags_with(Fact.FULL_RUN), "strategy", "deepspeed", "devices"):
        if name in flags:
            raise UserError(f"The benchmark sets --{name} itself. Drop it; see `ds-toolkit benchmark --help`.")
    if not (flags.get("model_name_or_path") or flags.get("config_name")):
        raise UserError("A workload has no model. Give it a model_name_or_path or a config_name.")
    return flags


def _with_global_batch(flags: Flags, devices: int) -> Flags:
    """Give every cell the same global batch, where `train` would let it grow with the devices."""
    if "global_batch_size" in flags:
        return flags
    batch = flags.get("per_device_train_batch_size", Settings.per_device_train_batch_size)
    rows = batch * flags.get("gradient_accumulation_steps", 1) * devices
    return {name: flags[name] for name in flags if name != "gradient_accumulation_steps"} | {"global_batch_size": rows}


OPTIONS = flags_of(Suite)


def as_record(suite: Suite) -> dict[str, Any]:
    """The suite as JSON, with models and data by their last names, so that it is the same wherever the files lie."""

    def short(flags: Flags) -> Flags:
        return with_paths(flags, lambda name: Path(name).name if is_on_disk(name) else name)

    return asdict(suite) | {"workloads": {name: short(flags) for name, flags in suite.workloads.items()}}
