"""What a LoRA pass keeps for its backward pass, and how long both take, at each level of checkpointing.

Prints Markdown. The method is in docs/results.md.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import peft
import torch
import transformers

from ds_toolkit.compat.torch.tensor_memory import TensorLedger
from ds_toolkit.ops.lean_lora import lean_layers, lean_lora
from ds_toolkit.ops.selective_checkpointing import checkpointing_selectively, selective_blocks

_MODEL, _ROWS = "HuggingFaceTB/SmolLM2-135M", 2


@contextmanager
def _level(model: Any, is_selective: bool, every: int) -> Iterator[None]:
    if every:
        model.activation_checkpointing_enable(every_n_layers=every)
    blocks = selective_blocks(model) if is_selective else []
    with lean_lora(lean_layers(model)), checkpointing_selectively(blocks):
        yield
    model.activation_checkpointing_disable()


def _kept_bytes(forward: Callable[[], torch.Tensor]) -> int:
    with TensorLedger() as ledger:
        ledger.restart_peak()
        before = ledger.peak_bytes(without=())
        loss = forward()
        ledger.restart_peak()
    del loss
    return ledger.peak_bytes(without=()) - before


def _seconds(forward: Callable[[], torch.Tensor]) -> float:
    started = time.perf_counter()
    forward().backward()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3, help="timed passes, of which the fastest counts")
    flags = parser.parse_args()
    torch.set_num_threads(1)
    base = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype="bfloat16" if flags.bf16 else "float32")
    peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    tokens = torch.randint(3, 40_000, (_ROWS, flags.tokens // _ROWS), generator=torch.Generator().manual_seed(0))

    def forward() -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=flags.bf16):
            return base.model(tokens, use_cache=False).last_hidden_state.sum()

    arms: dict[str, Callable[[], AbstractContextManager[None]]] = {
        "peft's layers": nullcontext,
        "lean layers": lambda: _level(base, is_selective=False, every=0),
        "selective": lambda: _level(base, is_selective=True, every=0),
        "every second block": lambda: _level(base, is_selective=True, every=2),
        "all": lambda: _level(base, is_selective=False, every=1),
    }
    kept, seconds = {}, {name: [] for name in arms}
    for repeat in range(flags.repeats + 1):
        for name, arm in arms.items():
            with arm():
                if repeat:
                    seconds[name].append(_seconds(forward))
                else:
                    kept[name] = _kept_bytes(forward)
    print("| Level | KiB kept for each token | Seconds |\n|---|--:|--:|")
    for name in arms:
        print(f"| {name} | {kept[name] / tokens.numel() / 2**10:.0f} | {min(seconds[name], default=0):.2f} |")


if __name__ == "__main__":
    main()
