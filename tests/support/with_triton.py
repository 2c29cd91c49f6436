"""Running a function in a process that has Triton.

Where torch brings none, `make install` puts one in a folder of its own. torch, DeepSpeed and transformers all look for
Triton, so no other process of the tests may see it.
"""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.ranks import on_ranks

FOLDER = Path(os.environ.get("TRITON_FOR_TESTS", Path(sys.prefix) / "triton-for-tests"))


def with_triton(work, *arguments, **environment):
    if not (find_spec("triton") or FOLDER.is_dir()):
        pytest.fail(f"Triton is neither installed nor in {FOLDER}. Run `make install`.")
    return on_ranks(_run, [work, arguments], environment={name: str(value) for name, value in environment.items()})


def _run(work, arguments):
    sys.path.append(str(FOLDER))
    work(*arguments)
