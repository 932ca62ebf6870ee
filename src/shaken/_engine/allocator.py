"""The one process-wide setting that makes passes faster. Only its owner may ask for it."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

_tuned = False


def tune_allocator() -> None:
    """Speed up passes on a CPU. Call it once, before any job.

    It has glibc keep up to 512 MiB of freed memory, which each pass otherwise faults in afresh.
    That holds for the whole process and can't be undone, so the library never does it unasked.
    The command does. Without glibc it does nothing.
    """
    global _tuned
    _tuned = True
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def allocator_is_tuned() -> bool:
    return _tuned
