"""`ds-toolkit train` as a script, for launchers: `deepspeed train.py --deepspeed ds_configs/zero3.json`."""

import sys

from ds_toolkit.cli.main import entry

if __name__ == "__main__":
    entry(["train", *sys.argv[1:]])
