"""A setting for the whole process, which is why the loop never makes it by itself."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Let glibc keep up to 64 MB that has been freed. With another C library, do nothing.

    By default it returns a small model's activations to the system after each step, and getting
    them back can take a third of the time.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**26)
