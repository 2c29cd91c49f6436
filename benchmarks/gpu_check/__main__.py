"""Tests, speed and the planner on this machine's GPU, offline and within 25 minutes. docs/gpus.md gives the method."""

import argparse
import os
import sys
import traceback
from pathlib import Path

from gpu_check import parts
from gpu_check.report import report

from ds_toolkit.checkpoints.output_folder import new_folder
from ds_toolkit.distributed import rank_device
from ds_toolkit.utils.files import write_atomically
from ds_toolkit.utils.hardware import visible_gpus


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts.SECONDS)} (default: all)")
    parser.add_argument("--output_dir", type=Path, help="may hold other parts' results (default: runs/gpu-check-N)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with a tiny model for each shape")
    flags = parser.parse_args()
    names = flags.parts or list(parts.SECONDS)
    if unknown := set(names) - parts.SECONDS.keys():
        parser.error(f"there is no part {min(unknown)}. Choose from {', '.join(parts.SECONDS)}")
    if done := [name for name in names if flags.output_dir and (flags.output_dir / f"{name}.json").exists()]:
        parser.error(f"{flags.output_dir} has a result of {done[0]}. Name other parts, or another --output_dir")
    os.environ["HF_HUB_OFFLINE"] = "1"
    if flags.rehearse:
        os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    elif (fault := rank_device.unusable_gpu_reason()) or not visible_gpus():
        parser.error(f"{fault or 'there is no GPU'}. FLAGS=--rehearse runs the check on the CPU")

    folder = (flags.output_dir or new_folder("gpu-check")).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    faults = []
    for name in names:
        part = parts.Part(name, folder, flags.rehearse)
        try:
            part.run()
        except Exception as error:
            # The other parts are still worth their minutes.
            traceback.print_exc()
            part.note(fault=f"{type(error).__name__}: {error}")
        faults += [f"{name}: {fault}" for fault in part.record["faults"]]
        write_atomically(folder / "results.md", report(folder))
    print(report(folder), *faults, f"{'Failed' if faults else 'Passed'}. The results are in {folder}.", sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
