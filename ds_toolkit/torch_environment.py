"""What must be set before torch is imported, or makes its first allocation."""

import ctypes
import os
import platform
import sys
from collections.abc import MutableMapping
from pathlib import Path

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HUGE_PAGE_BYTES = 2 << 20
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc would choose by itself, which it stops doing once either threshold is set.
_TRIM_BYTES = 64 << 20


def set_defaults(environment: MutableMapping[str, str] = os.environ) -> None:
    if environment is os.environ and "torch" in sys.modules:
        return
    # C++ warnings come once per rank. Errors still show.
    environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Every large host tensor is mapped anew, and faults once for each of its pages.
    if _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text():
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def map_large_tensors() -> None:
    """glibc would keep tensors of up to 32 MiB on its heap, whose holes stay resident."""
    is_tuned = "MALLOC_MMAP_THRESHOLD_" in os.environ or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    # Only with huge pages does mapping each one cost no more.
    if os.environ.get("THP_MEM_ALLOC_ENABLE") == "1" and platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _HUGE_PAGE_BYTES)
        mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
