"""Takes the pages of a checkpoint that have been read out of this process again."""

import ctypes
import mmap
import re
from pathlib import Path

import torch

_libc = ctypes.CDLL(None)
_HEADING = r"^([0-9a-f]+)-([0-9a-f]+) \S+ \S+ \S+ [1-9]"


def list_files() -> list[range]:
    """The addresses at which a file is mapped."""
    return _list("maps", _HEADING)


def list_unchanged_files() -> list[range]:
    """Those of them where no page has a changed copy. This takes longer."""
    return _list("smaps", _HEADING + r".*\n(?:\w+:.*\n)*?Anonymous: +0 kB")


def _list(table: str, pattern: str) -> list[range]:
    try:
        text = Path("/proc/self", table).read_text(errors="replace")
    except OSError:
        return []
    return [range(int(start, 16), int(end, 16)) for start, end in re.findall(pattern, text, re.M)]


def lies_within(tensor: torch.Tensor, spans: list[range]) -> bool:
    first = tensor.data_ptr()
    return tensor.is_contiguous() and any(
        first in span and first + tensor.nbytes - 1 in span for span in spans
    )


def release(tensor: torch.Tensor) -> None:
    """For one that lies within an unchanged file, from which a later use reads it again."""
    start = -(-tensor.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(max(size, 0)), mmap.MADV_DONTNEED)
