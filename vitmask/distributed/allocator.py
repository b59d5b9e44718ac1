"""Keep glibc from giving a step's tensors back to the system, which the next step would fault in again."""

import ctypes
import functools
import mmap
import os
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_USUAL_MMAP_MAX = 65536
_RESERVE = 2**30  # bytes of addresses, which take memory only once they are used


@functools.cache
def keep_freed_memory() -> None:
    """For the rest of this process, unless the user has tuned the allocator."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform != "linux" or is_tuned or not hasattr(libc := ctypes.CDLL(None), "mallopt"):
        return
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that every glibc takes

    # Grow the heap now, so as to ask for huge pages in it.
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(_M_MMAP_MAX, 0)
    if start := libc.malloc(_RESERVE):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), _RESERVE, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))
    libc.mallopt(_M_MMAP_MAX, _USUAL_MMAP_MAX)
