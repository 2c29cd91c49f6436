"""Generation on one device and on two, in turns. Loading the model is not timed.

python benchmarks/generation_speed.py PROMPTS [flags of `ds-toolkit generate`]
"""

import io
import json
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

from ds_toolkit.cli.main import main as toolkit
from ds_toolkit.distributed.spawn import Launcher
from ds_toolkit.utils import hardware

REPEATS = 3


def generate(*words: str) -> Any:
    with redirect_stdout(io.StringIO()) as printed:
        if toolkit(["generate", "--json", *words]):
            raise RuntimeError("Generation failed.")
    return json.loads(printed.getvalue() or "{}")


def main(prompts: str, *flags: str) -> None:
    launcher, seconds, outputs = Launcher(len(hardware.visible_gpus()) > 1, 2), {1: [], 2: []}, set()
    for devices in [1, 2] * REPEATS:
        with tempfile.TemporaryDirectory() as folder:
            output, log = Path(folder) / "outputs.jsonl", Path(folder) / "log"
            words = [f"--input_file={prompts}", f"--output_file={output}", *flags]
            outcome = launcher.run("generation_speed:generate", words, devices, 3600, log)
            if outcome["status"] != "ok":
                sys.exit(log.read_text())
            seconds[devices].append(outcome["value"]["seconds"])
            outputs.add(output.read_bytes())
    speed_up = median(seconds[1]) / median(seconds[2])
    print(json.dumps({"seconds": seconds, "speed_up": speed_up, "outputs_are_identical": len(outputs) == 1}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
