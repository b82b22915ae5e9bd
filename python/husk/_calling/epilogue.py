"""Turns the tensors that a program returns into Python's result, and writes changes back."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from husk._base.internals import DisableTorchFunction, TensorBase
from husk._base.objects import make_tuple, make_wrapper, native_base, slots, write_entries
from husk._base.schema import Boundary, Reference
from husk._base.schema import ReferenceKind as Kind
from husk._calling.guards import decode_key
from husk._trace import Trace
from husk.errors import UnsupportedError


class Epilogue:
    """Carries out the `husk.rebuild` and `husk.writeback` ops of one program.

    Every value has a place in one list: the program's results, then the guarded objects that are
    needed, then literals, then the rebuilt objects.
    """

    def __init__(self, boundary: Boundary, trace: Trace) -> None:
        rebuilds = {rebuild.name: rebuild for rebuild in boundary.rebuilds}
        mentioned = dict.fromkeys(_list_mentions(boundary))
        self._count = max((r.number + 1 for r in mentioned if r.kind is Kind.RESULT), default=0)
        #: The names of the guarded objects that `run` must be given.
        self.objects = [
            r.name for r in mentioned if r.kind is Kind.OBJECT and r.name not in rebuilds
        ]
        texts = [r.name for r in mentioned if r.kind is Kind.LITERAL]
        if reason := next(filter(None, map(trace.transients.get, texts)), None):
            raise UnsupportedError(reason)
        self._literals = [trace.literals[text] for text in texts]
        order = [
            *(Reference(kind=Kind.RESULT, number=number) for number in range(self._count)),
            *(Reference(kind=Kind.OBJECT, name=name) for name in self.objects),
            *(Reference(kind=Kind.LITERAL, name=text) for text in texts),
            *(Reference(kind=Kind.OBJECT, name=name) for name in rebuilds),
        ]
        find = {reference: place for place, reference in enumerate(order)}.__getitem__

        decode = functools.partial(decode_key, trace=trace)
        self._changes = {
            find(change.target): (
                list(map(decode, change.erased)),
                dict(zip(map(decode, change.keys), map(find, change.values), strict=True)),
            )
            for change in boundary.writebacks
        }
        self._returned = find(boundary.returns[0])
        self._size = len(order)

        # A tuple is built from its items, and so after everything else.
        self._objects: list[tuple[int, type, int | None, str | None]] = []
        self._tuples: dict[int, tuple[type, list[int]]] = {}
        for name, rebuild in rebuilds.items():
            place, cls = find(Reference(kind=Kind.OBJECT, name=name)), trace.facts[rebuild.cls].cls
            if not issubclass(cls, tuple):
                data = find(rebuild.data) if rebuild.data else None
                self._objects.append((place, cls, data, rebuild.wrapper or None))
                continue
            erased, stored = self._changes.pop(place, ([], {}))
            items = [stored.pop(key) for key in list(stored) if key.kind == "item"]
            self._tuples[place] = cls, items
            if stored:
                self._changes[place] = erased, stored

    def run(self, results: list[Any], objects: list[Any]) -> Any:
        values = [*results[: self._count], *objects, *self._literals]
        values += [None] * (self._size - len(values))
        for place, cls, data, device in self._objects:
            values[place] = _create(cls) if data is None else _wrap(cls, values[data], device)
        for place in self._tuples:
            self._build_tuple(place, values)
        for place, (erased, stored) in self._changes.items():
            write_entries(values[place], erased, {key: values[at] for key, at in stored.items()})
        return values[self._returned]

    def _build_tuple(self, place: int, values: list[Any]) -> Any:
        if values[place] is None and place in self._tuples:
            cls, items = self._tuples[place]
            values[place] = make_tuple(cls, (self._build_tuple(at, values) for at in items))
        return values[place]


def _list_mentions(boundary: Boundary) -> Iterator[Reference]:
    yield from boundary.returns
    yield from (rebuild.data for rebuild in boundary.rebuilds if rebuild.data)
    for change in boundary.writebacks:
        yield change.target
        yield from change.values


def _create(cls: type) -> Any:
    return native_base(cls).__new__(cls)


def _wrap(cls: Any, data: torch.Tensor, device: str | None) -> Any:
    with DisableTorchFunction():
        if device is not None:
            return make_wrapper(cls, data, torch.device(device))
        if data.requires_grad and data.is_leaf and not slots(cls):
            # Gradients flow to this very tensor, and an alias would be no leaf.
            data.__class__ = cls
            return data
        return TensorBase.as_subclass(data, cls)
