"""Interrupting and resuming in this process, without ranks."""

from contextlib import contextmanager
from itertools import count
from unittest.mock import patch

import pytest

from ds_toolkit.checkpoints.store import Checkpoint
from ds_toolkit.config import defaults
from ds_toolkit.config.parsing import typed_values
from ds_toolkit.config.settings import Settings
from ds_toolkit.distributed.world import World
from ds_toolkit.generation.journal import Journal
from ds_toolkit.setup.job import build_job, resumed_job
from ds_toolkit.utils import hardware


def training_job(checkpoint=None, **flags):
    """The job that `train` makes of these flags and this checkpoint, before any weights load."""
    settings = defaults.complete(Settings.of(typed_values({"strategy": "single"} | flags)), trains=True)
    settings, strategy, template = defaults.choose_strategy(settings, 1, 0)
    job = build_job(settings, strategy, World(hardware.CPU), checkpoint=checkpoint)
    return resumed_job(job, checkpoint, template)


def checkpoint_of(job, path):
    """The state of a checkpoint of this job at its start, as far as a resume reads it before any weights load."""
    checkpoint = Checkpoint(path)
    checkpoint.state = {"step": 0, "resumable": True, "run": dict(job.identity)}
    checkpoint.state |= {"progress": {"log_history": []}, "schedule": {"metrics": []}}
    checkpoint.state["written_by"] = {"strategy": "single", "world_size": 1, "precision": "fp32"}
    return checkpoint


@contextmanager
def before_batch(number, action):
    """Have `generate` do this before it journals its batch with this number, counting from one."""
    append, calls = Journal.append, count(1)

    def acting(*arguments):
        if next(calls) == number:
            action()
        append(*arguments)

    with patch.object(Journal, "append", acting):
        yield


@contextmanager
def interrupted_in_batch(number):
    def interrupt():
        raise KeyboardInterrupt

    with before_batch(number, interrupt), pytest.raises(KeyboardInterrupt):
        yield
