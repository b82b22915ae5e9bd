"""Keeps the memory that a trace frees from piling up in the process."""

import ctypes
from collections.abc import Iterable

import torch

#: The bytes of new tensors between two trims. Memory that was trimmed costs page faults to reuse.
_INTERVAL = 256 << 20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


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
        if _trim and self._allocated >= _INTERVAL:
            self._allocated = 0
            _trim(ctypes.c_size_t(0))
