"""Finds the inputs on whose strides a function depends. A saved program copies the others.

The strides of a result follow those of the operands. Code depends on them if it asks for them, or
if it writes to memory after a step that gives a view for some strides and a copy for others.
"""

import dis
import types
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import torch

from husk._base import internals
from husk._base.libraries import is_users
from husk._base.objects import is_a
from husk._trace.schemas import Invocation
from husk._trace.tensors import find_tensors, is_wrapper
from husk._trace.values import Values

_QUESTIONS = ("stride", "is_contiguous")
#: With some strides the first raises, and with others the last two call no operator.
_METHODS = frozenset(["view", *_QUESTIONS, "contiguous", "to"])
#: What `reshape` and its kin come down to, if they do not copy.
_VIEWS = ("aten::view", "aten::_unsafe_view", "aten::_reshape_alias")
#: Their results are contiguous for any operands.
_PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm", "aten::embedding")
_ANY_FORMAT = (None, torch.preserve_format)


class Step(NamedTuple):
    """What matters here of a call, apart from its tensors."""

    name: str
    has_format: bool

    @classmethod
    def of(cls, call: Invocation) -> Self:
        has_format = call.arguments.get("memory_format") not in _ANY_FORMAT
        return cls(internals.get_schema(call.func).name, has_format)


class StrideUse:
    """It knows tensors by their storages."""

    def __init__(self, values: Values) -> None:
        self._values, self._recorder = values, values.recorder
        #: For each that the program has made, those from outside whose strides it follows.
        self._sources: dict[int, frozenset[int]] = {}
        self._uncertain: set[int] = set()
        self._dependent: set[int] = set()

    def note_method(self, method: Any, code: types.CodeType) -> bool:
        """`code` calls a function in C. Says whether it is of interest."""
        name, tensor = method.__name__, method.__self__
        is_watched = is_users(code.co_filename) or code is torch.Tensor.dim_order.__code__
        if name not in _METHODS or not is_watched or not is_a(tensor, torch.Tensor):
            return False
        keywords = (own for own in code.co_consts if type(own) is tuple)
        if self._recorder.is_recording:
            with self._recorder.unwatched():
                if name in _QUESTIONS or (name == "view" and _catches(code)):
                    self._dependent |= self._trace_back(self._identify([tensor]))
                elif name != "to" or any("memory_format" in own for own in keywords):
                    self._uncertain |= self._identify([tensor])
        return True

    def note_call(self, step: Step, arguments: Any, written: Any, returned: Any) -> None:
        """Call this while the recorder is paused."""
        name, operands = step.name, self._identify(find_tensors(arguments))
        results = self._identify(find_tensors(returned)) - operands
        sources = frozenset() if name in _PRODUCTS else self._trace_back(operands)
        self._sources |= dict.fromkeys(results, sources)
        if "as_strided" in name:
            self._dependent |= sources
        elif name in _VIEWS or step.has_format:
            self._uncertain |= operands | results
        self._dependent |= self._trace_back(self._identify(written) & self._uncertain)

    def list_dependent(self) -> frozenset[str]:
        """The names of those instances. Call it unwatched."""
        nodes = (n for n in self._values.snapshot.nodes if isinstance(n.given, torch.Tensor))
        return frozenset(n.symbol for n in nodes if self._identify([n.given]) & self._dependent)

    def _identify(self, tensors: Iterable[torch.Tensor]) -> set[int]:
        plain = (t for t in map(self._values.see_through, tensors) if t.layout == torch.strided)
        return {self._values.storages.identify(t) for t in plain if not is_wrapper(t)}

    def _trace_back(self, storages: set[int]) -> frozenset[int]:
        return frozenset().union(*(self._sources.get(own, (own,)) for own in storages))


def _catches(code: types.CodeType) -> bool:
    return bool(code.co_exceptiontable) and any(
        op.opname == "CHECK_EXC_MATCH" for op in dis.get_instructions(code)
    )
