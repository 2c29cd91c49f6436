"""The loss curve's picture. Most tests of runs do not render it: see `draws` in tests/support/ranks.py."""

import math

import pytest
from PIL import Image

from ds_toolkit.report.records import draw_loss_curve

HISTORIES = {
    "no steps": [],
    "one step": [{"step": 1, "loss": 0.0}],
    "validation": [{"step": 0, "eval_loss": 3.0}, {"step": 1, "loss": 2.5}, {"step": 1, "eval_loss": 2.0}],
    "rewards": [{"step": step, "loss": 0.0, "reward": step / 60 - 0.5} for step in range(60)],
    "not finite": [{"step": 1, "loss": 2.0}, {"step": 2, "loss": math.nan}, {"step": 2, "eval_loss": math.inf}],
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", HISTORIES)
def test_any_history_is_drawn_without_a_warning(name, tmp_path):
    draw_loss_curve(tmp_path / "loss.png", HISTORIES[name], r"a title that is not mathematics: $\x^$")
    with Image.open(tmp_path / "loss.png") as picture:
        assert picture.format == "PNG"
