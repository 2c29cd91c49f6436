"""Set defaults for environment variables that torch reads only once, when it is imported or first allocates memory."""

import os
from collections.abc import MutableMapping
from pathlib import Path

_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


def set_defaults(environment: MutableMapping[str, str] = os.environ) -> None:
    # Hide C++ warnings, which every rank would repeat. Errors are still shown.
    environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Use huge pages: every large CPU tensor gets newly mapped memory, and causes one page fault per page.
    if _HUGE_PAGES.exists():
        environment.setdefault("THP_MEM_ALLOC_ENABLE", "1")
