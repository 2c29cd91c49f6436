"""This toolkit beside the Trainer, TRL and LLaMA-Factory. Prints Markdown. The method is in docs/results.md."""

import argparse
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

from peers.arms import Arm
from peers.report import report
from peers.workloads import WORKLOADS

from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.utils import hardware

_TIMEOUT_SECONDS = 1800


def main() -> None:
    files = ", ".join(sorted({workload.file for workload in WORKLOADS.values()}))
    parser = argparse.ArgumentParser(prog="make benchmark-peers", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {files}")
    parser.add_argument("--arms", type=Path, default=Path(__file__).with_name("arms.txt"), help="a file of arms")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--journal", type=Path, help="keeps each outcome, so that an interrupted run continues")
    parser.add_argument("--llamafactory", type=Path, default=Path("build/llamafactory"), help="its environment")
    flags = parser.parse_args()
    if not all((flags.data / workload.file).is_file() for workload in WORKLOADS.values()):
        parser.error(f"{flags.data} lacks {files}. Name their folder: make benchmark-peers DATA=FOLDER")
    names = [name for line in flags.arms.read_text().splitlines() for name in line.partition("#")[0].split()]
    rows = {workload: WORKLOADS[workload].rows(flags.data) for workload in {Arm.named(name).workload for name in names}}
    on_gpus = len(hardware.visible_gpus()) > 1
    launcher, runs = Launcher(on_gpus, 2), {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        log, journal = Path(folder) / "log", flags.journal or Path(folder) / "journal"
        journal.touch()
        for name, outcome in map(json.loads, journal.read_text().splitlines()):
            runs.get(name, []).append(outcome)
        for repeat, name in product(range(flags.repeats), names):
            if len(runs[name]) > repeat:
                continue
            arm = Arm.named(name)
            arguments = [name, WORKLOADS[arm.workload], rows[arm.workload]]
            module = "grpo" if WORKLOADS[arm.workload].is_sampled else "training"
            if arm.tool == "llamafactory":
                module, arguments = "llama_factory", [*arguments, flags.llamafactory.absolute()]
            outcome = launcher.run(f"peers.{module}:measure", arguments, arm.ranks, _TIMEOUT_SECONDS, log)
            print(name, outcome, "" if outcome["status"] == "ok" else log.read_text(), file=sys.stderr, flush=True)
            runs[name].append(outcome)
            with journal.open("a") as file:
                print(json.dumps([name, outcome]), file=file)
    print(report(runs, hardware.visible_gpus()[0] if on_gpus else hardware.CPU))


if __name__ == "__main__":
    main()
