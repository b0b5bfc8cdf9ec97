"""Handing freed memory back to the system."""

import ctypes
import sys

_WORTH_IT = 2**20  # An array of fewer entries leaves too little behind to pay for the call.


def trim_heap(entries: int) -> None:
    """Return the free pages of the heap, after work on an array of so many `entries`.

    glibc keeps freed arrays of up to 32 MB, as activations are, in a heap for each of XLA's
    threads. Large arrays cannot use that space, so it would add to the peak.
    """
    if sys.platform != "linux" or entries < _WORTH_IT:
        return
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)
