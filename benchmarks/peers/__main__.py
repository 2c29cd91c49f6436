"""This toolkit beside the Trainer, TRL and LLaMA-Factory. Prints Markdown. The method is in docs/results.md."""

import argparse
import json
import re
import sys
import tempfile
from itertools import product
from pathlib import Path

from peers.arms import Arm
from peers.earlier import measure_earlier
from peers.report import report
from peers.workloads import WORKLOADS

from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.utils import hardware

_TIMEOUT_SECONDS = 1800


def _order(arms: str, repeats: int, has_earlier: bool) -> list[tuple[int, str]]:
    """Return the runs that a file of arms asks for, as (repeat, name). `NAME*3` runs an arm at least three times.

    The arms of one paragraph take turns, so that a slow minute of the machine does not fall on one of them alone.
    """
    order = []
    for paragraph in re.sub("#.*", "", arms).split("\n\n"):
        entries = (word.partition("*") for word in paragraph.split() if has_earlier or "/earlier/" not in word)
        counts = {name: max(repeats, int(count or 1)) for name, _, count in entries}
        turns = product(range(max(counts.values(), default=0)), counts)
        order += [(repeat, name) for repeat, name in turns if repeat < counts[name]]
    return order


def main() -> None:
    files = ", ".join(sorted({workload.file for workload in WORKLOADS.values()}))
    parser = argparse.ArgumentParser(prog="make benchmark-peers", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {files}")
    parser.add_argument("--arms", type=Path, default=Path(__file__).with_name("arms.txt"), help="a file of arms")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--journal", type=Path, help="keeps each outcome, so that an interrupted run continues")
    parser.add_argument("--llamafactory", type=Path, default=Path("build/llamafactory"), help="its environment")
    parser.add_argument("--earlier", type=Path, help='a checkout of another version, for the arms of "earlier"')
    flags = parser.parse_args()
    if not all((flags.data / workload.file).is_file() for workload in WORKLOADS.values()):
        parser.error(f"{flags.data} lacks {files}. Name their folder: make benchmark-peers DATA=FOLDER")
    order = _order(flags.arms.read_text(), flags.repeats, has_earlier=flags.earlier is not None)
    names = [name for repeat, name in order if not repeat]
    rows = {workload: WORKLOADS[workload].rows(flags.data) for workload in {Arm.named(name).workload for name in names}}
    on_gpus = len(hardware.visible_gpus()) > 1
    launcher, runs = Launcher(on_gpus, 2), {name: [] for name in names}
    with tempfile.TemporaryDirectory() as folder:
        log, journal = Path(folder) / "log", flags.journal or Path(folder) / "journal"
        journal.touch()
        for name, outcome in map(json.loads, journal.read_text().splitlines()):
            runs.get(name, []).append(outcome)
        for repeat, name in order:
            if len(runs[name]) > repeat:
                continue
            arm = Arm.named(name)
            # The peak of tensors is the same in every run.
            arguments = [name, WORKLOADS[arm.workload], rows[arm.workload], not repeat]
            module = "grpo" if WORKLOADS[arm.workload].is_sampled else "training"
            if arm.tool == "llamafactory":
                module, arguments = "llama_factory", [*arguments, flags.llamafactory.absolute()]
            if arm.tool == "earlier":
                outcome = measure_earlier(name, flags.earlier, flags.data)
            else:
                outcome = launcher.run(f"peers.{module}:measure", arguments, arm.ranks, _TIMEOUT_SECONDS, log)
            print(name, outcome, log.read_text() if log.exists() else "", file=sys.stderr, flush=True)
            runs[name].append(outcome)
            with journal.open("a") as file:
                print(json.dumps([name, outcome]), file=file)
    print(report(runs, hardware.visible_gpus()[0] if on_gpus else hardware.CPU))


if __name__ == "__main__":
    main()
