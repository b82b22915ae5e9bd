"""Records the objects that the program has made without an operator."""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch.autograd.graph import get_gradient_edge

from husk._base import internals
from husk._base.objects import is_a
from husk._trace import ir, syntax
from husk._trace.classes import Declarations
from husk._trace.ir import Value
from husk._trace.recorder import Recorder
from husk._trace.snapshot import FakeTensor, Snapshot
from husk._trace.storages import Storages
from husk._trace.tensors import check_supported, has_plain_layout, is_wrapper, shares_storage
from husk.errors import UnsupportedError


class KnownValues(Protocol):
    """The record of what has an SSA value already, which asks a `Creator` for the rest."""

    recorder: Recorder
    snapshot: Snapshot
    declarations: Declarations
    storages: Storages

    def value_of(self, value: Any) -> Value: ...
    def data_of(self, tensor: torch.Tensor) -> Value: ...
    def unwrap(self, value: Value) -> Value: ...
    def see_through(self, value: Any) -> Any: ...
    def spell_arguments(self, values: list[Any]) -> tuple[list[str | Value], list[Value]]: ...


@dataclasses.dataclass
class _View:
    """The known tensors that show the same memory in the same way."""

    first: Value
    #: The last that may have a history in autograd.
    latest: Value
    tensors: list[weakref.ref[torch.Tensor]] = dataclasses.field(default_factory=list)


class Creator:
    def __init__(self, values: KnownValues) -> None:
        self._values, self._recorder = values, values.recorder
        self._views: dict[Hashable, _View] = {}

    def release(self) -> None:
        self._views.clear()

    def create(self, value: Any) -> Value:
        parts: list[str | Value] = ["husk.new"]
        if is_a(value, torch.Tensor):
            check_supported(value, f"a new {type(value).__name__}")
            data = self._describe_wrapper(value) if is_wrapper(value) else self._alias(value)
            if type(value) is torch.Tensor or type(value) is FakeTensor:
                return data
            parts += [" wrapper" * is_wrapper(value), "(", data, f" : {data.type})"]
        result = self._values.declarations.object_type(value)
        return self._recorder.emit_one([*parts, f" : {result}"], result)

    def remember_view(self, tensor: torch.Tensor, value: Value) -> None:
        key = self._values.storages.identify_view(tensor)
        view = self._views.setdefault(key, _View(value, value))
        # Autograd has not yet seen the result of an op, so that may yet require a gradient.
        if tensor.requires_grad or torch.is_grad_enabled():
            view.latest = value
            view.tensors.append(weakref.ref(tensor))

    def _alias(self, tensor: torch.Tensor) -> Value:
        """`as_subclass`, `Parameter` and their like make an alias without calling an operator."""
        if (fake := self._values.see_through(tensor)) is not tensor:
            return self._values.data_of(fake)
        has_history = tensor.grad_fn is not None
        source = self._values.unwrap(self._find_original(tensor, has_history))
        is_view = has_history or (tensor.requires_grad and internals.is_view(tensor))
        result = syntax.tensor_type(tensor)
        head = 'husk.op "aten::alias"(' if is_view else 'husk.op "aten::detach"('
        tail = f") aliases [0]{' grad' * has_history} : ({source.type}) -> {result}"
        return self._recorder.emit_one([head, source, tail], result)

    def _find_original(self, tensor: torch.Tensor, has_history: bool) -> Value:
        key = self._values.storages.identify_view(tensor)
        if key not in self._views:
            self._values.value_of(self._find_input(tensor, key))
        view, step = self._views[key], tensor.grad_fn
        # The original is the one to which autograd leads, if that is still there.
        while step is not None and step.name() == "AliasBackward0":
            step = step.next_functions[0][0]
            for other in (reference() for reference in view.tensors):
                if (
                    other is not None
                    and other.requires_grad
                    and get_gradient_edge(other).node is step
                ):
                    return self._values.value_of(other)
        return view.latest if has_history else view.first

    def _find_input(self, tensor: torch.Tensor, key: Hashable) -> Any:
        for other in (node.given for node in self._values.snapshot.nodes):
            has_data = (
                is_a(other, torch.Tensor) and has_plain_layout(other) and not is_wrapper(other)
            )
            if (
                has_data
                and shares_storage(other, tensor)
                and self._values.storages.identify_view(other) == key
            ):
                return other
        raise UnsupportedError(
            "a tensor comes from outside PyTorch's dispatcher, or from state that Husk can't guard"
        )

    def _describe_wrapper(self, tensor: torch.Tensor) -> Value:
        """A tensor without data that has the sizes, strides and bits of a wrapper."""
        if tensor.requires_grad:
            self._recorder.need_backward(
                f"the program creates a {type(tensor).__name__} that needs a gradient"
            )
        dtype = syntax.dtype(tensor.dtype)
        result = f'!husk.tensor<0x{dtype}, device "meta">'
        value = self._recorder.emit_one(
            [f'husk.op "aten::empty.memory_format"([0], {dtype}, none, "meta") : () -> {result}'],
            result,
        )
        parts, operands = self._values.spell_arguments(
            [tensor.size(), tensor.stride(), tensor.storage_offset()]
        )
        result = syntax.tensor_type(tensor, device="meta")
        steps: list[tuple[str, list[str | Value], list[Value]]] = [
            ("_conj", [], [])
        ] * tensor.is_conj()
        steps += [("_neg_view", [], [])] * tensor.is_neg()
        for name, rest, more in [("as_strided", [", ", *parts], operands), *steps]:
            tail = f") aliases [0] : {ir.types([value, *more])} -> {result}"
            value = self._recorder.emit_one(
                [f'husk.op "aten::{name}"(', value, *rest, tail], result
            )
        return value
