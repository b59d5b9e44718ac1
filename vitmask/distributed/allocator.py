"""Make glibc's allocator keep the memory that one step frees for the next."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_KEPT_BYTES = 256 << 20
_LARGEST_KEPT_BLOCK = 32 << 20  # where glibc's own, moving threshold stops


def keep_freed_memory() -> None:
    """Otherwise activations go back to the system after each backward pass, and are faulted in again."""
    is_tuned = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys()
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
