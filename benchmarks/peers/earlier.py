"""An arm of an earlier version of this toolkit, run by that version's own benchmark."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ds_toolkit.distributed.spawn import Outcome


def measure_earlier(name: str, checkout: Path, data: Path) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        arms, journal = Path(folder) / "arms", Path(folder) / "journal"
        arms.write_text(name.replace("/earlier/", "/toolkit/"))
        command = [sys.executable, "-m", "peers", data.absolute(), "--arms", arms, "--journal", journal]
        variables = os.environ | {"PYTHONPATH": f".{os.pathsep}benchmarks"}
        subprocess.run(command, cwd=checkout, env=variables, check=True, capture_output=True)
        outcome = json.loads(journal.read_text())[1]
    # Its count of tensors covers only the short warm-up.
    outcome.get("value", {}).pop("tensor_peak_bytes", None)
    return outcome
