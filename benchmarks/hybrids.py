"""Hybrids of about 100M parameters with packed rows and shared prefixes, beside padded rows. Prints Markdown.

Each model has random weights, its family's proportions and SmolLM2's vocabulary. It trains in bf16 under DDP on two
ranks, with the micro-batches that the planner chooses. Both arms take the same steps, so their losses must agree.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import datasets
import transformers
from peers.workloads import LEARNING_RATE, WORKLOADS

from ds_toolkit.cli.main import main as toolkit
from ds_toolkit.compat.patching import patch_for_good
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.models.inspect.meta_model import meta_model
from ds_toolkit.ops.attention import packing
from ds_toolkit.utils import hardware

_BODY = {"vocab_size": 49152, "hidden_size": 640, "tie_word_embeddings": True, "eos_token_id": 2, "pad_token_id": None}
_BODY |= {"num_attention_heads": 10, "num_key_value_heads": 2}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _BODY
    | {"num_hidden_layers": 12, "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 3}
    | {"intermediate_size": 2048, "linear_num_key_heads": 5, "linear_num_value_heads": 5, "num_attention_heads": 4},
    "granitemoehybrid": _BODY
    | {"num_hidden_layers": 14, "layer_types": (["mamba"] * 6 + ["attention"]) * 2, "mamba_n_heads": 20}
    | {"num_local_experts": 0, "shared_intermediate_size": 1280, "mamba_d_state": 128},
    "lfm2": _BODY
    | {"num_hidden_layers": 12, "layer_types": ["conv", "conv", "full_attention"] * 4, "intermediate_size": 3456},
}
NAMES = {"instruct": "Alpaca", "assistant": "a system prompt"}
# The steps before the timing, in which the heap grows to its size, and all steps.
STEPS = {"instruct": (2, 6), "assistant": (1, 2)}


def train(is_padded: bool, folder: str, *words: str) -> None:
    datasets.config.HF_DATASETS_CACHE = Path(folder) / "cache"
    if is_padded:
        patch_for_good(packing, "mixers_disabled_reason", lambda _model: "this arm is padded")
    if toolkit(["train", *words]):
        raise RuntimeError("The run failed.")


def measure(kind: str, name: str, data: Path, is_padded: bool) -> tuple[float, float]:
    """Return the tokens a second, and the last step's loss."""
    workload, (untimed, count) = WORKLOADS[name], STEPS[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        transformers.AutoConfig.for_model(kind, **MODELS[kind]).save_pretrained(folder)
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in workload.rows(data)))
        flags = {"config_name": folder / "config.json", "train_file": folder / "rows.jsonl", "bf16": True}
        flags |= {"strategy": "ddp", "global_batch_size": workload.global_batch, "max_steps": count}
        flags |= {
            "learning_rate": LEARNING_RATE,
            "save_strategy": "no",
            "logging_steps": 1,
            "output_dir": folder / "run",
        }
        arguments = [is_padded, temporary, *(f"--{flag}={value}" for flag, value in flags.items())]
        launcher = Launcher(len(hardware.visible_gpus()) > 1, 2)
        if launcher.run("hybrids:train", arguments, 2, 1800, folder / "log")["status"] != "ok":
            sys.exit((folder / "log").read_text())
        record = json.loads((folder / "run" / "run.json").read_text())
        assert record["fast_paths"]["packed_rows"] != is_padded
        steps = [*map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())][untimed:count]
        speed = sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)
        return speed, steps[-1]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with alpaca_en_demo.json and banking77_train.csv")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    flags = parser.parse_args()
    print("| Model | Rows | Padded, tokens/s | Packed, tokens/s | Ratio | Last loss, padded and packed |")
    print("|---|---|--:|--:|--:|---|")
    for kind in flags.models:
        config = transformers.AutoConfig.for_model(kind, **MODELS[kind])
        size = meta_model(transformers.AutoModelForCausalLM, config).num_parameters()
        for name, title in NAMES.items():
            (slow, slow_loss), (fast, loss) = (measure(kind, name, flags.data, pads) for pads in (True, False))
            figures = f"{slow:.0f} | {fast:.0f} | {fast / slow:.2f} | {slow_loss:.3f}, {loss:.3f}"
            print(f"| {kind}, {size / 1e6:.0f}M | {title} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
