"""Each workaround works, and the library still needs it."""

import inspect
import json
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DeepSpeedEngineWrapper
from deepspeed.accelerator import get_accelerator
from deepspeed.comm import custom_collective
from deepspeed.comm.torch import TorchBackend
from deepspeed.runtime.pipe.engine import PipelineEngine
from deepspeed.utils import z3_leaf_parameter
from torch.utils.file_baton import FileBaton
from transformers import core_model_loading, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ds_toolkit.compat.deepspeed import native_ops
from ds_toolkit.compat.transformers.trainer import forbid_data_parallel
from ds_toolkit.errors import UserError
from tests.support import probes, tiny
from tests.support.ranks import on_ranks, read_json, toolkit


@pytest.mark.slow
def test_accelerate_still_counts_no_cpu_ranks():
    assert on_ranks(probes.stock_world_size, [], ranks=2).succeeded().out.split() == ["1", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("is_held", [False, True])
def test_zero3_releases_parameters_between_tokens_unless_they_are_held(is_held, model_folder):
    out = on_ranks(probes.head_size_after_a_pass, [str(model_folder("llama")), is_held]).succeeded().out
    assert out.split()[-2:] == [str(tiny.VOCABULARY * 32 * is_held), "0"]


@pytest.mark.slow
@pytest.mark.parametrize("live_parameters", [10**9, 5000])
def test_zero3_gathers_once_a_step_where_the_model_may_be_whole(live_parameters, job, tmp_path):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_live_parameters": live_parameters}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    values = job()[0] | {"deepspeed": tmp_path / "ds.json", "per_device_train_batch_size": 1, "max_steps": 2}
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    out = on_ranks(probes.gathers_by_micro_batch, [flags], ranks=2).succeeded().out
    micro_batches, gathers, left = json.loads(out.splitlines()[-1])
    assert micro_batches > 1 and left == 0
    assert gathers == (1 if live_parameters == 10**9 else micro_batches)


@pytest.mark.slow
def test_zero3_gathers_a_teacher_once_a_step(job, tmp_path):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    values = job()[0] | {"deepspeed": tmp_path / "ds.json", "per_device_train_batch_size": 1, "max_steps": 2}
    values["teacher_model_name_or_path"] = values["model_name_or_path"]
    flags = {name: str(value) if isinstance(value, Path) else value for name, value in values.items()}
    out = on_ranks(probes.teachers_gathers_in_a_step, [flags], ranks=2).succeeded().out
    passes, gathers, left = json.loads(out.splitlines()[-1])
    assert passes > 1 and (gathers, left) == (1, 0)


@pytest.mark.slow
@pytest.mark.alone
def test_ddp_holds_its_gradients_once(job, tmp_path):
    values = job(hidden_size=256, intermediate_size=1024)[0] | {"strategy": "ddp", "max_steps": 2}
    peaks = {}
    for keeps_buckets in (True, False):
        folder = tmp_path / str(keeps_buckets)
        values |= {"output_dir": folder, "ddp_find_unused_parameters": keeps_buckets}
        toolkit("train", ranks=2, **values).succeeded()
        rank = read_json(folder / "run.json")["ranks"][0]
        peaks[keeps_buckets] = rank["peak_bytes"] / rank["parameter_bytes"]
    # Weights, two moments and gradients.
    assert 4 < peaks[True] < 5 < peaks[False]


def test_several_gpus_in_one_process_would_mean_data_parallel(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True)
    trainer = transformers.Trainer(tiny.model("gpt2"), arguments)
    arguments._n_gpu = 4
    assert isinstance(trainer._wrap_model(trainer.model), torch.nn.DataParallel)
    forbid_data_parallel(arguments)
    assert trainer._wrap_model(trainer.model) is trainer.model


def test_the_private_switches_are_still_the_only_ones():
    assert "= build_shm_op()" in inspect.getsource(TorchBackend.__init__)
    assert "if sync_gradients:" in inspect.getsource(DeepSpeedEngineWrapper.backward)
    assert "inference=True" in inspect.getsource(transformers.Trainer.evaluation_loop)
    assert "PrefixStore" not in inspect.getsource(sys.modules["torch.distributed.rendezvous"])
    assert "ACCELERATE_BYPASS_DEVICE_MAP" in inspect.getsource(Accelerator.prepare_model)
    assert "schedule.TrainSchedule(" in inspect.getsource(PipelineEngine._train_schedule)
    assert not hasattr(torch.distributed, "get_default_store")
    assert "find_packed_sequence_indices(" in inspect.getsource(masking_utils._preprocess_mask_arguments)
    assert ".all()" in inspect.getsource(masking_utils.find_packed_sequence_indices)


def test_the_libraries_still_read_the_keys_and_marks_that_are_set_for_them():
    """These are no attributes that exist beforehand, so `patch_for_good` cannot notice that one is renamed."""
    assert '_state["failed"]' in inspect.getsource(custom_collective)
    assert "ds_z3_leaf_module" in inspect.getsource(z3_leaf_parameter)
    assert "_is_hf_initialized" in inspect.getsource(transformers.PreTrainedModel._initialize_weights)
    assert "_weight_conversions" in inspect.getsource(core_model_loading.revert_weight_conversion)
    assert "HF_DEACTIVATE_ASYNC_LOAD" in inspect.getsource(core_model_loading)
    assert "num_key_value_groups" in inspect.getsource(sdpa_attention_forward)


def test_a_killed_build_blocks_torch_until_its_lock_is_removed(tmp_path):
    (tmp_path / "lock").touch()
    baton = FileBaton(str(tmp_path / "lock"))
    assert not baton.try_acquire()
    waiter = threading.Thread(target=baton.wait, daemon=True)
    waiter.start()
    native_ops.remove_stale_lock(tmp_path)
    waiter.join(10)
    assert not waiter.is_alive()


def test_missing_libaio_is_named(monkeypatch):
    builder = get_accelerator().get_op_builder("AsyncIOBuilder")
    monkeypatch.setattr(builder, "has_function", lambda *_, **__: False)
    with pytest.raises(UserError, match="apt install libaio-dev"):
        native_ops.load_op("async_io")


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UserError, match=r"Install g\+\+"):
        native_ops.load_op("cpu_adam")


def test_ninja_is_found_without_activating_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert not shutil.which("ninja")
    native_ops.put_ninja_on_path()
    assert shutil.which("ninja")
