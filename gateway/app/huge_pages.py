"""Moves the heap onto huge pages, on Linux.

An order touches objects all over the heap, usually after an idle period that has emptied the TLB.
On 4 KB pages, those misses are about a tenth of its added time in a virtual machine.
"""

import ctypes
from pathlib import Path

HUGE_PAGE_BYTES = 2 * 2**20
_MADV_COLLAPSE = 25  # Linux 6.1 and later; an older kernel rejects it
_SETTING_PATH = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def list_huge_page_addresses(maps_text: str) -> list[int]:
    """Return each aligned address whose huge page lies within a writable anonymous mapping."""
    addresses: list[int] = []
    for line in maps_text.splitlines():
        address_range, permissions, _, _, _, *name = line.split()
        if permissions == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in address_range.split("-"))
            first = start + -start % HUGE_PAGE_BYTES
            addresses += range(first, end - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES)
    return addresses


def collapse_heap() -> None:
    """Do nothing on other systems, or if the administrator has disabled huge pages."""
    try:
        if "[never]" in _SETTING_PATH.read_text():
            return
        maps_text = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for address in list_huge_page_addresses(maps_text):
        madvise(address, HUGE_PAGE_BYTES, _MADV_COLLAPSE)  # on failure, the small pages stay
