"""Settings of torch's allocators on CUDA. None of this has run on a GPU.

They are set through a private function, since torch may have read its variables before the device is known.
"""

import os
import platform

import torch

from ds_toolkit.utils import nvml

# torch reads only the first of these that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# With any of these, the user has chosen how the allocator deals with fragmentation.
_FRAGMENTATION_OPTIONS = ("expandable_segments", "backend", "max_split_size_mb")


def _current_settings() -> str:
    # Later versions also tell what a caller's own code has set.
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def _add_setting(setting: str, unless: tuple[str, ...]) -> None:
    """Add a setting, unless the user has named one of these options."""
    current = _current_settings()
    chosen = ",".join([current, *(os.environ.get(name, "") for name in _VARIABLES)])
    if not any(option in chosen for option in unless):
        # Each call resets some options that it does not name, so the user's are given again.
        torch._C._accelerator_setAllocatorSettings(f"{current},{setting}".lstrip(","))


def supports_expandable_segments(gpu: torch.device) -> bool:
    """Whether the GPU is none of the kinds on which the first allocation has been reported to fail with them."""
    is_wsl = "microsoft" in platform.release().lower()
    return not (
        torch.version.hip or is_wsl or torch.cuda.get_device_properties(gpu).is_integrated or nvml.is_virtual(gpu)
    )


def use_expandable_segments(gpu: torch.device) -> None:
    """Let the allocator grow its segments. Micro-batches of ever new shapes would fragment fixed ones."""
    if supports_expandable_segments(gpu):
        _add_setting("expandable_segments:True", unless=_FRAGMENTATION_OPTIONS)


def can_pin_exact_sizes(offloads_activations: bool) -> bool:
    """Whether `pin_exact_sizes` suits a run. Offloaded activations are pinned in every pass, and need the cache."""
    return torch.__version__ >= "2.13" and not offloads_activations


def pin_exact_sizes() -> None:
    """Have pinned buffers above 1 MiB take their own size, and return to the system when they are freed.

    By default torch rounds each up to a power of two and keeps it for ever, and ZeRO's offload pins whole partitions.

    `pinned_max_round_threshold_mb` would not do: it caches exact blocks by their rounded size, and may hand one out
    for a larger request. For the same reason this setting is never taken back.
    """
    _add_setting("pinned_max_cached_size_mb:1", unless=("pinned_max_cached_size_mb",))
