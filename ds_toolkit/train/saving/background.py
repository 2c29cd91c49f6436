"""Write a checkpoint in a thread, from a copy in host memory, while training goes on."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ds_toolkit.checkpoints.tensor_files import FileData
from ds_toolkit.compat.startup import background_group
from ds_toolkit.distributed import signals
from ds_toolkit.distributed.world import World
from ds_toolkit.errors import ToolkitError, first_line
from ds_toolkit.utils import hardware

# A machine's copies may take at most this share of its free memory. Otherwise training waits for the write.
MEMORY_SHARE = 0.5


class BackgroundSaver:
    """Runs at most one save at a time. All ranks call each method together."""

    def __init__(self, world: World) -> None:
        self._world = world
        # It is kept for the next save, because filling new pages takes several times as long as the copy.
        self._memory = memoryview(b"")
        # It is the same on all ranks, even if one has nothing to write.
        self.has_memory = False
        self._thread: threading.Thread | None = None
        # The error of the save that `wait` has not yet collected. The ranks learn of it at different times.
        self.failure: Exception | None = None

    def reserve(self, size: int) -> None:
        """Get the memory for a copy of this size ready in a thread, so that the first save need not wait for it."""
        if self._allocate(size) and size:
            first_byte = ctypes.c_char.from_buffer(self._memory)
            # ctypes lets other threads run meanwhile.
            self._thread = threading.Thread(target=ctypes.memset, args=[ctypes.byref(first_byte), 0, size], daemon=True)
            self._thread.start()

    def _allocate(self, size: int) -> bool:
        """Make sure that the memory has this size. Return false on all ranks if any rank lacks the room."""
        needed = size * self._world.local_size if size > len(self._memory) else 0
        if self._world.maximum(needed > MEMORY_SHARE * hardware.free_host_bytes()):
            return False
        if needed:
            pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            # A forked child, such as a dataloader's worker, would otherwise keep a second copy.
            pages.madvise(mmap.MADV_DONTFORK)
            # Some kernels have no huge pages.
            with suppress(OSError):
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._memory = memoryview(pages)
        self.has_memory = True
        return True

    def copy(self, files: list[FileData]) -> list[FileData] | None:
        """Copy the files' bytes to host memory, and return the copies. Return None if any rank lacks the room."""
        if not self._allocate(sum(file.size for file in files)):
            return None
        copies, end = [], 0
        for file in files:
            for chunk in file.chunks:
                self._memory[end : end + len(chunk)] = chunk
                end += len(chunk)
            copies.append(FileData.of(self._memory[end - file.size : end]))
        return copies

    def start(self, save: Callable[[World], None]) -> None:
        """Call `save` in a thread. It gets a `World` whose collectives do not mix with those of training."""
        world = replace(self._world, host_group=background_group()) if self._world.size > 1 else self._world

        def run() -> None:
            try:
                with signals.saving:
                    save(world)
            except ToolkitError as error:
                self.failure = error
            except Exception as error:
                self.failure = ToolkitError(f"A save failed: {first_line(error)}. Earlier checkpoints are untouched.")

        self._thread = threading.Thread(target=run, name="saving", daemon=True)
        self._thread.start()

    def wait(self) -> Exception | None:
        """Wait until the running save has ended, if there is one. Return its error, or None if it succeeded."""
        if self._thread:
            self._thread.join()
        failure, self.failure, self._thread = self.failure, None, None
        return failure
