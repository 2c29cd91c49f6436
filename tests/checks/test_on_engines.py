"""The checks in bf16 on two ranks of the real engines, with kernels that round differently."""

import json
import os
from functools import partial

import pytest

from ds_toolkit.parallel import stage
from ds_toolkit.setup import startup as trainer_builder
from ds_toolkit.train import verification
from tests.checks import faults
from tests.checks.margins import noted_ratios
from tests.checks.orders import OtherOrder
from tests.support import grpo
from tests.support.ranks import read_json, read_lines, toolkit, write_lines

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]
_FAST_PATHS = ("packed_rows", "shared_prefixes", "chunked_loss")


def check_in_order(order, plant=None):
    """Only the checks sum in that order, with other draws on each rank. Training keeps the stock kernels."""
    products, build_model = OtherOrder(order, seed=int(os.environ["RANK"])), trainer_builder.build_model

    def in_order(verify, *arguments):
        with products, noted_ratios() as ratios:
            verify(*arguments)
        if ratios:
            os.write(1, b"The noise was measured.\n")

    def with_fault(*arguments, **options):
        model = build_model(*arguments, **options)
        plant(model)
        return model

    for name in ("verify_fast_paths", "verify_lengths"):
        setattr(verification, name, partial(in_order, getattr(verification, name)))
    if plant:
        trainer_builder.build_model = with_fault


def sum_everything_in_order(order):
    OtherOrder(order).__enter__()


def swap_what_crosses_stages():
    unpack = stage._unpack
    stage._unpack = lambda parcel: [each.flip(-1) for each in unpack(parcel)]


@pytest.fixture
def train(job):
    def run(kind, inject, config=(), **flags):
        values = job(kind, **dict(config))[0] | {"bf16": True, "max_steps": 2} | flags
        return toolkit("train", ranks=2, inject=inject, **values), values["output_dir"]

    return run


@pytest.mark.parametrize(
    ("kind", "order", "flags"),
    [
        ("mixtral", "rounded", {"strategy": "ddp", "router_aux_loss_coef": 0.1}),
        ("mixtral", "random", {"strategy": "zero1"}),
        ("llama", "rounded", {"strategy": "tp"}),
        ("llama", "rounded", {"strategy": "zero2", "sequence_parallel": 2}),
        ("llama", "rounded", {"strategy": "zero3", "lora_rank": 2, "load_in_4bit": True}),
    ],
)
def test_a_sound_model_keeps_its_fast_paths(kind, order, flags, train):
    result, output = train(kind, partial(check_in_order, order), **flags)
    assert "The noise was measured" in result.succeeded().out
    assert all(read_json(output / "run.json")["fast_paths"][path] for path in _FAST_PATHS)


@pytest.mark.parametrize(("strategy", "order"), [("zero3", "random"), ("zero3", "rounded"), ("pipeline", "rounded")])
def test_the_checks_further_passes_leave_training_as_it_is(strategy, order, train, tmp_path):
    flags = {"strategy": strategy}
    if strategy == "zero3":
        # Nothing stays gathered, so ranks that ran different numbers of passes would wait for each other.
        limits = ("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_param_persistence_threshold")
        (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3} | dict.fromkeys(limits, 0)}))
        flags = {"deepspeed": tmp_path / "ds.json"}
    result, output = train("granitemoe", partial(check_in_order, order), **flags)
    assert "The noise was measured" in result.succeeded().out
    assert all(read_json(output / "run.json")["fast_paths"][path] for path in _FAST_PATHS)
    train("granitemoe", None, output_dir=tmp_path / "stock", **flags)[0].succeeded()
    found, stock = (read_lines(folder / "metrics.jsonl")[:2] for folder in (output, tmp_path / "stock"))
    assert [(each["loss"], each["grad_norm"]) for each in found] == [
        (each["loss"], each["grad_norm"]) for each in stock
    ]


@pytest.mark.parametrize("strategy", ["zero3", "pipeline"])
def test_a_mixture_that_sees_a_little_of_the_next_token_is_refused(strategy, train):
    inject = partial(check_in_order, "rounded", faults.see_the_next_token)
    train("granitemoe", inject, strategy=strategy)[0].refused("sees later tokens")


@pytest.mark.parametrize("strategy", ["zero3", "ddp"])
def test_grpos_cache_passes(strategy, model_folder, tmp_path):
    values = {"model_name_or_path": model_folder("llama"), "task": "grpo", "reward_funcs": f"{grpo.FILE}:brief"}
    values |= {"train_file": write_lines(tmp_path / "rows.jsonl", grpo.prompts()), "output_dir": tmp_path / "out"}
    values |= {"max_steps": 1, "global_batch_size": 2, "num_generations": 2, "max_completion_length": 4}
    inject = partial(check_in_order, "rounded")
    toolkit("train", ranks=2, strategy=strategy, bf16=True, inject=inject, **values).succeeded()


def test_a_layer_that_looks_back_a_little_is_not_split(train):
    inject = partial(check_in_order, "rounded", faults.see_the_previous_token_of_the_row)
    train("llama", inject, strategy="zero2", sequence_parallel=2)[0].refused("looks at earlier tokens")


def test_stages_that_pass_on_something_else_are_refused(train):
    train("llama", swap_what_crosses_stages, strategy="pipeline")[0].refused("Run in stages")
