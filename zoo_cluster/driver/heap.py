"""This process's native heap."""

import ctypes


def release_free_pages() -> None:
    """Gives them back to the kernel, because glibc keeps about 10 MB of an ended Ray session in each arena."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
    if trim:
        trim(0)
