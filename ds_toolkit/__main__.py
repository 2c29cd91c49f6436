import sys

from ds_toolkit.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
