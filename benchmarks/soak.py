"""Kill a random rank at a random moment, restart on a random layout, and end at the uninterrupted run's weights.

python benchmarks/soak.py [KILLS [SEED]]
"""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from ds_toolkit.bench.rows import uneven_lengths, write_rows
from ds_toolkit.cli.main import entry
from ds_toolkit.distributed.launch import Place, free_port

MODEL = Path(__file__).parent / "suites" / "models" / "llama-tiny.json"
LAYOUTS = (
    *(("single", 1), ("mp", 2), ("pipeline", 2), ("tp", 2), ("zero3-nvme", 2)),
    *(
        (name, ranks)
        for name in ("ddp", "zero1", "zero2", "zero3", "zero2-offload", "zero3-offload")
        for ranks in (2, 3)
    ),
)
STEPS_PER_KILL, TOLERANCE, EXIT_SECONDS = 6, 1e-5, 30
# An op may have to compile first.
START_SECONDS = 900
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["ds_toolkit.bench.preload"])


def rank(words: list[str], environment: dict[str, str], log: Path) -> None:
    os.environ |= environment
    # Under the other methods, a lock that a library makes outlives a rank that is killed.
    multiprocessing.set_start_method("fork", force=True)
    tempfile.tempdir = str(log.parent)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    entry(words)


class Attempt:
    """Ranks without a launcher, so that the survivors of a kill must end by themselves."""

    def __init__(self, flags: dict[str, Any], strategy: str, count: int, log: Path) -> None:
        words = ["train", f"--strategy={strategy}", *(f"--{name}={value}" for name, value in flags.items())]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.log = log
        log.write_text("")
        places = (Place(index, count, index, count).environment() for index in range(count))
        self.ranks = [FORKS.Process(target=rank, args=(words, shared | place, log)) for place in places]
        for process in self.ranks:
            process.start()

    def is_running(self) -> bool:
        return any(process.is_alive() for process in self.ranks)

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline or not (self.is_running() or condition()):
                for process in self.ranks:
                    process.kill()
                sys.exit(f"The ranks hung, or ended unasked:\n{self.log.read_text()}")
            time.sleep(0.001)

    def finish(self) -> None:
        self.wait_until(lambda: not self.is_running(), START_SECONDS)
        if any(process.exitcode for process in self.ranks):
            sys.exit(self.log.read_text())

    def kill_one(self, chance: random.Random, folder: Path) -> tuple[str, float]:
        """What the run was doing, and how long the others took to end."""

        def is_saving() -> bool:
            return any(folder.glob(".checkpoint-*.partial"))

        def has_trained() -> bool:
            return "\nstep " in self.log.read_text()

        aim = chance.choices(("start", "step", "save"), (1, 2, 2))[0]
        # Once the ranks have met; before that, ending them is a launcher's job.
        self.wait_until(has_trained if aim != "start" else lambda: "note: " in self.log.read_text(), START_SECONDS)
        time.sleep(chance.uniform(0, 0.5))
        if aim == "save":
            self.wait_until(is_saving, EXIT_SECONDS)
            time.sleep(chance.uniform(0, 0.02))
        moment = "starting or loading" if not has_trained() else "saving" if is_saving() else "training"
        chance.choice(self.ranks).kill()
        killed = time.monotonic()
        self.wait_until(lambda: not self.is_running(), EXIT_SECONDS)
        return moment, time.monotonic() - killed


def outcome(folder: Path) -> tuple[torch.Tensor, list[dict[str, Any]]]:
    weights = load_file(folder / "model.safetensors")
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return torch.cat([weights[name].flatten() for name in sorted(weights)]).double(), lines


def main(kills: int = 50, seed: int = 0) -> int:
    chance = random.Random(seed)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["HF_DATASETS_CACHE"] = str(scratch / "cache")
        whole, battered, log = scratch / "whole", scratch / "battered", scratch / "log"
        flags = {
            "config_name": MODEL,
            "train_file": write_rows(scratch / "rows.jsonl", uneven_lengths(1001, (48, 48)), 512, False),
            "max_steps": 50 + STEPS_PER_KILL * kills,
            "global_batch_size": 13,
            "per_device_train_batch_size": 2,
            "learning_rate": 3e-4,
            "warmup_steps": 10,
            "weight_decay": 0.1,
            "logging_steps": 1,
            "use_cpu": True,
        }
        Attempt(flags | {"output_dir": whole}, "single", 1, log).finish()
        flags |= {"output_dir": battered, "resume_from_checkpoint": "latest", "save_steps": 2, "save_total_limit": 1}
        moments, strategies, slowest = Counter[str](), Counter[str](), 0.0
        for number in range(1, kills + 1):
            strategy, count = chance.choice(LAYOUTS)
            moment, seconds = Attempt(flags, strategy, count, log).kill_one(chance, battered)
            if "Passing over" in log.read_text() or "Traceback" in log.read_text():
                sys.exit(f"A kill left a damaged checkpoint, or a traceback:\n{log.read_text()}")
            moments[moment] += 1
            strategies[strategy] += 1
            slowest = max(slowest, seconds)
            kept = ", ".join(path.name for path in battered.glob("checkpoint-*"))
            print(f"kill {number}: {strategy} x{count}, {moment}; left {kept or 'nothing'}", file=sys.stderr)
        Attempt(flags, *chance.choice(LAYOUTS), log).finish()
        (expected, expected_lines), (found, lines) = outcome(whole), outcome(battered)

    distance = float((found - expected).norm() / expected.norm())
    gap = max(abs(line["loss"] / other["loss"] - 1) for line, other in zip(lines, expected_lines, strict=True))
    each_once = [line["step"] for line in lines] == [line["step"] for line in expected_lines]
    figures = {"kills": dict(moments), "strategies": dict(strategies), "slowest_exit_seconds": slowest}
    figures |= {"steps": len(lines), "each_step_once": each_once, "weight_distance": distance, "loss_difference": gap}
    print(json.dumps(figures, indent=2))
    return int(not (each_once and distance <= TOLERANCE and gap <= TOLERANCE))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
