"""One way to train a workload, and its settings for each tool. LLaMA-Factory's environment imports this too."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from peers.workloads import LEARNING_RATE, Row, Workload

from ds_toolkit.compat.startup import init_deepspeed
from ds_toolkit.distributed.world import World

_ORDERS = {"rebalance": "batch_rebalance", "group": "group_by_length"}
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
_SIZE_KEYS = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
# As in the files that transformers' manual gives.
_USUAL_ZERO = {
    "zero2": {"stage": 2, "reduce_bucket_size": 5e8, "allgather_bucket_size": 5e8},
    "zero3": {"stage": 3} | dict.fromkeys(_SIZE_KEYS, "auto"),
}


@dataclass(frozen=True)
class Arm:
    workload: str
    strategy: str
    # "trainer", "trl", "llamafactory", "toolkit", or "earlier" for the toolkit in another checkout.
    tool: str
    # In rows. "auto" in an arm's name gives None, which leaves the size to the toolkit's planner.
    micro_batch: int | None = 4
    # "rebalance" (batch_rebalance), "group" (group_by_length), "flatten" (a micro-batch as one sequence),
    # "recompute=N" (activation checkpointing of every N-th block), "pack" (TRL's packing, or LLaMA-Factory's
    # neat_packing), "precompute" (TRL's reference beforehand), "continuous" (TRL's sampling by continuous batching),
    # "compile", "liger", and "profile" (time by operator, which slows the arm a little). The toolkit also has "apart"
    # (no shared prefixes), "selective" (selective checkpointing) and "coalesce" (one gradient exchange a step). The
    # planner decides on the last two if the micro-batch is "auto".
    options: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> "Arm":
        workload, strategy, tool, micro_batch, *options = name.split("/")
        return cls(workload, strategy, tool, None if micro_batch == "auto" else int(micro_batch), tuple(options))

    @property
    def ranks(self) -> int:
        return 1 if self.strategy == "single" else 2

    @property
    def order(self) -> str:
        """A peer's `train_sampling_strategy`."""
        return next((_ORDERS[each] for each in self.options if each in _ORDERS), "random")


def _recipe(arm: Arm, workload: Workload) -> dict[str, Any]:
    every = next((int(option.partition("=")[2]) for option in arm.options if option.startswith("recompute=")), 0)
    return ({"activation_checkpointing_kwargs": {"every_n_layers": every}} if every else {}) | {
        # TRL would recompute unless it is told not to.
        "activation_checkpointing": bool(every),
        "per_device_train_batch_size": arm.micro_batch,
        # `Epochs` ends the run, after two epochs or three.
        "num_train_epochs": 3,
        "learning_rate": LEARNING_RATE,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "bf16": workload.is_bf16,
        "torch_compile": "compile" in arm.options,
        "use_liger_kernel": "liger" in arm.options,
    }


def toolkit_flags(name: str, workload: Workload, rows: list[Row]) -> dict[str, Any]:
    arm, folder = Arm.named(name), Path(tempfile.mkdtemp())
    datasets.config.HF_DATASETS_CACHE = folder
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = _recipe(arm, workload) | {
        "model_name_or_path": workload.model,
        "train_file": str(folder / "rows.jsonl"),
        "strategy": arm.strategy,
        "global_batch_size": workload.global_batch,
        "max_length": workload.max_length,
        "lora_rank": workload.lora_rank,
        "train_sampling_strategy": "sequential" if workload.is_sequential else "random",
        "share_prefixes": False if "apart" in arm.options else None,
        "coalesce_grad_reduction": "coalesce" in arm.options or None,
        "selective_checkpointing": "selective" in arm.options or None,
        "load_in_4bit": workload.is_4bit,
    }
    # A flag that is not given is left to the planner.
    return {name: value for name, value in flags.items() if value is not None and value is not False} | {
        name: flags[name] for name in ("bf16", "share_prefixes", "torch_compile")
    }


def peer_recipe(arm: Arm, workload: Workload, world: World) -> dict[str, Any]:
    recipe = {"output_dir": tempfile.mkdtemp(), "use_cpu": world.device.type == "cpu", "report_to": "none"}
    if arm.strategy in _USUAL_ZERO:
        init_deepspeed()
        zero = _USUAL_ZERO[arm.strategy] | {"overlap_comm": True, "contiguous_gradients": True}
        recipe["deepspeed"] = {"zero_optimization": zero} | dict.fromkeys(_BATCH_KEYS, "auto")
        recipe["deepspeed"]["bf16"] = {"enabled": "auto"}
    if workload.lora_rank:
        # Around a PeftModel, the Trainer would have DDP search every pass for unused parameters.
        recipe["ddp_find_unused_parameters"] = False
    return _recipe(arm, workload) | recipe
