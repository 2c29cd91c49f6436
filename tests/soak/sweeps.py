"""A sweep that is stopped again and again at random moments. It must end as the uninterrupted sweep does."""

import json
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from tests.support import reference, tiny
from tests.support.ranks import all_end, flags, started, write_lines

# "power cut" kills the sweep and its trial at once. The other kinds reach the sweep alone.
KINDS = {"kill": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP, "power cut": signal.SIGKILL}
_RATES = [1e-6, 3e-3, 1e-2]


class Sweep:
    def __init__(self, scratch, chance):
        self.chance, self.output, self.whole = chance, scratch / "sweep", scratch / "whole sweep"
        tiny.model("llama").save_pretrained(scratch / "model")
        tiny.tokenizer().save_pretrained(scratch / "model")
        rows = write_lines(scratch / "rows.jsonl", tiny.token_rows("llama"))
        values = {"model_name_or_path": scratch / "model", "train_file": rows, "validation_file": rows}
        values |= {"learning_rate": _RATES, "max_steps": 160, "global_batch_size": 5, "save_steps": 10}
        values |= {"prediction_loss_only": True, "output_dir": self.output}
        self.command = [sys.executable, "-m", "ds_toolkit", "sweep", *flags(**values), "--json"]
        began = time.monotonic()
        self.expected, self.distances = self._attempt(None), []
        self.trial_seconds = (time.monotonic() - began) / (len(_RATES) + 1)
        shutil.move(self.output, self.whole)

    def _attempt(self, kind):
        """Run the sweep, and return its result, or None if the fault came first."""
        with started(*self.command) as process:
            try:
                # A trial spends its first half on imports, during which a fault has little to damage.
                delay = self.trial_seconds * self.chance.uniform(0.5, 1.5) if kind else 600
                out, err = process.communicate(timeout=delay)
            except subprocess.TimeoutExpired:
                assert kind, "The sweep hangs."
                children = process.children(recursive=True)
                for victim in (process, *(children if kind == "power cut" else ())):
                    with suppress(psutil.NoSuchProcess):
                        victim.send_signal(KINDS[kind])
                _, err = process.communicate(timeout=60)
                assert all_end([child.pid for child in children]), f"A process outlives the sweep after {kind}."
                assert "Traceback" not in err, err
                return None
        assert process.returncode == 0, err
        return json.loads(out)

    def suffer(self, kinds):
        """Bring on these faults in turn, with a new sweep whenever one finishes."""
        for kind in kinds:
            while result := self._attempt(kind):
                self._check(result)
            print(f"sweep: {kind}, with {len([*self.output.glob('trial-*/')])} trials begun", file=sys.stderr)
        self._check(self._attempt(None))

    def _check(self, result):
        for found, expected in zip(result["trials"], self.expected["trials"], strict=True):
            assert all(found[key] == expected[key] for key in ("values", "status", "steps")), (found, expected)
            assert found["curve"] == pytest.approx(expected["curve"], rel=reference.TOLERANCE), (found, expected)
        assert (result["best"], result["page"]) == (self.expected["best"], self.expected["page"])
        weights = (reference.weights(tiny.load(folder / "best")) for folder in (self.output, self.whole))
        self.distances.append(reference.distance(*weights))
        assert self.distances[-1] < reference.TOLERANCE
        shutil.rmtree(self.output)
