"""Keep the process's heap small. These functions do nothing unless the C library is glibc."""

import ctypes

# Options of `mallopt`, from malloc.h.
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3


def release_free_memory() -> None:
    """Release the memory that the allocator holds in its free lists.

    Loading a model frees many buffers in the heaps of other threads, which training would never reuse.
    """
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def tune_for_tensors() -> None:
    """Make the allocator leave fewer holes between the tensors of a rank that trains on the CPU."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        # Aligning a tensor leaves scraps on both sides. In the "fast bins", they would not merge with the tensor's
        # memory when it is freed, and that hole would be just too small for the next tensor of the same size.
        set_option(_M_MXFAST, 0)
        # Larger buffers get pages of their own. A lower threshold costs much time in page faults.
        set_option(_M_MMAP_THRESHOLD, 8 * 10**6)
        # Keep the top of the heap, which the next pass needs again.
        set_option(_M_TRIM_THRESHOLD, 2**31 - 1)
