"""Reads a checkpoint's settings and tensors so that none is taken on trust or passed over."""

from collections.abc import Collection
from typing import Any

import torch

_NEEDED: Any = object()
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class RefusalError(Exception):
    """Why a checkpoint can't be run exactly. The message does not name the checkpoint."""


class Settings:
    def __init__(self, values: Any, prefix: str) -> None:
        if not isinstance(values, dict):
            raise RefusalError(f"{prefix} is {values!r}, where settings are needed")
        self._left = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix

    def take(self, key: str, kind: type, default: Any = _NEEDED) -> Any:
        value = self._left.pop(key, default)
        if value is _NEEDED:
            raise RefusalError(f"it lacks the setting {self._prefix}.{key}")
        fits = kind in (object, type(value)) or (kind is float and type(value) is int)
        if value is not default and not fits:
            raise self.refuse(key, value, f"a value of type {kind.__name__} is needed")
        return value

    def take_size(self, key: str, default: Any = _NEEDED) -> Any:
        size = self.take(key, int, default)
        if size is not default and size <= 0:
            raise self.refuse(key, size, "a positive number is needed")
        return size

    def choose(self, key: str, allowed: Collection[Any], default: Any = _NEEDED) -> Any:
        value = self.take(key, type(next(iter(allowed))), default)
        value = value.lower() if isinstance(value, str) else value
        if value not in allowed:
            raise self.refuse(key, value, f"Husk runs only {', '.join(map(repr, allowed))}")
        return value

    def enter(self, key: str) -> "Settings | None":
        values = self._left.pop(key, None)
        return Settings(values, f"{self._prefix}.{key}") if values else None

    def list_keys(self) -> list[str]:
        return list(self._left)

    def refuse(self, key: str, value: Any, reason: str) -> RefusalError:
        return RefusalError(f"{self._prefix}.{key} is {str(value)[:200]}, and {reason}")

    def finish(self, harmless: str = "") -> None:
        """`harmless` has the keys that say only how the weights were found, or how to be fast."""
        for key, value in self._left.items():
            if value and key not in harmless.split():
                raise self.refuse(key, value, "Husk does not handle that setting")


class Layer:
    """The tensors whose names start with `prefix`. Taking one removes it from `tensors`."""

    def __init__(self, tensors: dict[str, torch.Tensor], prefix: str) -> None:
        self._tensors, self.prefix, self.name = tensors, prefix, prefix.rstrip(".")

    def has(self, name: str) -> bool:
        return self.prefix + name in self._tensors

    def take(self, name: str, dtypes: Collection[torch.dtype], *shape: int | None) -> torch.Tensor:
        """A size of `None` may be any, and without sizes the shape may be any."""
        if not self.has(name):
            raise RefusalError(f"it lacks the tensor {self.prefix}{name}")
        tensor = self._tensors.pop(self.prefix + name)
        sizes = zip(shape, tensor.shape, strict=False)
        fits = len(shape) in (0, tensor.dim()) and all(a in (None, b) for a, b in sizes)
        if tensor.dtype not in dtypes or not fits or not tensor.numel():
            wanted = " or ".join(map(str, dtypes)) + f" of {list(shape)}" * bool(shape)
            raise RefusalError(
                f"{self.prefix}{name} is {tensor.dtype} of {list(tensor.shape)}, "
                f"and its settings ask for {wanted.replace('None', '?')}"
            )
        return tensor

    def take_groups(self, name: str, columns: int, group: int) -> torch.Tensor | None:
        """The group of each input, or `None` if they are in order."""
        if not self.has(name):
            return None
        groups = self.take(name, (torch.int32, torch.int64), columns)
        if groups.min() < 0 or groups.max() >= divide_up(columns, group):
            raise RefusalError(f"{self.prefix}{name} names a group that has no scale")
        return None if groups.long().equal(torch.arange(columns) // group) else groups


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def find_layers(tensors: dict[str, torch.Tensor], mark: str) -> list[Layer]:
    """Those with a tensor whose name ends in `mark`."""
    return [Layer(tensors, name.removesuffix(mark)) for name in tensors if name.endswith(mark)]
