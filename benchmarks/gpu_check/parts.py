"""The parts of the check. Each keeps to its time, and rewrites its file whenever it has learnt something."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpu_check.processes import WaitingProcesses
from gpu_check.shapes import ROOT, SHAPES, Shape

from ds_toolkit.distributed.spawn import Outcome
from ds_toolkit.utils import hardware
from ds_toolkit.utils.files import write_json

# They add up to 24 minutes. A rehearsal compiles C++ and interprets Triton, and gets several times as long.
SECONDS = {"tests": 420, "speed-1b": 450, "speed-8b": 480, "plan": 90}
_REHEARSAL_FACTOR = 5
# So that an arm that hangs leaves time for the others.
_ARM_SHARE = 0.4
_TEST_WORKERS = 14
# Arms of ours differ in rounding only, in bf16.
_LOSS_TOLERANCE = 2e-2
_VERDICT = re.compile(r"\] (PASSED|FAILED|ERROR|SKIPPED) (tests/.*\S)")


class Part:
    def __init__(self, name: str, folder: Path, is_rehearsal: bool) -> None:
        self.name, self.folder, self.is_rehearsal = name, folder, is_rehearsal
        self.seconds = SECONDS[name] * (_REHEARSAL_FACTOR if is_rehearsal else 1)
        self.started = time.monotonic()
        self.record: dict[str, Any] = {"is_rehearsal": is_rehearsal, "is_finished": False, "faults": []}

    def run(self) -> None:
        self.note()
        if self.name == "tests":
            self._test()
        else:
            # TRL refuses a process that sees several GPUs.
            first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
            with tempfile.TemporaryDirectory() as work, patch.dict(os.environ, CUDA_VISIBLE_DEVICES=first):
                # An arm's own temporary folder goes with it, and the profile would compile again.
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{work}/inductor"
                name = self.name.removeprefix("speed-")
                # A speed part also sets up its model, and profiles its fastest arm.
                count = len(SHAPES) if self.name == "plan" else len(SHAPES[name].arms(name)) + 2
                with WaitingProcesses(count, Path(work)) as processes:
                    if self.name == "plan":
                        self._plan(Path(work), processes)
                    else:
                        self._time(name, Path(work), processes)
        self.note(is_finished=True)

    def note(self, fault: str | None = None, **facts: Any) -> None:
        self.record |= facts | {"seconds": time.monotonic() - self.started}
        self.record["faults"] += [fault] if fault else []
        write_json(self.folder / f"{self.name}.json", self.record)

    def _left(self) -> float:
        return max(0, self.started + self.seconds - time.monotonic())

    def _log(self, text: str) -> None:
        print(text, end="", flush=True)
        with (self.folder / "check.log").open("a") as file:
            file.write(text)

    def _shape(self, name: str) -> Shape:
        return SHAPES[name].scaled_down() if self.is_rehearsal else SHAPES[name]

    def _call(self, label: str, function: str, arguments: list[Any], processes: WaitingProcesses) -> Outcome:
        limit = min(self._left(), _ARM_SHARE * self.seconds if "speed" in self.name else self.seconds)
        outcome, output = processes.run(function, arguments, limit)
        if outcome["status"] == "timed out":
            outcome["reason"] = f"It had {limit:.0f} s."
        self._log(f"{self.name}, {label}: {outcome['status']}\n{output}")
        if outcome["status"] != "ok":
            self.note(fault=f"{label}: {outcome['status']}. {outcome['reason']}")
        return outcome

    def _test(self) -> None:
        files = [path.relative_to(ROOT) for path in ROOT.glob("tests/*/*.py") if "mark.gpu" in path.read_text()]
        workers = max(1, min(_TEST_WORKERS, hardware.usable_cores() * 7 // 8))
        # `timeout` interrupts pytest, which then still prints what has failed.
        command = ["timeout", "--signal=INT", "--kill-after=10", f"{self._left() - 10:.0f}", sys.executable, "-u"]
        command += ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", f"-n{workers}", "--dist=worksteal", *sorted(files)]
        command += ["--rehearse"] * self.is_rehearsal
        pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        tests: dict[str, str] = {}
        # The tests run side by side, and each would start a pool of compilers as large as the machine.
        environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True, **pipe) as process:
            try:
                for line in process.stdout:
                    self._log(line)
                    if found := _VERDICT.search(line):
                        tests[found[2]] = found[1].lower()
                        self.note(fault=found[2] if found[1] in ("FAILED", "ERROR") else None, tests=tests)
                process.wait()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode and not (process.returncode == 1 and self.record["faults"]):
            self.note(fault=f"the tests did not all run (status {process.returncode})")

    def _time(self, name: str, work: Path, processes: WaitingProcesses) -> None:
        shape = self._shape(name)
        made = self._call("set-up", "gpu_check.work:set_up", [shape, work / "model"], processes)
        if made["status"] != "ok":
            return
        arms: dict[str, Outcome] = {}
        self.note(**made["value"], arms=arms)

        def measure(arm: str, rows: int) -> Outcome:
            # Triton's interpreter has no bf16.
            workload = replace(shape.workload(work / "model"), is_bf16=not (self.is_rehearsal and "/liger" in arm))
            return self._call(arm, "peers.training:measure", [arm, workload, shape.rows()[:rows]], processes)

        # Nor can the interpreter be compiled.
        for arm in (arm for arm in shape.arms(name) if not (self.is_rehearsal and "/liger/compile" in arm)):
            arms[arm] = measure(arm, shape.row_count)
            off = arms[arm].get("value", {}).get("fast_paths", {})
            wanted = ["packed_attention", "shared_prefixes", "chunked_loss"]
            wanted += ["fused_loss"] * (not self.is_rehearsal) + ["liger_kernels"] * ("/liger" in arm)
            reasons = "; ".join(f"no {path}, since {off[path]}" for path in wanted if off.get(path))
            self.note(fault=f"{arm}: {reasons}" if reasons else None)
        ours = {arm: outcome["value"] for arm, outcome in arms.items() if "/toolkit/" in arm and "value" in outcome}
        losses = [figures["timed_loss"] for figures in ours.values()]
        if losses and not max(losses) - min(losses) <= _LOSS_TOLERANCE * min(losses):
            self.note(fault=f"our arms' losses differ: {losses}")
        if best := max(ours, key=lambda arm: ours[arm]["tokens_per_second"], default=None):
            self.note(profile={"arm": best} | measure(f"{best}/profile", 2 * shape.global_batch))

    def _plan(self, work: Path, processes: WaitingProcesses) -> None:
        plans: dict[str, Outcome] = {}
        for name in SHAPES:
            shape = self._shape(name)
            arms = [arm for arm in shape.arms(name) if "/toolkit/" in arm]
            plans[name] = self._call(name, "gpu_check.work:predict", [shape, work / name, arms], processes)
            self.note(plans=plans)


def read_part(folder: Path, name: str) -> dict[str, Any]:
    path = folder / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}
