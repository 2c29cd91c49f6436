"""The Triton kernels compile for each GPU generation, and a machine on which Triton cannot run gets a notice."""

import subprocess
from itertools import product
from unittest.mock import patch

import pytest
import torch

from ds_toolkit.distributed.world import World
from ds_toolkit.doctor import installation
from ds_toolkit.errors import UserError
from ds_toolkit.ops import compiled, liger
from ds_toolkit.ops.loss import fused_loss
from ds_toolkit.setup.gpu_setup import do_without_broken_triton
from ds_toolkit.utils import notices, triton_trial
from ds_toolkit.utils.hardware import CPU
from tests.support.ranks import exhaustive
from tests.support.with_triton import with_triton

GPU = torch.device("cuda", 0)
CAPABILITIES = (80, 86, 89, 90, 100, 120)
# The logits' type, the weights' type, whether the gradient is taken, the label smoothing and the vocabulary.
EVERY_VARIANT = [*product(("bf16", "fp16", "fp32"), (None, "i64", "fp32"), (True, False), (0.0, 0.1), [128_256])]
# Between them, they have each value of each option.
SAMPLE = [("bf16", None, True, 0.0, 128_256), ("fp16", "i64", True, 0.1, 259), ("fp32", "fp32", False, 0.0, 20_001)]


def _compile(cases):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from ds_toolkit.ops.loss.loss_kernel import BLOCK, WARPS, cross_entropy_rows
    from ds_toolkit.utils.triton_trial_kernel import store_one

    def build(kernel, pointers, constants, capability, **options):
        types = {name: f"*{pointers[name]}" if pointers.get(name) else "constexpr" for name in kernel.arg_names}
        absent = {name: None for name, kind in pointers.items() if kind is None}
        source = ASTSource(kernel, types, constants | absent)
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert f".target sm_{capability}" in binary.asm["ptx"] and binary.asm["cubin"].startswith(b"\x7fELF")
        # No card from Ampere on gives a block less.
        assert binary.metadata.shared <= 48 * 2**10

    for capability, (dtype, weights, has_gradient, smoothing, width) in cases:
        pointers = {"logits": dtype, "targets": "i64", "weights": weights, "losses": "fp32", "likeliest": "i64"}
        pointers["gradient"] = dtype if has_gradient else None
        constants = {"width": width, "smoothing": smoothing, "block": BLOCK}
        build(cross_entropy_rows, pointers, constants, capability, num_warps=WARPS)
    # The trial also runs on Volta and Turing.
    for capability in (70, 75, cases[-1][0]):
        build(store_one, {"target": "fp32"}, {}, capability)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cases",
    [
        [*zip(CAPABILITIES, 2 * SAMPLE, strict=True)],
        *(exhaustive([*product([each], EVERY_VARIANT)]) for each in (80, 120)),
    ],
    ids=["each card", "each variant on sm_80", "each variant on sm_120"],
)
def test_the_kernels_compile_without_a_gpu(cases, tmp_path):
    with_triton(_compile, cases, TRITON_CACHE_DIR=tmp_path).succeeded()


def _try_triton(lack):
    """The real Triton on a host tensor. Its driver is told that there is a GPU, and then looks for the library."""
    from triton.backends.nvidia import driver

    def ldconfig(command):
        if lack == "ldconfig":
            raise FileNotFoundError(2, "No such file or directory", command[0])
        return b""

    with (
        patch.object(driver.CudaDriver, "is_active", lambda: True),
        patch.object(driver, "subprocess", wraps=subprocess, check_output=ldconfig),
        notices.shown(print),
    ):
        do_without_broken_triton(World(CPU))
    if hasattr(torch.backends, "python_native"):
        print("torch uses Triton:", torch.backends.python_native.triton.enabled, flush=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lack", "remedy"),
    [
        ("cache", "set TRITON_CACHE_DIR"),
        ("ldconfig", "set TRITON_LIBCUDA_PATH"),
        ("libcuda", "set TRITON_LIBCUDA_PATH"),
    ],
)
def test_what_triton_lacks_is_a_notice(lack, remedy, tmp_path):
    (tmp_path / "file").touch()
    cache = tmp_path / ("file" if lack == "cache" else "folder") / "cache"
    result = with_triton(_try_triton, lack, TRITON_CACHE_DIR=cache, LD_LIBRARY_PATH="", TRITON_LIBCUDA_PATH="")
    assert result.succeeded().out.count("Running without Triton's kernels") == 1 and remedy in result.out
    assert "torch uses Triton: True" not in result.out and "Traceback" not in result.err


@pytest.mark.slow
def test_a_triton_that_works_is_left_alone(tmp_path):
    result = with_triton(_try_triton, None, TRITON_CACHE_DIR=tmp_path, TRITON_INTERPRET=1).succeeded()
    assert "Running without" not in result.out and "torch uses Triton: False" not in result.out


def test_all_that_needs_triton_gives_the_trials_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(liger, "require_extra", lambda *_: None)
    for module in (fused_loss, compiled, liger, installation):
        monkeypatch.setattr(module, "triton_disabled_reason", lambda _: "it lacks a cache")
    assert fused_loss.fusion_disabled_reason.__wrapped__(GPU) == "it lacks a cache"
    for flag, require in (("torch_compile", compiled.require_compiler), ("use_liger_kernel", liger.require_liger)):
        with pytest.raises(UserError, match=f"--{flag} cannot run here: it lacks a cache"):
            require(GPU)
    check = installation._triton(GPU)
    assert check.status == "warning" and "it lacks a cache" in check.detail


@pytest.mark.gpu
def test_the_trial_passes_on_a_gpu(device):
    if device.type == "cpu":
        pytest.skip("a test above runs it in Triton's interpreter")
    assert triton_trial.triton_disabled_reason(device) is None
