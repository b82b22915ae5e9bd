"""What a program learns from the values of tensors: a number, or the sizes of a result.

Each is guarded, unless the policy leaves it free. A fake tensor has no values, so a symbolic trace
takes them from the log of the same call with real ones. They only choose its way: the guards make
the program right whatever they are.
"""

from collections.abc import Hashable
from typing import Any

import torch

from husk._base import internals
from husk._base.internals import tree_map_only
from husk._trace import ir, places, syntax
from husk._trace.dynamic import Dynamic, FreeDims, Log, Result, list_results
from husk._trace.execution import Executor
from husk._trace.operator_call import OperatorCall
from husk._trace.tensors import allocate_like, find_tensors
from husk._trace.values import Values
from husk.errors import UnsupportedError

#: A place in the code, and its operator.
Site = tuple[Hashable, object]
#: Each such size may be 0, 1 or more, and each combination of those takes a trace.
MAX_OPEN_RESULTS = 8


class Reader:
    """Call all of this while the recorder is paused."""

    def __init__(self, values: Values, executor: Executor) -> None:
        self._values, self._recorder, self._executor = values, values.recorder, executor
        self.dynamic = Dynamic()
        self.log = Log()
        #: Whether the trace has ended for want of a log.
        self.lacks_log = False
        #: Whether something has happened that the runtime could not undo.
        self.is_committed = False
        #: The backward pass that the traced function itself is called in, or -1.
        self._graph_task = internals.get_graph_task()
        self._open_results = 0
        #: Those results by their `id`, and whether the code goes through the rows of one.
        self._open: dict[int, torch.Tensor] = {}
        self._is_looping = False

    def read_number(self, site: Site, tensor: torch.Tensor) -> Any:
        self._check("the value of a tensor")
        if tensor.is_complex():
            raise UnsupportedError("the value of a complex tensor is read into Python")
        is_fake = self._executor.lacks_values(tensor)
        value = self._recall(site) if is_fake else torch.ops.aten._local_scalar_dense(tensor)
        self.log[site].append(value)
        source, symbols = self._values.data_of(tensor), self._values.symbols
        name = f"the value read at {places.spell(self._recorder.here())}"
        if symbols and self._is_free((site, type(value).__name__)) and abs(value) < 2**62:
            kind = "f64" if type(value) is float else "i64"
            item = self._recorder.emit_one(
                ["husk.item ", source, f" : {source.type} -> {kind}"], kind
            )
            symbols.add_point(item, self._recorder.open_section())
            symbols.bind(number := symbols.make_number(value), item, name)
            return number
        message = syntax.string(f"{name} is {value}")
        tail = f" = {syntax.constant(value)}, {message} : {source.type}"
        self._recorder.emit(["husk.assume_value ", source, tail])
        return value

    def note_iteration(self, tensor: torch.Tensor) -> None:
        self._is_looping |= id(tensor) in self._open

    def begin_call(self) -> None:
        """Call this before an operator whose sizes depend on the data."""
        self._check("a size that depends on the data")
        if self._is_looping:  # As over the experts that were hit. Few calls would be alike.
            raise UnsupportedError(
                "several sizes depend on the data, as in a loop over experts and their tokens"
            )
        self._open_results += 1
        if self._open_results > MAX_OPEN_RESULTS:
            raise UnsupportedError(
                f"the sizes of more than {MAX_OPEN_RESULTS} results depend on the data"
            )

    def free_sizes(self, site: Site, returned: Any | None) -> Any:
        """What the operator is to return. `returned` is None if it could not run."""

        def describe(tensor: torch.Tensor) -> Result:
            return Result(allocate_like(tensor, "meta"), tensor.device)

        def make_fake(result: Result) -> torch.Tensor:
            assert symbols
            number = next(n for n, other in enumerate(results) if other is result)
            dims = (dim for dim in range(result.meta.dim()) if self._is_free((site, number, dim)))
            free = FreeDims({dim: f"result {self._open_results} {dim}" for dim in dims})
            return symbols.make_fake(
                result.meta, *symbols.make_layout(result.meta, free), result.device
            )

        symbols, is_fake = self._values.symbols, returned is None
        reading = self._recall(site) if is_fake else tree_map_only(torch.Tensor, describe, returned)
        self.log[site].append(reading)
        results = list_results(reading)
        is_free = any(self._is_free(key) for key, _ in Log({site: [reading]}).list_numbers())
        return tree_map_only(Result, make_fake, reading) if is_fake or is_free else returned

    def finish_call(self, call: OperatorCall, returned: Any) -> None:
        """The operator's results have any sizes. Behind guards, aliases have those of the trace."""
        call.finish(returned, has_open_sizes=True)
        for tensor in find_tensors(returned):
            result, known = self._values.value_of(tensor), syntax.tensor_type(tensor)
            self._open[id(tensor)] = tensor
            self._bind_extents(tensor, result)
            flags = f"aliases [0]{' grad' * call.needs_gradient}"
            tail = f") {flags} : ({result.type}) -> {known}"
            alias = self._recorder.emit_one(['husk.op "aten::alias"(', result, tail], known)
            self._values.bind(tensor, alias)

    def _bind_extents(self, tensor: torch.Tensor, result: ir.Value) -> None:
        emit, symbols = self._recorder.emit_one, self._values.symbols
        name = f"the result at {places.spell(self._recorder.here())}"
        for keyword, extents in (("", tensor.size()), ("stride ", tensor.stride())):
            for dim, extent in enumerate(extents):
                # No element is reached through such a stride.
                if keyword and type(tensor.size(dim)) is int and tensor.size(dim) < 2:
                    continue
                if type(extent) is int:
                    found = emit(
                        [f"husk.extent {keyword}", result, f"[{dim}] : {result.type}"], "i64"
                    )
                    wanted = emit([f"arith.constant {extent} : i64"], "i64")
                    same = emit(["arith.cmpi eq, ", found, ", ", wanted, " : i64"], "i1")
                    message = f"{name} has the {keyword or 'size '}{extent} in dimension {dim}"
                    self._recorder.emit(["husk.assume ", same, f", {syntax.string(message)}"])
        if symbols and symbols.owns(tensor):
            symbols.add_point(result, self._recorder.open_section())
            symbols.bind_tensor(tensor, result, name)

    def _check(self, what: str) -> None:
        if internals.get_graph_task() != self._graph_task:
            raise UnsupportedError(f"its backward pass needs {what}")
        if self.is_committed:
            raise UnsupportedError(f"it needs {what} after a custom operator")

    def _is_free(self, key: Hashable) -> bool:
        """Arithmetic on symbols belongs to the entry function."""
        return key in self.dynamic.free_readings and self._recorder.body is self._recorder.main

    def _recall(self, site: Site) -> Any:
        self.lacks_log = self.dynamic.readings is None
        known = (self.dynamic.readings or Log()).get(site, ())
        if len(self.log[site]) >= len(known):
            raise UnsupportedError(
                f"{site[-1]} needs the values of a symbolic tensor, for Python or for a size"
            )
        return known[len(self.log[site])]
