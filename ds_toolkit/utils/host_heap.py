"""Return the free parts of the process's heap to the operating system."""

import ctypes


def release_free_memory() -> None:
    """Release the memory that glibc's allocator holds in its free lists. Other C libraries have no such function.

    Loading a model frees many buffers in the heaps of other threads, which training would never reuse.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
