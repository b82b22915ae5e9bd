"""Finds the regions and the weights of a function that runs in Python, for `husk.explain`."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from husk._base.objects import is_a
from husk._calling.regions import Receiver, has_weights, is_quantized, unreceived
from husk._calling.targets import list_arguments, make_target
from husk._trace.patches import TRACE_LOCK
from husk._trace.places import find_place, spell
from husk._trace.snapshot import Snapshot
from husk._trace.survey import undone
from husk._trace.tensors import has_plain_layout, is_wrapper, shares_storage
from husk.report import Product


class Call(NamedTuple):
    #: Of the module, or of a product's weight.
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _is_low_bit(tensor: torch.Tensor, op: str) -> bool:
    """Words count if they are unpacked, and vectors if they go to another library."""
    is_foreign = not op.startswith("aten::")
    is_narrow = tensor.element_size() == 1 and tensor.dtype != torch.bool
    is_packed = tensor.dtype in (torch.int16, torch.int32) and (is_foreign or "shift" in op)
    return (is_narrow or is_packed) and (is_foreign or tensor.dim() > 1)


class Survey(Receiver):
    sees_traces = True

    def __init__(self, model: object) -> None:
        self._model, self._is_in_region = model, False
        self.snapshot: Snapshot | None = None
        #: The first call of each region.
        self.calls: dict[int, Call] = {}
        #: By their names, the low-bit tensors that are used outside of all regions.
        self.products: dict[str, Product] = {}

    @contextlib.contextmanager
    def _region(self, subject: object, function: Any, args: Any, kwargs: Any) -> Iterator[None]:
        node = self.snapshot and self.snapshot.find(subject)
        name = node.path if node else type(subject).__name__
        self.calls.setdefault(id(subject), Call(name, function, args, kwargs))
        self._is_in_region = True
        try:
            with unreceived():
                yield
        finally:
            self._is_in_region = False

    def call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is self._model or not has_weights(module):
            return module._call_impl(*args, **kwargs)
        with self._region(module, module, args, kwargs):
            return module._call_impl(*args, **kwargs)

    def call_product(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        weight = next(filter(is_quantized, (*args, *kwargs.values())))
        with self._region(weight, function, args, kwargs):
            return function(*args, **kwargs)

    def note_operator(self, snapshot: Snapshot, op: str, tensors: list[torch.Tensor]) -> None:
        if self._is_in_region:
            return
        found = [t for t in tensors if has_plain_layout(t) and _is_low_bit(t, op)]
        if not op.startswith("aten::"):  # The others are its scales.
            found = sorted(found, key=torch.Tensor.numel)[-1:]
        for codes in found:
            if (name := self._name(snapshot, codes)) and name not in self.products:
                place = spell(find_place() or ("", 0))
                shape = math.prod(codes.shape[:-1]), math.prod(codes.shape[-1:])
                reason = f"it is used by code that runs in Python, at {op} ({place})"
                self.products[name] = Product(
                    name, shape, place, reason=reason, op=op, op_source=place
                )

    def _name(self, snapshot: Snapshot, tensor: torch.Tensor) -> str | None:
        """That of the part of the state which has its storage."""
        for node in snapshot.nodes:
            own = node.value
            is_plain = node.is_state and is_a(own, torch.Tensor) and has_plain_layout(own)
            if is_plain and not is_wrapper(own) and shares_storage(own, tensor):
                return node.path
        return None


def survey(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Survey:
    """This runs `model`, and undoes all but its input and output."""
    target, arguments = make_target(model), list_arguments(model, args, kwargs)
    found = Survey(model)
    with TRACE_LOCK.taken() as is_taken:
        if is_taken:
            labels = target.name_arguments(arguments)
            with (
                undone(arguments, labels, found.note_operator) as found.snapshot,
                found.receiving(has_products=True),
            ):
                target.run(arguments)
    return found
