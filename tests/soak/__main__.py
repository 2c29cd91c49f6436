"""Brings each kind of fault on each phase of several workloads, and on a sweep. Each must end as if undisturbed.

`make soak FLAGS="--faults 300 --seed 0"` runs it in a mount namespace, where it has a small disk to fill.
"""

import argparse
import random
import subprocess
import tempfile
from collections import Counter
from itertools import count, cycle, islice
from pathlib import Path

import transformers

from tests.soak import store, sweeps
from tests.soak.faults import KINDS, PHASES
from tests.soak.runs import STEPS, WORKLOADS, Run, phases_of


def planned_faults(workloads, total, chance):
    """Every workload, kind and phase, in one shuffled round after another."""
    cells = [(workload, kind, phase) for workload in workloads for kind in KINDS for phase in phases_of(workload)]
    return list(islice((cell for _ in count() for cell in chance.sample(cells, len(cells))), total))


def batter(run, pending):
    while pending:
        was_at_its_end = run.saved_step == STEPS
        if possible := [(kind, phase) for kind, phase in pending if run.occurrences(phase)]:
            pending.remove(possible[0])
            run.suffer(*possible[0])
        elif not run.saved_step:
            # Only resuming is left, and that needs a checkpoint.
            run.suffer("SIGTERM", "checkpoint")
            continue
        # Most faults should meet a run that has steps to go.
        is_finished = (run.output / "run.json").exists()
        if run.saved_step and (was_at_its_end or is_finished or not possible):
            run.finish()
    run.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--sweep_faults", type=int, default=12, help="how often a sweep is stopped, besides")
    parser.add_argument("--store_faults", type=int, default=700, help="faults on the way to an object store, besides")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    chance, distances = random.Random(options.seed), {}
    planned = planned_faults(options.workloads, options.faults, chance)
    with tempfile.TemporaryDirectory() as scratch:
        (disk := Path(scratch) / "disk").mkdir()
        subprocess.run(["mount", "--types", "tmpfs", "--options", "size=128m", "soak", disk], check=True)
        try:
            for workload in options.workloads:
                run = Run(workload, Path(scratch), disk, chance)
                batter(run, [cell[1:] for cell in planned if cell[0] == workload])
                distances[workload] = run.distances
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
        if options.sweep_faults:
            sweep = sweeps.Sweep(Path(scratch), chance)
            sweep.suffer(islice(cycle(sweeps.KINDS), options.sweep_faults))
            distances["sweep"] = sweep.distances
        if options.store_faults:
            (Path(scratch) / "remote").mkdir()
            in_store, distances["store"] = store.soak(Path(scratch) / "remote", options.store_faults, chance)
            print(f"With an object store: {', '.join(f'{kind} {number}' for kind, number in in_store.items())}.\n")
    counts = Counter(cell[1:] for cell in planned)
    print(f"| Phase | {' | '.join(KINDS)} |\n|---|{'--:|' * len(KINDS)}")
    for phase in PHASES:
        print(f"| {phase} | {' | '.join(str(counts[kind, phase]) for kind in KINDS)} |")
    print()
    for workload, found in distances.items():
        print(f"{workload}: {len(found)} runs finished, within {max(found):.1e} of the uninterrupted run's weights.")


if __name__ == "__main__":
    main()
