"""Configure torch's allocators of GPU memory and pinned host memory. The second has not run on a GPU.

The options are set through a private function, because torch may have read its environment variables before the
rank's device is known.
"""

import os
import platform

import torch

from ds_toolkit.utils import nvml

# torch reads only the first of these variables that is set.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# A user who sets any of these options has chosen how the allocator deals with fragmentation.
_FRAGMENTATION_OPTIONS = ("expandable_segments", "backend", "max_split_size_mb")


def _current_settings() -> str:
    # Newer versions of torch can report the settings, including any that the user's own code has made.
    if hasattr(torch._C, "_accelerator_getAllocatorSettings"):
        return torch._C._accelerator_getAllocatorSettings()
    return next((os.environ[name] for name in _VARIABLES if name in os.environ), "")


def _add_setting(setting: str, conflicting_options: tuple[str, ...]) -> None:
    """Add a setting to torch's allocator, unless the user has set one of the `conflicting_options`."""
    current = _current_settings()
    chosen = ",".join([current, *(os.environ.get(name, "") for name in _VARIABLES)])
    if not any(option in chosen for option in conflicting_options):
        # Each call resets some of the options that it omits, so the current settings are passed again.
        torch._C._accelerator_setAllocatorSettings(f"{current},{setting}".lstrip(","))


def supports_expandable_segments(gpu: torch.device) -> bool:
    """Return whether the CUDA allocator's `expandable_segments` option is safe on this GPU.

    It is not safe on ROCm, under WSL, or on integrated and virtual GPUs, because the first allocation is reported to
    fail there.
    """
    is_wsl = "microsoft" in platform.release().lower()
    return not (
        torch.version.hip or is_wsl or torch.cuda.get_device_properties(gpu).is_integrated or nvml.is_virtual(gpu)
    )


def use_expandable_segments(gpu: torch.device) -> None:
    """Let the CUDA allocator grow its segments, because micro-batches of varying shapes fragment fixed-size ones."""
    if supports_expandable_segments(gpu):
        _add_setting("expandable_segments:True", conflicting_options=_FRAGMENTATION_OPTIONS)


def can_pin_exact_sizes(offloads_activations: bool) -> bool:
    """Return whether a run may call `pin_exact_sizes`, which turns off torch's cache of large pinned buffers.

    That needs torch 2.13 or later. A run that offloads activations must keep the cache, because it pins new buffers in
    every forward pass.
    """
    return torch.__version__ >= "2.13" and not offloads_activations


def pin_exact_sizes() -> None:
    """Make torch allocate pinned buffers above 1 MiB at their exact size, and never cache them.

    By default, torch rounds each buffer up to a power of two and never releases it. That wastes much memory under
    ZeRO's offload, which pins whole partitions. The setting lasts until the process ends.
    """
    # `pinned_max_round_threshold_mb` would be unsafe. With that option, torch caches an exact-size buffer under its
    # rounded size, and may later return the buffer for a request that is too large for it. Undoing the setting below
    # would have the same danger, so it is never undone.
    _add_setting("pinned_max_cached_size_mb:1", conflicting_options=("pinned_max_cached_size_mb",))
