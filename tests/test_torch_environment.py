"""The host's allocator, in fresh processes, since it is set once."""

import os
import platform
import subprocess
import sys

import pytest

from ds_toolkit import torch_environment

# Freeing a mapped block raises glibc's threshold to its size. Every other later block then leaves a hole in the heap.
HOLES = """
import sys, psutil
from ds_toolkit import torch_environment
{before}
torch_environment.set_defaults()
torch_environment.map_large_tensors()
bytearray(16 << 20)
blocks = [bytearray(b"x") * (8 << 20) for _ in range(17)]
held = psutil.Process().memory_info().rss
del blocks[1::2]
print((held - psutil.Process().memory_info().rss) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize(
    ("variables", "before", "is_returned"),
    [
        ({}, "", True),
        ({"THP_MEM_ALLOC_ENABLE": "0"}, "", False),
        ({"MALLOC_MMAP_THRESHOLD_": str(32 << 20)}, "", False),
        ({}, "sys.modules['torch'] = None", False),
    ],
    ids=["default", "no huge pages", "the user's threshold", "torch came first"],
)
def test_large_blocks_go_back_to_the_system(variables, before, is_returned):
    torch_environment.set_defaults(defaults := {})
    if "THP_MEM_ALLOC_ENABLE" not in defaults:
        pytest.skip("needs transparent huge pages")
    inherited = {name: value for name, value in os.environ.items() if name not in defaults}
    command = [sys.executable, "-c", HOLES.format(before=before)]
    mebibytes = int(subprocess.check_output(command, env=inherited | variables, timeout=60))
    assert (mebibytes > 48) == is_returned
