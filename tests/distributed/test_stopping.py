"""However a run ends, all its ranks do, with one message."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import ds_toolkit
from ds_toolkit.distributed import watchdog
from ds_toolkit.distributed.launch import free_port
from ds_toolkit.errors import StoppedError
from tests.support import fault_injection, reference, tiny
from tests.support.ranks import (
    all_end,
    exhaustive,
    finished,
    flags,
    on_ranks,
    read_json,
    read_lines,
    started,
    toolkit,
    wait_for,
)
from tests.support.stopping import ENDLESS, checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.alone]


def test_a_stop_passes_between_processes():
    error = pickle.loads(pickle.dumps(StoppedError("at step 2.", signal.SIGTERM)))
    assert (str(error), error.exit_status) == ("at step 2.", 143)


def test_ctrl_c_and_the_launchers_sigterm_finish_the_step_and_save(job):
    values, rows = job()
    values |= {"ranks": 3, "strategy": "zero3", "dataloader_num_workers": 1}
    result = toolkit(
        "train", inject=partial(fault_injection.in_step, 2, 1, fault_injection.send, "INT", "TERM"), **values
    )
    assert result.status == 130 and checkpoints(values) == ["checkpoint-2"], result.err
    assert result.err.startswith("stopped: at step 2. Saved") and result.err.count("\n") == 1
    assert not (values["output_dir"] / "run.json").exists()
    toolkit("train", resume_from_checkpoint="latest", **values).succeeded()
    reference.assert_same_training(values["output_dir"], values["model_name_or_path"], rows)


def test_a_second_ctrl_c_exits_at_once(job):
    values, _ = job()
    result = toolkit(
        "train", inject=partial(fault_injection.in_step, 2, 0, fault_injection.send, "INT", "INT"), **values
    )
    assert result.status == 130 and not checkpoints(values)


def test_a_stop_does_not_wait_for_an_evaluation(job):
    """Resuming makes it up. ZeRO-3 holds the frozen weights whole at that moment, which the save must get past."""
    values, _ = job("gpt2")
    values |= {"validation_file": values["train_file"], "eval_strategy": "epoch", "ranks": 2, "strategy": "zero3"}
    values |= {"freeze_embeddings": True, "predict_with_generate": True, "generation_max_length": 1}
    result = toolkit("train", inject=partial(fault_injection.in_evaluation, fault_injection.send, "TERM"), **values)
    assert result.status == 143 and checkpoints(values) == ["checkpoint-3"] and "validation at" not in result.out
    toolkit("train", resume_from_checkpoint="latest", **values).succeeded()
    assert [entry["step"] for entry in read_json(values["output_dir"] / "run.json")["evaluations"]] == [3, 6]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_killed_rank_is_named_once(rank, job):
    kill = partial(fault_injection.in_step, 2, rank, signal.raise_signal, signal.SIGKILL)
    toolkit("train", ranks=3, inject=kill, **job()[0]).refused(f"Rank {rank} died", status=1 if rank else -9)


def test_the_first_real_error_is_shown_once(job):
    fail = partial(fault_injection.in_step, 2, 2, fault_injection.fail, RuntimeError("injected"))
    result = toolkit("train", ranks=3, strategy="zero2", inject=fail, **job()[0])
    assert result.status == 1 and result.err.count("Traceback") == 1 and "error: " not in result.err
    assert result.err.rstrip().endswith("RuntimeError: injected")


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_out_of_memory_says_what_to_change(error, job):
    result = toolkit(
        "train", ranks=2, inject=partial(fault_injection.in_step, 2, 1, fault_injection.fail, error), **job()[0]
    )
    result.refused("Rank 1 ran out of memory", "--per_device_train_batch_size", status=1)


@pytest.mark.parametrize(("strategy", "ranks", "rank"), [("ddp", 3, 2), exhaustive("pipeline", 2, 0)])
def test_a_hang_ends_at_the_timeout_and_names_the_rank(strategy, ranks, rank, job):
    hang = partial(fault_injection.in_step, 2, rank, fault_injection.hang)
    result = toolkit("train", ranks=ranks, strategy=strategy, ddp_timeout=4, inject=hang, **job()[0])
    result.refused(f"waited 4 s for rank {rank} on", "in hang", status=1)
    assert ", and for" not in result.err


@pytest.mark.exhaustive
@pytest.mark.parametrize("launcher", ["deepspeed", "devices"])
def test_sigterm_to_the_launcher_saves_and_leaves_no_rank(launcher, job):
    """`deepspeed` just dies of it, and the ranks must notice."""
    values = job()[0] | ENDLESS
    words = f"deepspeed --num_gpus 2 --master_port {free_port()} train.py" if launcher == "deepspeed" else None
    with started(*(words or "python train.py --devices 2").split(), *flags(**values)) as process:
        wait_for(values["output_dir"] / "metrics.jsonl", process)
        family = [child.pid for child in process.children(recursive=True)]
        process.terminate()
        try:
            assert all_end(family, seconds=30)
        finally:
            for pid in (pid for pid in family if not all_end([pid], seconds=0)):
                os.kill(pid, signal.SIGKILL)
        assert finished(process).err.count("stopped: at step") == 1
    assert checkpoints(values) == [f"checkpoint-{read_lines(values['output_dir'] / 'metrics.jsonl')[-1]['step']}"]


LATE_TO_NOTICE = """
import signal, threading
from ds_toolkit.distributed import signals
with signals.deferring_signals():
    signals.request_stop({request})
signals._is_alive = lambda launcher: False
watcher = threading.Thread(target=signals._outlive, args=[["launcher"]], daemon=True)
watcher.start()
watcher.join({patience})
"""


@pytest.mark.parametrize(("request_", "patience", "status"), [("signal.SIGHUP", 0.5, 0), (0, 60, 129)])
def test_a_rank_that_stopped_for_another_is_not_cut_short_as_an_orphan(request_, patience, status):
    script = LATE_TO_NOTICE.format(request=request_, patience=patience)
    assert subprocess.run([sys.executable, "-c", script], timeout=90, check=False).returncode == status


def test_a_beat_survives_a_frame_without_a_line(monkeypatch):
    frame = SimpleNamespace(f_code=checkpoints.__code__, f_lineno=None)
    monkeypatch.setattr(sys, "_current_frames", lambda: {threading.main_thread().ident: frame})
    assert ":0 in checkpoints" in watchdog._own_beat()["place"]


def fit_with_a_hang(folder, rows):
    fault_injection.in_step(2, 1, fault_injection.hang)
    ds_toolkit.Model(tiny.load(folder), ddp_timeout=4, verbose=False).fit(rows, batch_size=4)


@pytest.mark.exhaustive
def test_a_hang_in_the_python_interface_names_the_rank(model_folder):
    result = on_ranks(fit_with_a_hang, [model_folder("llama"), tiny.token_rows("llama")], ranks=2)
    result.refused("waited 4 s for rank 1 on", "in hang", status=1)


def evaluate_and_part(folder, rows):
    model = ds_toolkit.Model(tiny.load(folder), verbose=False)
    model.evaluate(rows)
    if os.environ["RANK"] == "0":
        # Longer than the watchdog takes to end a rank whose peer is gone.
        time.sleep(4.5)
        print("still here")


@pytest.mark.exhaustive
def test_between_calls_a_rank_may_outlive_the_others(model_folder):
    result = on_ranks(evaluate_and_part, [model_folder("llama"), tiny.token_rows("llama")], ranks=2).succeeded()
    assert "still here" in result.out and "error" not in result.err
