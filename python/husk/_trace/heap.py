"""Keeps the memory that a trace frees from piling up in the process."""

import ctypes
from collections.abc import Iterable

import torch

#: The bytes of new tensors between two trims. Memory that was trimmed costs page faults to reuse.
_INTERVAL = 256 << 20

_libc = ctypes.CDLL(None)
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))


def reuse_blocks() -> None:
    """For a process of Husk's own. Otherwise each block of megabytes costs its page faults anew."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_MMAP_THRESHOLD, 16 << 20)
        _libc.mallopt(_TRIM_THRESHOLD, _INTERVAL)


class HeapTrimmer:
    """Gives free pages back to the system every so often, where the allocator is glibc's.

    A trace makes and frees a dense copy of each quantized weight. Its own small, lasting objects
    then land in the freed blocks, and leave each too short for the next copy. So the heap would
    grow by about the size of the dense model, all of it free and resident.
    """

    def __init__(self) -> None:
        self._allocated = 0

    def count(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                self._allocated += tensor.numel() * tensor.element_size()
        if self._allocated >= _INTERVAL:
            self._allocated = 0
            trim()
