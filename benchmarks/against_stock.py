"""Real tokens per second under ZeRO-3 on two ranks: this toolkit against the stock Trainer, one after the other.

python benchmarks/against_stock.py ALPACA.json
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from workload import EPOCHS, GLOBAL_BATCH, LEARNING_RATE, MAX_LENGTH, MICRO_BATCH, MODEL, ROWS

from ds_toolkit.launch import free_port

ROOT = Path(__file__).parents[1]


def write_tokenised_rows(alpaca_file: Path, path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with path.open("w") as file:
        for row in json.loads(alpaca_file.read_text())[:ROWS]:
            prompt = tokenizer(f"{row['instruction']}\n{row['input']}".strip() + "\n").input_ids
            answer = [*tokenizer(row["output"]).input_ids, tokenizer.eos_token_id]
            tokens, labels = prompt + answer, [-100] * len(prompt) + answer
            print(json.dumps({"input_ids": tokens[:MAX_LENGTH], "labels": labels[:MAX_LENGTH]}), file=file)


def launch(script: Path, *arguments: object) -> None:
    command = ["deepspeed", "--num_gpus", 2, "--master_port", free_port(), script, *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(list(map(str, command)), env=environment, stdout=sys.stderr, check=True, timeout=1800)


def stock(rows: Path) -> dict[str, Any]:
    result = rows.with_name("stock.json")
    launch(ROOT / "benchmarks" / "stock_trainer.py", rows, result)
    return dict(json.loads(result.read_text()))


def toolkit(rows: Path) -> dict[str, Any]:
    flags = {
        "deepspeed": ROOT / "ds_configs" / "zero3.json",
        "model_name_or_path": MODEL,
        "train_file": rows,
        "output_dir": rows.with_name("run"),
        "global_batch_size": GLOBAL_BATCH,
        "per_device_train_batch_size": MICRO_BATCH,
        "max_length": MAX_LENGTH,
        "num_train_epochs": EPOCHS,
        "learning_rate": LEARNING_RATE,
        "save_strategy": "no",
        "logging_strategy": "epoch",
        "bf16": False,
    }
    launch(ROOT / "train.py", *(f"--{name}={value}" for name, value in flags.items()))
    last_epoch = json.loads((rows.with_name("run") / "metrics.jsonl").read_text().splitlines()[-1])
    record = json.loads((rows.with_name("run") / "run.json").read_text())
    return {
        "tokens_per_second": last_epoch["tokens"] / last_epoch["seconds"],
        "peak_resident_bytes": record["ranks"][0]["peak_resident_bytes"],
        "hardware": record["hardware"]["device_name"],
    }


def main() -> None:
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("Name a JSON array of Alpaca rows: make benchmark-stock DATA=alpaca_en_demo.json")
    with tempfile.TemporaryDirectory() as folder:
        rows = Path(folder) / "rows.jsonl"
        write_tokenised_rows(Path(sys.argv[1]), rows)
        results = {"stock": stock(rows), "ds_toolkit": toolkit(rows)}
    ratio = results["ds_toolkit"]["tokens_per_second"] / results["stock"]["tokens_per_second"]
    print(json.dumps(results | {"speed_ratio": ratio}, indent=2))


if __name__ == "__main__":
    main()
