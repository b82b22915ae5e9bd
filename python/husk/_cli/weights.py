"""A model's large weights, which stay in the checkpoint and are read a few rows at a time."""

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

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
        return unflatten(dict(zip(names, parts, strict=True)), context, None, None)  # type: ignore[no-any-return]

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

    def defer(self, rows: Rows) -> torch.Tensor:
        likes = rows.allocate("meta")
        hollow = self.deferred.add(likes, rows.compute)
        rows.size = sum(like.nbytes for like in likes)
        self._rows[internals.storage_address(hollow[0])] = rows
        return rows.assemble(hollow)

    def find(self, weight: torch.Tensor) -> Rows | None:
        """If it is a deferred matrix as that was made, or the transpose of a plain one."""
        first = _list_parts(weight)[0]
        group = self.deferred.find(first)
        if not group or group.is_changed or weight.dim() != 2:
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

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """For a part of the model that runs many times."""
        self._room = _KEPT
        try:
            yield
        finally:
            self._kept, self._room = {}, 0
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
        return super().__torch_dispatch__(func, types, args, kwargs)


class _InBlocks(TorchFunctionMode):
    """Keeps `linear` and `embedding` from needing all of a weight at once."""

    def __init__(self, weights: Weights, has_values: bool) -> None:
        super().__init__()
        self._weights, self._has_values = weights, has_values

    def _find(self, weight: torch.Tensor) -> Rows | None:
        if not isinstance(weight, PackedTensor):
            return self._weights.find(weight)
        if weight._decode_rows(slice(1)) is None:
            return None
        # Each row of this source has its own number.
        numbers = torch.arange(len(weight))[:, None].expand(weight.shape)
        return Rows(numbers, lambda own: cast(torch.Tensor, weight._decode_rows(own[:, 0])))

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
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
