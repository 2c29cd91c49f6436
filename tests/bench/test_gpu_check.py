import os
import sys

import pytest

from tests.support.ranks import ROOT, shell
from tests.support.with_triton import FOLDER


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.timeout(900)
def test_a_rehearsal_measures_every_arm_and_writes_its_page(tmp_path):
    """A GPU's minutes must not be spent on finding a mistake in the check itself."""
    pytest.importorskip("liger_kernel")
    path = {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "benchmarks", FOLDER)))}
    command = [sys.executable, "-m", "gpu_check", "speed-1b", "plan", "--rehearse", "--output_dir", tmp_path]
    shell(*command, environment=path, timeout=880).succeeded()
    page = (tmp_path / "results.md").read_text()
    assert "the speed of TRL's best" in page and "Predicted peak" in page
