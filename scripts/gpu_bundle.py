"""The wheels that `make gpu-check` needs on a machine with CUDA torch and no network: packing, and installing them."""

import argparse
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import venv
from importlib.metadata import distribution
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_WANTED = ("ds_toolkit", "trl", "liger-kernel", "pytest", "pytest-timeout", "pytest-xdist")
# Large, and on any machine that is set up for deep learning. What only these need is left out with them.
_ASSUMED = {"torch", "triton", "numpy", "pandas", "pyarrow", "matplotlib"}
_MOST_BYTES = 55 * 2**20
# pip matches a tag exactly. These run on the C library of RHEL 8 and later.
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux_2_17", "manylinux2014", "manylinux1")
# DeepSpeed ships as source only. Its wheel is plain Python, and compiles its ops where they are used.
_SOURCE_ONLY = {"deepspeed"}
_VERSION_FILE = "python-version"


def needed(python: str) -> dict[str, str]:
    """Each package with its version in this environment, which is the one that the tests pass with."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    versions: dict[str, str] = {}
    seen, waiting = set(), [(name, "") for name in _WANTED]
    while waiting:
        name, extra = waiting.pop()
        name = canonicalize_name(name)
        if name in _ASSUMED or (name, extra) in seen:
            continue
        seen.add((name, extra))
        versions[name] = distribution(name).version
        for each in map(Requirement, distribution(name).requires or ()):
            if not each.marker or each.marker.evaluate({"extra": extra, "python_version": python}):
                waiting += [(each.name, wanted) for wanted in ("", *each.extras)]
    del versions["ds-toolkit"]
    return versions


def _pip(python: str | Path, *arguments: str | Path) -> None:
    subprocess.run([python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


def pack(bundle: Path, python: str) -> None:
    pins = {name: f"{name}=={version}" for name, version in needed(python).items()}
    target = [f"--python-version={python}", *(f"--platform={tag}_x86_64" for tag in _PLATFORMS), "--only-binary=:all:"]
    with tempfile.TemporaryDirectory() as folder:
        published = (pin for name, pin in pins.items() if name not in _SOURCE_ONLY)
        _pip(sys.executable, "download", "--no-deps", *target, "--dest", folder, *published)
        _pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", folder, *(pins[name] for name in _SOURCE_ONLY))
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        if size > _MOST_BYTES:
            sys.exit(f"error: the wheels take {size / 2**20:.1f} MiB, of at most {_MOST_BYTES // 2**20}. Drop some.")
        (Path(folder) / _VERSION_FILE).write_text(python)
        if (bundle / _VERSION_FILE).exists():
            shutil.rmtree(bundle)
        shutil.copytree(folder, bundle)
    print(f"Wrote {len(pins)} wheels for Python {python} to {bundle}: {size / 2**20:.1f} MiB.")


def install(bundle: Path, folder: Path) -> None:
    """Into an environment that sees the machine's packages behind its own, and changes none of them."""
    wanted, own = (bundle / _VERSION_FILE).read_text(), sysconfig.get_python_version()
    if wanted != own:
        sys.exit(
            f"error: {bundle} is for Python {wanted}, and {sys.executable} is {own}. Name another with PYTHON=, or "
            f"run `make gpu-bundle BUNDLE_PYTHON={own}`."
        )
    venv.create(folder, clear=True, symlinks=True)
    visible = [path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path]
    lines = [str(_ROOT.resolve()), *(f"import site; site.addsitedir({path!r})" for path in visible)]
    (folder / "lib" / f"python{own}" / "site-packages" / "machine.pth").write_text("\n".join(lines) + "\n")
    options = ("--no-index", "--no-deps", "--no-compile", "--ignore-installed", "--no-warn-script-location")
    _pip(folder / "bin" / "python", "install", *options, *bundle.glob("*.whl"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--pack_for", metavar="VERSION", help="of Python, such as 3.12")
    action.add_argument("--install_into", type=Path, metavar="FOLDER")
    flags = parser.parse_args()
    if flags.pack_for:
        pack(flags.bundle, flags.pack_for)
    else:
        install(flags.bundle, flags.install_into)


if __name__ == "__main__":
    main()
