"""Faults between two steps, which a rank sets up in itself before it runs the real command."""

import os
import shutil
import signal

import torch
from transformers import TrainerCallback

from ds_toolkit import run
from ds_toolkit.batching.steps import StepBuilder
from ds_toolkit.errors import UserError
from ds_toolkit.tasks.parts.generator import TextGenerator
from ds_toolkit.tasks.parts.loaded_model import LoadedModel
from ds_toolkit.train.step.runner import StepRunner
from ds_toolkit.train.trainer import StepTrainer
from tests.support.fault_injection import _before, _rank, fail, in_step, send, without_trial


def break_pipes(*descriptors):
    """Make these the ends of a pipe whose reader has gone."""
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in descriptors:
        os.dup2(writer, descriptor)


def close_terminal():
    master, terminal = os.openpty()
    for descriptor in (1, 2):
        os.dup2(terminal, descriptor)
    os.close(master)


def lose_reader(how):
    if how == "terminal":
        close_terminal()
        os.kill(os.getpid(), signal.SIGHUP)
    elif how == "tee":
        break_pipes(1, 2)
        send("INT")
    else:
        break_pipes(1)


def hang_up_under_nohup(step):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    in_step(step, 0, lose_reader, "terminal")


def fail_after_step_2(where, rank):
    """Something other than a training pass fails on this rank. Step 3 is the one with the last row alone."""
    without_trial()
    if _rank() != rank:
        return
    error = torch.OutOfMemoryError("injected") if where == "memory" else KeyError("injected")
    if where == "loader":
        unreadable = UserError("Cannot read the image injected.png.")
        _before(StepBuilder, "__getitem__", lambda _, indices: len(indices) == 1 and fail(unreadable))
    elif where == "tracker":

        class Tracker(TrainerCallback):
            def on_log(self, args, state, *_, **__):
                if state.global_step == 2:
                    raise error

        _before(StepTrainer, "train", lambda trainer: trainer.add_callback(Tracker()))
    elif where == "log":
        _before(run, "add_reports", lambda _trainer, _screen, folder: in_step(2, rank, _block_the_log, folder))
    else:
        method = {"sample": "predict", "metric": "score"}.get(where, "supervision")
        strike = lambda *_: torch.is_grad_enabled() or fail(error)  # noqa: E731
        in_step(2, rank, _before, LoadedModel if method == "supervision" else TextGenerator, method, strike)


def _block_the_log(folder):
    (folder / "metrics.jsonl").unlink()
    (folder / "metrics.jsonl").mkdir()


def overflow_in_update(step):
    """This step's loss and gradient are finite, and a weight that it leaves is not."""
    run_step = StepRunner.train_step

    def spoilt(runner, loaded, state, *others):
        result = run_step(runner, loaded, state, *others)
        if state.global_step + 1 == step:
            next(runner.model.engine.parameters()).data[0] = torch.inf
        return result

    StepRunner.train_step = spoilt


def with_free_disk(count):
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=count)
