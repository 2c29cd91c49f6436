"""Predicted against measured peak tensor bytes, over real runs on CPU ranks. Prints a Markdown table."""

import json
import sys
import tempfile
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from ds_toolkit.bench.rows import uneven_lengths, write_rows
from ds_toolkit.cli.main import main as toolkit
from ds_toolkit.config.strategy import PRESETS
from ds_toolkit.distributed.spawn import Launcher

MODELS = Path(__file__).parent / "suites" / "models"
# At the short length the model's own state takes most of the memory, and at the long one activations do.
LENGTHS = (64, 384)
OPTIONS = ("", "--activation_checkpointing", "--lora_rank=8", "--bf16", "--lora_rank=8 --activation_checkpointing")
_QLORA, _BALANCING = "--load_in_4bit --lora_rank=8", "--router_aux_loss_coef=1"
# Bases in 4 bits, state in 8, mixtures of experts, recurrent layers, and preferences.
OTHER_CASES = (
    ("single", "llama-5m", 1, 64, _QLORA),
    ("zero3", "llama-5m", 2, 384, _QLORA),
    ("zero3", "llama-5m", 2, 64, f"{_QLORA} --activation_checkpointing --bf16"),
    ("pipeline", "llama-5m", 2, 384, f"{_QLORA} --use_dora"),
    ("zero3", "qwen3-moe-9m", 2, 64, _QLORA),
    ("ddp", "llama-5m", 2, 64, "--optim=adamw_8bit"),
    ("ddp", "mixtral-9m", 2, 384, _BALANCING),
    ("ddp", "qwen3-moe-9m", 2, 64, _BALANCING),
    ("zero3", "mixtral-9m", 2, 64, _BALANCING),
    ("zero3", "qwen3-moe-9m", 2, 384, _BALANCING),
    ("zero2", "mixtral-9m", 2, 64, f"{_BALANCING} --expert_parallel=2"),
    ("zero1", "qwen3-moe-9m", 2, 384, f"{_BALANCING} --expert_parallel=2"),
    ("zero3", "qwen3-moe-9m", 2, 64, f"{_BALANCING} --expert_parallel=2"),
    ("zero3", "mixtral-9m", 2, 384, f"{_BALANCING} --expert_parallel=2"),
    ("zero2", "qwen3-moe-9m", 2, 64, "--lora_rank=8 --expert_parallel=2"),
    ("zero3", "qwen3-moe-9m", 2, 384, f"{_QLORA} --expert_parallel=2"),
    ("zero3", "qwen3-moe-9m", 2, 64, f"{_BALANCING} --task=dpo"),
    ("zero2", "qwen3-next-7m", 2, 384, ""),
    ("ddp", "mamba2-4m", 2, 384, ""),
    ("zero3", "qwen3-next-7m", 2, 64, "--lora_rank=8"),
    ("zero3", "llama-5m", 2, 384, "--task=dpo"),
    ("ddp", "llama-5m", 2, 384, "--task=dpo --lora_rank=8"),
    ("pipeline", "llama-5m", 2, 384, "--task=orpo"),
    ("zero2", "gpt2-6m", 2, 64, "--task=kto"),
    ("ddp", "llama-5m", 2, 384, "--task=reward"),
)
# In half precision, DeepSpeed's gradients have another type than the weights, and autocast copies the experts.
HALF_CASES = (
    ("zero1", "llama-5m", 2, 64, "--bf16"),
    ("zero2", "gpt2-6m", 2, 64, "--bf16 --coalesce_grad_reduction=false"),
    ("zero2", "llama-5m", 2, 64, "--fp16 --coalesce_grad_reduction"),
    ("zero3", "gpt2-6m", 2, 64, "--bf16 --coalesce_grad_reduction"),
    ("zero3", "llama-5m", 2, 64, "--bf16 --coalesce_grad_reduction=false"),
    ("zero2-offload", "llama-5m", 2, 64, "--bf16 --coalesce_grad_reduction=false"),
    ("zero3-offload", "llama-5m", 2, 64, "--bf16"),
    ("pipeline", "gpt2-6m", 2, 64, "--bf16"),
    ("zero2", "mixtral-9m", 2, 64, "--bf16 --expert_parallel=2"),
    ("ddp", "mixtral-9m", 2, 64, "--bf16"),
)
_SELECTIVE = "--selective_checkpointing"
LEVEL_CASES = (
    ("zero3", "llama-5m", 2, 384, _SELECTIVE),
    ("ddp", "llama-5m", 2, 384, f"{_SELECTIVE} {_QLORA}"),
    ("zero2", "t5-5m", 2, 384, _SELECTIVE),
    ("ddp", "llama-5m", 2, 384, "--torch_compile"),
)
_GRPO = "--task=grpo --max_completion_length=64"
_SMALL_GRPO = f"{_GRPO} --lora_rank=8 --micro_batch_tokens=128"
SAMPLING_CASES = (
    ("zero3", "llama-5m", 2, 128, _GRPO),
    ("ddp", "llama-5m", 2, 128, _SMALL_GRPO),
    ("single", "llama-5m", 1, 128, f"{_SMALL_GRPO} --per_device_eval_batch_size=4"),
    ("ddp", "qwen3-next-7m", 2, 128, _SMALL_GRPO),
)
ROWS, MEAN_LIMIT, WORST_LIMIT = 12, 0.02, 0.05


def cases() -> Iterator[tuple[str, str, int, int, str]]:
    """Each strategy with a decoder and an encoder-decoder, while models, lengths and options go round."""
    lengths, options = cycle((*LENGTHS, *LENGTHS, *LENGTHS[::-1], *LENGTHS[::-1])), cycle(OPTIONS)
    pairs = cycle((("llama-5m", "t5-5m"), ("gpt2-6m", "bart-7m"), ("llama-5m", "bart-7m", "gpt2-6m", "t5-5m")))
    for strategy in PRESETS:
        for model in next(pairs) if strategy != "tp" else ():
            ranks = 1 if strategy == "single" else 3 if model == "gpt2-6m" else 2
            length, option = next(lengths), next(options)
            # Most CPUs emulate bf16, slowly.
            yield strategy, model, ranks, LENGTHS[0] if option == "--bf16" else length, option
    yield from (("tp", "llama-5m", 2, length, option) for length, option in zip(LENGTHS, OPTIONS, strict=False))
    yield from OTHER_CASES
    yield from HALF_CASES
    yield from LEVEL_CASES
    yield from SAMPLING_CASES


def token_sum(completion_ids: list[list[int]], **_: Any) -> list[int]:
    """A reward that gives every completion an advantage."""
    return [*map(sum, completion_ids)]


def arguments(case: tuple[str, str, int, int, str], folder: Path) -> list[str]:
    strategy, model, _, length, options = case
    config = MODELS / f"{model}.json"
    has_target = model.startswith(("t5", "bart"))
    limits = (length, length // 4) if has_target else (length // 2, length // 2)
    vocabulary = json.loads(config.read_text())["vocab_size"]
    task = dict(word.partition("=")[::2] for word in options.split()).get("--task")
    # For GRPO, the planner assumes that all prompts are as long as the longest ones.
    lengths = [limits] * 2 * ROWS if task == "grpo" else uneven_lengths(2 * ROWS, limits)
    rows = write_rows(folder / "rows.jsonl", lengths, vocabulary, has_target, task)
    flags = {"config_name": config, "train_file": rows, "strategy": strategy, "global_batch_size": ROWS, "max_steps": 2}
    flags |= {"per_device_train_batch_size": 2, "save_strategy": "no", "use_cpu": True}
    if task == "grpo":
        flags["reward_funcs"] = f"{__file__}:token_sum"
    if "--micro_batch_tokens" in options:
        del flags["per_device_train_batch_size"]
    return [*(f"--{name}={value}" for name, value in flags.items()), *options.split()]


def train(*words: str) -> None:
    if toolkit(["train", *words]):
        raise RuntimeError("The run failed.")


def measure(case: tuple[str, str, int, int, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        words = [*arguments(case, folder), f"--output_dir={folder / 'run'}"]
        if (
            Launcher(False, case[2]).run("planner_accuracy:train", words, case[2], 900, folder / "log")["status"]
            != "ok"
        ):
            sys.exit((folder / "log").read_text())
        return dict(json.loads((folder / "run" / "run.json").read_text())["plan"])


def main() -> int:
    print("# Predicted and measured peaks\n\nWritten by `make planner-accuracy`, on CPU ranks. Sizes are in MiB.\n")
    print("| strategy | model | ranks | length | options | predicted | measured | error |")
    print("|---|---|--:|--:|---|--:|--:|--:|")
    errors = []
    for case in cases():
        plan = measure(case)
        predicted, measured = plan["predicted_peak_bytes"] / 2**20, plan["measured_peak_bytes"] / 2**20
        errors.append(abs(predicted / measured - 1))
        figures = (f"{predicted:.1f}", f"{measured:.1f}", f"{predicted / measured - 1:+.1%}")
        print(f"| {' | '.join(map(str, (*case, *figures)))} |", flush=True)
    print(f"\nOver {len(errors)} runs the mean error is {fmean(errors):.1%}, and the worst {max(errors):.1%}.")
    return int(fmean(errors) > MEAN_LIMIT or max(errors) > WORST_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
