"""A signal, or an error between steps, saves first. After a failed pass the last checkpoint stands."""

import os
import signal
from functools import partial

import pytest
from transformers import TrainerCallback

from ds_toolkit.distributed.launch import free_port
from tests.support import fault_injection, lost_work, reference, vision
from tests.support.ranks import (
    all_end,
    exhaustive,
    finished,
    flags,
    read_json,
    read_lines,
    started,
    toolkit,
    wait_for,
    write_lines,
)
from tests.support.recommender import Plain, Recommender, window, wrapped
from tests.support.stopping import ENDLESS, checkpoints

slow = pytest.mark.slow
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "max_eval_samples": 4}
# For each place of a failure: the flags that lead there, the run's status, and its message.
PLACES = {
    "loader": ({}, 2, "error: Cannot read the image injected.png. Saved"),
    "tracker": ({}, 1, "KeyError: 'injected'"),
    "log": ({}, 1, "error: Cannot write metrics.jsonl"),
    "evaluation": (EVALUATED, 1, "KeyError: 'injected'"),
    "metric": (EVALUATED | {"predict_with_generate": True, "generation_max_length": 1}, 1, "KeyError: 'injected'"),
    "sample": ({"sample_every": 2, "generation_max_length": 1}, 1, "KeyError: 'injected'"),
}


@slow
@pytest.mark.parametrize(
    ("where", "rank", "layout"),
    [
        ("evaluation", 0, {"strategy": "single"}),
        exhaustive("evaluation", 1, {"strategy": "zero2", "ranks": 2}),
        exhaustive("evaluation", 0, {"strategy": "zero3", "freeze_embeddings": True}),
        exhaustive("metric", 0, {"strategy": "zero3", "ranks": 2, "freeze_embeddings": True}),
        exhaustive("loader", 1, {"strategy": "zero3", "ranks": 2, "dataloader_num_workers": 1}),
        exhaustive("loader", 0, {"strategy": "single"}),
        exhaustive("tracker", 1, {"strategy": "pipeline", "ranks": 2}),
        exhaustive("log", 0, {"strategy": "ddp", "ranks": 2}),
        exhaustive("sample", 1, {"strategy": "ddp", "ranks": 2}),
    ],
    ids=str,
)
def test_an_error_between_steps_saves_and_is_shown_once(where, rank, layout, job):
    (values, rows), (options, status, message) = job(), PLACES[where]
    values |= options | {"resume_from_checkpoint": "latest"}
    values |= {"validation_file": values["train_file"]} if "eval_steps" in options else {}
    folder = values["output_dir"]
    result = toolkit("train", inject=partial(lost_work.fail_after_step_2, where, rank), **values | layout)
    assert (result.status, checkpoints(values)) == (status, ["checkpoint-2"]), result.err
    assert result.err.count(message) == result.err.count(f"Saved {folder / 'checkpoint-2'}.") == 1, result.err
    assert result.err.count("Traceback") + result.err.count("error: ") == 1, result.err
    if "freeze_embeddings" in layout:
        return
    if where == "log":
        (folder / "metrics.jsonl").rmdir()
    toolkit("train", strategy="single", **values).succeeded()
    reference.assert_same_training(folder, values["model_name_or_path"], rows)
    if "eval_steps" in options:
        assert [entry["step"] for entry in read_json(folder / "run.json")["evaluations"]] == [2, 4, 6]


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("split", ["train", "validation"])
def test_an_image_that_is_lost_during_a_run_saves_under_zero3(split, tmp_path):
    vision.picture(image := tmp_path / "lost.png", seed=9)
    rows = {"train": vision.chats(tmp_path)[:6], "validation": vision.chats(tmp_path)[:2]}
    question = [{"type": "image", "image": str(image)}, {"type": "text", "text": "What?"}]
    rows[split].append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": "It"}]})
    values = {f"{name}_file": write_lines(tmp_path / f"{name}.jsonl", each) for name, each in rows.items()}
    values |= {"model_name_or_path": vision.save(tmp_path / "model", "llava"), "output_dir": tmp_path / "out"}
    values |= reference.RECIPE | {"global_batch_size": 2, "eval_strategy": "steps", "eval_steps": 3}
    lose = partial(fault_injection.in_step, 1, 0, image.unlink)
    result = toolkit("train", ranks=2, strategy="zero3", inject=lose, **values)
    result.refused(f"Cannot read the image {image}", "Saved")
    assert checkpoints(values) == ["checkpoint-3"]


@slow
@pytest.mark.exhaustive
def test_an_evaluation_that_runs_out_of_memory_saves_before_the_recovery(job):
    values = job()[0] | EVALUATED | {"strategy": "ddp", "ranks": 2, "auto_find_batch_size": True}
    values["validation_file"] = values["train_file"]
    result = toolkit("train", inject=partial(lost_work.fail_after_step_2, "memory", 1), **values)
    result.refused("Rank 1 ran out of memory in evaluation", "--per_device_eval_batch_size", status=1)
    assert checkpoints(values) == ["checkpoint-2"]


@slow
@pytest.mark.exhaustive
def test_after_a_failed_pass_the_last_checkpoint_stands(job):
    values = job()[0] | {"strategy": "single", "save_strategy": "steps", "save_steps": 2}
    fail = partial(fault_injection.in_step, 4, 0, fault_injection.fail, KeyError("injected"))
    result = toolkit("train", inject=fail, **values)
    assert (result.status, checkpoints(values)) == (1, ["checkpoint-2"]) and "Saved" not in result.err


@slow
def test_weights_that_are_not_finite_never_replace_a_checkpoint(job):
    values = job()[0] | {"strategy": "single", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    result = toolkit("train", inject=partial(lost_work.overflow_in_update, 2), **values)
    result.refused("The weights stopped being finite by step 2", status=1)
    assert checkpoints(values) == ["checkpoint-1"]


@slow
@pytest.mark.parametrize(("how", "status"), [("tee", 130), ("terminal", 129), exhaustive("head", 141)])
@pytest.mark.alone
def test_a_run_that_loses_its_reader_saves(how, status, job):
    values = job()[0] | {"strategy": "single"}
    result = toolkit("train", inject=partial(fault_injection.in_step, 2, 0, lost_work.lose_reader, how), **values)
    assert (result.status, checkpoints(values)) == (status, ["checkpoint-2"]), result.err


@slow
@pytest.mark.exhaustive
def test_under_nohup_a_run_outlives_its_terminal(job):
    values, rows = job()
    toolkit("train", inject=partial(lost_work.hang_up_under_nohup, 2), strategy="single", **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


@slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("launcher", "number"),
    [
        ("devices", signal.SIGINT),
        ("devices", signal.SIGHUP),
        ("torchrun", signal.SIGHUP),
        ("deepspeed", signal.SIGHUP),
        ("deepspeed", signal.SIGINT),
    ],
)
@pytest.mark.alone
def test_a_signal_to_a_whole_shell_pipeline_saves(launcher, number, job, tmp_path):
    values = job()[0] | ENDLESS | {"strategy": "ddp"}
    command = {
        "devices": "python train.py --devices 2",
        "torchrun": f"torchrun --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {free_port()} train.py",
        "deepspeed": f"deepspeed --num_gpus 2 --master_port {free_port()} train.py",
    }[launcher]
    script = f'{command} "$@" 2>&1 | tee {tmp_path / "log"} > /dev/null'
    with started("setsid", "sh", "-c", script, "sh", *flags(**values)) as process:
        wait_for(values["output_dir"] / "metrics.jsonl", process)
        family = [child.pid for child in process.children(recursive=True)]
        os.killpg(process.pid, number)
        try:
            assert all_end(family, seconds=30)
        finally:
            for pid in (pid for pid in family if not all_end([pid], seconds=0)):
                os.kill(pid, signal.SIGKILL)
        finished(process)
    assert checkpoints(values) == [f"checkpoint-{read_lines(values['output_dir'] / 'metrics.jsonl')[-1]['step']}"]


class FailsOnce(TrainerCallback):
    def on_step_end(self, args, state, *_, **__):
        if state.global_step == 2:
            raise KeyError("injected")


@pytest.mark.parametrize("where", ["callback", "metric"])
def test_fit_keeps_and_saves_the_steps_before_an_error(where, tmp_path):
    module, plain, options = Recommender(), Plain(), {"batch_size": 11, "learning_rate": 0.05, "shuffle": False}
    if where == "callback":
        model = wrapped(module, callbacks=[FailsOnce()], output_dir=tmp_path)
    else:
        model = wrapped(module, metrics={"bad": lambda *_: {}["injected"]}, eval_steps=2, output_dir=tmp_path)
        options["validation_data"] = window(1)
    with pytest.raises(KeyError, match="injected"):
        model.fit(window(0), **options)
    plain.epoch(window(0)[:22], 0.05)
    plain.assert_equals(module)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
