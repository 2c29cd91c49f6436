"""Run `ds-toolkit benchmark`."""

import argparse
import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ds_toolkit.bench.suite import OPTIONS, SUITES, Flags, Suite, is_on_disk, make_suite
from ds_toolkit.cli.flags import Parser, add_settings, named_task, take_settings_file
from ds_toolkit.config.parsing import convert, known_settings, typed_values
from ds_toolkit.config.settings import Settings, listed, with_paths
from ds_toolkit.config.settings_file import read_mapping
from ds_toolkit.distributed import launch
from ds_toolkit.errors import UserError
from ds_toolkit.utils.files import existing_paths, write_atomically, write_json
from ds_toolkit.utils.text import printable


def _parser(task: str | None) -> Parser:
    parser = Parser(
        "benchmark",
        usage="%(prog)s [SUITE.yaml] [flags]",
        epilog="Flags of `train` apply to every workload: --memory_limit, --train_file, --global_batch_size, "
        "--lora_rank, ... --model_name_or_path or --config_name without a suite defines one workload. A workload "
        "without data trains on synthetic rows.",
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("file", nargs="?", metavar="SUITE", help="a YAML file of workloads (default: a built-in suite)")
    parser.add_argument(
        "--strategies",
        "--strategy",
        nargs="+",
        metavar="NAME",
        help="the strategies to compare: names or DeepSpeed .json files",
    )
    parser.add_argument(
        "--devices", nargs="+", metavar="N", help="the device counts to run on (default: all GPUs, or 2 CPU ranks)"
    )
    for name, option in OPTIONS.items():
        parser.add_argument(f"--{name}", metavar="N", help=f"{option.metadata['help']} (default: {option.default})")
    parser.add_argument(
        "--output_dir",
        help="the folder for the results (default: a new runs/benchmark-N, or that of an interrupted benchmark)",
    )
    parser.add_argument(
        "--baseline", metavar="FILE", help="an earlier results.json to compare with; a regression gives exit status 1"
    )
    parser.add_argument("--no_timing_gate", action="store_true", help="do not compare the speed with --baseline")
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and nothing else")
    add_settings(parser, listed=(), task=task, without=("strategy", "devices", "output_dir"))
    return parser


def benchmark(arguments: list[str]) -> int:
    flags = _parser(named_task(arguments)).read(arguments)
    wants_json, gates_timing = flags.pop("json", False), not flags.pop("no_timing_gate", False)
    output_dir, baseline_file = flags.pop("output_dir", None), flags.pop("baseline", None)
    if launch.current_rank_info().size > 1:
        raise UserError("The benchmark starts its own ranks. Run it without a launcher, and give --devices.")
    suite = _suite(flags)

    from ds_toolkit.bench import harness, regression, reports

    def say(text: str) -> None:
        print(printable(text), file=sys.stderr if wants_json else sys.stdout, flush=True)

    baseline = regression.read_baseline(baseline_file, suite) if baseline_file is not None else None
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with harness.results_folder(suite, output_dir) as folder:
        results = harness.Harness(suite, folder, say).run()
        comparison = regression.compare(results, baseline, gates_timing) if baseline else regression.Comparison()
        if baseline:
            results["comparison"] = asdict(comparison)
        write_json(folder / harness.RESULTS, results)
        write_atomically(folder / harness.MARKDOWN, reports.markdown(results))
        write_atomically(folder / harness.PAGE, reports.page(results))
    if wants_json:
        print(json.dumps(results, indent=2))
    else:
        say(f"\n{reports.terminal(results)}\n")
    say(f"Wrote {harness.RESULTS}, {harness.MARKDOWN} and {harness.PAGE} to {folder}.")
    for note in comparison.notes:
        say(f"note: {note}")
    for found in comparison.regressions:
        print(f"regression: {printable(found)}", file=sys.stderr)
    if baseline and not comparison.regressions:
        say(f"No regression against {baseline_file}.")
    return int(bool(comparison.regressions) or all(cell["status"] != "ok" for cell in results["cells"]))


def _suite(flags: dict[str, Any]) -> Suite:
    """Build the `Suite`, which lists the jobs to benchmark, from the command line and an optional YAML file.

    Any flag may also be a top-level key of the file. The command line overrides the file, including the values that the
    file sets for a single job.
    """
    suite_flags = {name: flags.pop(name) for name in ("strategies", "devices", *OPTIONS) if name in flags}
    path = flags.pop("file", None) or take_settings_file(flags)
    content = read_mapping(path) if path else {}
    given = typed_values(flags, flags.get("task") or content.get("task"))
    model = given.get("model_name_or_path") or given.get("config_name")
    if path is None and not model:
        path = str(SUITES / ("gpu.yaml" if _gpu_count(given) else "cpu.yaml"))
        content = read_mapping(path)
    suite_flags = {
        name: content.pop(name) for name in ("strategies", "devices", *OPTIONS) if name in content
    } | suite_flags
    named = content.pop("workloads", None) or {_model_name(model or "model"): {}}
    if not isinstance(named, dict) or not all(isinstance(workload, dict) for workload in named.values()):
        raise UserError(f"{path}: `workloads` must map each name to its flags. Write `small: {{config_name: ...}}`.")
    workloads = {
        str(name): _from_file(content | workload, str(path), given.get("task")) | given
        for name, workload in named.items()
    }
    for workload in workloads.values():
        Settings.of(workload)
        for name in listed(workload.get("train_file")):
            existing_paths(name, "--train_file")
    devices = [convert("devices", word, int) for word in _words(suite_flags.pop("devices", []))]
    strategies = _words(suite_flags.pop("strategies", []))
    options = {name: convert(name, value, int) for name, value in suite_flags.items()}
    return make_suite(workloads, strategies, devices, min(map(_gpu_count, workloads.values())), options)


def _model_name(model: str) -> str:
    path = Path(model).resolve()
    return path.parent.name if path.name == "config.json" else path.name


def _from_file(raw: dict[str, Any], path: str, task: str | None) -> Flags:
    """Parse the flags that a benchmark's YAML file gives for one training job.

    A relative path among the flags is first looked for in the YAML file's folder.
    """
    flags = typed_values(
        known_settings({str(key).replace("-", "_"): value for key, value in raw.items()}, path, task), task
    )
    folder = Path(path).parent
    return with_paths(flags, lambda name: str((folder / name).resolve()) if is_on_disk(name, folder) else name)


def _gpu_count(flags: Flags) -> int:
    from ds_toolkit.distributed import rank_device
    from ds_toolkit.utils import hardware

    if flags.get("use_cpu"):
        return 0
    rank_device.require_usable_gpus()
    return len(hardware.visible_gpus())


def _words(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]
