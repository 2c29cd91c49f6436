"""Variables that torch reads once, on import or at its first allocation."""

import os
from collections.abc import MutableMapping
from pathlib import Path

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def set_defaults(environment: MutableMapping[str, str] = os.environ) -> None:
    # C++ warnings come once per rank. Errors still show.
    environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Every large host tensor is mapped anew, and faults once for each of its pages.
    if _HUGE_PAGES.exists():
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")
