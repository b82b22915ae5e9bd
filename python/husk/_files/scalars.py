"""The values that have no parts of their own, as JSON."""

import base64
import math
import struct
import sys
from typing import Any

import torch

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
#: Such as torch.float32, by their names.
CONSTANTS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if type(value) in _CONSTANT_TYPES
}
#: What `encode_scalar` gives for any other value.
NO_SCALAR = object()


def encode_scalar(value: Any) -> Any:
    cls = type(value)
    if value is None or cls in (bool, str):
        return value
    if cls is int:
        return value if abs(value) < 2**63 else {"int": hex(value)}
    if cls is float:
        return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
    if cls is complex:
        return {"complex": [encode_scalar(value.real), encode_scalar(value.imag)]}
    if cls in (bytes, bytearray):
        return {cls.__name__: base64.b64encode(value).decode()}
    if cls in _CONSTANT_TYPES:
        return {"torch": str(value).removeprefix("torch.")}
    if cls is torch.device:
        return {"device": str(value)}
    if cls is torch.Size:
        return {"size": list(value)}
    if cls is range:
        return {"range": list(map(encode_scalar, (value.start, value.stop, value.step)))}
    if value is Ellipsis:
        return {"ellipsis": True}
    numpy = sys.modules.get("numpy")
    if numpy and issubclass(cls, (numpy.number, numpy.bool_)):
        return {"numpy": [value.dtype.str, value.tobytes().hex()]}
    return NO_SCALAR


def decode_scalar(node: Any) -> Any:
    match node:
        case None | bool() | str() | int() | float():
            return node
        case {"int": str(text)}:
            return int(text, 16)
        case {"float": str(text)}:
            return struct.unpack(">d", bytes.fromhex(text))[0]
        case {"complex": [real, imaginary]}:
            return complex(decode_scalar(real), decode_scalar(imaginary))
        case {"bytes": str(text)}:
            return base64.b64decode(text, validate=True)
        case {"bytearray": str(text)}:
            return bytearray(base64.b64decode(text, validate=True))
        case {"torch": str(name)}:
            return CONSTANTS[name]
        case {"device": str(name)}:
            return torch.device(name)
        case {"size": list(sizes)}:
            return torch.Size(sizes)
        case {"range": [_, _, _] as parts}:
            return range(*map(decode_scalar, parts))
        case {"ellipsis": True}:
            return Ellipsis
        case {"numpy": [str(dtype), str(text)]} if dtype[1:2] in tuple("biufc"):
            import numpy

            return numpy.frombuffer(bytes.fromhex(text), dtype)[0]
    return NO_SCALAR
