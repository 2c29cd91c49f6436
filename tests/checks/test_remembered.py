"""The start-up checks run once for a model, and again when anything that they depend on changes."""

import shutil
import sys

import pytest

from tests.support import tiny
from tests.support.parity import check
from tests.support.ranks import read_json, toolkit

pytestmark = pytest.mark.slow
_CHECKED = "a check has compared two passes"


def tell_of_checks():
    from ds_toolkit.checks.comparison import Comparison

    agree = Comparison.agree

    def told(*arguments, **options):
        print(_CHECKED, file=sys.stderr)
        return agree(*arguments, **options)

    Comparison.agree = told


tell_of_checks.remembers_checks = True


def train(values, folder, **changes):
    return toolkit("train", inject=tell_of_checks, **values | {"output_dir": folder} | changes).succeeded()


# Gemma 2 caps its logits, Phi-3 runs long rows alone, and Bloom cannot be packed.
@pytest.mark.parametrize(
    ("kind", "ranks"), [("gemma2", 1), ("phi3", 2), pytest.param("bloom", 1, marks=pytest.mark.exhaustive)]
)
def test_a_second_run_repeats_no_check_and_trains_the_same_model(kind, ranks, job, tmp_path):
    # No other test has this model.
    values, rows = job(kind, initializer_range=0.101)
    values |= {"ranks": ranks, "strategy": "zero3" if ranks > 1 else "single"}
    first, second = train(values, tmp_path / "first", max_steps=1), train(values, values["output_dir"])
    assert _CHECKED in first.err and _CHECKED not in second.err
    notices = [[line for line in result.out.splitlines() if line.startswith("note:")] for result in (first, second)]
    assert notices[0] == notices[1] and (kind == "gemma2" or notices[0])
    records = [read_json(folder / "run.json") for folder in (tmp_path / "first", values["output_dir"])]
    assert records[0]["fast_paths_off"] == records[1]["fast_paths_off"]
    check(values, rows)


def test_other_weights_or_another_precision_are_checked_again(job, tmp_path):
    values = job(initializer_range=0.102)[0] | {"strategy": "single", "max_steps": 1}
    folder = values["model_name_or_path"] = shutil.copytree(values["model_name_or_path"], tmp_path / "model")
    assert _CHECKED in train(values, tmp_path / "a").err
    assert _CHECKED in train(values, tmp_path / "b", bf16=True).err
    model = tiny.load(folder)
    model.model.norm.weight.data *= 2
    model.save_pretrained(folder)
    assert _CHECKED in train(values, tmp_path / "c").err
