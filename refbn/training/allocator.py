"""A setting for the whole process, which is why the loop never makes it by itself."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Speed up the training of small models on Linux, by letting glibc keep 64 MB of freed memory.

    By default glibc returns a small model's activations to the system after each step, and getting
    them back can take a third of the time. The setting holds for the whole process, so the loop
    leaves the choice to you. `refbn.train`, `refbn.studies.study` and the `refbn` command call this
    function. With another C library, it does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 2**25)
        mallopt(M_TRIM_THRESHOLD, 2**26)
