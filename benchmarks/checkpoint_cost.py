"""Time and memory of saving, loading and exporting, for models ten times apart, on two ZeRO-3 CPU ranks."""

import ctypes
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from ds_toolkit.distributed.spawn import Launcher

# The larger has SmolLM2-135M's shape.
KEYS = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", "num_attention_heads")
SIZES = {"small": (192, 768, 18, 16384, 3), "large": (576, 1536, 30, 49152, 9)}
COMMON = {"model_type": "llama", "tie_word_embeddings": True, "num_key_value_heads": 3}
REPEATS = 3


def cost(work: Callable[[], object]) -> dict[str, float]:
    """Seconds, and how far the process's memory rose. Mapped files do not count: their pages are the system's cache."""

    def anonymous_bytes() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0])

    # Freed memory that the allocator has kept would hide new use.
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [anonymous_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            samples.append(anonymous_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    started = time.perf_counter()
    work()
    seconds = time.perf_counter() - started
    done.set()
    sampler.join()
    samples.append(anonymous_bytes())
    return {"seconds": seconds, "extra_bytes": max(samples) - samples[0]}


def on_each_rank(config: str, scratch: str) -> dict[str, Any]:
    from ds_toolkit.bench.rows import write_rows
    from ds_toolkit.bench.trial import trainer_for
    from ds_toolkit.checkpoints import folders
    from ds_toolkit.checkpoints.storage import Disk
    from ds_toolkit.models.census import census

    rows = write_rows(Path(tempfile.mkdtemp()) / "rows.jsonl", [(4, 4)] * 2, 512, False)
    flags = {"config_name": config, "train_file": rows, "strategy": "zero3", "max_steps": 1, "use_cpu": True}
    with trainer_for(flags | {"save_strategy": "no"}) as trainer:
        trainer.train()
        world, saver = trainer.job.world, trainer.checkpointer
        saver.storage, path = Disk(Path(scratch)), folders.path_of(Path(scratch), 1)

        def pause_for_save() -> dict[str, float]:
            saver.current = None
            world.barrier()
            paused = cost(lambda: saver.save(with_optimizer=True, in_background=True))
            saver.wait()
            world.on_main(lambda: saver.storage.delete(path))
            saver.current = None
            return paused

        tasks: dict[str, Callable[[], object]] = {
            "save": lambda: saver.save(with_optimizer=True),
            "verify and load": lambda: saver.restore(folders.open_verified(path, world)),
        }
        saver.prepare_background(with_optimizer=True)
        saver.wait()
        by_rank = {"pause": world.gather(pause_for_save())}
        by_rank |= {name: world.gather(cost(work)) for name, work in tasks.items()}
        return {
            "parameters": census(trainer.network).total,
            "checkpoint_bytes": sum(each.stat().st_size for each in path.iterdir()),
            **{name: {key: max(rank[key] for rank in ranks) for key in ranks[0]} for name, ranks in by_rank.items()},
        }


def in_one_process(scratch: str) -> dict[str, Any]:
    from ds_toolkit.checkpoints.export import export

    return {"export": cost(lambda: export(f"{scratch}/checkpoint-1", Path(scratch) / "plain", None, False))}


def measure(shape: tuple[int, ...]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        config = Path(scratch) / "config.json"
        config.write_text(json.dumps(COMMON | dict(zip(KEYS, shape, strict=True))))
        log = Path(scratch) / "log"
        figures: dict[str, Any] = {}
        for work, arguments, ranks in (("on_each_rank", [str(config), scratch], 2), ("in_one_process", [scratch], 1)):
            outcome = Launcher(False, 2).run(f"checkpoint_cost:{work}", arguments, ranks, 900, log)
            if outcome["status"] != "ok":
                sys.exit(log.read_text() if log.exists() else outcome["reason"])
            figures |= outcome["value"]
    return figures


def medians(values: list[Any]) -> Any:
    if isinstance(values[0], dict):
        return {key: medians([value[key] for value in values]) for key in values[0]}
    return median(values)


if __name__ == "__main__":
    runs = [{name: measure(shape) for name, shape in SIZES.items()} for _ in range(REPEATS)]
    print(json.dumps(medians(runs), indent=2))
