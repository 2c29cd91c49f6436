"""The shell commands of the README and the manual."""

import re

from tests.support.ranks import ROOT

# By a part of the command, why it is not run.
LEFT_OUT = {
    "make ": "needs the checkout",
    "train.py": "needs the checkout",
    "...": "is a fragment",
    "MODEL": "is a fragment",
    "SOURCE": "is the installation itself",
    "llama.cpp": "needs llama.cpp",
    "llama-server ": "is a server",
    "ollama create": "needs Ollama",
    "s3://": "needs an object store",
    "TCPStore": "is a server",
    "--server": "needs a server",
    "lm_eval": "needs a public dataset",
    "Qwen/": "needs eight GPUs",
    "--devices 2 4": "takes hours on a CPU",
    "--num_samples 10000": "takes hours on a CPU",
}
# How each figure was measured, on whole files.
_METHODS = "results"


def commands_by_page():
    pages = {}
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))):
        blocks = "".join(re.findall(r"^```sh\n(.*?)^```", path.read_text(), re.MULTILINE | re.DOTALL))
        if (commands := list(filter(None, re.sub(r"\\\n *", "", blocks).splitlines()))) and path.stem != _METHODS:
            pages[path.stem] = commands
    return pages


def why_left_out(command):
    return next((reason for part, reason in LEFT_OUT.items() if part in command.partition("  #")[0]), None)
