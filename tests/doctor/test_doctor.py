import json
from functools import partial

import pytest

from ds_toolkit.bench.split import StepTimings, split_seconds
from ds_toolkit.cli import doctor
from ds_toolkit.compat.torch.collectives import Exchange
from ds_toolkit.config.strategy import PRESETS, Strategy
from ds_toolkit.doctor import installation
from ds_toolkit.doctor.diagnosis import device_warnings, diagnose
from ds_toolkit.errors import UserError
from tests.support import fault_injection
from tests.support.ranks import exhaustive, toolkit, write_lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "ranks", "cause", "phrase"),
    [
        ("loader", [0, 1], "data loading", "--dataloader_num_workers"),
        exhaustive("loader", [1], "data loading", "rank 1"),
        ("model", [1], "slow rank", "rank 1"),
    ],
)
@pytest.mark.alone
def test_a_planted_fault_is_named(fault, ranks, cause, phrase, job):
    """The faults take some twenty times as long as the rest of a step."""
    values = job()[0] | {"per_device_train_batch_size": 8, "max_train_samples": 22}
    result = toolkit(
        "doctor", "--json", ranks=2, inject=partial(fault_injection.dawdle, fault, ranks), **values
    ).succeeded()
    found = json.loads(result.out)["job"]
    assert found["cause"] == cause and phrase in found["message"]
    assert not values["output_dir"].exists()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_a_step_of_mostly_communication_is_named(job):
    """ZeRO-3 moves a wide model three times for every micro-batch of two tokens."""
    values, _ = job("llama", hidden_size=512, intermediate_size=4096)
    write_lines(values["train_file"], [{"input_ids": [5, 6]}] * 8)
    values |= {"global_batch_size": 8, "strategy": "zero3"}
    out = toolkit("doctor", ranks=2, **values).succeeded().out
    assert "of a step is parameter and gradient exchange, repeated for each of 4 micro-batches" in out


@pytest.mark.slow
def test_without_a_job_it_checks_the_machine(tmp_path):
    (tmp_path / "fused_adam").mkdir()
    (tmp_path / "fused_adam" / "lock").touch()
    environment = {"TORCH_EXTENSIONS_DIR": str(tmp_path), "CXX": "no-such-compiler"}
    report = json.loads(toolkit("doctor", "--json", ranks=2, environment=environment).succeeded().out)
    checks = {check["name"]: check for check in report["checks"]}
    assert checks.keys() == {"versions", "devices", "driver", "compiler", "ops", "libaio", "shm", "locks"}
    assert checks["compiler"]["status"] == checks["locks"]["status"] == "warning"
    assert "fused_adam" in checks["locks"]["detail"] and (tmp_path / "fused_adam" / "lock").exists()
    assert report["interconnect"]["bytes_per_second"] > 0 and report["job"] is None


def test_little_shared_memory_is_a_warning(tmp_path):
    assert "--shm-size" in installation._shared_memory(tmp_path / "absent").detail


def test_waiting_is_told_from_communication():
    """Rank 0 reaches the collective 3 s early, and ends its step 1 s early."""
    early = StepTimings(0.5, seconds=9, optimizer_seconds=1.5, exchanges=[Exchange("all", 8, 5)])
    late = StepTimings(0.5, seconds=10, optimizer_seconds=2.5, exchanges=[Exchange("all", 8, 2)])
    assert split_seconds([[early], [late]], None) == [
        {"compute": 2, "communication": 2, "waiting": 4, "data": 0.5, "optimizer": 1.5},
        {"compute": 5, "communication": 2, "waiting": 0, "data": 0.5, "optimizer": 2.5},
    ]
    assert [split["communication"] for split in split_seconds([[early], [late]], 8.5)] == [0.5, 0.5]


def measured(*ranks, tokens=(100, 100), padding=0.0):
    parts = ("compute", "communication", "waiting", "data", "optimizer")
    splits = [dict(zip(parts, rank, strict=True)) for rank in ranks]
    return {"rank_seconds": splits, "rank_tokens": tokens, "padding_share": padding, "micro_batches_per_step": 1}


@pytest.mark.parametrize(
    ("strategy", "profile", "cause", "phrase"),
    [
        (
            "ddp",
            measured(*[(40, 58, 0, 1, 1)] * 2),
            "communication",
            "58% of a step is gradient exchange: raise the global batch to 64",
        ),
        ("ddp", measured(*[(90, 5, 1, 1, 3)] * 2), "compute", "90%"),
        ("ddp", measured(*[(90, 5, 1, 1, 3)] * 2, padding=0.5), "padding", "50%"),
        ("ddp", measured((90, 5, 0, 0, 5), (30, 5, 60, 0, 5), tokens=(300, 100)), "uneven work", "global batch to 16"),
        ("zero2-offload", measured(*[(40, 5, 0, 0, 55)] * 2), "optimizer", "drop the offloading"),
        ("mp", measured(*[(48, 2, 48, 0, 2)] * 2), "idle stages", "use the pipeline"),
        ("pipeline", measured(*[(70, 2, 26, 0, 2)] * 2), "idle stages", "fills and drains"),
        ("pipeline", measured((40, 2, 56, 0, 2), (90, 2, 6, 0, 2)), "slow rank", "rank 1"),
        (Strategy(split="mp", group_size=4), measured((99, 0, 0, 0, 1)), "idle stages", "one is busy at a time"),
    ],
)
def test_each_cause_has_its_fix(strategy, profile, cause, phrase):
    found = diagnose(profile, PRESETS.get(strategy, strategy), global_batch=8, loader_workers=0)
    assert found.cause == cause and phrase in found.message


def test_idle_unequal_busy_and_stray_devices_are_flagged():
    card = {"name": "A100", "memory_bytes": 40 << 30, "free_bytes": 39 << 30, "matmul_flops": {"bf16": 250e12}}
    assert not list(device_warnings([card, card], [], [[], []]))
    for other, idle, stray, phrase in (
        ({}, [2, 3], [], "Idle: GPU 2, 3"),
        ({"name": "T4"}, [], [], "unequal: A100"),
        ({"matmul_flops": {"bf16": 125e12}}, [], [], "rank 1 multiplies matrices at 50%"),
        ({"free_bytes": 10 << 30}, [], [], "30.0 GiB of rank 1's GPU"),
        ({}, [], [0], "Rank 1 also takes memory on GPU 0"),
    ):
        (warning,) = device_warnings([card, card | other], idle, [[], stray])
        assert phrase in warning


@pytest.mark.parametrize("flag", ["--train_file", "--dataset_name", "--data_dir"])
def test_a_job_needs_training_rows_by_any_flag(flag, monkeypatch):
    monkeypatch.setattr(doctor, "on_ranks", lambda *_, has_job: has_job)
    assert doctor.doctor([flag, "rows", "--validation_file", "held.jsonl"])
    with pytest.raises(UserError, match="times training steps"):
        doctor.doctor(["--validation_file", "held.jsonl"])
