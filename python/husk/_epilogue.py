"""Turns the tensors that a program returns into Python's result, and writes changes back."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from husk._objects import Key, make_tuple, make_wrapper, native_base, slots, write_entries
from husk._trace import Trace
from husk.errors import UnsupportedError


class Epilogue:
    """Carries out the `husk.rebuild` and `husk.writeback` ops of one program.

    Every value has a place in one list: the program's results, then the guarded objects that are
    needed, then literals, then the rebuilt objects.
    """

    def __init__(self, boundary: dict[str, Any], trace: Trace) -> None:
        rebuilds = {entry["name"]: entry for entry in boundary["rebuilds"]}
        mentioned = dict.fromkeys(map(tuple, _mentions(boundary)))
        count = self._count = max(
            (index + 1 for kind, index in mentioned if kind == "result"), default=0
        )
        #: The names of the guarded objects that `run` must be given.
        self.objects = [n for kind, n in mentioned if kind == "object" and n not in rebuilds]
        texts = [text for kind, text in mentioned if kind == "literal"]
        if reason := next(filter(None, map(trace.transients.get, texts)), None):
            raise UnsupportedError(reason)
        self._literals = [trace.literals[text] for text in texts]
        order = [
            *(("result", index) for index in range(count)),
            *(("object", name) for name in self.objects),
            *(("literal", text) for text in texts),
            *(("object", name) for name in rebuilds),
        ]
        places = {reference: place for place, reference in enumerate(order)}

        def find(reference: list[Any]) -> int:
            return places[tuple(reference)]

        decode = functools.partial(decode_key, trace=trace)
        self._changes = {
            find(entry["target"]): (
                list(map(decode, entry["erased"])),
                dict(zip(map(decode, entry["keys"]), map(find, entry["values"]), strict=True)),
            )
            for entry in boundary["writebacks"]
        }
        self._returned = find(boundary["returns"][0])
        self._size = len(order)

        # A tuple is built from its items, and so after everything else.
        self._objects: list[tuple[int, type, int | None, str | None]] = []
        self._tuples: dict[int, tuple[type, list[int]]] = {}
        for name, entry in rebuilds.items():
            place, cls = find(["object", name]), trace.facts[entry["class"]].cls
            if not issubclass(cls, tuple):
                data = entry["data"] and find(entry["data"])
                self._objects.append((place, cls, data, entry.get("wrapper")))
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


def decode_key(key: list[Any], trace: Trace) -> Key:
    return Key(key[0], key[1] if key[0] == "attribute" else trace.literals[key[1]])


def _mentions(boundary: dict[str, Any]) -> Iterator[list[Any]]:
    yield from boundary["returns"]
    yield from (entry["data"] for entry in boundary["rebuilds"] if entry["data"])
    for entry in boundary["writebacks"]:
        yield entry["target"]
        yield from entry["values"]


def _create(cls: type) -> Any:
    return native_base(cls).__new__(cls)


def _wrap(cls: Any, data: torch.Tensor, device: str | None) -> Any:
    with torch._C.DisableTorchFunction():
        if device is not None:
            return make_wrapper(cls, data, torch.device(device))
        if data.requires_grad and data.is_leaf and not slots(cls):
            # Gradients flow to this very tensor, and an alias would be no leaf.
            data.__class__ = cls
            return data
        return torch._C.TensorBase.as_subclass(data, cls)
