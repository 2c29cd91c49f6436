from contextlib import ExitStack

import pytest

from tests.support import tiny
from tests.support.parity import check, strategy_flags
from tests.support.ranks import toolkit


def print_traffic_before_the_checks():
    from ds_toolkit.compat.torch.collectives import blocking_collectives
    from ds_toolkit.train.step.runner import StepRunner

    exchanges, recording, verify = [], ExitStack(), StepRunner.verify
    recording.enter_context(blocking_collectives(lambda: None, exchanges.append))

    def print_and_verify(runner):
        recording.close()
        print("sent", sum(exchange.sent_bytes for exchange in exchanges), flush=True)
        verify(runner)

    StepRunner.verify = print_and_verify


@pytest.mark.slow
def test_zero3_sends_the_model_once_while_it_starts(job, tmp_path):
    values, rows = job(intermediate_size=2048)
    values |= strategy_flags("zero3", tmp_path)
    out = toolkit("train", inject=print_traffic_before_the_checks, **values).succeeded().out
    check(values, rows)
    # In a ring of two ranks, each sends half of a message.
    half = 4 * tiny.load(values["model_name_or_path"]).num_parameters() / 2
    sent = [int(line.split()[1]) for line in out.splitlines() if line.startswith("sent ")]
    assert sent == pytest.approx([half, half], rel=0.2)
