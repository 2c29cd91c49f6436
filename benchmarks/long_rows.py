"""The longest row that trains under one memory limit, beside the stock Trainer and the plan. Prints Markdown.

Every arm takes two steps under ZeRO-3 with activation checkpointing, on one row for each replica, all of it learnt.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from peers.arms import Arm, peer_recipe
from peers.workloads import Workload

from ds_toolkit.bench.rows import write_rows
from ds_toolkit.bench.suite import SUITES
from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.config.settings import Settings, parse_size
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.errors import OutOfMemoryError
from ds_toolkit.planner.search import largest_batch
from ds_toolkit.utils import hardware

STOCK, _POSITIONS, _FIRST_TRY = "stock Trainer", 2**22, 512
_TILED, _OFFLOADED = {"tiled_mlp": True}, {"tiled_mlp": True, "activation_offloading": True}
ARMS: dict[str, dict[str, Any] | None] = {
    STOCK: None,
    "ds_toolkit": {},
    "with `--tiled_mlp`": _TILED,
    "and `--activation_offloading`": _OFFLOADED,
    "and `--sequence_parallel 2`": _OFFLOADED | {"sequence_parallel": 2},
}


def _stock(flags: dict[str, Any]) -> int:
    """The peak of the stock Trainer's tensors, counted as --memory_limit counts ours."""
    world, limit = launch.join_world(Settings(), PRESETS["zero3"]), parse_size(flags["memory_limit"], "--memory_limit")
    recipe = peer_recipe(Arm("", "zero3", "trainer", 1, ("recompute=1",)), Workload("", "", False), world)
    arguments = transformers.TrainingArguments(**recipe | {"max_steps": 2, "bf16": flags["bf16"]})
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(flags["config_name"]))
    rows = [*map(json.loads, Path(flags["train_file"]).read_text().splitlines())]
    trainer, ledger = transformers.Trainer(model, arguments, transformers.default_data_collator, rows), TensorLedger()

    class Start(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            ledger.restart_peak()

    trainer.add_callback(Start())
    with ExitStack() as watch:
        if world.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(min(1, limit / hardware.memory_bytes(world.device, 1)))
        else:
            watch.enter_context(ledger)
        try:
            trainer.train()
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(str(error)) from error
    peak = max(world.gather(ledger.peak_bytes(()) if world.device.type == "cpu" else torch.cuda.max_memory_allocated()))
    if peak > limit:
        raise OutOfMemoryError(f"tensors took {peak} bytes")
    return peak


def attempt(is_stock: bool, flags: dict[str, Any], length: int) -> int:
    """Train on rows of this length, and return the peak."""
    folder = datasets.config.HF_DATASETS_CACHE = Path(tempfile.mkdtemp())
    rows = write_rows(folder / "rows.jsonl", [(1, length - 1)] * 2 * flags["global_batch_size"], 2048, False)
    flags = flags | {"train_file": rows, "max_length": length}
    if is_stock:
        return _stock(flags)
    with trainer_for(flags | {"max_steps": 2, "save_strategy": "no", "disable_tqdm": True}) as trainer:
        trainer.train()
        return max(trainer.job.world.gather(trainer.meter.peak_bytes()))


def predicted(flags: dict[str, Any], ranks: int) -> int:
    words = [f"--{name}={value}" for name, value in (flags | {"devices": ranks, "max_length": _FIRST_TRY}).items()]
    plan = subprocess.run([sys.executable, "-m", "ds_toolkit", "plan", "--json", *words], stdout=subprocess.PIPE)
    return json.loads(plan.stdout)["candidates"][0]["longest_row"]


def longest(launcher: Launcher, flags: dict[str, Any], ranks: int, start: int | None, log: Path) -> int:
    def run(length: int) -> Any:
        outcome = launcher.run("long_rows:attempt", [start is None, flags, length], ranks, 3600, log)
        print(ranks, length, outcome, file=sys.stderr, flush=True)
        if outcome["status"] not in ("ok", "out of memory"):
            sys.exit(log.read_text() if log.exists() else outcome["reason"])
        return outcome

    limit = parse_size(flags["memory_limit"], "--memory_limit")
    return largest_batch(run, limit, start or _FIRST_TRY, _POSITIONS, is_near=bool(start))["rows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=SUITES / "models" / "llama-5m.json")
    parser.add_argument("--memory_limit", default="192MB")
    given, gpus = parser.parse_args(), len(hardware.visible_gpus())
    print("| Ranks | Arm | Longest row | Against stock | Predicted | Error |\n|--:|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        config, launcher = Path(folder) / "config.json", Launcher(gpus > 0, 2)
        config.write_text(json.dumps(json.loads(given.config.read_text()) | {"max_position_embeddings": _POSITIONS}))
        common = {"config_name": str(config), "memory_limit": given.memory_limit, "bf16": gpus > 0, "strategy": "zero3"}
        common |= {"activation_checkpointing": True, "per_device_train_batch_size": 1}
        for ranks in (1, 2)[: gpus or 2]:
            found: dict[str, int] = {}
            for name, options in ARMS.items():
                if replicas := ranks // (options or {}).get("sequence_parallel", 1):
                    flags = common | (options or {}) | {"global_batch_size": replicas}
                    plan = None if options is None else predicted(flags, ranks)
                    found[name] = length = longest(launcher, flags, ranks, plan, Path(folder) / "log")
                    beside = " | " if plan is None else f"{plan:,} | {plan / length - 1:+.1%}"
                    print(f"| {ranks} | {name} | {length:,} | {length / found[STOCK]:.1f}x | {beside} |", flush=True)


if __name__ == "__main__":
    main()
