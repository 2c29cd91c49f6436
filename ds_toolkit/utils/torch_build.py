"""Find the build of torch that suits this machine's driver and GPUs.

This module does not import torch, because `make install` uses it before torch is installed.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

Capability = tuple[int, int]
# The version of torch that `make install` installs if the machine has no suitable one.
DEFAULT_VERSION = "2.13.0"
# The oldest and the newest supported minor version, as in setup.cfg.
SUPPORTED = ((2, 11), (2, 16))
# The oldest driver for each major version of CUDA. The minor version does not matter, because a build also runs on the
# drivers of earlier minor versions.
_LEAST_DRIVER = {11: 450, 12: 525, 13: 580}
_ANSWER_SECONDS = 60


class Gpus(NamedTuple):
    """This machine's NVIDIA driver version, and the compute capability of each of its GPUs."""

    driver: str
    capabilities: tuple[Capability, ...]


class Build(NamedTuple):
    """A build of torch, with its CUDA version and the GPU architectures that it was compiled for."""

    version: str
    # None for a build for CPUs only.
    cuda: str | None
    # As torch lists them: "sm_80" for machine code, "compute_90" for code that a driver compiles for later cards.
    architectures: Sequence[str]


# The builds, by the names that torch publishes them under. pip installs the first by default.
BUILDS = {
    "cu130": Build(DEFAULT_VERSION, "13.0", [f"sm_{number}" for number in (75, 80, 86, 90, 100, 120)]),
    "cu126": Build(DEFAULT_VERSION, "12.6", [f"sm_{number}" for number in (50, 60, 70, 75, 80, 86, 90)]),
}
DEFAULT_BUILD = next(iter(BUILDS))


def machine_gpus() -> Gpus | None:
    """Return the GPUs that nvidia-smi reports, even if torch cannot use them. Return None if there is no GPU."""
    if not (drivers := _query("driver_version")):
        return None
    # A driver that cannot report compute capabilities is older than any of the builds of torch listed here.
    pairs = (text.partition(".") for text in _query("compute_cap"))
    return Gpus(drivers[0], tuple((int(major), int(minor)) for major, dot, minor in pairs if dot))


def _query(field: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False, timeout=_ANSWER_SECONDS)
    return answer.stdout.split() if answer.returncode == 0 else []


def are_hidden() -> bool:
    """Return whether CUDA_VISIBLE_DEVICES is set to a value that hides all GPUs."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")


def has_kernels(build: Build, capability: Capability) -> bool:
    """Return whether a build of torch has kernels that run on a GPU with this compute capability.

    Machine code such as "sm_80" also runs on later GPUs of the same major version, such as 8.6. PTX code such as
    "compute_90" runs on all later GPUs.
    """
    for kind, _, digits in (name.rstrip("af").partition("_") for name in build.architectures):
        built = divmod(int(digits), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def mismatch(build: Build, gpus: Gpus) -> str | None:
    """Return the reason why this build of torch cannot use these GPUs, or None if it can use them."""
    if build.cuda is None:
        return f"This machine has GPUs (driver {gpus.driver}), but torch {build.version} is built for CPUs only"
    name = f"torch {build.version} for CUDA {build.cuda}"
    least = _LEAST_DRIVER.get(int(build.cuda.partition(".")[0]), 0)
    if int(gpus.driver.partition(".")[0]) < least:
        return f"The NVIDIA driver is {gpus.driver}, and {name} needs {least} or later"
    for major, minor in gpus.capabilities:
        if not has_kernels(build, (major, minor)):
            return f"{name} has no kernels for a GPU of compute capability {major}.{minor}"
    return None


def suitable_build(gpus: Gpus) -> str | None:
    return next((name for name, build in BUILDS.items() if not mismatch(build, gpus)), None)


def install_commands(name: str) -> list[list[str]]:
    """Return the commands that install the torch build `name`, such as "cu126", into the active environment.

    The commands use uv, because uv knows the package index on which each build is published.
    """
    options = ["--reinstall-package", "torch", "--torch-backend", name]
    return [["pip", "install", "uv"], ["uv", "pip", "install", *options, f"torch=={DEFAULT_VERSION}"]]


def remedy(gpus: Gpus) -> str:
    if name := suitable_build(gpus):
        return f"Run `{' && '.join(map(' '.join, install_commands(name)))}`"
    newest = str(max(_LEAST_DRIVER.values()))
    if suitable_build(Gpus(newest, gpus.capabilities)):
        return f"Update the driver to {newest} or later"
    return "Install a torch that is built for these GPUs"
