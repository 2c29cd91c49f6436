"""The comparison of a mixture of experts' run, including its balancing loss, with one plain PyTorch process."""

import pytest

from tests.support import reference, tiny
from tests.support.parity import strategy_flags
from tests.support.ranks import read_lines

COEFFICIENT = 2.0


def layout_flags(layout, tmp_path):
    """Such as zero3, or zero3/4/2 for 4 ranks with the experts divided between 2."""
    strategy, *sizes = layout.split("/")
    return strategy_flags(strategy, tmp_path) | dict(zip(("ranks", "expert_parallel"), map(int, sizes), strict=False))


def check(values, rows, coefficient=COEFFICIENT, tolerance=reference.TOLERANCE):
    folder, output = values["model_name_or_path"], values["output_dir"]
    model = tiny.load(folder)
    if not coefficient:
        return reference.assert_same_training(output, folder, rows, tolerance=tolerance)
    loss, balancing = reference.balanced_loss(model, coefficient)
    saved = reference.assert_same_training(output, folder, rows, model=model, loss=loss, tolerance=tolerance)
    assert [line["aux_loss"] for line in read_lines(output / "metrics.jsonl")] == pytest.approx(
        balancing, rel=tolerance
    )
    return saved
