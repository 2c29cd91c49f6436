"""Saving in the background and by the clock, and the account of a run's time."""

import errno
import os
import signal
import threading
import time
from functools import partial

import pytest

from ds_toolkit.checkpoints.storage import Disk
from ds_toolkit.config.settings import Settings
from ds_toolkit.train import stragglers
from ds_toolkit.train.saving import background
from ds_toolkit.train.saving.clock import SaveClock, minutes_between_saves
from ds_toolkit.train.saving.disk import DiskPlan
from ds_toolkit.train.trainer import StepTrainer
from tests.support import reference
from tests.support.ranks import exhaustive, read_json, toolkit
from tests.support.stopping import checkpoints, stop_after

EVERY_TWO = {"save_strategy": "steps", "save_steps": 2}


def _write_only_after_the_next_step(step, then=None):
    """The first file of this step's checkpoint waits until the next step has changed the weights."""
    has_updated, write, training_step = threading.Event(), Disk.write, StepTrainer.training_step

    def late(storage, file, data):
        if f"checkpoint-{step}" in str(file):
            assert has_updated.wait(30), "training has waited for the write"
            if then and os.environ.get("RANK", "1") == "1":
                then()
        return write(storage, file, data)

    def stepping(trainer, *arguments):
        loss = training_step(trainer, *arguments)
        if trainer.state.global_step == step:
            has_updated.set()
        return loss

    Disk.write, StepTrainer.training_step = late, stepping


def _no_space():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["zero3", exhaustive("ddp"), exhaustive("pipeline"), exhaustive("zero2-offload")])
def test_a_checkpoint_has_its_steps_state_although_training_went_on(strategy, job, tmp_path):
    values, rows = job()
    late = partial(_write_only_after_the_next_step, 2)
    toolkit("train", ranks=2, strategy=strategy, inject=late, **values | EVERY_TWO).succeeded()
    again = {"resume_from_checkpoint": values["output_dir"] / "checkpoint-2", "output_dir": tmp_path / "again"}
    toolkit("train", **values | again).succeeded()
    reference.assert_same_training(tmp_path / "again", values["model_name_or_path"], rows)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full disk", exhaustive("kill")])
def test_a_background_save_that_fails_leaves_the_earlier_checkpoint(fault, job):
    values, rows = job()
    values |= EVERY_TWO | {"save_total_limit": 1, "resume_from_checkpoint": "latest"}
    strike = _no_space if fault == "full disk" else partial(signal.raise_signal, signal.SIGKILL)
    result = toolkit("train", ranks=2, inject=partial(_write_only_after_the_next_step, 4, strike), **values)
    if fault == "full disk":
        # The steps up to the failure's report are then saved in the foreground.
        result.refused("Cannot write a checkpoint", "No space left", "Saved ", status=1)
    assert checkpoints(values) in ([["checkpoint-2"]] if fault == "kill" else [["checkpoint-5"], ["checkpoint-6"]])
    toolkit("train", **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


def _without_room_for_a_copy():
    background.MEMORY_SHARE, background.BackgroundSaver.start = 0, None


@pytest.mark.slow
def test_the_clock_keeps_only_its_newest_checkpoint_and_goodput_spans_launches(job):
    values, rows = job()
    values |= {"save_strategy": "steps", "save_steps": 3, "save_minutes": 1e-9, "resume_from_checkpoint": "latest"}
    assert toolkit("train", inject=stop_after(5), **values).status == 143
    assert sorted(checkpoints(values)) == ["checkpoint-3", "checkpoint-5"]
    first = read_json(values["output_dir"] / "checkpoint-5" / "state.json")["time"]
    result = toolkit("train", inject=_without_room_for_a_copy, **values).succeeded()
    assert sorted(checkpoints(values)) == ["checkpoint-3", "checkpoint-6"]
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)

    record = read_json(values["output_dir"] / "run.json")
    goodput, seconds = record["goodput"], record["goodput"]["seconds"]
    assert seconds["training"] == pytest.approx(first["seconds"]["training"] + record["training"]["seconds"])
    assert goodput["share"] == pytest.approx(seconds["training"] / sum(seconds.values()))
    assert sum(seconds.values()) <= time.time() - first["first_launch"]
    assert goodput["launches"] == 2 and "over 2 launches" in result.out and seconds["saving"] and seconds["start_up"]


def test_no_more_than_the_given_minutes_are_ever_at_risk():
    now, step_seconds, save_seconds = [0.0], 70, 200
    clock, complete, writing, most = SaveClock(30, lambda: now[0]), 0.0, None, []
    for _ in range(200):
        for _ in range(step_seconds):
            now[0] += 1
            if writing is not None and now[0] == writing + save_seconds:
                clock.save_ended()
                most.append(now[0] - complete)
                complete, writing = writing, None
        if clock.is_due():
            clock.save_started()
            writing = now[0]
    # The first save's duration is not known beforehand.
    assert len(most) > 5 and all(1600 < seconds <= 1800 for seconds in most[1:])


@pytest.mark.parametrize(
    ("flags", "minutes"),
    [
        ({}, 30),
        ({"save_strategy": "no"}, 0),
        ({"save_only_model": True}, 0),
        ({"save_strategy": "no", "save_minutes": 5}, 5),
        ({"save_minutes": 0}, 0),
    ],
)
def test_the_default_interval(flags, minutes):
    assert minutes_between_saves(Settings.of(flags)) == minutes


@pytest.mark.parametrize(("saves", "limit", "needed"), [(0, None, 200), (1, None, 200), (3, None, 400), (9, 2, 300)])
def test_the_disk_plan_counts_the_clocks_checkpoint(saves, limit, needed):
    assert DiskPlan(saves, 0, limit, 100, 10, saves_by_clock=True).needed_bytes == needed


def _slow_on_rank_1():
    probe, stragglers.PROBE_EVERY_SECONDS = stragglers.probe_seconds, 0
    stragglers.probe_seconds = lambda device: (probe(device) > 0) * (1 + int(os.environ["RANK"]))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_slow_rank_is_named_once(job):
    out = toolkit("train", ranks=2, inject=_slow_on_rank_1, **job()[0]).succeeded().out
    assert out.count("is slow") == 1 and "Rank 1 on" in out and "2.0 times" in out
