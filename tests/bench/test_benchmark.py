"""The harness, on real ranks. Nothing here depends on how long anything takes."""

import json
import os
import signal
import sys
import time

import psutil
import pytest

from ds_toolkit.bench.suite import SUITES
from ds_toolkit.cli.main import main
from ds_toolkit.distributed.spawn import Launcher
from tests.support import grpo, probes, vision
from tests.support.ranks import ROOT, Result, all_end, flags, on_ranks, read_json, read_lines, write_lines

QUICK = {"use_cpu": True, "repeats": 1, "steps": 1, "eval_rows": 0, "max_batch_size": 0, "global_batch_size": 6}
SHORT = QUICK | {"config_name": SUITES / "models" / "llama-tiny.json", "max_length": 32}


@pytest.fixture
def benchmark(capsys, monkeypatch, tmp_path):
    """In this process, whose fork server is warm."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(*words, **values):
        status = main(["benchmark", *map(str, words), *flags(**values)])
        return Result(status, *capsys.readouterr())

    yield run
    signal.signal(signal.SIGTERM, handler)


def cells(result):
    return {cell["strategy"]: cell for cell in json.loads(result.out)["cells"]}


@pytest.mark.slow
@pytest.mark.alone
def test_cells_do_equal_work_and_count_it(benchmark, job, tmp_path):
    """With dropout in the model, which the harness must turn off."""
    values, rows = job("gpt2", resid_pdrop=0.5)
    given = {name: values[name] for name in ("model_name_or_path", "train_file", "train_sampling_strategy")}
    options = QUICK | {"eval_rows": 2, "generation_max_length": 2, "per_device_train_batch_size": 1}
    found = cells(benchmark("--json", strategies="ddp,zero3,mp,tp", **given, **options).succeeded())
    assert found.pop("tp")["status"] == "refused"
    for cell in found.values():
        assert cell["loss_agrees"] and cell["eval_seconds"].keys() == {"1", "4"} and cell["mfu"] > 0
        tokens = cell["tokens_per_second"] * cell["step_seconds"]
        assert tokens == pytest.approx(sum(len(row["input_ids"]) for row in rows[12:18]))
        assert sum(cell["time_shares"].values()) == pytest.approx(1)
    single, ddp, zero3 = found["single"], found["ddp"], found["zero3"]
    assert (single["speedup"], single["sent_bytes_per_step"]) == (1, 0)
    # A ring of two passes each gradient once in each direction.
    assert ddp["sent_bytes_per_step"] == pytest.approx(2 * single["parameter_bytes"], rel=0.01)
    assert zero3["collectives_per_step"] > ddp["collectives_per_step"]
    assert 0 < found["mp"]["sent_bytes_per_step"] < ddp["sent_bytes_per_step"]
    (folder,) = (tmp_path / "runs").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["results.html", "results.json", "results.md"]
    benchmark(output_dir=folder, **SHORT).refused("stays untouched")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_a_planted_regression_fails(benchmark, tmp_path):
    """Tiny buckets cost collectives, and nothing else."""
    config = read_json(ROOT / "ds_configs" / "zero2.json")
    (tmp_path / "mine.json").write_text(json.dumps(config))
    values = SHORT | {"strategies": "mine.json"}
    benchmark(output_dir="before", **values).succeeded()
    assert "No regression" in benchmark(baseline="before/results.json", **values).succeeded().out
    config["zero_optimization"]["reduce_bucket_size"] = 1000
    (tmp_path / "mine.json").write_text(json.dumps(config))
    result = benchmark(baseline="before/results.json", **values)
    assert result.status == 1 and "mine.json x2: collectives_per_step rose" in result.err
    assert "single" not in result.err
    benchmark(baseline="before/results.json", **values | {"max_length": 16}).refused("max_length", "was 32")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_a_small_device_rules_cells_out_and_bounds_the_batch(benchmark):
    values = SHORT | {"strategies": "zero3", "per_device_train_batch_size": 1}
    roomy = cells(benchmark("--json", **values).succeeded())
    between = (roomy["single"]["peak_bytes"] + roomy["zero3"]["peak_bytes"]) / 2**21
    tight = cells(benchmark("--json", **values | {"memory_limit": f"{between}MB", "max_batch_size": 64}).succeeded())
    assert (tight["single"]["status"], tight["single"]["largest_batch"]["rows"]) == ("out of memory", 0)
    assert tight["zero3"]["status"] == "ok" and tight["zero3"]["speedup"] is None
    assert tight["zero3"]["largest_batch"]["is_limit"] and tight["zero3"]["largest_batch"]["rows"] >= 1


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "flag"), [("llama", "sequence_parallel"), ("mixtral", "expert_parallel")])
@pytest.mark.alone
def test_divided_work_is_held_against_one_device(kind, flag, benchmark, job):
    values, _ = job(kind)
    given = {name: values[name] for name in ("model_name_or_path", "train_file")} | {flag: 2, "max_batch_size": 2}
    found = cells(benchmark("--json", strategies="zero2", **QUICK | given).succeeded())
    assert found["zero2"]["loss_reference"] == found["single"]["name"] and found["zero2"]["loss_agrees"]
    assert found["zero2"]["largest_batch"]["rows"] == 2


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("data", ["mixture", "images"])
@pytest.mark.alone
def test_the_batch_is_searched_whatever_the_data(data, benchmark, job, tmp_path):
    if data == "mixture":
        values, rows = job()
        files = [values["train_file"], write_lines(tmp_path / "more.jsonl", rows)]
        given = {"model_name_or_path": values["model_name_or_path"], "train_file": files, "train_weights": [2, 1]}
    else:
        (folder := tmp_path / "model").mkdir()
        given = {"model_name_or_path": vision.save(folder, "llava"), "image_folder": tmp_path}
        given["train_file"] = write_lines(tmp_path / "rows.jsonl", vision.chats(tmp_path))
    found = cells(benchmark("--json", strategies="single", **QUICK | given | {"max_batch_size": 2}).succeeded())
    assert found["single"]["largest_batch"] == {"rows": 2, "is_limit": False}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_an_interrupted_suite_goes_on(benchmark, monkeypatch, tmp_path):
    launched, run = [], Launcher.run

    def interrupted_once(self, function, arguments, *others):
        launched.append(arguments[1].strategy if function.endswith("time_cell") else "set-up")
        if launched == ["set-up", "set-up", "single", "ddp"]:
            raise KeyboardInterrupt
        return run(self, function, arguments, *others)

    monkeypatch.setattr(Launcher, "run", interrupted_once)
    values = SHORT | {"strategies": "ddp", "repeats": 2}
    assert benchmark(**values).status == 130
    benchmark(**values | {"steps": 2, "output_dir": "runs/benchmark-1"}).refused("journal.json")
    assert "Continuing" in benchmark(**values).succeeded().out
    assert launched[4:] == ["ddp", "ddp", "single"]
    results = read_json(tmp_path / "runs" / "benchmark-1" / "results.json")
    assert [len(cell["tokens_per_second_by_repeat"]) for cell in results["cells"]] == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "status", "reason"),
    [
        ("raise", "crashed", "KeyError"),
        ("kill", "crashed", "Rank 1 was ended by SIGKILL"),
        ("hang", "timed out", "3 s"),
    ],
)
@pytest.mark.alone
def test_a_failing_cell_leaves_no_process(failure, status, reason, tmp_path):
    pids = tmp_path / "pids"
    timeout = 3 if failure == "hang" else 100
    outcome = Launcher(False, 2).run(
        "tests.support.rank_failures:fail_on_last_rank", [failure, str(pids)], 2, timeout, tmp_path / "log"
    )
    assert outcome["status"] == status and reason in outcome["reason"]
    started = [pid for line in read_lines(pids) for pid in line]
    assert len(started) == 4 and all_end(started)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.alone
def test_ranks_go_with_a_killed_harness(tmp_path):
    pids = tmp_path / "pids"
    script = (
        "from pathlib import Path; from ds_toolkit.distributed.spawn import Launcher; import sys; "
        "Launcher(True, 1).run('tests.support.rank_failures:fail_on_last_rank', "
        "['hang', sys.argv[1]], 1, 100, Path(sys.argv[1] + '.log'))"
    )
    with psutil.Popen([sys.executable, "-c", script, pids], env=os.environ | {"TMPDIR": str(tmp_path)}) as harness:
        while not (pids.exists() and pids.read_text()):
            assert harness.poll() is None
            time.sleep(0.05)
        harness.kill()
    assert all_end(read_lines(pids)[0])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_data_parallel_baseline_trains_the_same_model(kind, job):
    """Without GPUs, `nn.DataParallel` calls the one replica that there is."""
    values, _ = job(kind)
    given = {name: str(values[name]) for name in ("model_name_or_path", "train_file")} | {"global_batch_size": 5}
    single, baseline = (
        json.loads(on_ranks(probes.cell_losses, [given, strategy]).succeeded().out.splitlines()[-1])
        for strategy in ("single", "dataparallel")
    )
    assert baseline == pytest.approx(single, rel=1e-5)


@pytest.mark.parametrize(
    ("values", "phrase"),
    [
        ({"strategies": "zero4"}, "Choose from single"),
        ({"strategies": "dataparallel"}, "needs GPUs"),
        ({"strategies": "absent.json"}, "no file absent.json"),
        ({"devices": "0"}, "counts from 1"),
        ({"repeats": "many"}, "whole number"),
        ({"repeats": 0}, "at least 1"),
        ({"max_steps": 3}, "sets --max_steps itself"),
        ({"memory_limit": "8"}, "such as 24GB"),
        ({"train_file": "absent.jsonl"}, "no file absent.jsonl"),
        ({"baseline": ROOT / "ds_configs" / "zero1.json"}, "not a benchmark's results"),
        pytest.param({"config_name": "./absent"}, "no such folder", marks=pytest.mark.slow),
    ],
)
def test_mistakes(values, phrase, benchmark, tmp_path):
    benchmark(**SHORT | values).refused(phrase)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("is_bf16", "agrees"), [(False, True), (True, None)])
def test_grpo_is_timed_with_its_sampling(is_bf16, agrees, benchmark, model_folder, tmp_path):
    values = {"model_name_or_path": model_folder("llama"), "reward_funcs": f"{grpo.FILE}:token_sum", "bf16": is_bf16}
    values |= QUICK | {"num_generations": grpo.GROUP, "max_completion_length": grpo.LENGTH, "max_batch_size": 4}
    benchmark(**values).refused("Give it a train_file")
    prompts = write_lines(tmp_path / "prompts.jsonl", grpo.prompts())
    result = benchmark("--json", strategies="zero3", train_file=prompts, **values).succeeded()
    (workload,) = json.loads(result.out)["workloads"].values()
    for cell in cells(result).values():
        assert cell["loss_agrees"] is agrees and cell["mfu"] > 0 and cell["largest_batch"] is None
        assert cell["predicted_peak_bytes"]
        if agrees:
            assert cell["tokens_per_second"] * cell["step_seconds"] == pytest.approx(workload["tokens_per_step"])
