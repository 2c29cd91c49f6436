"""The sampler's speed on one device, beside transformers' `generate` and `generate_batch`. Prints Markdown.

Each cell samples 64 tokens for each of several completions of one prompt, in bf16. Its time includes reading the
prompt. A CPU counts as one core.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from ds_toolkit.ops.attention.packing import enable_packing
from ds_toolkit.ops.compiled import CompiledBlocks
from ds_toolkit.ops.decoding.padded import PaddedSampler
from ds_toolkit.ops.decoding.requests import Group, Rules
from ds_toolkit.ops.decoding.sampler import SharedCacheSampler
from ds_toolkit.utils import hardware

NEW_TOKENS, _WARM_UP_TOKENS, _MATRIX = 64, 4, 2048
# Takes a prompt, the number of completions and the number of new tokens.
Way = Callable[[list[int], int, int], Any]


def _seconds(work: Callable[[], Any], device: torch.device) -> float:
    hardware.synchronise([device])
    started = time.perf_counter()
    work()
    hardware.synchronise([device])
    return time.perf_counter() - started


def _limit(model: Any, device: torch.device) -> float:
    """Return the tokens per second at which the model's linear layers would use the device's best matrix rate."""
    size = _MATRIX * (4 if device.type == "cuda" else 1)
    matrix = torch.randn(size, size, device=device).bfloat16()
    rate = 2 * size**3 / min(_seconds(lambda: matrix @ matrix.T, device) for _ in range(10))
    return rate / sum(2 * layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear))


def _ways(load: Callable[[], Any], device: torch.device) -> dict[str, Way]:
    ours, stock = load(), load()
    enable_packing(ours)
    compiled = CompiledBlocks(list(ours.get_decoder().layers), device).applied

    def sampled(make: Callable[[int], Any]) -> Way:
        return lambda prompt, count, new: make(count).sample([Group(prompt, list(range(count)), new)])

    def batched(prompt: list[int], count: int, new: int) -> None:
        config = transformers.GenerationConfig(do_sample=True, top_k=0, max_new_tokens=new, eos_token_id=-1)
        batching = transformers.ContinuousBatchingConfig(max_memory_percent=0.15, max_batch_tokens=1024)
        found = stock.generate_batch([prompt] * count, config, continuous_batching_config=batching, progress_bar=False)
        assert [len(output.generated_tokens) for output in found.values()] == [new] * count

    shared = partial(SharedCacheSampler, ours, device, Rules(()))
    return {
        "the sampler": sampled(shared),
        "compiled": sampled(partial(shared, compiled=compiled, replays=device.type == "cuda")),
        "padded, through `generate`": sampled(partial(PaddedSampler, stock, device, Rules(()))),
        "`generate_batch`": batched,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--completions", type=int, nargs="+", default=[1, 8, 32, 128])
    parser.add_argument("--prompt_lengths", type=int, nargs="+", default=[200, 800])
    parser.add_argument("--most_cached", type=int, default=10_000, help="skip the others above so many prompt tokens")
    flags = parser.parse_args()
    device = next(iter(hardware.visible_gpus()), hardware.CPU)
    torch.set_num_threads(1)

    def load() -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.bfloat16).to(device).eval()

    ways, limit = _ways(load, device), _limit(load(), device)
    print(f"New tokens per second. The device's matrix products would allow {limit:,.0f}.\n")
    print(f"| Prompt | Completions | {' | '.join(ways)} | compiled, of the limit |\n|{'--:|' * (len(ways) + 3)}")
    for length in flags.prompt_lengths:
        for count in flags.completions:
            prompt, rates = list(range(100, 100 + length)), []
            for way in list(ways.values())[: None if length * count <= flags.most_cached else 2]:
                way(prompt[:8], count, _WARM_UP_TOKENS)
                rates.append(count * NEW_TOKENS / _seconds(partial(way, prompt, count, NEW_TOKENS), device))
            cells = [f"{rate:,.0f}" for rate in rates] + ["-"] * (len(ways) - len(rates))
            print(f"| {length} | {count} | {' | '.join(cells)} | {rates[1] / limit:.0%} |", flush=True)


if __name__ == "__main__":
    main()
