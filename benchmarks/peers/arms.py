"""One way to train a workload, as it runs on each rank."""

import json
import math
import os
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
from peers import operators
from peers.varlen import attention_for_packs
from peers.workloads import LEARNING_RATE, MAX_LENGTH, SIDES, Row, Workload

from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.compat.startup import init_deepspeed
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.world import World
from ds_toolkit.models.liger import require_liger
from ds_toolkit.utils import hardware

_ORDERS = {"rebalance": "batch_rebalance", "group": "group_by_length"}
_WARM_UP_TOKENS = 16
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
    # "trainer", "trl" or "toolkit".
    tool: str
    micro_batch: int = 4
    # "rebalance" (batch_rebalance), "group" (group_by_length), "flatten" (a micro-batch as one sequence),
    # "recompute=N" (activation checkpointing of every N-th block), "pack" (TRL's packing), "precompute" (TRL's
    # reference beforehand), "continuous" (TRL's sampling by continuous batching), "compile", "liger", and "profile"
    # (time by operator, which slows the arm a little). The toolkit also has "apart" (no shared prefixes) and
    # "coalesce" (one gradient exchange a step, which `train` turns on by its plan).
    options: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> "Arm":
        workload, strategy, tool, micro_batch, *options = name.split("/")
        return cls(workload, strategy, tool, int(micro_batch), tuple(options))

    @property
    def ranks(self) -> int:
        return 1 if self.strategy == "single" else 2


class Epochs(transformers.TrainerCallback):
    """The first epoch warms up, perhaps on the ends of the rows. The second is timed, until the slower rank is done."""

    def __init__(self, world: World, arm: Arm, workload: Workload) -> None:
        self.shortens = not (workload.warms_up_in_full or "compile" in arm.options)
        # A reference that is computed beforehand counts towards the timed epoch.
        self.warm_up_seconds = self.reference_seconds = 0.0
        self.world, self.begun, self.started, self.seconds = world, 0, 0.0, 0.0
        self.profiler = torch.profiler.profile() if "profile" in arm.options else None

    def _now(self) -> float:
        hardware.synchronise([self.world.device])
        self.world.barrier()
        return time.perf_counter()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self.profiler and self.begun:
            self.profiler.start()
        if not self.begun and self.world.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        self.warm_up_seconds = self.seconds
        self.begun, self.started = self.begun + 1, self._now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds = self._now() - self.started
        if self.profiler and self.begun > 1:
            self.profiler.stop()

    def shortening(self, collate: Callable[[list[Row]], Any]) -> Callable[[list[Row]], Any]:
        def short(row: Row) -> Row:
            ends = {
                key: row[key][-_WARM_UP_TOKENS:] for key in row.keys() & {"input_ids", "labels", "prompt_ids", *SIDES}
            }
            ends |= {"source_size": len(ends["input_ids"])} if "source_size" in row else {}
            return {key: value for key, value in row.items() if key != "shared"} | ends

        return lambda rows: collate(list(map(short, rows)) if self.begun == 1 and self.shortens else rows)


def measure(name: str, workload: Workload, rows: list[Row]) -> dict[str, Any]:
    arm = Arm.named(name)
    epochs, figures = _toolkit(name, workload, rows) if arm.tool == "toolkit" else _peer(arm, workload, rows)
    return figures | {
        "tokens_per_second": workload.tokens(rows) / (epochs.seconds + epochs.reference_seconds),
        "reference_seconds": epochs.reference_seconds,
        "warm_up_seconds": epochs.warm_up_seconds,
        "peak_bytes": max(epochs.world.gather(hardware.process_peak_bytes(epochs.world.device))),
        "shares": epochs.profiler and operators.shares(epochs.profiler, epochs.seconds),
        "kernels": epochs.profiler and operators.kernels(epochs.profiler, epochs.seconds),
    }


def _recipe(arm: Arm, workload: Workload) -> dict[str, Any]:
    every = next((int(option.partition("=")[2]) for option in arm.options if option.startswith("recompute=")), 0)
    return ({"activation_checkpointing_kwargs": {"every_n_layers": every}} if every else {}) | {
        # TRL would recompute unless it is told not to.
        "activation_checkpointing": bool(every),
        "per_device_train_batch_size": arm.micro_batch,
        "num_train_epochs": 2,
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
    return _recipe(arm, workload) | {
        "model_name_or_path": workload.model,
        "train_file": str(folder / "rows.jsonl"),
        "strategy": arm.strategy,
        "global_batch_size": workload.global_batch,
        "max_length": workload.max_length,
        "lora_rank": workload.lora_rank,
        "train_sampling_strategy": "sequential" if workload.is_sequential else "random",
        "share_prefixes": False if "apart" in arm.options else None,
        "coalesce_grad_reduction": "coalesce" in arm.options or None,
    }


def _toolkit(name: str, workload: Workload, rows: list[Row]) -> tuple[Epochs, dict[str, Any]]:
    with trainer_for(toolkit_flags(name, workload, rows)) as trainer:
        epochs, task = Epochs(trainer.job.world, Arm.named(name), workload), trainer.job.task
        task.collate = epochs.shortening(task.collate)
        trainer.add_callback(epochs)
        loss = trainer.train().training_loss
        epochs.reference_seconds = max(trainer.job.world.gather(trainer.reference.seconds))
        facts = {"fast_paths": trainer.fast_paths(), "graphs_compiled": trainer.meter.graphs_compiled}
        return epochs, facts | {"loss": loss, "tensor_peak_bytes": trainer.meter.peak_bytes()}


def _batching(arm: Arm, workload: Workload, rows: list[Row], ranks: int) -> dict[str, int]:
    """Packs are not rows, so a step gets as many as hold its rows' tokens, in even micro-batches."""
    if "pack" not in arm.options:
        return {"gradient_accumulation_steps": workload.global_batch // arm.micro_batch // ranks}
    packs = workload.tokens(rows) / len(rows) * workload.global_batch / MAX_LENGTH / ranks
    count = math.ceil(packs / arm.micro_batch)
    return {"gradient_accumulation_steps": count, "per_device_train_batch_size": math.ceil(packs / count)}


def peer_recipe(arm: Arm, workload: Workload, world: World) -> dict[str, Any]:
    recipe = {"output_dir": tempfile.mkdtemp(), "use_cpu": world.device.type == "cpu", "report_to": "none"}
    if arm.strategy in _USUAL_ZERO:
        init_deepspeed()
        zero = _USUAL_ZERO[arm.strategy] | {"overlap_comm": True, "contiguous_gradients": True}
        recipe["deepspeed"] = {"zero_optimization": zero} | dict.fromkeys(_BATCH_KEYS, "auto")
    return _recipe(arm, workload) | recipe


def _peer(arm: Arm, workload: Workload, rows: list[Row]) -> tuple[Epochs, dict[str, Any]]:
    """The toolkit only forms the process group. Threads, cores and huge pages are the same for all."""
    world = launch.join_world(Settings(), PRESETS[arm.strategy])
    recipe = peer_recipe(arm, workload, world) | _batching(arm, workload, rows, world.size)
    recipe |= {
        "train_sampling_strategy": next((_ORDERS[each] for each in arm.options if each in _ORDERS), "random"),
    }
    if "liger" in arm.options:
        require_liger(world.device)
    if "compile" in arm.options:
        # Block by block, as ours. A whole 8B model would compile for longer than its arm may take.
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "true"
    epochs, flattens = Epochs(world, arm, workload), "flatten" in arm.options
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    if workload.has_pairs:
        trainer = _dpo_trainer(arm, workload, rows, recipe, tokenizer, epochs)
    elif arm.tool == "trl":
        import trl

        packing = {"packing": True, "max_length": MAX_LENGTH} if "pack" in arm.options else {"max_length": None}
        arguments = trl.SFTConfig(**recipe, **packing, padding_free=flattens)
        table = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(peer_model(arm, workload), arguments, train_dataset=table, processing_class=tokenizer)
    else:
        arguments = transformers.TrainingArguments(**recipe)
        padding, flattening = transformers.DataCollatorForSeq2Seq(tokenizer), transformers.DataCollatorWithFlattening()
        trainer = transformers.Trainer(peer_model(arm, workload), arguments, flattening if flattens else padding, rows)
    if trainer.accelerator.num_processes != world.size:
        raise RuntimeError("accelerate does not count the ranks, and would train them apart.")
    trainer.data_collator = epochs.shortening(trainer.data_collator)
    trainer.add_callback(epochs)
    loss, on_gpu = trainer.train().training_loss, world.device.type == "cuda"
    return epochs, {"loss": loss, "tensor_peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else None}


def _dpo_trainer(
    arm: Arm, workload: Workload, rows: list[Row], recipe: dict[str, Any], tokenizer: Any, epochs: Epochs
) -> Any:
    import trl

    class OnTokens(trl.DPOTrainer):
        def _prepare_dataset(self, table: Any, *_: Any) -> Any:
            return table

        def _precompute_ref_logps(self, table: Any, *arguments: Any) -> Any:
            started = time.perf_counter()
            scored = super()._precompute_ref_logps(table, *arguments)
            epochs.reference_seconds = max(epochs.world.gather(time.perf_counter() - started))
            return scored

    precomputes = "precompute" in arm.options
    arguments = trl.DPOConfig(
        **recipe, max_length=None, precompute_ref_log_probs=precomputes, remove_unused_columns=False
    )
    # For group_by_length. The reference is computed in the table's order, so sorting spares it padding too.
    lengths = [len(row["prompt_ids"]) + max(len(row[side]) for side in SIDES) for row in rows]
    table = datasets.Dataset.from_list(rows).add_column("length", lengths).sort("length")
    # TRL keeps the reference beside the table's file, where all ranks must find it.
    table.save_to_disk(folder := recipe["output_dir"])
    table = datasets.load_from_disk(epochs.world.gather(folder)[0])
    reference = None if precomputes else peer_model(arm, workload)
    return OnTokens(peer_model(arm, workload), reference, arguments, train_dataset=table, processing_class=tokenizer)


def peer_model(arm: Arm, workload: Workload) -> Any:
    """Call this after the arguments exist, so that ZeRO-3 shards the model as it loads. Trained weights are fp32."""
    kind = transformers.AutoModelForSeq2SeqLM if workload.is_seq2seq else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(
        workload.model,
        dtype=torch.bfloat16 if workload.is_bf16 and workload.lora_rank else torch.float32,
        attn_implementation=attention_for_packs() if "pack" in arm.options else None,
        # Hub kernels would need a network.
        use_kernels=False,
    )
    if rank := workload.lora_rank:
        adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        return peft.get_peft_model(model, adapter)
    return model
