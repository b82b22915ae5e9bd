"""`husk.jit`'s choice of what to make symbolic: the sizes and numbers that it has seen change."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from husk._base.objects import is_a
from husk._trace import Dynamic, FreeDims, Policy, Snapshot, Trace
from husk._trace.snapshot import Node
from husk._trace.tensors import has_plain_layout

_LIMITS = {int: 2**62, float: math.inf}


class History(Policy):
    def __init__(self) -> None:
        #: By path and by dimension or key: the first value, and whether there has been another.
        self._first: dict[Hashable, float] = {}
        self._varied: set[Hashable] = set()
        #: Where each trace with real tensors ran ops.
        self._routes: set[frozenset[Hashable]] = set()
        self._numbers: dict[Hashable, set[tuple[Any, ...]]] = {}
        self._made: set[tuple[str, ...]] = set()
        #: The choice being tried, and those that could not be traced.
        self._choice: frozenset[Hashable] = frozenset()
        self._failed: set[frozenset[Hashable]] = set()
        #: If the last trace gave up, the function may have effects that can't be undone.
        self._has_given_up = False
        self._has_backward = False

    def choose(self, snapshot: Snapshot) -> Dynamic:
        dynamic, chosen = Dynamic(), set()

        def label(place: Hashable, value: float) -> str | None:
            """Numbers that have changed alike are taken to be equal."""
            if self._first.setdefault(place, value) != value:
                self._varied.add(place)
            if place not in self._varied:
                return None
            chosen.add(place)
            return str(self._first[place])

        for node in snapshot.nodes:
            if node.is_class or _is_in_weight(node):
                continue
            for key, value in node.entries.items():
                is_number = type(value) in (int, float) and abs(value) < _LIMITS[type(value)]
                if is_number and (name := label((node.path, key, type(value) is int), value)):
                    dynamic.numbers[node, key] = name
            if is_a(node.value, torch.Tensor) and has_plain_layout(node.value):
                sizes = node.value.size()
                names = {
                    dim: label((node.path, len(sizes), dim), size) for dim, size in enumerate(sizes)
                }
                # PyTorch treats the sizes 0 and 1 apart.
                if free := {dim: name for dim, name in names.items() if name and sizes[dim] > 1}:
                    dynamic.tensors[node] = FreeDims(free)
        self._choice = frozenset(chosen)
        return Dynamic() if self._has_given_up or self._choice in self._failed else dynamic

    def review(self, trace: Trace, is_symbolic: bool) -> str | None:
        if not is_symbolic:
            self._routes.add(trace.sites)
            for site, numbers in trace.numbers.items():
                self._numbers.setdefault(site, set()).update(numbers)
            self._made.add(trace.made)
            self._has_given_up = trace.failure is not None
            self._has_backward |= trace.differentiation is not None
        elif trace.failure or (trace.undifferentiated and self._has_backward):
            self._failed.add(self._choice)
            return None if trace.failure else trace.undifferentiated
        elif not trace.expects_fakes and trace.sites not in self._routes:
            # `type(x)` tells a fake tensor from a real one, and no patch can hide that.
            return "with fake tensors the function takes a way that it has not taken with real ones"
        elif not all(map(self._has_seen, trace.numbers.items())):
            return "with fake tensors an operator gets a number that it has not got with real ones"
        elif not trace.expects_fakes and not any(_is_among(trace.made, m) for m in self._made):
            return "with fake tensors the function gives a value that it has not with real ones"
        return None

    def _has_seen(self, calls: tuple[Hashable, set[tuple[Any, ...]]]) -> bool:
        def fits(fake: tuple[Any, ...], real: tuple[Any, ...]) -> bool:
            return all(a is None or a == b for a, b in zip(fake, real, strict=False))

        site, fakes = calls
        reals = self._numbers.get(site)
        return not reals or all(any(fits(fake, real) for real in reals) for fake in fakes - reals)


def _is_among(part: tuple[str, ...], whole: tuple[str, ...]) -> bool:
    rest = iter(whole)
    return all(text in rest for text in part)


def _is_in_weight(node: Node) -> bool:
    """Whether `node` is or may be a part of a weight, whose kernel needs its sizes fixed."""
    while not is_a(node.value, torch.Tensor) or not _may_be_weight(node):
        if not node.origin or node.origin[0].is_class:
            return node.origin is not None
        node = node.origin[0]
    return True


def _may_be_weight(node: Node) -> bool:
    tensor = node.value
    if is_a(tensor, torch.nn.Parameter) or (
        tensor.element_size() == 1 and tensor.dtype != torch.bool and tensor.dim() == 2
    ):
        return True
    inner = (child.value for child in node.children.values() if is_a(child.value, torch.Tensor))
    return any(
        part.element_size() == 1 or not (part.is_floating_point() or part.is_complex())
        for part in inner
    )
