"""QLoRA beside LoRA and beside TRL's QLoRA: held-out loss, speed and memory. Prints Markdown.

Every arm trains SmolLM2-135M from the same adapter on the same tokens in the same order, under ZeRO-3 on two ranks.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import datasets
import peft
import torch
import transformers
from peers.workloads import MAX_LENGTH, Row, instruction_row

from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.compat.startup import init_deepspeed
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.utils import hardware

MODEL, RANK, STEP_ROWS, MICRO_BATCH = "HuggingFaceTB/SmolLM2-135M", 16, 16, 2
STEPS, UNTIMED_STEPS, HELD_OUT_ROWS = 8, 2, 32
RECIPE = {"learning_rate": 2e-3, "num_train_epochs": 1, "train_sampling_strategy": "sequential", "bf16": False}
RECIPE |= {"per_device_train_batch_size": MICRO_BATCH, "per_device_eval_batch_size": MICRO_BATCH}
RECIPE |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "activation_checkpointing": False}
ARMS = {"LoRA": "lora", "QLoRA": "qlora", "TRL's QLoRA": "trl"}


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def _trl(train: list[Row], folder: str) -> Any:
    import trl

    world = launch.join_world(Settings(), PRESETS["zero3"])
    init_deepspeed()
    zero = {"stage": 3} | dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    arguments = trl.SFTConfig(
        folder,
        **RECIPE,
        gradient_accumulation_steps=STEP_ROWS // MICRO_BATCH // world.size,
        deepspeed={"zero_optimization": zero | {"stage3_param_persistence_threshold": "auto"}}
        | dict.fromkeys(batches, "auto"),
        use_cpu=world.device.type == "cpu",
        max_length=None,
        report_to="none",
    )
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.float32}
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, quantization_config=nf4, dtype=torch.float32)
    torch.manual_seed(arguments.seed)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    return trl.SFTTrainer(
        peft.get_peft_model(model, adapter), arguments, train_dataset=datasets.Dataset.from_list(train)
    )


@torch.no_grad()
def _held_out_loss(model: Any, rows: list[Row], device: torch.device) -> float:
    """The mean over the answers' tokens, by the model's own loss. Every rank computes all of it."""
    total = count = 0.0
    for row in rows:
        learnt = sum(label != -100 for label in row["labels"][1:])
        total += learnt * float(model.eval()(**{key: torch.tensor([row[key]], device=device) for key in row}).loss)
        count += learnt
    return total / count


def measure(arm: str, train: list[Row], held_out: list[Row]) -> dict[str, float]:
    def run(trainer: Any) -> dict[str, float]:
        trainer.add_callback(clock := Clock())
        trainer.train()
        device, tokens = trainer.args.device, sum(len(row["input_ids"]) for row in train[UNTIMED_STEPS * STEP_ROWS :])
        peaks: list[Any] = [None] * 2
        torch.distributed.all_gather_object(peaks, hardware.process_peak_bytes(device))
        return {
            "speed": tokens / (clock.ends[-1] - clock.ends[UNTIMED_STEPS - 1]),
            "peak": max(peaks) / 2**20,
            "weights": sum(each.ds_tensor.nbytes for each in trainer.model.parameters()) / 2**20,
            "loss": _held_out_loss(trainer.model, held_out, device),
        }

    with tempfile.TemporaryDirectory() as folder:
        if arm == "trl":
            return run(_trl(train, folder))
        datasets.config.HF_DATASETS_CACHE, path = Path(folder), Path(folder) / "rows.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in train))
        flags = {"model_name_or_path": MODEL, "train_file": str(path), "strategy": "zero3", "lora_rank": RANK}
        flags |= {"global_batch_size": STEP_ROWS, "max_length": MAX_LENGTH, "load_in_4bit": arm == "qlora"}
        with trainer_for(RECIPE | flags) as trainer:
            return run(trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("alpaca", type=Path, help="a JSON list of rows with instruction, input and output")
    parser.add_argument("--repeats", type=int, default=1)
    flags = parser.parse_args()
    tokenizer, count = transformers.AutoTokenizer.from_pretrained(MODEL), STEPS * STEP_ROWS
    rows = [instruction_row(row, tokenizer) for row in json.loads(flags.alpaca.read_text())[: count + HELD_OUT_ROWS]]
    launcher, runs = Launcher(len(hardware.visible_gpus()) > 1, 2), {name: [] for name in ARMS}
    with tempfile.TemporaryDirectory() as folder:
        for name in [*ARMS] * flags.repeats:
            outcome = launcher.run(
                "qlora:measure", [ARMS[name], rows[:count], rows[count:]], 2, 1800, Path(folder) / "log"
            )
            if outcome["status"] != "ok":
                sys.exit((Path(folder) / "log").read_text())
            print(name, outcome["value"], file=sys.stderr, flush=True)
            runs[name].append(outcome["value"])
    print("| Arm | Held-out loss | Real tokens/s | A rank's shard of the weights, MiB | Peak of its process, MiB |")
    print("|---|--:|--:|--:|--:|")
    for name, values in runs.items():
        loss, *others = (median(each[key] for each in values) for key in ("loss", "speed", "weights", "peak"))
        print(f"| {name} | {loss:.4f} | {' | '.join(f'{figure:,.0f}' for figure in others)} |")


if __name__ == "__main__":
    main()
