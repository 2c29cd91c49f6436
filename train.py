"""`ds-toolkit train` as a script, for launchers: `deepspeed train.py --deepspeed ds_configs/zero3.json`."""

import sys

from ds_toolkit.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
