"""Spells the values that a trace knows by value or by identity, and the keys of entries."""

import enum
import struct
import types
from typing import Any

import torch

from husk._base.internals import OpOverload
from husk._base.objects import Key
from husk._trace.syntax import Names, string
from husk.errors import UnsupportedError

BY_VALUE = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.device)
_NAN = struct.pack(">d", float("nan"))


class Literals:
    """Gives equal literals one text and different ones different texts, and maps them back."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._opaque: dict[object, str] = {}
        self._names = Names()

    def text(self, value: Any) -> str:
        cls = type(value)
        if cls is tuple or cls is torch.Size:
            text = "(" + ", ".join(map(self.text, value)) + "," * (len(value) == 1) + ")"
            text = text if cls is tuple else "torch.Size" + text
        elif cls not in BY_VALUE:
            text = self._opaque.get(id(value)) or self._name(id(value), self._describe(value))
        elif cls is float and value != value and (bits := struct.pack(">d", value)) != _NAN:
            text = self._name(bits, "nan")
        elif cls is int and abs(value) >> 40:
            # A hash, an address or a time would keep the next process from finding this program.
            text = self._name(hex(value), "int")
        elif len(text := ascii(value)) > 60:
            text = self._name(text, text[:24] + "...")
        self.values.setdefault(text, value)
        return text

    def literal(self, value: Any) -> str:
        return f"#husk.literal<{string(self.text(value))}>"

    def key(self, key: Key) -> str:
        if key.kind != "attribute":
            return f"#husk.{key.kind}<{string(self.text(key.name))}>"
        if type(key.name) is not str:
            raise UnsupportedError("an object has an attribute whose name is not a string")
        return string(key.name)

    def _name(self, identity: object, description: str) -> str:
        if identity not in self._opaque:
            self._opaque[identity] = f"<{self._names.fresh(description)}>"
        return self._opaque[identity]

    @staticmethod
    def _describe(value: Any) -> str:
        cls = type(value)
        if issubclass(cls, enum.Enum):
            text = f"{cls.__name__}.{value.name}"
        elif cls in (types.MemberDescriptorType, types.GetSetDescriptorType, types.FunctionType):
            text = value.__qualname__
        elif issubclass(cls, OpOverload):
            text = str(value)
        else:
            text = value.__name__ if issubclass(cls, type) else cls.__name__
        return ascii(text)[1:-1]
