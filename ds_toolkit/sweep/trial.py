"""Run one trial as a plain `ds-toolkit train`, and follow its evaluations."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ds_toolkit.checkpoints.output_folder import EVALUATION, EVALUATIONS, RUN, held
from ds_toolkit.errors import StoppedError, UserError, shortened

Status = Literal["finished", "stopped", "failed"]
_POLL_SECONDS = 0.2
_PR_SET_PDEATHSIG = 1


def _stop_with_parent() -> None:
    """Have Linux send SIGTERM to this process when the sweep dies, so that the trial saves and frees the devices."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@dataclass(frozen=True)
class Trial:
    """A trial's folder, and the arguments of `train` that fill it."""

    folder: Path
    arguments: list[str]

    @property
    def log(self) -> Path:
        return self.folder.with_suffix(".log")

    def evaluations(self) -> list[dict[str, Any]]:
        path = self.folder / EVALUATIONS
        return [*map(json.loads, path.read_bytes().splitlines())] if path.exists() else []

    def final_scores(self) -> dict[str, Any]:
        """Return the scores of the saved model, and the number of steps that were trained."""
        record, scores = (json.loads((self.folder / name).read_bytes()) for name in (RUN, EVALUATION))
        return dict(scores, step=max(entry["step"] for entry in record["evaluations"]))

    def run(self, is_hopeless: Callable[[dict[str, Any]], bool]) -> Status:
        """Train, or go on from the trial's last checkpoint. Stop if `is_hopeless` says so of an evaluation."""
        command = [sys.executable, "-m", "ds_toolkit", "train", *self.arguments, f"--output_dir={self.folder}"]
        if not any(self.folder.glob("checkpoint-*")) and self.folder.exists():
            if (self.folder / RUN).exists():
                return "stopped" if any(map(is_hopeless, self.evaluations())) else "finished"
            # The sweep was killed before this trial's first checkpoint. The lock waits for a trial that is still
            # saving one.
            with held(self.folder):
                if not any(self.folder.glob("checkpoint-*")):
                    shutil.rmtree(self.folder)
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [*command, "--resume_from_checkpoint=latest"],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
                preexec_fn=_stop_with_parent,
            )
        try:
            was_stopped = self._follow(process, is_hopeless)
        except BaseException:
            process.terminate()
            process.wait()
            raise
        if was_stopped:
            # A trial that is given up needs no checkpoint, so it gets no time to write one.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            return "stopped"
        return self._status_after(process.returncode)

    def _follow(self, process: "subprocess.Popen[bytes]", is_hopeless: Callable[[dict[str, Any]], bool]) -> bool:
        """Pass each new evaluation to `is_hopeless`. Return true at the first that is, or false when the trial ends."""
        last_step = -1
        while True:
            has_ended = process.poll() is not None
            for entry in self.evaluations():
                if entry["step"] > last_step:
                    last_step = entry["step"]
                    if is_hopeless(entry):
                        return True
            if has_ended:
                return False
            time.sleep(_POLL_SECONDS)

    def _status_after(self, exit_status: int) -> Status:
        if exit_status == UserError.exit_status:
            raise UserError(self.last_error())
        if exit_status < 0 or exit_status == 128 + signal.SIGKILL:
            with self.log.open("a") as log:
                log.write("\nerror: It was killed, which usually means that the host ran out of memory.\n")
            return "failed"
        if exit_status > 128:
            raise StoppedError(
                f"{self.folder.name} was stopped. Run the same command again to go on.", exit_status - 128
            )
        return "failed" if exit_status else "finished"

    def last_error(self) -> str:
        text = self.log.read_text(errors="replace").strip()
        _, has_message, message = ("\n" + text).rpartition("\nerror: ")
        return message if has_message else shortened(text.rpartition("\n")[2])

    def delete_checkpoints(self) -> None:
        for checkpoint in self.folder.glob("*checkpoint-*"):
            shutil.rmtree(checkpoint)
