"""A run that runs out of memory goes on, and trains the model that it would have trained."""

import os
from functools import partial

import pytest
import torch

from ds_toolkit.utils import notices
from ds_toolkit.utils.files import write_json
from ds_toolkit.utils.out_of_memory import BatchSplitter
from tests.support import fault_injection, preferences
from tests.support.parity import check
from tests.support.ranks import exhaustive, flags, read_json, read_lines, shell, toolkit, write_lines

slow = pytest.mark.slow
PHASES = {"forward": "passes", "backward": "passes", "optimizer": "optimizer", "evaluation": "evaluation"}


@pytest.fixture
def run(job):
    values, rows = job()
    values |= {"per_device_train_batch_size": 8, "auto_find_batch_size": True, "validation_file": values["train_file"]}
    return values | {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 4}, rows


def unattended(values, tmp_path, *injection):
    """The real command, each of whose ranks is given a fault as Python starts, also after a restart."""
    (tmp_path / "site").mkdir(exist_ok=True)
    (tmp_path / "site" / "sitecustomize.py").write_text(
        "import os, sys\n"
        f"if {values.get('devices', 1) == 1} or 'RANK' in os.environ:\n"
        "    from tests.support import fault_injection\n"
        f"    fault_injection.{injection[0]}(*{injection[1:]!r})\n"
    )
    path = f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}"
    return shell("python", "train.py", *flags(**values), environment={"PYTHONPATH": path})


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("where", PHASES)
@pytest.mark.parametrize(("strategy", "devices"), [("single", 1), ("ddp", 2), ("zero3", 2)])
def test_a_run_finishes_unattended(strategy, devices, where, run, tmp_path):
    values, rows = run
    values |= {"strategy": strategy, "devices": devices}
    result = unattended(
        values, tmp_path, "run_out_of_memory", where, devices - 1, str(tmp_path / "struck"), 4
    ).succeeded()
    check(values, rows)
    record, said = read_json(values["output_dir"] / "run.json"), result.out + result.err
    assert (tmp_path / "struck").exists() and "Traceback" not in said and "error" not in said
    assert [each["step"] for each in record["evaluations"]] == [4, 6]
    if where == "evaluation" and strategy != "zero3":
        assert not record["recoveries"]
        return
    (entry,) = record["recoveries"]
    assert said.count("ran out of memory") == 1 and entry["rank"] == devices - 1
    assert entry["restarted"] == (strategy != "single" or where == "optimizer")
    assert entry["phase"] == PHASES[where]
    assert not list(values["output_dir"].glob(".recoveries*"))


@slow
def test_one_process_tries_again_in_place_until_it_fits(run):
    values, rows = run
    longest = max(len(row["input_ids"]) for row in rows)
    result = toolkit("train", inject=partial(fault_injection.with_room_for, longest), **values).succeeded()
    check(values, rows)
    record = read_json(values["output_dir"] / "run.json")
    assert record["recoveries"][-1]["changes"] == {"per_device_train_batch_size": 1} and "in parts" in result.out
    assert result.out.count("ran out of memory") == len(record["recoveries"])
    assert not any(each["restarted"] for each in record["recoveries"])
    whole = toolkit("evaluate", "--json", model_name_or_path=values["output_dir"], validation_file=values["train_file"])
    assert f"{record['evaluations'][-1]['eval_loss']:.4f}"[:-1] in whole.succeeded().out


@slow
@pytest.mark.exhaustive
def test_an_unset_micro_batch_is_lowered_under_a_named_strategy(job):
    values, rows = job()
    values |= {"per_device_train_batch_size": None, "strategy": "single"}
    toolkit("train", inject=partial(fault_injection.with_room_for, 100), **values).succeeded()
    check(values, rows)
    record = read_json(values["output_dir"] / "run.json")
    assert {name for each in record["recoveries"] for name in each["changes"]} == {"micro_batch_tokens"}
    assert 50 <= record["micro_batch_tokens"] < 200 and len(record["recoveries"]) <= 3


@slow
@pytest.mark.exhaustive
def test_no_budget_is_tried_for_a_row_that_does_not_fit_alone(job):
    values, rows = job()
    write_lines(values["train_file"], [*rows, {"input_ids": [5] * 125, "labels": [5] * 125}])
    values |= {"per_device_train_batch_size": None, "strategy": "single", "global_batch_size": 2}
    result = toolkit("train", inject=partial(fault_injection.with_room_for, 124), **values)
    result.refused("smaller micro-batches would not help", "line 24, with 125 tokens", status=1)
    assert (result.out + result.err).count("ran out of memory") <= 2


@slow
def test_under_another_launcher_the_resumed_command_takes_the_change(run, tmp_path):
    values, rows = run
    values |= {"ranks": 2, "strategy": "zero3"}
    inject = partial(fault_injection.run_out_of_memory, "backward", 1, tmp_path / "struck", 4)
    toolkit("train", inject=inject, **values).refused("Rank 1 ran out of memory in step 4", "latest", status=1)
    assert "ran out of memory before" in toolkit("train", resume_from_checkpoint="latest", **values).succeeded().out
    check(values, rows)
    record = read_json(values["output_dir"] / "run.json")
    assert record["settings"]["per_device_train_batch_size"] < 8 and len(record["recoveries"]) == 1


@slow
@pytest.mark.parametrize(
    ("strategy", "where", "coalesces"),
    [
        ("zero3", "backward", True),
        exhaustive("zero2", "forward", True),
        exhaustive("zero3", "forward", False),
        exhaustive("zero3", "optimizer", False),
        exhaustive("zero3", "evaluation", False),
        exhaustive("zero2", "backward", False),
        exhaustive("zero1", "optimizer", False),
        exhaustive("ddp", "backward", False),
    ],
)
def test_no_collective_follows_running_out_of_memory(strategy, where, coalesces, run, tmp_path):
    """The other ranks are in other collectives by then. gloo would fail, and NCCL would hang."""
    values = run[0] | {"ranks": 2, "strategy": strategy, "coalesce_grad_reduction": coalesces or None}
    values |= {"per_device_train_batch_size": 1}
    inject = partial(fault_injection.count_collectives_after_error, where, tmp_path / "struck", tmp_path / "count")
    toolkit("train", inject=inject, **values).refused("ran out of memory", status=1)
    assert (tmp_path / "count").read_text() == "0"


@slow
@pytest.mark.exhaustive
def test_running_out_of_memory_in_zeros_update_shards_further(job, tmp_path):
    values = job()[0] | {"per_device_train_batch_size": None, "ranks": 2}
    values["output_dir"].mkdir()
    write_json(values["output_dir"] / ".recoveries.json", [{"changes": {"strategy": "zero2"}}])
    inject = partial(fault_injection.run_out_of_memory, "optimizer", 1, tmp_path / "struck", 1)
    toolkit("train", inject=inject, resume_from_checkpoint="latest", **values).refused("step 1's update", status=1)
    assert read_json(values["output_dir"] / ".recoveries.json")[-1]["changes"] == {"strategy": "zero3"}


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["zero2", "zero3"])
def test_the_trial_coalesces_as_the_steps_do(strategy, job):
    values = job()[0] | {"ranks": 2, "strategy": strategy, "coalesce_grad_reduction": True}
    inject = fault_injection.without_room_for_whole_gradients
    toolkit("train", inject=inject, auto_find_batch_size=True, **values).refused("in a trial of", status=1)


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("given", "expected"),
    [({}, ["activation_checkpointing", "activation_offloading"]), ({"activation_checkpointing": False}, [])],
)
def test_the_remedies_for_a_model_without_mlp_modules(given, expected, job):
    values = job("opt")[0] | given | {"strategy": "ddp", "auto_find_batch_size": True, "ranks": 2}
    inject = partial(fault_injection.with_room_in_steps, 8)
    for _ in expected:
        toolkit("train", inject=inject, resume_from_checkpoint="latest", **values).refused("Go on", status=1)
    toolkit("train", inject=inject, resume_from_checkpoint="latest", **values).refused("nothing is left", status=1)
    path = values["output_dir"] / ".recoveries.json"
    assert [name for each in (read_json(path) if expected else []) for name in each["changes"]] == expected


@slow
@pytest.mark.exhaustive
def test_a_run_without_evaluation_keeps_its_evaluation_batch(job):
    values = job("opt")[0] | {"strategy": "ddp", "auto_find_batch_size": True, "ranks": 2}
    toolkit("train", inject=partial(fault_injection.with_room_for, 8, None), **values).refused("Go on", status=1)
    (recovery,) = read_json(values["output_dir"] / ".recoveries.json")
    assert recovery["phase"] == "start" and "per_device_eval_batch_size" not in recovery["changes"]


@slow
@pytest.mark.exhaustive
def test_ktos_baseline_takes_the_smaller_micro_batch_too(job):
    values = job()[0] | {"strategy": "single", "per_device_train_batch_size": 8, "auto_find_batch_size": True}
    write_lines(values["train_file"], preferences.judged())
    toolkit("train", task="kto", inject=partial(fault_injection.with_room_in_steps, 130), **values).succeeded()
    recoveries = read_json(values["output_dir"] / "run.json")["recoveries"]
    assert recoveries and not any(each["restarted"] for each in recoveries)


@slow
@pytest.mark.exhaustive
def test_auto_goes_through_every_remedy_and_then_names_the_row(job):
    values, rows = job()
    rows[13] = {"input_ids": [5] * 120, "labels": [5] * 120}
    write_lines(values["train_file"], rows)
    values |= {"per_device_train_batch_size": None, "ranks": 2, "resume_from_checkpoint": "latest"}
    inject, results = partial(fault_injection.with_room_for, 59, None), []
    while len(results) < 16 and "nothing is left" not in "".join(each.err for each in results):
        results.append(toolkit("train", inject=inject, **values))
    changes = [each["changes"] for each in read_json(values["output_dir"] / ".recoveries.json")]
    order = [*dict.fromkeys(name for each in changes for name in each if name != "coalesce_grad_reduction")]
    assert order == [
        *("micro_batch_tokens", "activation_checkpointing", "tiled_mlp", "strategy"),
        *("activation_offloading", "sequence_parallel"),
    ]
    assert changes[-1] == {"strategy": "zero3-offload", "sequence_parallel": 2}
    results[-1].refused("in a trial of its fullest step", "train.jsonl, line 14, with 120 tokens", status=1)


@slow
@pytest.mark.parametrize("split", ["train_file", exhaustive("validation_file")])
def test_a_run_that_cannot_finish_fails_before_its_first_step(split, job, tmp_path):
    values, rows = job()
    values[split] = write_lines(tmp_path / "long.jsonl", [*rows, {"input_ids": [5] * 120, "labels": [5] * 120}])
    inject = partial(fault_injection.with_room_for, 119)
    values |= {"global_batch_size": 1, "strategy": "single"}
    toolkit("train", inject=inject, **values).refused("ran out of memory", status=1)
    assert not (values["output_dir"] / "metrics.jsonl").exists()


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["single", "ddp", "zero1", "zero2", "zero2-offload", "zero3", "pipeline"])
def test_the_trial_leaves_no_trace(strategy, job, tmp_path):
    """Not even in the last bit, with dropout on and in half precision."""
    values = job("gpt2", resid_pdrop=0.2)[0] | {"strategy": strategy, "ranks": 1 + (strategy != "single"), "bf16": True}
    values |= {"validation_file": values["train_file"], "predict_with_generate": True, "generation_max_length": 3}
    saved = []
    for name, inject in (("tried", None), ("untried", fault_injection.without_trial)):
        toolkit("train", inject=inject, **values | {"output_dir": tmp_path / name}).succeeded()
        saved.append((tmp_path / name / "model.safetensors").read_bytes())
    assert saved[0] == saved[1]


@slow
@pytest.mark.exhaustive
def test_a_restart_does_not_save_a_step_again(run, tmp_path):
    values = run[0] | {"per_device_train_batch_size": 1, "strategy": "single"}
    inject = partial(fault_injection.run_out_of_memory, "forward", 0, tmp_path / "struck", 3)
    assert "Restarting with --activation_checkpointing" in toolkit("train", inject=inject, **values).succeeded().err
    assert not list(values["output_dir"].glob("set-aside*"))


@slow
@pytest.mark.exhaustive
def test_more_sharding_keeps_the_saved_dtype(job, tmp_path):
    values = job()[0] | {"per_device_train_batch_size": None, "bf16": True}
    unattended(values, tmp_path, "run_out_of_memory", "optimizer", 0, str(tmp_path / "struck")).succeeded()
    assert read_json(values["output_dir"] / "run.json")["strategy"] == "zero2-offload"
    assert read_json(values["output_dir"] / "config.json")["dtype"] == "bfloat16"
    assert [line["step"] for line in read_lines(values["output_dir"] / "metrics.jsonl")] == [*range(1, 7)]


@slow
@pytest.mark.parametrize("command", [exhaustive("generate"), exhaustive("evaluate")])
def test_generation_splits_a_batch(command, model_folder, tmp_path):
    prompts, texts = write_lines(tmp_path / "p.jsonl", [{"prompt": "a" * n} for n in range(1, 8)]), []
    for name, inject in (("whole", None), ("split", partial(fault_injection.generate_at_most, 2))):
        values = {
            "input_file": prompts,
            "output_file": tmp_path / f"{name}.jsonl",
            "max_new_tokens": 5,
            "do_sample": True,
        }
        if command == "evaluate":
            values = {
                "test_file": prompts,
                "do_predict": True,
                "output_dir": tmp_path / name,
                "generation_max_length": 5,
            }
        result = toolkit(command, inject=inject, model_name_or_path=model_folder("llama"), **values).succeeded()
        texts.append(read_lines(values.get("output_file") or tmp_path / name / "predictions.jsonl"))
    assert texts[0] == texts[1] and len(texts[0]) == 7 and (result.out + result.err).count("in parts") == 1


def test_parts_keep_their_order_and_their_pairs():
    def work(items):
        return fault_injection.fail(torch.OutOfMemoryError()) if len(items) > room else list(items)

    room = 4
    with notices.held() as said:
        assert BatchSplitter(True).run(work, range(10), together=2) == [[0, 1, 2, 3], [4, 5], [6, 7, 8, 9]]
    assert len(said) == 1
    room = 1
    for splitter, together in ((BatchSplitter(True), 2), (BatchSplitter(False), 1)):
        with notices.held(), pytest.raises(torch.OutOfMemoryError):
            splitter.run(work, range(4), together)
    with pytest.raises(RuntimeError, match="other"):
        BatchSplitter(True).run(lambda items: len(items) > 1 and fault_injection.fail(RuntimeError("other")), range(4))
