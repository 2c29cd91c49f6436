"""Ways for a rank to end badly. It imports no torch, so that a fresh interpreter starts it at once."""

import os
import signal
import subprocess
import time
from pathlib import Path


def fail_on_last_rank(failure, pid_file):
    """Every rank starts a child and notes both ids. Then the last rank meets the failure, while the others wait."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    with open(pid_file, "a") as file:
        file.write(f"{[os.getpid(), subprocess.Popen(['sleep', '100']).pid]}\n")
    while len(Path(pid_file).read_text().splitlines()) < size:
        time.sleep(0.01)
    if rank == size - 1 and failure == "raise":
        raise KeyError("injected")
    if rank == size - 1 and failure == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(100)
