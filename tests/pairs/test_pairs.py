"""Any two features together equal one plain PyTorch process, or the table refuses them before any weights load.

PAIRS_SEED draws other combinations.
"""

import os
import shutil
from functools import cache, partial

import pytest

from ds_toolkit.utils.urls import download
from tests.pairs.cases import Case
from tests.pairs.combinations import all_pairs, covering
from tests.support import fault_injection, object_store, vision
from tests.support.parity import skip_without_libaio
from tests.support.ranks import read_json, toolkit
from tests.support.stopping import stop_after

COMBINATIONS = covering(int(os.environ.get("PAIRS_SEED", 0)))
ALLOWED = [each for each in COMBINATIONS if not each.reasons()]
REFUSED = [each for each in COMBINATIONS if each.reasons()]


@pytest.fixture(scope="session")
def stored(model_folder, tmp_path_factory):
    return cache(
        lambda kind: vision.save(tmp_path_factory.mktemp(kind), kind) if kind == "llava" else model_folder(kind)
    )


def _stop_in_small_windows(step):
    fault_injection.with_small_windows()
    stop_after(step)()


def test_every_pair_is_covered():
    trained = set().union(*(each.pairs() for each in ALLOWED))
    assert trained.union(*(each.pairs() for each in REFUSED)) == set(all_pairs())
    assert {("grpo", "4bit"), ("experts", "mixtral"), ("compiled", "resumed_here")} <= trained
    in_fp32 = set().union(*(each.pairs() for each in ALLOWED if each.precision == "fp32"))
    assert all({"bf16", "fp16"} & set(pair) for pair in trained - in_fp32)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("combination", ALLOWED, ids=str)
def test_equals_one_process(combination, stored, tmp_path, request):
    case = Case(combination, stored(combination.family), tmp_path)
    values, url = case.flags | {"resume_from_checkpoint": "latest", "inject": fault_injection.with_small_windows}, None
    if combination.output == "object_store":
        url = request.getfixturevalue("bucket")
        values |= {"output_dir": url, "environment": object_store.environment(request.getfixturevalue("store_port"))}
    train = partial(toolkit, "train", **values)
    first, last = combination.other_strategy(), combination.strategy
    if combination.resume == "resumed_elsewhere":
        first, last = last, first
    if combination.resume != "uninterrupted":
        result = skip_without_libaio(train(inject=partial(_stop_in_small_windows, 4), **case.layout(first)))
        assert result.status == 143, result.out + result.err
    result = skip_without_libaio(train(**case.layout(last))).succeeded()
    assert ("Resuming from" in result.out) == (combination.resume != "uninterrupted")
    if url:
        shutil.copytree(download(url, tmp_path / "downloads")[0], case.output)
    case.check()
    paths = read_json(case.output / "run.json")["fast_paths"]
    assert bool(paths.get("torch_compile")) == (combination.compilation == "compiled")
    assert bool(paths.get("shared_prefixes")) == (combination.prefixes != "apart")
    assert bool(paths.get("selective_checkpointing")) == (combination.checkpointing == "selective")
    case.check_comparison()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("combination", REFUSED, ids=str)
def test_is_refused_by_the_table(combination, stored, tmp_path):
    case = Case(combination, stored(combination.family), tmp_path)
    result = toolkit("train", inject=fault_injection.forbid_loading, **case.flags, **case.layout(combination.strategy))
    result.refused("A job cannot have both")
    assert any(reason in result.err for reason in combination.reasons()), result.err
