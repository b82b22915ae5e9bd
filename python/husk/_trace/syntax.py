"""Spells Python and PyTorch values in MLIR."""

import collections
import math
import re
import struct
from collections.abc import Iterable
from typing import Any

import torch

from husk.errors import UnsupportedError

DTYPES = {
    torch.bool: "i1",
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"complex{2 * bits}"): f"complex<f{bits}>" for bits in (16, 32, 64)},
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e5m2: "f8E5M2",
    torch.float8_e5m2fnuz: "f8E5M2FNUZ",
    torch.float8_e8m0fnu: "f8E8M0FNU",
}
# The numbers under which the dispatcher passes these.
ENUMS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_BARE = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_UNSAFE = re.compile(rb"[^ !#-\[\]-~]")


def string(text: str) -> str:
    if text.isascii() and text.isidentifier():
        return f'"{text}"'
    data = text.encode(errors="backslashreplace")
    return '"' + _UNSAFE.sub(lambda byte: b"\\%02X" % byte[0][0], data).decode() + '"'


def symbol(name: str) -> str:
    return "@" + (name if _BARE.fullmatch(name) else string(name))


def symbols(names: Iterable[str]) -> str:
    return "[" + ", ".join(map(symbol, names)) + "]"


def real(value: float) -> str:
    """A float that MLIR reads back to the same bits."""
    if math.isfinite(value) and float(text := f"{value:.6e}") == value:
        return text
    return f"{value:.17e}" if math.isfinite(value) else "0x" + struct.pack(">d", value).hex()


def dtype(value: torch.dtype) -> str:
    if value not in DTYPES:
        raise UnsupportedError(f"the dtype {value} is not supported")
    return DTYPES[value]


def constant(value: object) -> str:
    """An argument of an operator that is no operand and no list."""
    match value:
        case None:
            return "none"
        case bool():
            return str(value).lower()
        case int() if -(2**63) <= value < 2**63:
            return str(int(value))
        case float():
            return real(value) + " : f64"
        case complex():
            return f"array<f64: {real(value.real)}, {real(value.imag)}>"
        case str():
            return string(value)
        case torch.device():
            return f"#husk.device<{string(str(value))}>"
        case torch.dtype():
            return dtype(value)
        case torch.layout() | torch.memory_format() if value in ENUMS:
            return str(ENUMS[value])
    raise UnsupportedError(f"an operator is given {value!r}, which is not supported")


def _extent(size: int | torch.SymInt) -> str:
    return str(size) if isinstance(size, int) else "?"


def _is_row_major(sizes: list[Any], strides: list[Any]) -> bool:
    """Whether that is certain. Asking PyTorch would add guards on symbolic sizes."""
    expected = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def tensor_type(tensor: torch.Tensor, device: str | None = None) -> str:
    """Call this with `__torch_function__` turned off."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError("sparse, nested and natively quantized tensors are not supported")
    sizes, strides = tensor.size(), tensor.stride()
    text = "".join(_extent(size) + "x" for size in sizes) + dtype(tensor.dtype)
    if not _is_row_major(
        *(
            [n if isinstance(n, int) else n.node.expr for n in extents]
            for extents in (sizes, strides)
        )
    ):
        text += f", strides [{', '.join(map(_extent, strides))}]"
    if (device := device or str(tensor.device)) != "cpu":
        text += f", device {string(device)}"
    return f"!husk.tensor<{text}{', conj' * tensor.is_conj()}{', neg' * tensor.is_neg()}>"


def open_type(tensor: torch.Tensor) -> str:
    """The type of `tensor` with any sizes and strides."""
    text = "?x" * tensor.dim() + dtype(tensor.dtype)
    text += f", strides [{', '.join('?' * tensor.dim())}]" * (tensor.dim() > 0)
    text += f", device {string(str(tensor.device))}" * (not tensor.is_cpu)
    return f"!husk.tensor<{text}>"


class Names:
    """Hands out names, each once, and the same ones in every process."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def fresh(self, wish: str) -> str:
        name = wish
        while self._counts[name]:
            self._counts[wish] += 1
            name = f"{wish}.{self._counts[wish] - 1}"
        self._counts[name] += 1
        return name
