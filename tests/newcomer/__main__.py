"""Install the last commit from a wheel and from a git URL, outside the checkout, and run the manual's commands."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from ds_toolkit.utils import torch_build
from tests.newcomer.commands import commands_by_page, why_left_out
from tests.newcomer.files import EARLIER, PUBLIC, write_files
from tests.support.ranks import ROOT

SOURCES = ("wheel", "git")
_COMMAND_SECONDS = 1200
# For the commands that hold a conversation.
_TYPED = "My card has not arrived.\n"


def install(source, environment):
    """As docs/training.md says: torch, and then the toolkit without constraints or extras."""
    subprocess.run([sys._base_executable, "-m", "venv", environment], check=True)
    pip, requirement = environment / "bin" / "pip", f"git+{ROOT.as_uri()}"
    with tempfile.TemporaryDirectory() as wheels:
        if source == "wheel":
            subprocess.run([pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", wheels, requirement], check=True)
            (requirement,) = Path(wheels).glob("*.whl")
        for each in (f"torch=={torch_build.DEFAULT_VERSION}", requirement):
            subprocess.run([pip, "install", "--quiet", each], check=True, cwd=wheels)


def succeeds(command, folder, environment):
    """Run a command in a shell that sees the environment, an empty cache of rows, and nothing of the checkout."""
    path = [f"{environment}/bin", *(each for each in os.get_exec_path() if not Path(each).is_relative_to(ROOT))]
    variables = os.environ | {"PATH": os.pathsep.join(path), "HF_DATASETS_CACHE": str(folder / "cache")}
    shell = ["timeout", str(_COMMAND_SECONDS), "bash", "-c", command]
    streams = {"input": _TYPED, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started, ended = time.monotonic(), subprocess.run(shell, cwd=folder, env=variables, check=False, **streams)
    with (folder.parent / "log").open("a") as log:
        print(f"$ {command}\n{ended.stdout}", file=log)
    is_fine = ended.returncode == 0 and "Traceback" not in ended.stdout
    print(f"{'ok' if is_fine else 'FAILED':6} {time.monotonic() - started:4.0f} s  {command}", flush=True)
    if not is_fine:
        print(f"{ended.stdout[-3000:]}\nStatus {ended.returncode}.")
    return is_fine


def run_pages(pages, data, home):
    counts = Counter()
    for page, commands in pages.items():
        print(f"\n{home.name}: {page}")
        shutil.rmtree(folder := home / page, ignore_errors=True)
        folder.mkdir()
        write_files(data, page, folder)
        counts["FAILED"] += sum(not succeeds(each, folder, home / "venv") for each in EARLIER.get(page, []))
        for command in commands:
            counts[why_left_out(command) or ("passed" if succeeds(command, folder, home / "venv") else "FAILED")] += 1
        shutil.rmtree(folder)
    return +counts


def main():
    pages = commands_by_page()
    parser = argparse.ArgumentParser(prog="make newcomer", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder with {', '.join(PUBLIC)}")
    parser.add_argument("--sources", nargs="+", choices=SOURCES, default=SOURCES)
    parser.add_argument("--pages", nargs="*", choices=pages, default=pages)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the environments and their logs for next time")
    flags = parser.parse_args()
    if missing := [name for name in PUBLIC if not (flags.data / name).is_file()]:
        parser.error(f"{flags.data} lacks {', '.join(missing)}. Name their folder: make newcomer DATA=FOLDER")
    # The tests' helpers put the checkout there, where pip and Python would find the toolkit.
    del os.environ["PYTHONPATH"]
    counts = {}
    with tempfile.TemporaryDirectory() as scratch:
        for source in flags.sources:
            home = Path(flags.keep or scratch).absolute() / source
            if not (home / "venv" / "bin" / "ds-toolkit").exists():
                install(source, home / "venv")
            counts[source] = run_pages({page: pages[page] for page in flags.pages}, flags.data, home)
    for source, count in counts.items():
        print(f"\nFrom {source}: {', '.join(f'{name}: {number}' for name, number in count.items())}")
    sys.exit(any("FAILED" in count for count in counts.values()))


if __name__ == "__main__":
    main()
