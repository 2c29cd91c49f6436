"""The task of examples/grpo.py beside TRL at the same settings: held-out scores before and after. Prints Markdown.

Both tools train under DDP on two ranks. The toolkit evaluates all three models, with the same seeds.
"""

import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

from ds_toolkit import Model
from ds_toolkit.config.settings import Settings
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed import launch
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.rl.built_in_rewards import last_number
from ds_toolkit.utils import hardware

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "grpo.py"))
SCORES = ("reward", "rewards/final_number/mean", "completions/mean_length")
_TRL_MICRO_BATCH = 16


def _load(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    return model, transformers.AutoTokenizer.from_pretrained(EXAMPLE["MODEL"])


def final_number(completions: list[Any], answer: list[int], **_: Any) -> list[float]:
    return [float(last_number(turns[0]["content"]) == right) for turns, right in zip(completions, answer, strict=True)]


def with_trl(folder: str) -> float:
    """Train on this rank, save the model, and return the seconds of training."""
    import trl

    world, (model, tokenizer) = launch.join_world(Settings(), PRESETS["ddp"]), _load(EXAMPLE["MODEL"])
    completions = EXAMPLE["PROMPTS_A_STEP"] * EXAMPLE["SAMPLING"]["num_generations"]
    recipe = {"learning_rate": EXAMPLE["LEARNING_RATE"], "lr_scheduler_type": "constant", "num_train_epochs": 1}
    recipe |= {"per_device_train_batch_size": _TRL_MICRO_BATCH, "activation_checkpointing": False, "bf16": False}
    recipe |= {"gradient_accumulation_steps": completions // _TRL_MICRO_BATCH // world.size, "save_strategy": "no"}
    arguments = trl.GRPOConfig(
        folder, use_cpu=world.device.type == "cpu", report_to="none", **recipe, **EXAMPLE["SAMPLING"]
    )
    table = datasets.Dataset.from_list(EXAMPLE["TRAIN"])
    trainer = trl.GRPOTrainer(model, [final_number, EXAMPLE["brevity"]], arguments, table, processing_class=tokenizer)
    seconds = trainer.train().metrics["train_runtime"]
    trainer.save_model()
    return seconds


def _opened(name: str) -> Model:
    model, tokenizer = _load(name)
    flags = {"reward_funcs": EXAMPLE["REWARDS"], "devices": 2, "bf16": False, "verbose": False}
    return Model(model, tokenizer=tokenizer, **flags, **EXAMPLE["SAMPLING"])


def main() -> None:
    def show(name: str, model: Model, seconds: str) -> None:
        scores = model.evaluate(EXAMPLE["HELD_OUT"])
        print(f"| {name} | {' | '.join(f'{scores[each]:.3f}' for each in SCORES)} | {seconds} |", flush=True)

    print("| Model | Reward | Right sums | Tokens | Seconds of training |\n|---|--:|--:|--:|--:|")
    with _opened(EXAMPLE["MODEL"]) as model:
        show("before", model, "")
        started = time.perf_counter()
        model.fit(EXAMPLE["TRAIN"], batch_size=EXAMPLE["PROMPTS_A_STEP"], learning_rate=EXAMPLE["LEARNING_RATE"])
        show("ds_toolkit", model, f"{time.perf_counter() - started:.0f}")
    with tempfile.TemporaryDirectory() as folder:
        log, launcher = Path(folder) / "log", Launcher(len(hardware.visible_gpus()) > 1, 2)
        outcome = launcher.run("grpo:with_trl", [f"{folder}/trl"], 2, 3600, log)
        if outcome["status"] != "ok":
            sys.exit(f"TRL's run {outcome['status']}.\n{log.read_text()}")
        with _opened(f"{folder}/trl") as model:
            show("TRL", model, f"{outcome['value']:.0f}")


if __name__ == "__main__":
    main()
