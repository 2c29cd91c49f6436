"""Run a benchmark suite. Each finished run is saved in journal.json, so that an interrupted suite can resume."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

from ds_toolkit.bench.results import Results, summarise
from ds_toolkit.bench.suite import Cell, Suite
from ds_toolkit.checkpoints import output_folder
from ds_toolkit.config.settings import Settings, parse_size
from ds_toolkit.distributed.spawn import Launcher, Outcome
from ds_toolkit.errors import ToolkitError, UserError
from ds_toolkit.planner.search import largest_batch
from ds_toolkit.utils import hardware
from ds_toolkit.utils.files import expanded, write_json

RESULTS, MARKDOWN, PAGE = "results.json", "results.md", "results.html"
_JOURNAL, _LOGS = "journal.json", "logs"
# The time limit for the set-up runs, which may download models and compile DeepSpeed's ops.
_SET_UP_SECONDS = 3600


def _identity(suite: Suite) -> dict[str, Any]:
    """Return the suite, hardware and library versions, which must be unchanged for a benchmark to resume.

    --timeout is left out, so the user may change it before resuming.
    """
    return asdict(suite) | {
        "timeout": None,
        "device": hardware.device_name(hardware.visible_gpus()[0] if suite.on_gpus else hardware.CPU),
        "cores": hardware.usable_cores(),
        "versions": hardware.versions(),
    }


def _read_journal(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / _JOURNAL).read_text()))
    return {}


@contextmanager
def results_folder(suite: Suite, output_dir: str | None) -> Iterator[Path]:
    """Lock and yield the folder for a benchmark's results.

    If `output_dir` is None, the folder of an interrupted run of this suite is reused, or else a new folder is created.
    When the `with` block succeeds, the folder's journal.json is deleted, because that file is only needed for resuming.
    """
    identity = _identity(suite)

    def is_same_benchmark(folder: Path) -> bool:
        return _read_journal(folder).get("identity") == identity

    with ExitStack() as cleanup:
        if output_dir is None:
            folder = next(filter(is_same_benchmark, sorted(output_folder.RUNS.glob("benchmark-*"))), None)
            folder = folder or output_folder.new_folder("benchmark")
            cleanup.callback(output_folder.remove_if_empty, folder)
        else:
            folder = expanded(output_dir)
        if not is_same_benchmark(folder):
            output_folder.refuse_overwrite(
                folder, (RESULTS, MARKDOWN, PAGE, _JOURNAL, _LOGS), output_folder.CHOOSE_ANOTHER
            )
        cleanup.enter_context(output_folder.held(folder))
        cleanup.callback(output_folder.remove_if_empty, folder / _LOGS)
        yield folder
        (folder / _JOURNAL).unlink()


class Harness:
    """Runs each combination of workload, strategy and device count in a benchmark suite, each in new processes.

    The outcomes are saved in a journal file, so that an interrupted suite can resume.
    """

    def __init__(self, suite: Suite, folder: Path, say: Callable[[str], None]) -> None:
        self.suite, self.folder, self.say = suite, folder, say
        self.launcher = Launcher(suite.on_gpus, suite.devices[-1])
        self.journal = _read_journal(folder) or {"identity": _identity(suite), "runs": {}}
        (folder / _LOGS).mkdir(exist_ok=True)

    def run(self) -> Results:
        suite, cells = self.suite, self.suite.cells()
        if self.journal["runs"]:
            self.say(f"Continuing the interrupted benchmark in {self.folder}.")
        self.say(f"Reading the workloads and measuring the machine, for {len(cells)} cells x {suite.repeats} repeats.")
        workloads = self._set_up("workloads", "describe_workloads", [suite], 1)
        precisions = sorted({workload["precision"] for workload in workloads.values()})
        machine = self._set_up("machine", "describe_machine", [suite, precisions], suite.devices[-1])
        machine = machine | {"cores": hardware.usable_cores()}

        repeats: dict[Cell, list[Outcome]] = {cell: [] for cell in cells}
        for repeat in range(suite.repeats):
            # Reverse the order on every other repeat, so that a drift in the machine's speed favours no strategy.
            for cell in reversed(cells) if repeat % 2 else cells:
                if all(outcome["status"] == "ok" for outcome in repeats[cell]):
                    repeats[cell].append(self._cell_run(cell, f"repeat {repeat + 1}", "time_cell", []))
        batches = {
            cell: self._search(cell, workloads[cell.workload], machine)
            for cell in cells
            if suite.max_batch_size and repeats[cell][-1]["status"] in ("ok", "out of memory")
            # A search needs rows of the maximum length, and a model cannot be made to sample those.
            if not workloads[cell.workload].get("is_sampled")
        }
        return summarise(suite, workloads, machine, hardware.versions(), repeats, batches)

    def _search(self, cell: Cell, workload: dict[str, Any], machine: dict[str, Any]) -> dict[str, Any] | None:
        """Search for the largest batch that fits in memory for one workload, strategy and device count.

        Return None if the search failed before any batch ran.
        """
        flags = self.suite.workloads[cell.workload]
        limit = flags.get("memory_limit")
        if limit is None and not self.suite.on_gpus:
            # A CPU rank that exhausts the host's memory takes the whole system down, so stay well below that.
            limit = f"{hardware.host_bytes() // 2**20 // (3 * self.suite.devices[-1])}MB"
        capacity = min(device["memory_bytes"] for device in machine["devices"])
        predicted = workload["predicted_batches"].get(cell.name)
        usual = flags.get("per_device_train_batch_size", Settings.per_device_train_batch_size)
        found = largest_batch(
            lambda batch: self._cell_run(cell, f"batch {batch}", "peak_at_batch", [workload, batch, limit]),
            min(capacity, parse_size(limit, "--memory_limit")) if limit else capacity,
            usual if predicted is None else max(1, predicted),
            self.suite.max_batch_size,
            is_near=predicted is not None,
        )
        return found if found["rows"] or found["is_limit"] else None

    def _set_up(self, key: str, function: str, arguments: list[Any], ranks: int) -> Any:
        """Run a function of `bench.trial` that describes the workloads or the machine, and return its result.

        Raise an error if the function fails. If an interrupted benchmark has already saved the result, the function is
        not run again.
        """
        if key not in self.journal["runs"]:
            log = self.folder / _LOGS / f"{key}.log"
            outcome = self.launcher.run(f"ds_toolkit.bench.trial:{function}", arguments, ranks, _SET_UP_SECONDS, log)
            if outcome["status"] == "refused":
                raise UserError(outcome["reason"])
            if outcome["status"] != "ok":
                kept = shutil.move(log, self.folder / log.name) if log.exists() else None
                raise ToolkitError(
                    f"The benchmark could not start. {outcome['reason']}" + (f" See {kept}." if kept else "")
                )
            self._record(key, outcome)
        return self.journal["runs"][key]["value"]

    def _cell_run(self, cell: Cell, label: str, function: str, arguments: list[Any]) -> Outcome:
        """Run a function of `bench.trial` for one workload, strategy and device count, and return its outcome.

        If an interrupted benchmark has already saved the outcome, the function is not run again.
        """
        key = f"{cell.name}, {label}"
        if key not in self.journal["runs"]:
            log = self.folder / _LOGS / f"{len(self.journal['runs'])}.log"
            outcome = self.launcher.run(
                f"ds_toolkit.bench.trial:{function}",
                [self.suite, cell, *arguments],
                self.suite.ranks(cell),
                self.suite.timeout,
                log,
            )
            if log.exists():
                outcome["reason"] += f" See {log.relative_to(self.folder)}."
            self._record(key, outcome)
            self.say(f"{key}: {_summary(outcome)}")
        return cast(Outcome, self.journal["runs"][key])

    def _record(self, key: str, outcome: Outcome) -> None:
        self.journal["runs"][key] = outcome
        write_json(self.folder / _JOURNAL, self.journal)


def _summary(outcome: Outcome) -> str:
    if outcome["status"] != "ok":
        return outcome["status"]
    value = outcome["value"]
    return f"{value['tokens_per_step'] / value['step_seconds']:,.0f} tokens/s" if isinstance(value, dict) else "fits"
