"""The rows and the recipe that every arm trains on."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

Row = dict[str, Any]
ROWS, LEARNING_RATE = 32, 1e-5
MAX_LENGTH, MAX_TARGET_LENGTH = 512, 128


@dataclass(frozen=True)
class Workload:
    model: str
    file: str
    is_seq2seq: bool
    global_batch: int = 16
    lora_rank: int = 0
    is_bf16: bool = False
    # Otherwise the first epoch takes only the rows' ends, unless the arm has to compile for their real lengths.
    warms_up_in_full: bool = False

    def rows(self, folder: Path) -> list[Row]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        text = (folder / self.file).read_text()
        return list(_summaries(text, tokenizer) if self.is_seq2seq else _instructions(text, tokenizer))

    def tokens(self, rows: list[Row]) -> int:
        return sum(len(row["input_ids"]) + self.is_seq2seq * len(row["labels"]) for row in rows)


WORKLOADS = {
    "instruct": Workload("HuggingFaceTB/SmolLM2-135M", "alpaca_en_demo.json", is_seq2seq=False),
    "summarise": Workload("google-t5/t5-small", "dialogsum_dev.jsonl", is_seq2seq=True),
}


def _instructions(text: str, tokenizer: Any) -> Iterator[Row]:
    for row in json.loads(text)[:ROWS]:
        prompt = tokenizer(f"{row['instruction']}\n{row['input']}".strip() + "\n").input_ids
        answer = [*tokenizer(row["output"]).input_ids, tokenizer.eos_token_id]
        yield {"input_ids": (prompt + answer)[:MAX_LENGTH], "labels": ([-100] * len(prompt) + answer)[:MAX_LENGTH]}


def _summaries(text: str, tokenizer: Any) -> Iterator[Row]:
    for row in map(json.loads, text.splitlines()[:ROWS]):
        yield {
            "input_ids": tokenizer(row["dialogue"], truncation=True, max_length=MAX_LENGTH).input_ids,
            "labels": tokenizer(row["summary"], truncation=True, max_length=MAX_TARGET_LENGTH).input_ids,
        }
