"""`husk.jit`'s choice of what to make symbolic: what has changed, or is likely to."""

import math
from collections.abc import Hashable
from typing import Any

import torch

from husk._base import internals
from husk._base.objects import is_a
from husk._calling.marks import Marks
from husk._trace import Dynamic, FreeDims, Policy, Snapshot, Trace
from husk._trace.snapshot import Node
from husk._trace.tensors import has_plain_layout

_LIMITS = {int: 2**62, float: math.inf}
_WHOLE = 0, 2**63 - 1


class History(Policy):
    def __init__(self, marks: Marks | None = None) -> None:
        self._marks = marks
        #: By path and by dimension or key: the first value, and a label if it is to be free.
        self._first: dict[Hashable, float] = {}
        self._varied: dict[Hashable, str] = {}
        #: The dimensions and sizes that were freed on a guess: so far, and before this call.
        self._guesses: dict[tuple[int, int], None] = {}
        self._earlier_guesses: dict[tuple[int, int], None] = {}
        self.trusts_fakes = False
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

    def choose(self, snapshot: Snapshot, is_large: bool) -> Dynamic:
        dynamic, chosen = Dynamic(), set()
        guesses = is_large and _may_guess(snapshot)
        marked = self._marks.find(snapshot) if self._marks else {}

        def label(place: Hashable, value: float) -> str | None:
            """Numbers that have changed alike are taken to be equal."""
            if self._first.setdefault(place, value) != value:
                self._varied.setdefault(place, str(self._first[place]))
            if place in self._varied:
                chosen.add(place)
            return self._varied.get(place)

        has_tokens = any(is_a(n.value, torch.Tensor) and _has_tokens(n) for n in snapshot.nodes)
        in_weights = _find_parts_of_weights(snapshot)
        for node in snapshot.nodes:
            if node.is_class or node in in_weights:
                continue
            for key, value in node.entries.items():
                is_number = type(value) in (int, float) and abs(value) < _LIMITS[type(value)]
                if is_number and (name := label((node.path, key, type(value) is int), value)):
                    dynamic.numbers[node, key] = name
            if is_a(node.value, torch.Tensor) and has_plain_layout(node.value):
                sizes = node.value.size()
                places = [(node.path, len(sizes), dim) for dim in range(len(sizes))]
                if guesses and places and places[0] not in self._first:
                    self._varied |= {
                        places[dim]: own for dim, own in self._guess(node, has_tokens).items()
                    }
                self._varied |= {places[dim]: own for dim, own in marked.get(node, {}).items()}
                names = dict(enumerate(map(label, places, sizes)))
                # PyTorch treats the sizes 0 and 1 apart.
                if free := {dim: name for dim, name in names.items() if name and sizes[dim] > 1}:
                    dynamic.tensors[node] = FreeDims(free)
                # The last keys of a sliding window are a slice of a tensor whose length varies.
                elif not node.value.is_contiguous() and label(
                    (node.path, sizes), hash(node.value.stride())
                ):
                    dynamic.tensors[node] = FreeDims({})
        self._choice = frozenset(chosen)
        self._earlier_guesses = self._guesses.copy()
        return Dynamic() if self._has_given_up or self._choice in self._failed else dynamic

    def _guess(self, node: Node, has_tokens: bool) -> dict[int, str]:
        """The sizes of a tensor that is met for the first time which will probably vary: those of
        a call's tokens and masks, the length of what an encoder has made beside them, and later
        those that follow from these, as a cache's do."""
        tensor = node.value
        sizes = list(tensor.size())
        if _has_tokens(node):
            self._guesses |= {(dim, size): None for dim, size in enumerate(sizes) if size > 1}
            return {dim: f"{size} in {dim}" for dim, size in enumerate(sizes)}
        if has_tokens and len(sizes) == 3 and not (self._earlier_guesses or _is_in_module(node)):
            self._guesses[1, sizes[1]] = None
            return {1: f"{sizes[1]} in 1"}
        # A batch stays the first dimension, and a length comes after the heads.
        places = {(dim > 0, size): dim for dim, size in enumerate(sizes)}
        return {
            places[dim > 0, size]: f"{size} in {dim}"
            for dim, size in self._earlier_guesses
            if (dim > 0, size) in places
        }

    def review(self, trace: Trace, is_symbolic: bool) -> str | None:
        if not is_symbolic:
            self.trusts_fakes = True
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
        elif not all(self._has_seen(own, trace.expects_fakes) for own in trace.numbers.items()):
            return "with fake tensors an operator gets a number that it has not got with real ones"
        elif not trace.expects_fakes and not any(_is_among(trace.made, m) for m in self._made):
            return "with fake tensors the function gives a value that it has not with real ones"
        return None

    def _has_seen(self, calls: tuple[Hashable, set[tuple[Any, ...]]], may_differ: bool) -> bool:
        """If the code knows that it is traced, a call `may_differ` in which arguments it has."""

        def fits(fake: tuple[Any, ...], real: tuple[Any, ...]) -> bool:
            return all(a is None or a == b for a, b in zip(fake, real, strict=False))

        site, fakes = calls
        reals = self._numbers.get(site)
        # Indexing leaves out the slice for a `:`, unless that size is symbolic.
        fakes = {fake for fake in fakes if fake[2:] != _WHOLE} or fakes
        if may_differ:
            fakes = {own for own in fakes if len(own) in map(len, reals or ())}
        return not reals or all(any(fits(fake, real) for real in reals) for fake in fakes - reals)


def _has_tokens(node: Node) -> bool:
    return not (node.is_state or node.value.is_floating_point() or node.value.is_complex())


def _is_in_module(node: Node) -> bool:
    holder = node.origin[0] if node.origin else None
    return bool(holder and (is_a(holder.value, torch.nn.Module) or _is_in_module(holder)))


def _is_among(part: tuple[str, ...], whole: tuple[str, ...]) -> bool:
    rest = iter(whole)
    return all(text in rest for text in part)


def _may_guess(snapshot: Snapshot) -> bool:
    """Training keeps its sizes, a CUDA graph needs them fixed, and Dynamo takes seconds to load."""
    tensors = [node.value for node in snapshot.nodes if is_a(node.value, torch.Tensor)]
    return bool(internals.find_dynamo()) and not any(
        tensor.is_cuda or (tensor.requires_grad and torch.is_grad_enabled()) for tensor in tensors
    )


def _find_parts_of_weights(snapshot: Snapshot) -> set[Node]:
    """A kernel needs their sizes fixed. What a class holds can't be replaced."""
    parts = set()
    for node in snapshot.nodes:
        holder = node.origin[0] if node.origin else None
        if (holder and (holder.is_class or holder in parts)) or (
            is_a(node.value, torch.Tensor) and _may_be_weight(node)
        ):
            parts.add(node)
    return parts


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
