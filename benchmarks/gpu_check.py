"""The `gpu` tests and a short benchmark on whatever GPUs there are, offline and within ten minutes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from ds_toolkit.checkpoints.output_folder import new_folder
from ds_toolkit.files import write_json

ROOT = Path(__file__).parents[1]
_SECONDS, _BENCHMARK_SECONDS, _GRACE_SECONDS = 560, 280, 20


def run(arguments: list[object], seconds: float) -> bool:
    """Whether it ended in time. Interrupted, pytest still writes its report, and the benchmark keeps its journal."""
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, cwd=ROOT, env=offline, start_new_session=True) as process:
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGINT)
                try:
                    process.wait(_GRACE_SECONDS)
                except subprocess.TimeoutExpired:
                    os.killpg(process.pid, signal.SIGKILL)
    return True


def test_outcomes(report: Path) -> dict[str, str]:
    cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    return {
        case.attrib["name"]: next((part.tag for part in case if part.tag in ("failure", "error", "skipped")), "passed")
        for case in cases
        if "name" in case.attrib
    }


def main() -> int:
    deadline = time.monotonic() + _SECONDS
    if not torch.cuda.is_available():
        print("error: torch sees no GPU. `ds-toolkit doctor` says why.", file=sys.stderr)
        return 2
    folder = new_folder("gpu-check").resolve()
    suite = ROOT / "benchmarks" / "suites" / "gpu-check.yaml"
    run(["ds_toolkit", "benchmark", suite, "--output_dir", folder / "benchmark"], _BENCHMARK_SECONDS)
    in_time = run(["pytest", "-m", "gpu", "-v", "--junitxml", folder / "tests.xml"], deadline - time.monotonic())

    tests, results = test_outcomes(folder / "tests.xml"), folder / "benchmark" / "results.json"
    benchmark: dict[str, Any] | None = json.loads(results.read_text()) if results.exists() else None
    faults = [name for name, outcome in tests.items() if outcome in ("failure", "error")]
    faults += [] if in_time and "passed" in tests.values() else ["the tests did not all run"]
    if benchmark is None:
        faults.append("the benchmark did not finish")
    else:
        faults += [cell["name"] for cell in benchmark["cells"] if not cell.get("loss_agrees")]
    write_json(folder / "results.json", {"faults": faults, "tests": tests, "benchmark": benchmark})
    print(f"{'Failed: ' + ', '.join(faults) if faults else 'Passed'}. Wrote {folder / 'results.json'}.")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
