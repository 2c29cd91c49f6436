"""Helpers for tests that stop a run before its end."""

from functools import partial

from tests.support import fault_injection


def stop_after(step, rank=0):
    return partial(fault_injection.in_step, step, rank, fault_injection.send, "TERM")


ENDLESS = {"max_steps": 10**6, "save_strategy": "no", "use_cpu": True}


def checkpoints(values):
    return [path.name for path in values["output_dir"].glob("checkpoint-*")]
