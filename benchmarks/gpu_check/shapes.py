"""The models, rows and arms that the check times."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from peers.workloads import MAX_LENGTH, Row, Workload

ROOT = Path(__file__).parents[2]
# Tokens of the prompts and of the answers in LLaMA-Factory's alpaca_en_demo.json, under SmolLM2's tokenizer: at every
# fifth percentile, and the 99th for the last. The mean row has 171.
_PROMPTS = (5, 8, 9, 10, 11, 12, 12, 13, 14, 15, 16, 17, 18, 20, 21, 23, 26, 29, 34, 44, 88)
_ANSWERS = (2, 9, 12, 15, 20, 26, 34, 48, 65, 85, 107, 130, 162, 189, 219, 260, 291, 322, 363, 402, 510)


@dataclass(frozen=True)
class Shape:
    config_name: str
    lora_rank: int
    global_batch: int
    # TRL's micro-batch in packs, and the stock Trainer's in rows. Our arms leave theirs to the planner.
    micro_batch: int
    stock_micro_batch: int
    # In an epoch.
    steps: int
    # A factor of the rows' lengths.
    scale: float = 1.0

    @property
    def config(self) -> Path:
        return ROOT / "benchmarks" / "suites" / "models" / f"{self.config_name}.json"

    @property
    def row_count(self) -> int:
        return self.steps * self.global_batch

    def scaled_down(self) -> "Shape":
        """For a rehearsal, in which Triton's interpreter trains a few tokens a second."""
        return Shape("llama-tiny", self.lora_rank, 4, micro_batch=2, stock_micro_batch=2, steps=2, scale=1 / 16)

    def workload(self, model: Path) -> Workload:
        return Workload(str(model), "", False, self.global_batch, self.lora_rank, is_bf16=True, warms_up_in_full=True)

    def rows(self) -> list[Row]:
        """Some tokens are far commoner than others, so that the loss falls and a wrong update shows in it."""
        generator, vocabulary = np.random.RandomState(0), json.loads(self.config.read_text())["vocab_size"]
        rows = []
        for _ in range(self.row_count):
            prompt, answer = (
                math.ceil(self.scale * np.interp(generator.rand(), np.linspace(0, 1, len(lengths)), lengths))
                for lengths in (_PROMPTS, _ANSWERS)
            )
            tokens = (vocabulary // 4 + generator.zipf(1.3, prompt + answer) % (vocabulary // 2)).tolist()[:MAX_LENGTH]
            rows.append({"input_ids": tokens, "labels": [-100] * prompt + tokens[prompt:]})
        return rows

    def arms(self, name: str) -> list[str]:
        """Those that matter most come first, in case time runs out. The fastest of TRL's counts."""
        ours, trl = f"{name}/single/toolkit/auto", f"{name}/single/trl/{self.micro_batch}"
        return [
            *(ours, f"{ours}/compile", f"{trl}/pack/liger", f"{ours}/liger"),
            *(f"{name}/single/trainer/{self.stock_micro_batch}", f"{trl}/pack/compile", f"{trl}/pack/liger/compile"),
        ]


SHAPES = {"1b": Shape("llama-1b", 0, 128, 32, 16, steps=8), "8b": Shape("llama-8b", 16, 64, 8, 4, steps=4)}
