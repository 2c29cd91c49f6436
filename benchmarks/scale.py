"""Start-up from the cache, and a resume late in the epoch, at several counts of rows. Prints a Markdown table.

python benchmarks/scale.py [FOLDER [MILLIONS ...]]    A FOLDER keeps the rows and their cache for another time.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from tokenising import anonymous_bytes

from ds_toolkit.checkpoints.store import MANIFEST, STATE
from ds_toolkit.checkpoints.tensor_files import fingerprint

MODEL = Path(__file__).parent / "suites" / "models" / "llama-tiny.json"
BATCH, LOGGING_STEPS, REPEATS = 128, 10, 3
_CHUNK, _VOCABULARY = 10_000, 512


def write_rows(path: Path, count: int) -> None:
    """Tokenised rows of 8 to 24 tokens."""
    generator = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(count // _CHUNK):
            rows = generator.integers(3, _VOCABULARY, (_CHUNK, 24)).tolist()
            lengths = generator.integers(8, 25, _CHUNK).tolist()
            file.writelines(f'{{"input_ids": {row[:size]}}}\n' for row, size in zip(rows, lengths, strict=True))


def until_first_step(rows: Path, output: Path) -> tuple[float, int]:
    """The seconds and the memory that a run of one epoch takes to finish its first step. It then saves and stops."""
    flags = {"config_name": MODEL, "train_file": rows, "output_dir": output, "resume_from_checkpoint": "latest"}
    flags |= {"global_batch_size": BATCH, "per_device_train_batch_size": BATCH, "num_train_epochs": 1}
    command = [sys.executable, "-m", "ds_toolkit", "train", "--logging_steps=1"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    log, environment = output.with_suffix(".log"), os.environ | {"HF_DATASETS_CACHE": str(rows.parent / "cache")}
    with log.open("w") as file:
        started, peak = time.perf_counter(), 0
        process = psutil.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        while "\nstep " not in log.read_text():
            if process.poll() is not None:
                sys.exit(log.read_text())
            peak = max(peak, anonymous_bytes(process))
            time.sleep(0.1)
        seconds = time.perf_counter() - started
        process.terminate()
        process.wait()
    return seconds, peak


def move_late(output: Path) -> None:
    """Rewrite the run's checkpoint as if 99% of the epoch had been trained, with the log of all those steps."""
    (folder,) = output.glob("checkpoint-*")
    state, manifest = (json.loads((folder / name).read_text()) for name in (STATE, MANIFEST))
    step, line = int(0.99 * state["total_steps"]), state["progress"]["log_history"][-1]
    state["step"] = state["schedule"]["steps"] = state["unlogged"]["after_step"] = step
    state["position"]["row"] = step * BATCH
    state["progress"]["log_history"] = [line | {"step": each} for each in range(LOGGING_STEPS, step, LOGGING_STEPS)]
    (folder / STATE).write_text(json.dumps(state))
    manifest["files"][STATE] = fingerprint(folder / STATE)
    (folder / MANIFEST).write_text(json.dumps(manifest))
    folder.rename(output / f"checkpoint-{step}")


def measure(rows: Path) -> tuple[float, float, int]:
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch) / "out"
        fresh, peak = until_first_step(rows, output)
        move_late(output)
        return fresh, until_first_step(rows, output)[0], peak


def main(kept: str = "", *millions: str) -> None:
    print("| Rows | File | From the cache | A late resume | Memory |\n|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for count in (int(float(each) * 10**6) for each in millions or (1, 10)):
            if not (rows := Path(kept or scratch) / f"{count}.jsonl").exists():
                write_rows(rows, count)
            # This run fills the cache.
            until_first_step(rows, Path(scratch) / str(count))
            fresh, late, peak = map(median, zip(*(measure(rows) for _ in range(REPEATS)), strict=True))
            sizes = f"{count:,} | {rows.stat().st_size / 1e6:,.0f} MB"
            print(f"| {sizes} | {fresh:.1f} s | {late:.1f} s | {peak / 2**20:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
