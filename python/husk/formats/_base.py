"""What all formats share: they stay packed when they are moved, cast, copied or transposed."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self, cast

import torch
from torch import Tensor

from husk._base.internals import disabled_torch_function, tree_map_only

aten = torch.ops.aten


class PackedTensor(Tensor):
    """A weight that can't be written to, and that decodes itself for any operator.

    It is made of a shape, a dtype and its fields. Any dimensions before the last two are those of
    each of its tensors too.
    """

    __torch_function__ = disabled_torch_function
    _names: tuple[str, ...]
    _is_transposed: bool
    #: The tensors that have a row for each of a matrix, if no other depends on the rows.
    _BY_ROWS: tuple[str, ...] = ()

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith(__package__):
            cls.__module__ = __package__  # Files name the class, and so must not know its module.
            torch.serialization.add_safe_globals([cls])

    def __new__(
        cls, shape: Sequence[int], dtype: torch.dtype, is_transposed: bool = False, **fields: Any
    ) -> Self:
        device = next(own.device for own in fields.values() if isinstance(own, Tensor))
        sizes, strides = list(shape), [1] * len(shape)
        for dim in range(len(sizes) - 1, 0, -1):
            strides[dim - 1] = strides[dim] * sizes[dim]
        if is_transposed:
            sizes, strides = _swap(sizes), _swap(strides)
        # PyTorch refuses an inference tensor as a view of an ordinary one.
        is_inferring = torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_inferring else contextlib.nullcontext():
            return Tensor._make_wrapper_subclass(cls, sizes, strides, dtype=dtype, device=device)

    def __init__(
        self, shape: Sequence[int], dtype: torch.dtype, is_transposed: bool = False, **fields: Any
    ) -> None:
        self._names, self._is_transposed = tuple(fields), is_transposed
        for name, value in fields.items():
            setattr(self, name, value)

    def decode(self, shape: Sequence[int]) -> Tensor:
        """The elements of the weight as it is stored, which has `shape`, in any float type."""
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        shape = self._get_stored_shape()
        weight = self.decode(shape).reshape(shape).to(self.dtype)
        return weight.transpose(-1, -2) if self._is_transposed else weight

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """PyTorch would take over the sizes of `other`, and leave the weight as it is."""
        if type(other) is not type(self):
            raise self._refuse("an assignment to its data")
        cast(Any, Tensor.data).__set__(self, other)
        for name in (*other._names, "_names", "_is_transposed"):
            setattr(self, name, getattr(other, name))

    def _refuse(self, write: object) -> Exception:
        return NotImplementedError(
            f"a {type(self).__name__} is packed, and {write} can't change it; "
            "replace it by a Parameter of what its dequantize() gives"
        )

    def _has_rows(self) -> bool:
        """Whether it is a matrix whose format can decode some rows, and leave out the others."""
        parts = (getattr(self, name) for name in self._BY_ROWS)
        heights = {part.shape[:-1] for part in parts if part is not None}
        return not self._is_transposed and self.dim() == 2 and heights == {self.shape[:1]}

    def _decode_rows(self, rows: Tensor) -> Tensor:
        fields = {name: getattr(self, name) for name in self._names}
        fields |= {name: fields[name][rows] for name in self._BY_ROWS if fields[name] is not None}
        return type(self)((len(rows), self.size(1)), self.dtype, **fields).dequantize()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        settings = "".join(f", {name}={value!r}" for name, value in self._list_settings())
        return f"{type(self).__name__}({tuple(self.shape)}, {self.dtype}{settings})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        context = tuple(self._get_stored_shape()), self.dtype, self._is_transposed
        return self._list_tensors(), (*context, self._list_settings())

    @classmethod
    def __tensor_unflatten__(
        cls, inner: dict[str, Tensor], context: Any, size: Any = None, *_: Any
    ) -> Self:
        shape, dtype, is_transposed, settings = context
        if size is not None:
            shape = _swap(size) if is_transposed else size
        return cls(shape, dtype, is_transposed, **inner, **dict(settings))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        handler = _HANDLERS.get(func)
        if handler and (result := handler(*args, **kwargs)) is not None:
            return result
        written = kwargs.get("out") if func._schema.is_mutable and "out" in kwargs else args[0]
        if func._schema.is_mutable and isinstance(written, PackedTensor):
            raise written._refuse(func)
        args, kwargs = tree_map_only(PackedTensor, PackedTensor.dequantize, (args, kwargs))
        return func(*args, **kwargs)

    def _get_stored_shape(self) -> list[int]:
        return _swap(self.shape) if self._is_transposed else list(self.shape)

    def _list_tensors(self) -> list[str]:
        return [name for name in self._names if isinstance(getattr(self, name), Tensor)]

    def _list_stacked(self) -> list[str]:
        """The tensors that have a part for each matrix of a stack."""
        return self._list_tensors()

    def _list_settings(self) -> tuple[tuple[str, Any], ...]:
        fields = ((name, getattr(self, name)) for name in self._names)
        return tuple(field for field in fields if not isinstance(field[1], Tensor))

    def _rebuild(
        self,
        change: Callable[[Tensor], Tensor],
        dtype: torch.dtype | None = None,
        transposes: bool = False,
    ) -> Self:
        fields = {name: getattr(self, name) for name in self._names}
        fields |= {name: change(fields[name]) for name in self._list_tensors()}
        shape, is_transposed = self._get_stored_shape(), self._is_transposed != transposes
        return type(self)(shape, dtype or self.dtype, is_transposed, **fields)

    def _is_like(self, other: Tensor) -> bool:
        def describe(own: Any) -> Any:
            parts = [getattr(own, name) for name in own._list_tensors()]
            types = [(type(part), part.shape, part.dtype) for part in parts]
            return own.shape, own._is_transposed, own._list_settings(), types

        return type(other) is type(self) and describe(other) == describe(self)


class Joined(PackedTensor):
    """The rows of `first`, and then those of `second`."""

    first: Tensor
    second: Tensor

    def decode(self, shape: Sequence[int]) -> Tensor:
        return torch.cat([*map(_decode, (self.first, self.second))], -2)


def _decode(weight: Tensor) -> Tensor:
    return weight.dequantize() if isinstance(weight, PackedTensor) else weight


def _swap(sizes: Sequence[int]) -> list[int]:
    return [*sizes[:-2], sizes[-1], sizes[-2]]


# Each of these gives `None` for what it leaves to the decoded weight.


def _convert(
    weight: PackedTensor, dtype: torch.dtype | None = None, device: Any = None, **options: Any
) -> Tensor | None:
    if dtype is not None and not (dtype.is_floating_point and dtype.itemsize > 1):
        return None
    if (dtype or weight.dtype) != weight.dtype and (device or weight.device) == weight.device:
        return weight._rebuild(lambda part: part, dtype)  # Autocast does this for each call.
    return weight._rebuild(lambda part: part.to(device or part.device, copy=True), dtype)


def _transpose(weight: PackedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    """Without this, autograd would keep a decoded copy of each weight for the backward pass."""
    rank = weight.dim()
    if rank < 2 or {first % rank, second % rank} != {rank - 2, rank - 1}:
        return None
    return weight._rebuild(lambda part: part, transposes=True)


def _select(weight: PackedTensor, dim: int, index: int) -> Tensor | None:
    """A loop over experts takes them one by one."""
    if weight.dim() < 3 or dim % weight.dim():
        return None
    fields = {name: getattr(weight, name) for name in weight._names}
    fields |= {name: fields[name].select(0, index) for name in weight._list_stacked()}
    shape = weight._get_stored_shape()[1:]
    return type(weight)(shape, weight.dtype, weight._is_transposed, **fields)


def _index(weight: PackedTensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    index, *others = indices
    is_number = index is not None and index.dim() == 0 and index.dtype in (torch.int32, torch.int64)
    return _select(weight, 0, int(cast(Tensor, index))) if is_number and not others else None


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not (isinstance(target, PackedTensor) and target._is_like(source)):
        return None
    for name in target._list_tensors():
        getattr(target, name).copy_(getattr(source, name))
    return target


def _stack(weights: Sequence[Any], dim: int = 0) -> Tensor | None:
    first = weights[0]
    if dim != 0 or not (isinstance(first, PackedTensor) and all(map(first._is_like, weights))):
        return None
    parts = {n: torch.stack([getattr(own, n) for own in weights]) for n in first._list_tensors()}
    shape = len(weights), *first._get_stored_shape()
    settings = dict(first._list_settings())
    return type(first)(shape, first.dtype, first._is_transposed, **parts, **settings)


def _join(weights: Sequence[Any], dim: int = 0) -> Tensor | None:
    """transformers joins the two first matrices of each expert."""
    if len(weights) != 2 or not all(isinstance(own, PackedTensor) for own in weights):
        return None
    (first, second), rank = weights, weights[0].dim()
    if (
        rank < 2
        or dim % rank != rank - 2
        or (first.shape, first.dtype) != (second.shape, second.dtype)
    ):
        return None
    shape = *first.shape[:-2], 2 * first.size(-2), first.size(-1)
    return Joined(shape, first.dtype, first=first.clone(), second=second.clone())


_HANDLERS: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: lambda weight: weight._rebuild(lambda part: part),
    aten.alias.default: lambda weight: weight._rebuild(lambda part: part),
    aten.clone.default: lambda weight, **_: weight._rebuild(Tensor.clone),
    aten._to_copy.default: _convert,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.select.int: _select,
    aten.index.Tensor: _index,
    aten.copy_.default: _copy,
    aten.stack.default: _stack,
    aten.cat.default: _join,
}
