"""The files that the manual's commands name, cut from public data to a few short rows."""

import csv
import json
import shutil
from importlib.resources import files

import pandas as pd
from PIL import Image
from sklearn.datasets import load_digits

from tests.support.ranks import ROOT

PUBLIC = (
    "alpaca_en_demo.json",
    "banking77_test.csv",
    "banking77_train.csv",
    "dialogsum_dev.jsonl",
    "gsm8k_test.jsonl",
    "preference_dpo_en_demo.json",
    "sharegpt_fastchat_dummy.json",
    "sick_train.tsv",
)
_MODEL = "HuggingFaceTB/SmolLM2-135M"
# What a page takes to have been run before.
EARLIER = {
    "benchmark": ["ds-toolkit benchmark my_suite.yaml --output_dir earlier"],
    "checkpoints": [
        "ds-toolkit train --config_name tiny.json --train_file tokens.jsonl --max_steps 500 --output_dir runs/mine"
    ],
    "comparing": ["ds-toolkit train --train_file train.jsonl --max_steps 1 --output_dir runs/mine"],
    "generation": ["ds-toolkit train --train_file train.jsonl --max_steps 1 --output_dir runs/mine"],
    "training": ["ds-toolkit train --train_file train.jsonl --max_steps 1 --output_dir runs/mine"],
}


def _shortest(path, count):
    text = path.read_text()
    rows = json.loads(text) if path.suffix == ".json" else map(json.loads, text.splitlines())
    return sorted(rows, key=lambda row: len(str(row)))[:count]


def write_files(data, page, folder):
    def write(name, rows):
        is_array = name.endswith(".json")
        (folder / name).write_text(json.dumps(rows) if is_array else "".join(json.dumps(row) + "\n" for row in rows))

    alpaca, chats = _shortest(data / "alpaca_en_demo.json", 12), _shortest(data / "sharegpt_fastchat_dummy.json", 4)
    problems = _shortest(data / "gsm8k_test.jsonl", 4)
    for name, rows in {
        "alpaca.json": alpaca[:2],
        "train.jsonl": alpaca[:8],
        "held_out.jsonl": alpaca[8:10],
        "test.jsonl": alpaca[10:],
        "prompts.jsonl": alpaca[8:],
        "sharegpt.json": chats,
        "chats.jsonl": chats,
        "gsm8k.jsonl": problems,
        "problems.jsonl": problems[:2],
        "pairs.jsonl": _shortest(data / "preference_dpo_en_demo.json", 4),
        "tokens.jsonl": [{"input_ids": [3, 4, 5, row]} for row in range(6, 14)],
    }.items():
        write(name, rows)

    for name, rows in (("train.csv", alpaca[:8]), ("held_out.csv", alpaca[8:10])):
        pd.DataFrame({"question": row["instruction"], "answer": row["output"]} for row in rows).to_csv(
            folder / name, index=False
        )
    intents, tests = (pd.read_csv(data / f"banking77_{split}.csv") for split in ("train", "test"))
    intents.sample(66, random_state=0).to_csv(folder / "banking77_train.csv", index=False)
    tests.sample(16, random_state=0).to_csv(folder / "banking77_test.csv", index=False)
    (folder / "intents.txt").write_text(f"Answer with one of these: {', '.join(intents['category'].unique())}")
    for name, table in (("train.csv", intents), ("held_out.csv", tests)):
        table.groupby("category").head(8).head(32).to_csv(folder / name, index=False)
    sick = pd.read_csv(data / "sick_train.tsv", sep="\t", quoting=csv.QUOTE_NONE).sample(80, random_state=0)
    sick[:64].to_csv(folder / "pairs.tsv", sep="\t", index=False)
    sick[64:].to_csv(folder / "scored.tsv", sep="\t", index=False)
    (folder / "documents").mkdir()
    for row in _shortest(data / "dialogsum_dev.jsonl", 3):
        (folder / "documents" / f"{row['fname']}.md").write_text(row["dialogue"])

    shutil.copytree(ROOT / "examples", folder / "examples")
    models = files("ds_toolkit.bench") / "suites" / "models"
    shutil.copy(models / "llama-tiny.json", folder / "tiny.json")
    shutil.copy(models / "llama-1b.json", folder / "config.json")
    shutil.copy(ROOT / "ds_configs" / "zero3.json", folder / "ds_config.json")
    suite = {"config_name": "tiny.json", "strategies": ["ddp"], "repeats": 1, "max_batch_size": 0, "max_length": 64}
    write("my_suite.yaml", [suite])
    if page == "training":
        write("run.yaml", [{"model_name_or_path": _MODEL, "train_file": "train.jsonl", "max_steps": 1}])
    elif page == "other-tools":
        (folder / "dataset_info.json").write_text(json.dumps({"alpaca": {"file_name": "alpaca.json"}}))
        recipe = {"stage": "sft", "finetuning_type": "lora", "dataset": "alpaca", "dataset_dir": ".", "cutoff_len": 512}
        write("llama3_lora_sft.yaml", [recipe | {"model_name_or_path": f"{_MODEL}-Instruct"}])
    elif page == "adding-a-task":
        write("pairs.jsonl", [{"better": row["output"], "worse": row["instruction"]} for row in alpaca])
    elif page == "images":
        digits = load_digits()
        for at in range(2):
            # The processor cuts 512 pixels a tile from an image that it has made 2,048 long, so a strip has few.
            Image.fromarray((16 * digits.images[at]).clip(0, 255).astype("uint8")).resize((64, 16)).save(
                folder / f"{at}.png"
            )
        write("train.jsonl", [{"image": f"{at}.png", "question": "Which digit?", "answer": str(at)} for at in range(2)])
