"""The rows and the recipe that every arm trains on."""

import csv
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

Row = dict[str, Any]
ROWS, LEARNING_RATE = 32, 1e-5
MAX_LENGTH, MAX_TARGET_LENGTH = 512, 128
SIDES, _PAIRS = ("chosen_ids", "rejected_ids"), "preference_dpo_en_demo.json"
_PROBLEMS, _WORKED_EXAMPLES = "gsm8k_test.jsonl", 4


@dataclass(frozen=True)
class Workload:
    model: str
    file: str
    is_seq2seq: bool
    global_batch: int = 16
    lora_rank: int = 0
    is_bf16: bool = False
    is_4bit: bool = False
    # Otherwise the first epoch takes only the rows' ends, unless a peer has to compile for their real lengths.
    warms_up_in_full: bool = False
    max_length: int = MAX_LENGTH
    # Whether the toolkit takes the rows in the file's order. A peer gains nothing from that, and keeps its best order.
    is_sequential: bool = False

    @property
    def has_pairs(self) -> bool:
        return self.file == _PAIRS

    @property
    def is_sampled(self) -> bool:
        return self.file == _PROBLEMS

    def rows(self, folder: Path) -> list[Row]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model)
        text = (folder / self.file).read_text()
        return list(_READERS[self.file, self.is_seq2seq](text, tokenizer))

    def tokens(self, rows: list[Row]) -> int:
        if self.has_pairs:
            return sum(len(row["prompt_ids"] + row[side]) for row in rows for side in SIDES)
        return sum(len(row["input_ids"]) + self.is_seq2seq * len(row["labels"]) for row in rows)


_INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ALPACA = Workload("HuggingFaceTB/SmolLM2-135M", "alpaca_en_demo.json", is_seq2seq=False)
WORKLOADS = {
    "assistant": Workload(_INSTRUCT, "banking77_train.csv", is_seq2seq=False, max_length=640),
    "questions": Workload(_INSTRUCT, "dialogsum_dev.jsonl", is_seq2seq=False, is_sequential=True),
    "instruct": _ALPACA,
    "instruct-lora": replace(_ALPACA, lora_rank=16),
    "instruct-qlora": replace(_ALPACA, lora_rank=16, is_4bit=True),
    "summarise": Workload("google-t5/t5-small", "dialogsum_dev.jsonl", is_seq2seq=True),
    "preference": Workload(_INSTRUCT, _PAIRS, is_seq2seq=False, global_batch=8),
    "grpo": Workload(_INSTRUCT, _PROBLEMS, is_seq2seq=False, global_batch=4),
}
WORKLOADS |= {f"{name}-bf16": replace(workload, is_bf16=True) for name, workload in WORKLOADS.items()}


def instruction_row(row: dict[str, str], tokenizer: Any) -> Row:
    prompt = tokenizer(f"{row['instruction']}\n{row['input']}".strip() + "\n").input_ids
    answer = [*tokenizer(row["output"]).input_ids, tokenizer.eos_token_id]
    return {"input_ids": (prompt + answer)[:MAX_LENGTH], "labels": ([-100] * len(prompt) + answer)[:MAX_LENGTH]}


def _instructions(text: str, tokenizer: Any) -> Iterator[Row]:
    return (instruction_row(row, tokenizer) for row in json.loads(text)[:ROWS])


def _summaries(text: str, tokenizer: Any) -> Iterator[Row]:
    for row in map(json.loads, text.splitlines()[:ROWS]):
        yield {
            "input_ids": tokenizer(row["dialogue"], truncation=True, max_length=MAX_LENGTH).input_ids,
            "labels": tokenizer(row["summary"], truncation=True, max_length=MAX_TARGET_LENGTH).input_ids,
        }


def _chat(tokenizer: Any, answer: str, **turns: str) -> Row:
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    prompt = tokenizer(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)).input_ids
    learnt = [*tokenizer(answer).input_ids, tokenizer.eos_token_id]
    return {"input_ids": prompt + learnt, "labels": [-100] * len(prompt) + learnt}


def _intents(text: str, tokenizer: Any) -> Iterator[Row]:
    rows = list(csv.DictReader(text.splitlines(keepends=True)))
    system = f"Answer with one of these intents: {', '.join(sorted({row['category'] for row in rows}))}"
    for row in random.Random(0).sample(rows, ROWS):
        yield _chat(tokenizer, row["category"], system=system, user=row["text"])


def _questions(text: str, tokenizer: Any) -> Iterator[Row]:
    for row in map(json.loads, text.splitlines()[: ROWS // 4]):
        lines = row["dialogue"].splitlines()
        for question, answer in {
            "Summarise this dialogue.": row["summary"],
            "What is its topic?": row["topic"],
            "How many turns does it have?": str(len(lines)),
            "Quote the last turn.": lines[-1],
        }.items():
            yield _chat(tokenizer, answer, user=f"{row['dialogue']}\n\n{question}")


def _preferences(text: str, tokenizer: Any) -> Iterator[Row]:
    """The first pairs whose prompt leaves room for answers. They have as many sequences as the other workloads."""
    roles, pairs = {"human": "user", "gpt": "assistant", "system": "system"}, []
    for row in json.loads(text):
        turns = [{"role": roles[each["from"]], "content": each["value"]} for each in row["conversations"]]
        prompt = tokenizer(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)).input_ids
        answers = (
            [*tokenizer(row[side]["value"]).input_ids, tokenizer.eos_token_id] for side in ("chosen", "rejected")
        )
        chosen, rejected = (each[: max(0, MAX_LENGTH - len(prompt))] for each in answers)
        pairs += [{"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}] * (chosen != rejected)
    return iter(pairs[: ROWS // 2])


def _problems(text: str, _tokenizer: Any) -> Iterator[Row]:
    rows = [*map(json.loads, text.splitlines())]
    turns = [
        {"role": role, "content": row[column]}
        for row in rows[:_WORKED_EXAMPLES]
        for role, column in (("user", "question"), ("assistant", "answer"))
    ]
    for row in rows[_WORKED_EXAMPLES:][: WORKLOADS["grpo"].global_batch]:
        yield {"prompt": [*turns, {"role": "user", "content": row["question"]}], "answer": row["answer"]}


# By file, and whether the model is an encoder-decoder.
_READERS: dict[tuple[str, bool], Callable[[str, Any], Iterator[Row]]] = {
    ("banking77_train.csv", False): _intents,
    ("dialogsum_dev.jsonl", False): _questions,
    ("alpaca_en_demo.json", False): _instructions,
    ("dialogsum_dev.jsonl", True): _summaries,
    (_PAIRS, False): _preferences,
    (_PROBLEMS, False): _problems,
}
