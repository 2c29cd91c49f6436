"""A fault that a rank brings on itself at some moment within a phase of its run."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers.trainer_callback import CallbackHandler

from ds_toolkit import run
from ds_toolkit.train.reference import ReferencePass
from ds_toolkit.train.saving.checkpointer import Checkpointer
from ds_toolkit.train.step.rollouts import Rollouts
from ds_toolkit.train.step.runner import StepRunner
from ds_toolkit.train.trainer import StepTrainer
from tests.support.lost_work import break_pipes

_SIGNALS = {"kill": signal.SIGKILL, "SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP}
KINDS = (*_SIGNALS, "broken pipe", "full disk", "out of memory")
# The function with which each phase begins, and the one with which it ends if that is another.
PHASES = {
    "tokenising": (run, "build_job"),
    "loading": (run, "open_trainer"),
    "checks": (StepRunner, "verify"),
    "resuming": (Checkpointer, "restore"),
    "reference": (ReferencePass, "complete"),
    "sampling": (Rollouts, "sample"),
    "step": (CallbackHandler, "on_step_begin", "on_step_end"),
    "evaluation": (StepTrainer, "evaluate"),
    "checkpoint": (Checkpointer, "save"),
    "export": (Checkpointer, "save_model"),
    "report": (run, "_report"),
}
_ALLOCATING = {"linear", "matmul", "empty", "empty_like", "zeros", "zeros_like", "cat", "stack", "clone", "sqrt"}
FILLER = "filler"


@dataclass
class Fault:
    kind: str
    phase: str
    rank: int
    # It strikes so many seconds into the phase's n-th occurrence, or at its end if that comes first.
    occurrence: int
    delay: float
    disk: Path

    def strike(self, notes):
        with suppress(FileExistsError), (notes / "struck").open("x"):
            if self.kind == "out of memory":
                raise torch.OutOfMemoryError("injected")
            if self.kind == "full disk":
                _fill(self.disk)
            elif self.kind == "broken pipe":
                break_pipes(1)
            else:
                os.kill(os.getpid(), _SIGNALS[self.kind])

    def arm(self, notes):
        """Set it off after its delay. Returns a function that sets it off at once, if that has not happened."""
        deadline, timer = time.monotonic() + self.delay, threading.Timer(self.delay, self.strike, [notes])

        def at_an_allocation(_frame, event, function):
            is_torchs = event == "c_call" and "torch" in f"{function.__module__}{type(function.__self__)}"
            if is_torchs and function.__name__ in _ALLOCATING and time.monotonic() > deadline:
                self.strike(notes)

        def now():
            sys.setprofile(None)
            timer.cancel()
            self.strike(notes)

        sys.setprofile(at_an_allocation) if self.kind == "out of memory" else timer.start()
        return now


def _fill(disk):
    with (disk / FILLER).open("wb") as file:
        while free := shutil.disk_usage(disk).free:
            # Another rank may have written since.
            with suppress(OSError):
                os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, free)


def inject(fault, notes):
    """Set up the fault, if there is one, and note in the folder how long each phase takes."""
    rank = int(os.environ.get("RANK", 0))
    for phase, (owner, *names) in PHASES.items():
        watch(phase, owner, names[0], names[-1], fault if fault and fault.rank == rank else None, notes)


def watch(phase, owner, first, last, fault, notes):
    starts, triggers = [], []

    def beginning(*arguments, **options):
        starts.append(time.monotonic())
        if fault and (fault.phase, fault.occurrence) == (phase, len(starts)):
            triggers.append(fault.arm(notes))
        return begin(*arguments, **options)

    def ending(*arguments, **options):
        result = end(*arguments, **options)
        if triggers:
            triggers.pop()()
        else:
            with (notes / "durations").open("a") as file:
                print(json.dumps([phase, time.monotonic() - starts[-1]]), file=file)
        return result

    begin = getattr(owner, first)
    setattr(owner, first, beginning)
    end = getattr(owner, last)
    setattr(owner, last, ending)
