"""Runs the plain operators of a trace: for real, on fakes of symbolic sizes, or as a sketch."""

import contextlib
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import FakeTensorMode, OpOverload, tree_map_only
from husk._base.objects import is_a
from husk._trace.collectives import is_collective
from husk._trace.heap import HeapTrimmer
from husk._trace.operator_call import OperatorCall, is_foreign
from husk._trace.size_rules import apply_rule
from husk._trace.sketches import Sketch, silencing_fakes
from husk._trace.tensors import allocate_like, fill_like, find_tensors, leaves
from husk._trace.values import Values
from husk.errors import UnsupportedError


class Executor:
    """Call all of this unwatched."""

    def __init__(self, values: Values, is_for_gpu: bool) -> None:
        self._values, self._is_for_gpu = values, is_for_gpu
        self.sketch = Sketch(values)
        self._stale = self.sketch.stale
        self._random_states: dict[torch.Generator, torch.Tensor] = {}
        self._heap = HeapTrimmer()

    def is_symbolic(self, arguments: Any) -> bool:
        symbols, storages = self._values.symbols, self._values.storages
        return symbols is not None and any(
            not is_a(leaf, torch.Tensor)
            or symbols.owns(self._values.see_through(leaf))
            or (self._stale and storages.identify(leaf) in self._stale)
            for leaf in leaves(arguments)
            if type(leaf) is not torch.SymFloat
        )

    def lacks_values(self, arguments: Any) -> bool:
        return self.is_symbolic(arguments) or (
            self._values.recorder.is_sketch
            and any(map(self.sketch.lacks_values, find_tensors(arguments)))
        )

    def run(self, call: OperatorCall, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if self._values.recorder.is_live:
            return self._run_for_real(call, func, args, kwargs)
        is_sketch = self._values.recorder.is_sketch
        if is_sketch and is_foreign(func) and not (is_collective(func) or self.sketch.is_only_way):
            self.sketch.has_skipped = True
            raise UnsupportedError("only its own kernel can tell what it gives and does")
        if func.namespace != "aten" and not (call.written or internals.get_schema(func).returns):
            return None  # All it has is an effect, which could not be undone.
        symbols = self._values.symbols
        if symbols and torch.SymFloat in map(type, leaves((args, kwargs))):
            # Only a range takes its size from a float.
            settle = symbols.fix if "range" in func.name() else lambda n: float(n.node.hint)
            args, kwargs = tree_map_only(torch.SymFloat, settle, (args, kwargs))
        # A custom operator may have an effect that could not be undone.
        if self.is_symbolic((args, kwargs)) or (
            symbols and symbols.has_floats and is_foreign(func)
        ):
            return self._run_on_fakes(call, func, args, kwargs)
        if is_collective(func):
            # The other ranks may not be tracing, and would take this for a real call.
            return args[0] if call.written else _make_up_result(func, args, kwargs)
        if call.invocation.is_random:
            for generator in (torch.default_generator, *torch.cuda.default_generators):
                if generator not in self._random_states:
                    self._random_states[generator] = generator.get_state()
        if (
            is_sketch
            and _gives_new_values(call)
            and self.sketch.skips(find_tensors((args, kwargs)))
        ):
            return self.sketch.run(call, func, args, kwargs)
        for tensor in call.written.values():
            if not self._values.storages.is_fresh(tensor):
                self._values.storages.back_up(tensor)
        try:
            return self._run_for_real(call, func, args, kwargs)
        except NotImplementedError:
            if not self._is_for_gpu or call.written or call.aliased:
                raise
        return _make_up_result(func, args, kwargs)  # The operator is for GPUs alone.

    def undo(self) -> None:
        self._values.storages.restore()
        for generator, state in self._random_states.items():
            generator.set_state(state)

    def fails_for_any_values(self, func: OpOverload, args: Any, kwargs: Any) -> bool:
        """Whether the error that `func` has just raised follows from what the guards check."""
        if (
            self._values.symbols
            or self._values.recorder.is_sketch
            or func.namespace != "aten"
            or torch.Tag.data_dependent_output in func.tags
        ):
            return False
        # An operator may fail on the meta device only for want of values, so it must fail on both.
        fillings = [("meta", 0), ("cpu", 0), ("cpu", 1)]
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[]):
            return all(_fails(func, (args, kwargs), *filling) for filling in fillings)
        return False

    def _run_for_real(self, call: OperatorCall, func: OpOverload, args: Any, kwargs: Any) -> Any:
        returned = func(*args, **kwargs)
        if not (call.written or call.aliased):
            self._heap.count(find_tensors(returned))
        return returned

    def _run_on_fakes(self, call: OperatorCall, func: OpOverload, args: Any, kwargs: Any) -> Any:
        symbols, originals = self._values.symbols, {}
        assert symbols

        def to_fake(tensor: torch.Tensor) -> torch.Tensor:
            fake: torch.Tensor = self._values.see_through(tensor)
            fake = fake if symbols.owns(fake) else symbols.make_fake(tensor)
            originals[id(fake)] = tensor
            return fake

        touched = (*call.written.values(), *call.aliased.values())
        self._stale.update(
            self._values.storages.identify(t) for t in touched if not symbols.owns(t)
        )
        args, kwargs = tree_map_only(torch.Tensor, to_fake, (args, kwargs))
        try:
            with symbols.mode, silencing_fakes():
                returned = apply_rule(func, args, kwargs)
        except RuntimeError:
            # PyTorch lacks the rule for this op, or has a stricter one than its kernel.
            if (
                call.written
                or call.aliased
                or call.invocation.is_random
                or func.namespace != "aten"
                or not _has_fixed_sizes((args, kwargs))
            ):
                raise
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: allocate_like(t, t.device).zero_(), (args, kwargs)
            )
            returned = tree_map_only(torch.Tensor, symbols.make_fake, func(*args, **kwargs))
        if not call.written:
            return returned
        return tree_map_only(torch.Tensor, lambda t: originals.get(id(t), t), returned)


def _gives_new_values(call: OperatorCall) -> bool:
    """A view needs no values, and nor does a question about sizes. Some operators need them all."""
    returns = internals.get_schema(call.invocation.func).returns
    has_tensors = call.written or any("Tensor" in str(result.type) for result in returns)
    return bool(has_tensors) and not (call.aliased or call.invocation.has_data_dependent_shape)


def _fails(func: OpOverload, arguments: Any, device: str, value: int) -> bool:
    args, kwargs = tree_map_only(torch.Tensor, lambda t: fill_like(t, device, value), arguments)
    try:
        func(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        return not isinstance(error, NotImplementedError)
    return False


def _make_up_result(func: OpOverload, args: Any, kwargs: Any) -> Any:
    """Zeros of the right sizes. Any value that Python reads of them is guarded or refused."""
    with FakeTensorMode(allow_fallback_kernels=False), silencing_fakes():
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: allocate_like(t, t.device), (args, kwargs)
        )
        returned = func(*args, **kwargs)
    return tree_map_only(torch.Tensor, lambda t: allocate_like(t, t.device).zero_(), returned)


def _has_fixed_sizes(arguments: Any) -> bool:
    return all(
        is_a(leaf, torch.Tensor) and all(type(n) is int for n in (*leaf.size(), *leaf.stride()))
        for leaf in leaves(arguments)
    )
