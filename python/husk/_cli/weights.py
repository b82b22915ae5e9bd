"""A model's large weights, which stay in the checkpoint and are read a few rows at a time."""

import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from husk._base import internals
from husk._base.native import native
from husk._cli import mappings
from husk._cli.deferred import Deferred, Loading
from husk._trace import heap
from husk.formats import PackedTensor

#: The fewest elements of a deferred weight, and those of a block, which should fit in the cache.
MIN_DEFERRED, BLOCK = 1 << 18, 1 << 20
#: The most bytes of converted blocks that are kept for the trials.
_KEPT = 5 << 28
Block = tuple[slice, torch.Tensor]
_ASYNC = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclasses.dataclass(eq=False)
class Rows:
    """A weight whose rows follow from those of `source`, each by itself."""

    source: torch.Tensor
    #: It gives a new tensor, which may be of a subclass.
    convert: Callable[[torch.Tensor], torch.Tensor]
    is_mapped: bool = False
    #: The bytes of all that `convert` gives, if they are known.
    size: float = math.inf

    @classmethod
    def numbered(
        cls, shape: Sequence[int], convert: Callable[[torch.Tensor], torch.Tensor]
    ) -> Self:
        """`convert` is given the numbers of the rows that are wanted."""
        numbers = torch.arange(shape[0]).view(-1, *[1] * (len(shape) - 1)).expand(*shape)
        return cls(numbers, lambda own: convert(own.as_strided(own.shape[:1], own.stride()[:1])))

    def convert_blocks(self) -> Iterator[Block]:
        for rows in self._divide():
            yield rows, self.convert(self.source[rows])
            if self.is_mapped:
                mappings.release(self.source[rows])

    def allocate(self, device: str) -> list[torch.Tensor]:
        """Room for each plain tensor of the converted weight."""
        parts, count = _list_parts(self._sample), len(self.source)
        return [torch.empty(count, *p.shape[1:], dtype=p.dtype, device=device) for p in parts]

    def compute(self) -> list[torch.Tensor]:
        wholes = self.allocate("cpu")
        for place, block in self.convert_blocks():
            for whole, part in zip(wholes, _list_parts(block), strict=True):
                whole[place] = part
        return wholes

    def compute_blocks(self) -> list[Block]:
        """Views of one allocation. Lasting blocks among the temporaries would fragment the heap."""
        wholes = self.compute()
        return [(rows, self.assemble([own[rows] for own in wholes])) for rows in self._divide()]

    def assemble(self, parts: list[torch.Tensor]) -> torch.Tensor:
        if not hasattr(self._sample, "__tensor_flatten__"):
            return parts[0]
        names, context = self._sample.__tensor_flatten__()
        unflatten = type(self._sample).__tensor_unflatten__  # type: ignore[attr-defined]
        size = len(parts[0]), *self._sample.shape[1:]
        return unflatten(dict(zip(names, parts, strict=True)), context, size, None)  # type: ignore[no-any-return]

    @functools.cached_property
    def _sample(self) -> torch.Tensor:
        return self.convert(self.source[:2])

    def _divide(self) -> list[slice]:
        step = max(1, BLOCK // self.source[0].numel())
        return [slice(start, start + step) for start in range(0, len(self.source), step)]


class Weights:
    def __init__(self) -> None:
        self.deferred = Deferred()
        #: By the storage of their first tensor.
        self._rows: dict[int, Rows] = {}
        self._kept: dict[Rows, list[Block]] = {}
        self._matrices: dict[tuple[Rows, int], torch.Tensor] = {}
        self._room: float = 0

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """While a checkpoint loads: a large tensor that changes its dtype is not read."""
        before, os.environ[_ASYNC] = os.environ.get(_ASYNC), "1"  # Modes are for one thread.
        try:
            with _Casting(self):
                yield
        finally:
            os.environ.pop(_ASYNC)
            os.environ.update({} if before is None else {_ASYNC: before})

    def adopt(self, model: nn.Module) -> None:
        """After it has loaded: also defers the weights that kept their dtype, and so are mapped."""
        files = mappings.list_unchanged_files()
        for weight in model.parameters():
            if _is_large(weight) and mappings.lies_within(weight, files):
                weight.data = self.defer_cast(weight.data, weight.dtype)
        for rows in self._rows.values():
            rows.is_mapped = mappings.lies_within(rows.source, files)

    def defer_cast(self, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return self.defer(Rows(source, lambda block: block.to(dtype, copy=True)))

    def defer_join(self, parts: list[torch.Tensor], is_stack: bool) -> torch.Tensor | None:
        """A stack of matrices, or stacks that are joined along the rows of their matrices."""
        files, first = mappings.list_files(), parts[0]
        if first.dim() != 3 - is_stack or any(
            (own.shape, own.dtype) != (first.shape, first.dtype) for own in parts
        ):
            return None
        parts = [
            self.defer_cast(own, own.dtype)
            if _is_large(own) and mappings.lies_within(own, files)
            else own
            for own in parts
        ]
        found = [rows for own in parts if (rows := self.find(own))]
        if len(found) < len(parts):
            return None

        def stack(numbers: torch.Tensor) -> torch.Tensor:
            return torch.stack([found[number].compute()[0] for number in numbers.tolist()])

        def join(numbers: torch.Tensor) -> torch.Tensor:
            return torch.cat([rows.convert(rows.source[numbers]) for rows in found], 1)

        if is_stack:
            return self.defer(Rows.numbered((len(parts), *first.shape), stack))
        return self.defer(
            Rows.numbered((len(first), len(parts) * first.size(1), first.size(2)), join)
        )

    def defer(self, rows: Rows) -> torch.Tensor:
        likes = rows.allocate("meta")
        hollow = self.deferred.add(likes, rows.compute)
        rows.size = sum(like.nbytes for like in likes)
        self._rows[internals.storage_address(hollow[0])] = rows
        return rows.assemble(hollow)

    def find(self, weight: torch.Tensor) -> Rows | None:
        """If it is a deferred weight as that was made, or the transpose of a plain matrix."""
        first = _list_parts(weight)[0]
        group = self.deferred.find(first)
        is_turned = getattr(weight, "_is_transposed", False) and weight.dim() == 2
        if not group or group.is_changed or is_turned or weight.dim() not in (2, 3):
            return None
        made, rows = group.hollow[0], self._rows[internals.storage_address(group.hollow[0])]
        layout = native.identify_layout(first)
        if layout == native.identify_layout(made):
            return rows
        if first is weight and made.dim() == 2 and layout == native.identify_layout(made.T):
            return Rows(rows.source.T, lambda block: rows.convert(block.contiguous()))
        return None

    def list_blocks(self, rows: Rows) -> Iterable[Block]:
        """For a product, which may come again."""
        if rows not in self._kept and rows.size <= self._room:
            self._kept[rows], self._room = rows.compute_blocks(), self._room - rows.size
        return self._kept.get(rows) or rows.convert_blocks()

    def fetch(self, rows: Rows, number: int) -> torch.Tensor:
        """One matrix of a stack, which may come again."""
        if (matrix := self._matrices.get((rows, number))) is None:
            matrix = rows.convert(rows.source[number : number + 1])[0]
            if (size := rows.size / len(rows.source)) <= self._room:
                self._matrices[rows, number], self._room = matrix, self._room - size
        return matrix

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """For a part of the model that runs many times."""
        self._room = _KEPT
        try:
            yield
        finally:
            self._kept, self._matrices, self._room = {}, {}, 0
            heap.trim()

    @contextlib.contextmanager
    def eagerly(self, has_values: bool = True) -> Iterator[None]:
        """Lets the model run. If only sizes matter, its products are zeros."""
        try:
            with contextlib.ExitStack() as stack:
                if self.deferred:
                    stack.enter_context(Loading(self.deferred))
                stack.enter_context(_InBlocks(self, has_values))
                yield
        finally:
            self.deferred.forget()


def _is_large(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and not native.is_hollow(tensor)
    is_float = is_plain and tensor.is_cpu and tensor.is_floating_point()
    return is_float and tensor.dim() > 1 and len(tensor) > 1 and tensor.numel() >= MIN_DEFERRED


def _list_parts(tensor: Any) -> list[torch.Tensor]:
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


class _Casting(Loading):
    def __init__(self, weights: Weights) -> None:
        super().__init__(weights.deferred)
        self._weights = weights

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten._to_copy.default and _is_large(source := args[0]):
            dtype, device = kwargs.get("dtype"), kwargs.get("device") or source.device
            is_cast = dtype and dtype.is_floating_point and device == source.device
            if is_cast and mappings.lies_within(source, mappings.list_files()):
                return self._weights.defer_cast(source, dtype)
        # transformers merges the matrices of experts.
        is_stack = func is torch.ops.aten.stack.default and args[1:] in ((), (0,))
        is_join = is_stack or (func is torch.ops.aten.cat.default and args[1:] in ((1,), (-2,)))
        if (
            is_join
            and not types
            and (joined := self._weights.defer_join(args[0], is_stack)) is not None
        ):
            return joined
        return super().__torch_dispatch__(func, types, args, kwargs)


class _InBlocks(TorchFunctionMode):
    """Keeps `linear`, `embedding` and `grouped_mm` from needing all of a weight at once."""

    def __init__(self, weights: Weights, has_values: bool) -> None:
        super().__init__()
        self._weights, self._has_values = weights, has_values

    def _find(self, weight: torch.Tensor) -> Rows | None:
        if rows := self._weights.find(weight):
            return rows
        if isinstance(weight, PackedTensor) and weight._has_rows():
            return Rows.numbered(weight.shape, weight._decode_rows)
        return None

    def _multiply_groups(
        self, inputs: torch.Tensor, stack: torch.Tensor, ends: torch.Tensor
    ) -> torch.Tensor:
        result = inputs.new_zeros(len(inputs), stack.size(2))
        rows = self._weights.find(stack) or self._weights.find(stack.mT)
        bounds = itertools.pairwise([0, *ends.tolist()] if self._has_values else ())
        for number, (first, end) in enumerate(bounds):
            if first < end:
                matrix = self._weights.fetch(rows, number) if rows else stack[number]
                is_turned = (matrix.stride(1) == 1) != (stack.stride(2) == 1)
                result[first:end] = inputs[first:end] @ (matrix.T if is_turned else matrix)
        return result

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch._grouped_mm and (args[0].dim(), args[1].dim()) == (2, 3):
            return self._multiply_groups(args[0], args[1], kwargs["offs"])
        is_lookup = func is functional.embedding and kwargs.get("max_norm") is None
        is_known = is_lookup or (func is functional.linear and not kwargs)
        if not (is_known and (rows := self._find(args[1]))):
            return func(*args, **kwargs)
        if is_lookup:
            used, places = args[0].unique(return_inverse=True)
            return functional.embedding(places, rows.convert(rows.source.index_select(0, used)))
        inputs, bias = args[0], args[2] if len(args) > 2 else None
        result = inputs.new_zeros(*inputs.shape[:-1], len(rows.source))
        with internals.disable_dispatch_modes():
            for place, block in self._weights.list_blocks(rows) if self._has_values else ():
                result[..., place] = func(inputs, block, None if bias is None else bias[place])
        return result
