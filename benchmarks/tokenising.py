"""Time and memory of reading and tokenising one JSON array, at several sizes. Prints a Markdown table.

python benchmarks/tokenising.py [MEGABYTES ...]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import count, cycle
from pathlib import Path

import psutil

from ds_toolkit.config.defaults import SAMPLE

_SAMPLES_A_ROW = 12


def write_rows(path: Path, size: int) -> None:
    """On one line, which is the hardest layout to stream."""
    samples = cycle(" ".join(json.loads(line).values()) for line in (SAMPLE / "train.jsonl").read_text().splitlines())
    with path.open("w") as file:
        for number in count():
            texts = [next(samples) for _ in range(_SAMPLES_A_ROW)]
            row = {"prompt": f"{number}. {texts[0]}", "completion": " ".join(texts[1:])}
            file.write(("," if number else "[") + json.dumps(row))
            if file.tell() > size:
                break
        file.write("]")


def anonymous_bytes(process: psutil.Process) -> int:
    """Of it and its workers, with what they share counted once. Mapped files are the system's to drop."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(OSError):
                found = re.search(r"Pss_Anon:\s+(\d+)", Path(f"/proc/{each.pid}/smaps_rollup").read_text())
                total += 1024 * int(found[1]) if found else 0
    return total


def dry_run(folder: Path) -> tuple[float, int, int]:
    command = [sys.executable, "-m", "ds_toolkit", "train", "--dry_run", "--json", f"--train_file={folder}/rows.json"]
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "cache")}
    started, peak = time.perf_counter(), 0
    with (folder / "answer").open("w") as answer:
        process = psutil.Popen(command, env=environment, stdout=answer, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            peak = max(peak, anonymous_bytes(process))
            time.sleep(0.25)
    return time.perf_counter() - started, peak, json.loads((folder / "answer").read_text())["train"]["rows"]


def main(*megabytes: str) -> None:
    print("| File | Rows | First run | Its peak memory | From the cache |\n|--:|--:|--:|--:|--:|")
    for size in map(int, megabytes or (100, 1000)):
        with tempfile.TemporaryDirectory() as folder:
            write_rows(Path(folder) / "rows.json", size * 10**6)
            (seconds, peak, rows), (again, _, _) = dry_run(Path(folder)), dry_run(Path(folder))
        print(f"| {size:,} MB | {rows:,} | {seconds:.0f} s | {peak / 2**20:,.0f} MiB | {again:.0f} s |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
