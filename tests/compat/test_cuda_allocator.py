"""The settings that torch's allocators get on CUDA. A torch for CPUs parses them too."""

import platform
import sys
from types import SimpleNamespace

import pytest
import torch

from ds_toolkit.compat.torch import cuda_allocator
from ds_toolkit.planner.memory_models.base import pinned_excess
from ds_toolkit.utils import nvml
from tests.support.ranks import on_ranks, shell

GPU, GIB = torch.device("cuda", 0), 2**30
EXPANDING = "expandable_segments:True"


@pytest.fixture
def given(monkeypatch):
    """The settings that torch is given, on a plain Linux machine with a plain card."""
    calls = []
    for name in cuda_allocator._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delattr(torch._C, "_accelerator_getAllocatorSettings", raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=0))
    monkeypatch.setattr(platform, "release", lambda: "6.8.0-generic")
    monkeypatch.setattr(nvml, "is_virtual", lambda _: None)
    return calls


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        ("", [EXPANDING]),
        ("garbage_collection_threshold:0.8", [f"garbage_collection_threshold:0.8,{EXPANDING}"]),
        ("expandable_segments:False", []),
        ("backend:cudaMallocAsync", []),
        ("max_split_size_mb:128", []),
    ],
)
def test_segments_expand_unless_the_user_chose_otherwise(variable, chosen, expected, given, monkeypatch):
    monkeypatch.setenv(variable, chosen)
    cuda_allocator.use_expandable_segments(GPU)
    assert given == expected


@pytest.mark.parametrize(
    "change",
    [
        (platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2"),
        (nvml, "is_virtual", lambda _: True),
        (torch.cuda, "get_device_properties", lambda _: SimpleNamespace(is_integrated=1)),
        (torch.version, "hip", "7.0"),
    ],
    ids=["WSL", "vGPU", "Jetson", "ROCm"],
)
def test_segments_stay_fixed_where_they_may_fail_to_expand(change, given, monkeypatch):
    monkeypatch.setattr(*change)
    cuda_allocator.use_expandable_segments(GPU)
    assert given == []


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions always round pinned buffers up")
def test_torch_takes_both_settings_and_keeps_a_callers_own():
    on_ranks(_set_both, []).succeeded()


def _set_both():
    cuda_allocator.supports_expandable_segments = lambda _: True
    torch._C._accelerator_setAllocatorSettings("garbage_collection_threshold:0.8")
    for _ in range(2):
        cuda_allocator.use_expandable_segments(GPU)
        cuda_allocator.pin_exact_sizes()
    expected = f"garbage_collection_threshold:0.8,{EXPANDING},pinned_max_cached_size_mb:1"
    assert torch._C._accelerator_getAllocatorSettings() == expected


@pytest.mark.parametrize(
    ("version", "on_gpus", "offloads_activations", "is_rounded"),
    [
        ("2.13.0", True, False, False),
        ("2.13.0", True, True, True),
        ("2.12.1", True, False, True),
        ("2.11.0", False, True, False),
    ],
)
def test_rounding_is_planned_where_it_is_not_avoided(version, on_gpus, offloads_activations, is_rounded, monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(f"{version}+cu130"))
    setup = SimpleNamespace(on_gpus=on_gpus, offloads_activations=offloads_activations)
    # 5 GiB take 8, 4 take 4, and 1.5 that were freed still take 2.
    assert pinned_excess(setup, [5 * GIB, 4 * GIB, 0], freed=[1.5 * GIB]) == (5 * GIB if is_rounded else 0)


@pytest.mark.gpu
def test_on_a_gpu_segments_expand_and_pinned_buffers_are_exact(device):
    if device.type == "cpu" or not cuda_allocator.can_pin_exact_sizes(offloads_activations=False):
        pytest.skip("needs a GPU and torch 2.13")
    shell(sys.executable, "-c", f"import {__name__} as tests; tests._allocate()").succeeded()


def _allocate():
    cuda_allocator.use_expandable_segments(GPU)
    cuda_allocator.pin_exact_sizes()
    on_device, pinned = torch.ones(2**20, device=GPU), torch.empty(5 * 2**20, pin_memory=True)
    (segment,) = torch.cuda.memory_snapshot()
    assert on_device.all() and segment["is_expandable"] == cuda_allocator.supports_expandable_segments(GPU)
    assert pinned.nbytes <= torch.cuda.host_memory_stats()["allocated_bytes.current"] < 1.1 * pinned.nbytes
