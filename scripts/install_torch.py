"""Give a new environment its torch: the one that it or the machine's Python has, if that suits, or else a fitting one.

The environment's own Python runs this, with the machine's Python as the argument.
"""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

from ds_toolkit.utils import torch_build
from ds_toolkit.utils.torch_build import Build, Gpus

_DESCRIBE = """
import json, torch
flags = torch._C._cuda_getArchFlags() if torch.version.cuda else ""
print(json.dumps([torch.__file__, torch.__version__, torch.version.cuda, flags.split()]))
"""


def suitable_torch(python: str, gpus: Gpus | None) -> Path | None:
    """The folder that holds this Python's torch, if its version is supported and it can use the GPUs."""
    answer = subprocess.run([python, "-c", _DESCRIBE], capture_output=True, text=True, check=False)
    if answer.returncode:
        return None
    file, *facts = json.loads(answer.stdout.splitlines()[-1])
    build, (oldest, newest) = Build(*facts), torch_build.SUPPORTED
    if not oldest <= tuple(map(int, build.version.split(".")[:2])) <= newest:
        return None
    return None if gpus and torch_build.mismatch(build, gpus) else Path(file).parents[1]


def commands_for(gpus: Gpus | None) -> list[list[str]]:
    if gpus is None:
        return [["pip", "install", "--quiet", f"torch=={torch_build.DEFAULT_VERSION}"]]
    if name := torch_build.suitable_build(gpus):
        return torch_build.install_commands(name)
    fault = torch_build.mismatch(torch_build.BUILDS[torch_build.DEFAULT_BUILD], gpus)
    sys.exit(f"error: {fault}. {torch_build.remedy(gpus)}, or install for the CPU: CUDA_VISIBLE_DEVICES= make install")


def main(machines_python: str) -> None:
    gpus = None if torch_build.are_hidden() else torch_build.machine_gpus()
    if suitable_torch(sys.executable, gpus):
        return
    site = Path(sysconfig.get_path("purelib"))
    if not (site / "torch").exists() and (folder := suitable_torch(machines_python, gpus)):
        # What the environment installs later comes before this folder on the path.
        (site / "machine-torch.pth").write_text(f"{folder}\n")
        print(f"Using the torch in {folder}.")
        return
    for command in commands_for(gpus):
        subprocess.run([sys.executable, "-m", *command], check=True, env=os.environ | {"VIRTUAL_ENV": sys.prefix})


if __name__ == "__main__":
    main(sys.argv[1])
