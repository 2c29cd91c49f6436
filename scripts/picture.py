"""Draw a command and its output, from standard input, as the README's picture. Prints SVG."""

import io
import re
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

_COLUMNS = 120


def main(command: str) -> None:
    console = Console(file=io.StringIO(), record=True, width=_COLUMNS)
    # Where the checkout lies means nothing to a reader.
    output = sys.stdin.read().rstrip().replace(f"{Path.cwd()}/", "")
    console.print(Text(f"$ {command}", "bold green"), Text.from_ansi(output), sep="\n")
    # rich links a font from the web, and a page that shows the picture should fetch nothing.
    print(re.sub(r"@font-face \{.*?\}", "", console.export_svg(title="", unique_id="run"), flags=re.DOTALL), end="")


if __name__ == "__main__":
    main(sys.argv[1])
