"""The time to the first step and the memory of a run with --streaming, by corpus size. Prints a Markdown table.

python benchmarks/streaming.py [MEGABYTES ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from tokenising import anonymous_bytes, write_rows

_SHARD_MEGABYTES, _REPEATS = 25, 3
# A tiny model with a real tokenizer, so that the figures are those of the data. The run trains on two windows.
_FLAGS = (
    *("--config_name", str(Path(__file__).parent / "suites/models/llama-tiny.json")),
    *("--tokenizer_name", "HuggingFaceTB/SmolLM2-135M", "--max_length", "32", "--global_batch_size", "128"),
    *("--max_steps", "60", "--logging_steps", "1", "--save_strategy", "no", "--disable_tqdm", "--devices", "2"),
)


def train(corpus: Path) -> tuple[float, int]:
    """Return the seconds until step 1 is logged, and the peak memory of all processes together, with a cold cache."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(1) as thread:
        command = [sys.executable, "-u", "-m", "ds_toolkit", "train", *_FLAGS, f"--output_dir={scratch}/out"]
        environment, started = os.environ | {"HF_DATASETS_CACHE": scratch}, time.perf_counter()
        process = psutil.Popen(
            [*command, f"--train_file={corpus}", "--streaming"], env=environment, stdout=subprocess.PIPE
        )
        steps = thread.submit(lambda: [time.perf_counter() for line in process.stdout if line.startswith(b"step")])
        peak = 0
        while process.poll() is None:
            peak = max(peak, anonymous_bytes(process))
            time.sleep(0.25)
        if process.returncode:
            sys.exit(f"The run on {corpus} failed.")
        return steps.result()[0] - started, peak


def main(*megabytes: str) -> None:
    print("| Corpus | Files | Until step 1 | Peak memory |\n|--:|--:|--:|--:|")
    for size in map(int, megabytes or (100, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            count = size // _SHARD_MEGABYTES
            for number in range(count):
                write_rows(Path(folder) / f"part-{number}.json", _SHARD_MEGABYTES * 10**6)
            seconds, peak = map(median, zip(*(train(Path(folder)) for _ in range(_REPEATS)), strict=True))
        print(f"| {size:,} MB | {count} | {seconds:.1f} s | {peak / 2**20:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
