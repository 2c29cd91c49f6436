"""DPO and KTO beside TRL's: reward accuracy on the training rows and on held-out ones. Prints Markdown.

Both tools train SmolLM2-135M-Instruct under DDP on two ranks, on the same tokens in the same order. The accuracies come
from plain forward passes of each result, so that they mean the same for both.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import transformers

from ds_toolkit.bench.trial import trainer_for
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.data.sequences import branches_of
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.distributed.world import World
from ds_toolkit.utils import hardware

MODEL, STEP_ROWS, MICRO_BATCH, MAX_LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 2, 128
FILES = {"dpo": "preference_dpo_en_demo.json", "kto": "messages_kto_en_demo.json"}
RECIPE = {"learning_rate": 2e-5, "num_train_epochs": 1, "train_sampling_strategy": "sequential", "bf16": False}
RECIPE |= {"per_device_train_batch_size": MICRO_BATCH, "beta": 0.1, "max_length": MAX_LENGTH}
RECIPE |= {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "activation_checkpointing": False}
# A prompt's tokens, its one or two answers', and whether a single one is desirable.
Row = tuple[list[int], list[list[int]], bool]


def _plain(rows: Any) -> list[Row]:
    plain = []
    for row in (row for row in rows.take(range(len(rows))) if row["items"]):
        answers = [each["input_ids"][row["prompt_size"] :] for each in branches_of(row)]
        plain.append((row["input_ids"][: row["prompt_size"]], answers, bool(row["score"])))
    return plain


@torch.no_grad()
def _scores(model: Any, rows: list[Row], world: World) -> list[list[float]]:
    """Each answer's log-probability, by the model's own loss."""

    def score(prompt: list[int], answer: list[int]) -> float:
        tokens, labels = (torch.tensor([each + answer], device=world.device) for each in (prompt, [-100] * len(prompt)))
        return -float(model.eval().to(world.device)(tokens, labels=labels).loss) * len(answer)

    own = [[score(prompt, answer) for answer in answers] for prompt, answers, _ in rows[world.rank :: world.size]]
    shares = world.gather(own)
    return [shares[at % world.size][at // world.size] for at in range(len(rows))]


def _start() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_kernels=False)


def ours(task: str, file: str) -> dict[str, Any]:
    def whole_steps(rows: Any) -> Any:
        # TRL would fill a last, short step with repeated rows.
        return rows.select(np.arange(len(rows) // STEP_ROWS * STEP_ROWS))

    flags = {"model_name_or_path": MODEL, "task": task, "train_file": file, "validation_split": 0.4, "strategy": "ddp"}
    with trainer_for(RECIPE | flags | {"global_batch_size": STEP_ROWS}, choose_rows=whole_steps) as trainer:
        job = trainer.job
        train, held_out = _plain(job.train), _plain(job.validation)
        trainer.train()
        models = {"start": _start(), "ds_toolkit": trainer.network}
        scores = {name: _scores(model, train + held_out, job.world) for name, model in models.items()}
    return {"train": train, "held_out": held_out, "scores": scores}


def theirs(task: str, train: list[Row], held_out: list[Row]) -> list[list[float]]:
    import trl

    world = launch.join_world(Settings(), PRESETS["ddp"])
    rows = [
        {"prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[-1]} for prompt, answers, _ in train
    ]
    if task == "kto":
        # As TRL pairs them: each prompt with the answer before it in its micro-batch.
        before = [at - at % MICRO_BATCH + (at - 1) % MICRO_BATCH for at in range(len(train))]
        rows = [
            {
                "prompt_ids": prompt,
                "completion_ids": answers[0],
                "KL_completion_ids": train[other][1][0],
                "label": label,
            }
            for (prompt, answers, label), other in zip(train, before, strict=True)
        ]
    kind, config = (trl.KTOTrainer, trl.KTOConfig) if task == "kto" else (trl.DPOTrainer, trl.DPOConfig)
    with tempfile.TemporaryDirectory() as folder:
        options = {"gradient_accumulation_steps": STEP_ROWS // MICRO_BATCH // world.size, "report_to": "none"}
        arguments = config(folder, **RECIPE, **options, use_cpu=world.device.type == "cpu")
        on_tokens = type("OnTokens", (kind,), {"_prepare_dataset": lambda _, table, *__: table})
        trainer = on_tokens(_start(), _start(), arguments, train_dataset=datasets.Dataset.from_list(rows))
        trainer.train()
    return _scores(trainer.model, train + held_out, world)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {' and '.join(FILES.values())}")
    data, launcher = parser.parse_args().data, Launcher(len(hardware.visible_gpus()) > 1, 2)

    def run(name: str, *arguments: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            outcome = launcher.run(f"preferences:{name}", arguments, 2, 3600, log := Path(folder) / "log")
            return outcome["value"] if outcome["status"] == "ok" else sys.exit(log.read_text())

    print(
        "| Task | Tool | Training rows | Their accuracy | Held-out rows | Their accuracy |\n|---|---|--:|--:|--:|--:|"
    )
    for task, file in FILES.items():
        found = run("ours", task, str(data / file))
        train, held_out, scores = found["train"], found["held_out"], found["scores"]
        scores["TRL"], start = run("theirs", task, train, held_out), np.array(scores.pop("start"))
        signs = [[1, -1] if task == "dpo" else [1 if label else -1] for _, _, label in train + held_out]
        for tool, after in scores.items():
            parts = np.split(((np.array(after) - start) * signs).sum(axis=1) > 0, [len(train)])
            print(
                f"| {task} | {tool} | {' | '.join(f'{len(each)} | {each.mean():.1%}' for each in parts)} |", flush=True
            )


if __name__ == "__main__":
    main()
