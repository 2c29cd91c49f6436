"""One way to train a workload, as it runs on each rank."""

import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from peers import operators
from peers.workloads import GLOBAL_BATCH, LEARNING_RATE, MAX_LENGTH, WORKLOADS, Row

from ds_toolkit import hardware, launch
from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.compat.startup import init_deepspeed
from ds_toolkit.settings import Settings
from ds_toolkit.strategy import PRESETS
from ds_toolkit.world import World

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
    # "rebalance" (batch_rebalance), "flatten" (a micro-batch as one sequence), "recompute=N" (activation
    # checkpointing of every N-th block), "profile" (time by operator, which slows the arm a little).
    options: tuple[str, ...] = ()

    @classmethod
    def named(cls, name: str) -> "Arm":
        workload, strategy, tool, micro_batch, *options = name.split("/")
        return cls(workload, strategy, tool, int(micro_batch), tuple(options))

    @property
    def ranks(self) -> int:
        return 1 if self.strategy == "single" else 2


class Epochs(transformers.TrainerCallback):
    """The first epoch warms up, on the ends of the rows. The second is timed, until the slower rank is done."""

    def __init__(self, world: World, arm: Arm) -> None:
        self.world, self.begun, self.started, self.seconds = world, 0, 0.0, 0.0
        self.profiler = torch.profiler.profile() if "profile" in arm.options else None

    def _now(self) -> float:
        hardware.synchronise([self.world.device])
        self.world.gather(None)
        return time.perf_counter()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self.profiler and self.begun:
            self.profiler.start()
        self.begun, self.started = self.begun + 1, self._now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self.seconds = self._now() - self.started
        if self.profiler and self.begun > 1:
            self.profiler.stop()

    def shortening(self, collate: Callable[[list[Row]], Any]) -> Callable[[list[Row]], Any]:
        def short(row: Row) -> Row:
            return {**row, **{key: row[key][-_WARM_UP_TOKENS:] for key in ("input_ids", "labels")}}

        return lambda rows: collate(list(map(short, rows)) if self.begun == 1 else rows)


def measure(name: str, rows: list[Row]) -> dict[str, Any]:
    arm = Arm.named(name)
    epochs = _toolkit(arm, rows) if arm.tool == "toolkit" else _peer(arm, rows)
    return {
        "tokens_per_second": WORKLOADS[arm.workload].tokens(rows) / epochs.seconds,
        "peak_bytes": max(epochs.world.gather(hardware.process_peak_bytes(epochs.world.device))),
        "shares": epochs.profiler and operators.shares(epochs.profiler, epochs.seconds),
    }


def _recipe(arm: Arm) -> dict[str, Any]:
    every = next((int(option.partition("=")[2]) for option in arm.options if option.startswith("recompute=")), 0)
    recomputing = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"every_n_layers": every}}
    return (recomputing if every else {}) | {
        "per_device_train_batch_size": arm.micro_batch,
        "num_train_epochs": 2,
        "learning_rate": LEARNING_RATE,
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "bf16": False,
    }


def _toolkit(arm: Arm, rows: list[Row]) -> Epochs:
    folder = datasets.config.HF_DATASETS_CACHE = Path(tempfile.mkdtemp())
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = _recipe(arm) | {
        "model_name_or_path": WORKLOADS[arm.workload].model,
        "train_file": str(folder / "rows.jsonl"),
        "strategy": arm.strategy,
        "global_batch_size": GLOBAL_BATCH,
        "max_length": MAX_LENGTH,
    }
    with trainer_for(flags) as trainer:
        epochs, task = Epochs(trainer.job.world, arm), trainer.job.task
        task.collate = epochs.shortening(task.collate)
        trainer.add_callback(epochs)
        trainer.train()
    return epochs


def _peer(arm: Arm, rows: list[Row]) -> Epochs:
    """The toolkit only forms the process group. Threads, cores and huge pages are the same for all."""
    workload, world = WORKLOADS[arm.workload], launch.join_world(Settings(), PRESETS[arm.strategy])
    recipe = _recipe(arm) | {
        "output_dir": tempfile.mkdtemp(),
        "gradient_accumulation_steps": GLOBAL_BATCH // arm.micro_batch // world.size,
        "train_sampling_strategy": "batch_rebalance" if "rebalance" in arm.options else "random",
        "use_cpu": world.device.type == "cpu",
        "report_to": "none",
    }
    if arm.strategy in _USUAL_ZERO:
        init_deepspeed()
        zero = _USUAL_ZERO[arm.strategy] | {"overlap_comm": True, "contiguous_gradients": True}
        recipe["deepspeed"] = {"zero_optimization": zero} | dict.fromkeys(_BATCH_KEYS, "auto")
    epochs, flattens = Epochs(world, arm), "flatten" in arm.options
    tokenizer = transformers.AutoTokenizer.from_pretrained(workload.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def model() -> Any:
        """After the arguments, so that ZeRO-3 shards it as it loads."""
        kind = transformers.AutoModelForSeq2SeqLM if workload.is_seq2seq else transformers.AutoModelForCausalLM
        return kind.from_pretrained(workload.model, dtype=torch.float32)

    if arm.tool == "trl":
        import trl

        arguments = trl.SFTConfig(**recipe, padding_free=flattens, max_length=None)
        table = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(model(), arguments, train_dataset=table, processing_class=tokenizer)
    else:
        arguments = transformers.TrainingArguments(**recipe)
        padding, flattening = transformers.DataCollatorForSeq2Seq(tokenizer), transformers.DataCollatorWithFlattening()
        trainer = transformers.Trainer(model(), arguments, flattening if flattens else padding, rows)
    if trainer.accelerator.num_processes != world.size:
        raise RuntimeError("accelerate does not count the ranks, and would train them apart.")
    trainer.data_collator = epochs.shortening(trainer.data_collator)
    trainer.add_callback(epochs)
    trainer.train()
    return epochs
