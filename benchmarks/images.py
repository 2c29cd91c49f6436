"""SmolVLM on scikit-learn's handwritten digits: what it learns, its speed beside TRL, and the memory.

It prints Markdown. Each part can be named alone: learning, speed or memory.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import peft
import pyarrow.parquet
import torch
import transformers
from PIL import Image
from qlora import Clock
from sklearn.datasets import load_digits

from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.utils import hardware

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "Which digit is this? Answer with the digit alone."
# One tile of half the usual side, where the processor would make 17 of an image of any size.
_SIDE = {"longest_edge": 256}
PROCESSOR = {"do_image_splitting": False, "size": _SIDE, "max_image_size": _SIDE, "image_seq_len": 16}
TRAINING_ROWS, HELD_OUT_ROWS, STEP_ROWS, RANK, TIMED_STEPS, UNTIMED_STEPS = 384, 100, 16, 16, 5, 2
RECIPE = {"learning_rate": 1e-3, "save_strategy": "no", "disable_tqdm": True, "bf16": False}


def _write_digits(folder: Path) -> None:
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target)).tolist()
    for split, numbers in {"train": order[:TRAINING_ROWS], "test": order[-HELD_OUT_ROWS:]}.items():
        with (folder / f"{split}.jsonl").open("w") as file:
            for at in numbers:
                Image.fromarray((255 - digits.images[at] * 255 / 16).astype(np.uint8)).save(folder / f"{at}.png")
                print(
                    json.dumps({"image": f"{at}.png", "question": QUESTION, "answer": str(digits.target[at])}),
                    file=file,
                )


def _command(command: str, **values: Any) -> None:
    words = [f"--{name}={json.dumps(value) if isinstance(value, dict) else value}" for name, value in values.items()]
    subprocess.run([sys.executable, "-m", "ds_toolkit", command, *words], check=True, stdout=sys.stderr)


def learning(folder: Path) -> None:
    common = {"model_name_or_path": MODEL, "processor_kwargs": PROCESSOR, "devices": 2, "do_predict": True}
    common |= {"test_file": folder / "test.jsonl", "generation_max_length": 8, "disable_tqdm": True, "bf16": False}
    _command("evaluate", output_dir=folder / "before", **common)
    training = {"train_file": folder / "train.jsonl", "lora_rank": RANK, "global_batch_size": STEP_ROWS}
    _command("train", output_dir=folder / "after", num_train_epochs=1, **RECIPE | common | training)
    print("| | Exact match | The first digit in the answer is right |\n|---|--:|--:|")
    for name in ("before", "after"):
        rows = [*map(json.loads, (folder / name / "predictions.jsonl").read_text().splitlines())]
        exact = np.mean([row["prediction"] == row["answer"] for row in rows])
        named = np.mean([re.findall(r"\d", row["prediction"])[:1] == [row["answer"]] for row in rows])
        print(f"| {name} | {exact:.0%} | {named:.0%} |")
    plan = json.loads((folder / "after" / "run.json").read_text())["plan"]
    predicted, measured = (plan[f"{kind}_peak_bytes"] / 2**20 for kind in ("predicted", "measured"))
    print(f"\nThe peak of tensors was {measured:,.0f} MiB, and {predicted:,.0f} were predicted.\n", flush=True)


def _trl(folder: Path, recipe: dict[str, Any]) -> Any:
    import trl

    world = launch.join_world(Settings(), PRESETS["ddp"])
    rows = [
        {"images": [str(folder / row["image"])], "prompt": [{"role": "user", "content": row["question"]}]}
        | {"completion": [{"role": "assistant", "content": row["answer"]}]}
        for row in map(json.loads, (folder / "train.jsonl").read_text().splitlines())
    ]
    table = datasets.Dataset.from_list(rows).cast_column("images", datasets.List(datasets.Image(mode="RGB")))
    recipe |= {"gradient_accumulation_steps": STEP_ROWS // recipe["per_device_train_batch_size"] // world.size}
    recipe |= {"use_cpu": world.device.type == "cpu", "report_to": "none", "max_length": None}
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    adapter = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj")
    return trl.SFTTrainer(
        peft.get_peft_model(model, adapter),
        trl.SFTConfig(tempfile.mkdtemp(), **recipe),
        train_dataset=table,
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, **PROCESSOR),
    )


def measure(tool: str, micro_batch: int, folder: str) -> list[float]:
    """Rows a second, and the largest peak of a rank's process in MiB."""

    def run(trainer: Any) -> list[float]:
        trainer.add_callback(clock := Clock())
        trainer.train()
        peaks: list[Any] = [None] * 2
        torch.distributed.all_gather_object(peaks, hardware.process_peak_bytes(trainer.args.device))
        return [TIMED_STEPS * STEP_ROWS / (clock.ends[-1] - clock.ends[UNTIMED_STEPS - 1]), max(peaks) / 2**20]

    recipe = RECIPE | {"max_steps": TIMED_STEPS + UNTIMED_STEPS, "per_device_train_batch_size": micro_batch}
    recipe |= {"activation_checkpointing": False, "logging_strategy": "no"}
    if tool == "TRL":
        return run(_trl(Path(folder), recipe))
    flags = {"model_name_or_path": MODEL, "train_file": f"{folder}/train.jsonl", "processor_kwargs": PROCESSOR}
    with trainer_for(
        recipe | flags | {"strategy": "ddp", "lora_rank": RANK, "global_batch_size": STEP_ROWS}
    ) as trainer:
        return run(trainer)


def speed(folder: Path) -> None:
    print("| Tool | Micro-batch | Rows/s | Peak of a rank's process, MiB |\n|---|--:|--:|--:|")
    launcher, log = Launcher(len(hardware.visible_gpus()) > 1, 2), folder / "log"
    for micro_batch in (8, 4):
        for tool in ("ds_toolkit", "TRL"):
            outcome = launcher.run("images:measure", [tool, micro_batch, str(folder)], 2, 1800, log)
            if outcome["status"] != "ok":
                sys.exit(outcome["reason"] + (log.read_text() if log.exists() else ""))
            print(f"| {tool} | {micro_batch} | {outcome['value'][0]:.2f} | {outcome['value'][1]:,.0f} |", flush=True)


def memory(folder: Path) -> None:
    """An epoch of a tiny model, on noise of 48 KiB an image that is stored in Parquet."""
    from tests.support import vision

    def noise(seed: int) -> bytes:
        Image.fromarray(np.random.RandomState(seed).randint(0, 256, (128, 128, 3), np.uint8)).save(
            data := io.BytesIO(), "png"
        )
        return data.getvalue()

    print("\n| Images | Peak of the process, MiB |\n|--:|--:|")
    flags = {"model_name_or_path": vision.save(folder / "tiny", "llava"), "num_train_epochs": 1, "strategy": "single"}
    for count in (1000, 10_000):
        schema = pyarrow.schema({"image": pyarrow.binary(), "question": pyarrow.string(), "answer": pyarrow.string()})
        # A few at a time, since a child starts with its parent's peak.
        with pyarrow.parquet.ParquetWriter(path := folder / f"{count}.parquet", schema) as writer:
            for start in range(0, count, 100):
                rows = [
                    {"image": noise(at), "question": "What?", "answer": str(at)} for at in range(start, start + 100)
                ]
                writer.write_table(pyarrow.Table.from_pylist(rows, schema))
        _command("train", train_file=path, output_dir=folder / str(count), global_batch_size=64, **RECIPE | flags)
        peak = json.loads((folder / str(count) / "run.json").read_text())["ranks"][0]["peak_resident_bytes"]
        print(f"| {count:,} | {peak / 2**20:,.0f} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (learning, speed, memory)}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HF_DATASETS_CACHE"] = f"{folder}/cache"
        _write_digits(Path(folder))
        for name in sys.argv[1:] or parts:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
