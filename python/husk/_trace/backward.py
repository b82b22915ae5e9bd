"""Lets PyTorch's autograd run the backward pass of a trace once, and records that too.

The gradients that it starts from are made up, so all that it does must be undone.
"""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base import internals, settings
from husk._base.native import native
from husk._base.objects import compare_entries, is_a, read_entries, write_entries
from husk._trace import ir, syntax
from husk._trace.snapshot import FakeTensor, Kind, Node
from husk._trace.tensors import has_dispatch
from husk._trace.values import Values
from husk.errors import UnsupportedError


@dataclasses.dataclass(frozen=True)
class Output:
    #: The numbers of the nearest other outputs that it is computed from.
    sources: list[int]
    #: Whether it shares its storage with another output or with an input.
    is_shared: bool


@dataclasses.dataclass(frozen=True)
class Differentiation:
    """What `husk.gradients` and `husk.tangents` are about, in their order."""

    #: The names of instances.
    inputs: list[str]
    outputs: list[Output]


class BackwardTracer:
    """Make it, and ask `is_wanted`, while the recorder is paused after the forward pass."""

    def __init__(self, values: Values, result: Any) -> None:
        self._values, self._recorder = values, values.recorder
        self._outputs = [tensor for tensor in self._find_new(result) if tensor.requires_grad]

    @property
    def is_wanted(self) -> bool:
        """Elsewhere autograd can follow the program op by op, which limits nothing."""
        recorder = self._recorder
        return bool(self._outputs) and (
            bool(recorder.hidden_gradient) or any(map(_may_hold_codes, self._values.loaded))
        )

    def _find_new(self, result: Any) -> Iterator[torch.Tensor]:
        """The tensors that the program has made, and that outlive it."""
        values, seen = self._values, set()
        waiting = collections.deque([result, *values.find_changed()])
        while waiting:
            value = waiting.popleft()
            if id(value) in seen or not (values.find(value) or is_a(value, tuple)):
                continue
            seen.add(id(value))
            if not values.snapshot.find(value):
                waiting += read_entries(value).values()
                if is_a(value, torch.Tensor):
                    yield value

    def run(
        self, watching: Callable[[], contextlib.AbstractContextManager[None]], keeps_graph: bool
    ) -> Differentiation:
        values, outputs = self._values, self._outputs
        with self._recorder.unwatched():
            inputs = [
                node
                for node in values.snapshot.nodes
                if is_a(node.given, torch.Tensor) and node.given.requires_grad
            ]
            if changed := next((node for node in values.snapshot.nodes if node.check), None):
                raise UnsupportedError(f"it changes the sizes or requires_grad of {changed.path}")
            if op := self._recorder.checked_gradient:
                raise UnsupportedError(f"the gradient of {op} checks its values")
            graph = native.Subgraph([node.given for node in inputs], outputs)
            described = self._describe_outputs(graph)
            tangents = self._emit_tangents()
            leaves = [_make_leaf(node.given) for node in inputs]
        with contextlib.ExitStack() as stack:
            stack.callback(graph.mend)
            graph.cut(leaves)
            stack.enter_context(self._without_effects())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
            stack.callback(settings.restore, ambient := settings.current())
            settings.restore(ambient._replace(autocast=False, cuda_autocast=False))
            stack.enter_context(watching())
            gradients = leaves and internals.execution_engine.run_backward(
                tuple(outputs), tuple(tangents), keeps_graph, False, tuple(leaves), True, False
            )
        self._recorder.check()
        pairs = [pair for pair in zip(inputs, gradients, strict=True) if pair[1] is not None]
        with self._recorder.unwatched():
            self._emit_gradients(pairs)
        return Differentiation([node.symbol for node, _ in pairs], described)

    def _describe_outputs(self, graph: native.Subgraph) -> list[Output]:
        values, storages = self._values, self._values.storages
        for output in self._outputs:
            binding = values.find(output)
            if has_dispatch(type(output)):
                raise UnsupportedError(f"it returns a {type(output).__name__} that has a gradient")
            if output.is_leaf or not binding or binding.data:
                raise UnsupportedError("it returns a new leaf, or a tensor that it has resized")
        users = collections.Counter(map(storages.identify, self._outputs))
        return [
            Output(
                graph.find_sources(number),
                users[storages.identify(output)] > 1 or not storages.is_fresh(output),
            )
            for number, output in enumerate(self._outputs)
        ]

    def _emit_tangents(self) -> list[torch.Tensor]:
        values = self._values
        tangents = [
            torch.zeros_like(values.see_through(output), memory_format=torch.contiguous_format)
            for output in self._outputs
        ]
        tangents = list(map(_make_row_major, tangents))
        operands = list(map(values.data_of, self._outputs))
        types = [syntax.tensor_type(tangent) for tangent in tangents]
        tail = f") : {ir.types(operands)} -> ({', '.join(types)})"
        results = self._recorder.emit(["husk.tangents(", operands, tail], types)
        for tangent, value in zip(tangents, results, strict=True):
            values.bind(tangent, value)
        return tangents

    def _emit_gradients(self, pairs: list[tuple[Node, torch.Tensor]]) -> None:
        if not pairs:
            raise UnsupportedError("no gradient reaches a tensor from outside")
        for node, gradient in pairs:
            if has_dispatch(type(gradient)):
                raise UnsupportedError(
                    f"the gradient of {node.path} is a {type(gradient).__name__}"
                )
        operands = [self._values.data_of(gradient) for _, gradient in pairs]
        self._recorder.emit(["husk.gradients(", operands, f") : {ir.types(operands)[1:-1]}"])

    @contextlib.contextmanager
    def _without_effects(self) -> Iterator[None]:
        recorder, snapshot = self._recorder, self._values.snapshot
        before = {n: n.read(n.given) for n in snapshot.nodes[1:] if _is_mutable(n)}
        had_effects, writes, changed = recorder.has_effects, recorder.external_writes, None
        self._values.storages.forget_fresh()
        try:
            yield
        finally:
            for node in filter(_is_mutable, snapshot.nodes[1:]):
                then = {**(node.entries if node.names else {}), **before.get(node, node.entries)}
                erased, stored = compare_entries(node.read(node.given), then)
                if erased or stored:
                    write_entries(node.given, erased, stored)
                    changed = node
            recorder.has_effects = had_effects
        if changed:
            raise UnsupportedError(f"its backward pass changes {changed.path}")
        if recorder.external_writes != writes:
            raise UnsupportedError("its backward pass writes to a tensor that it has not made")


def check_histories(values: Values, first_node: int) -> None:
    """A replay can't give a tensor from outside a new history. A Function or a handler may have,
    without any op that shows it. `first_node` is autograd's count when the trace began."""
    for node in values.loaded if values.recorder.external_writes else ():
        step = node.given.grad_fn if is_a(node.given, torch.Tensor) else None
        if step is not None and step._sequence_nr() >= first_node:
            raise UnsupportedError(f"the program changes the autograd history of {node.path}")


def _is_mutable(node: Node) -> bool:
    return node.kind is Kind.OBJECT or node.kind is Kind.NAMESPACE


def _may_hold_codes(node: Node) -> bool:
    tensor = node.value
    if not is_a(tensor, torch.Tensor) or tensor.dtype == torch.bool or tensor.is_complex():
        return False
    if tensor.dtype == torch.int64:
        return node.is_state and tensor.dim() > 1
    return tensor.element_size() == 1 or not tensor.is_floating_point()


def _make_row_major(tensor: torch.Tensor) -> torch.Tensor:
    """In contiguous strides PyTorch counts a size of 0 as 1, and the IR does not."""
    sizes = tensor.size()
    if not any(type(size) is int and size == 0 for size in sizes):
        return tensor
    return tensor.as_strided(sizes, [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))])


def _make_leaf(like: torch.Tensor) -> torch.Tensor:
    """It takes the same gradient as `like`, and no memory."""
    if type(like) is FakeTensor:
        return like.detach().requires_grad_()
    one = torch.zeros((), dtype=like.dtype, device=like.device)
    return one.expand(like.size()).detach().requires_grad_()
