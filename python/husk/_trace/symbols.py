"""Symbolic sizes: fake tensors that carry them, and their arithmetic as ops."""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from husk._base.internals import (
    ConstantSource,
    FakeTensor,
    FakeTensorMode,
    enable_python_dispatcher,
)
from husk._base.internals import sympy_functions as functions
from husk._base.objects import SYMBOLIC, copy_bits, is_a
from husk._trace import syntax
from husk._trace.dynamic import FreeDims
from husk._trace.ir import Value
from husk._trace.proxies import SubclassProxies
from husk.errors import UnsupportedError

#: Adds an op, given its parts and its result types, to some point of the program.
Emit = Callable[[Sequence[str | Value], Sequence[str]], Sequence[Value]]


_FOLDS = {
    sympy.Add: ("addi", "addf"),
    sympy.Mul: ("muli", "mulf"),
    sympy.And: ("andi", None),
    sympy.Or: ("ori", None),
    sympy.Max: ("maxsi", None),
    sympy.Min: ("minsi", None),
    functions.Max: ("maxsi", None),
    functions.Min: ("minsi", None),
    functions.FloorDiv: ("floordivsi", None),
    functions.CleanDiv: ("floordivsi", None),
    functions.FloatTrueDiv: (None, "divf"),
    functions.IntTrueDiv: (None, "divf"),
}
_PREDICATES = {"==": "eq", "!=": "ne", "<": "slt", "<=": "sle", ">": "sgt", ">=": "sge"}
_OF_FLOATS = {"==": "oeq", "!=": "une", "<": "olt", "<=": "ole", ">": "ogt", ">=": "oge"}


class _Shapes(ShapeEnv):
    def _get_user_frame(self) -> None:
        """It is for PyTorch's own messages, and the search imports all of `torch.export`."""


class Symbols:
    def __init__(self, emit: Emit) -> None:
        self.proxies = SubclassProxies()
        #: The start of the program, and then each point where it reads a number from a tensor.
        self._points = [emit]
        #: The point of each value that is not known from the start.
        self._late: dict[Value, int] = {}
        #: Whether a float may come from outside, and not only from sizes.
        self.has_floats = False
        self._shapes = _Shapes(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.mode = FakeTensorMode(shape_env=self._shapes, allow_fallback_kernels=False)
        # With symbolic sizes an entry costs more to make and to use than it saves.
        self.mode.cache_enabled = False
        self._labelled: dict[tuple[str, int], Any] = {}
        self._values: dict[sympy.Basic, Value] = {}
        self._hints: dict[sympy.Symbol, float] = {}
        self._unchecked: list[tuple[sympy.Expr, Value, str]] = []
        #: Each symbol as the user would name it.
        self._names: dict[str, str] = {}

    @staticmethod
    def decomposing() -> contextlib.AbstractContextManager[object]:
        """In older releases of torch, composites as common as `matmul` can't take symbolic sizes.
        Their twins in Python can, but are slower to trace and not always the same ops."""
        return (
            enable_python_dispatcher() if torch.__version__ < "2.14" else contextlib.nullcontext()
        )

    def emit(self, parts: Sequence[str | Value], types: Sequence[str]) -> Sequence[Value]:
        """Adds an op as early as its operands allow."""
        point = max(self._late.get(part, 0) if isinstance(part, Value) else 0 for part in parts)
        results = self._points[point](parts, types)
        self._late |= dict.fromkeys(results, point)
        return results

    def add_point(self, value: Value, emit: Emit) -> None:
        """From where `emit` adds its ops, `value` is known."""
        self._late[value] = len(self._points)
        self._points.append(emit)

    def owns(self, tensor: object) -> bool:
        return type(tensor) is FakeTensor and tensor.fake_mode is self.mode

    def make_fake(
        self, like: torch.Tensor, sizes: Any = None, strides: Any = None, device: Any = None
    ) -> torch.Tensor:
        with self.mode, torch.inference_mode(False):
            fake = torch.empty_strided(
                sizes or like.size(),
                strides or like.stride(),
                dtype=like.dtype,
                device=device or like.device,
            )
        return copy_bits(fake, like)

    def make_layout(self, tensor: torch.Tensor, free: FreeDims) -> tuple[list[Any], list[Any]]:
        """The sizes and strides of a stand-in. PyTorch treats 0 and 1 apart, so they stay fixed."""
        sizes = [
            self._symbol(size, free.sizes[dim]) if dim in free.sizes and size > 1 else size
            for dim, size in enumerate(tensor.size())
        ]
        # A stride that steps over whole dimensions follows their sizes.
        strides: list[Any] = list(tensor.stride())
        spans: dict[int, Any] = {0: 0, 1: 1}
        for dim in sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim)):
            stride = tensor.stride(dim)
            strides[dim] = spans[stride] if stride in spans else self._symbol(stride)
            if stride and tensor.size(dim) > 1:
                spans[stride * tensor.size(dim)] = strides[dim] * sizes[dim]
        return sizes, strides

    def make_number(self, value: Any, label: str | None = None) -> Any:
        """Equal integers with one label are one symbol."""
        if type(value) is float:
            symbol = self._shapes.create_unspecified_symbol(
                value, self._source(), DimDynamic.DYNAMIC
            )
            self._hints[symbol] = value
            return self._shapes.create_symfloatnode(symbol, hint=value)
        label = label or f"number{len(self._hints)}"
        if (label, value) not in self._labelled:
            integer = self._shapes.create_unspecified_symint_and_symbol(
                value, self._source(), DimDynamic.DYNAMIC
            )
            self._remember(integer, label, value)
        return self._labelled[label, value]

    def _source(self) -> ConstantSource:
        return ConstantSource(f"size{len(self._hints)}")

    def _symbol(self, value: int, label: str | None = None) -> Any:
        label = label or f"stride{len(self._hints)}"
        if (label, value) not in self._labelled:
            symbol = self._shapes.create_symbol(value, self._source(), DimDynamic.DYNAMIC)
            self._remember(self._shapes.create_symintnode(symbol, hint=value), label, value)
        return self._labelled[label, value]

    def _remember(self, integer: Any, label: str, value: int) -> None:
        self._labelled[label, value] = integer
        self._hints[integer.node._expr] = value

    def bind_tensor(self, fake: torch.Tensor, value: Value, path: str) -> None:
        """Takes the symbols of a stand-in from the argument `value`, or checks them there."""
        for keyword, extents in (("", fake.size()), ("stride ", fake.stride())):
            for dim, extent in enumerate(extents):
                # No element is ever reached through the stride of a dimension of size 1.
                if isinstance(extent, torch.SymInt) and (
                    not keyword or not _is_one(fake.size(dim)) or self._is_unbound(extent)
                ):
                    parts = [f"husk.extent {keyword}", value, f"[{dim}] : {value.type}"]
                    name = f"{path}.{keyword.strip() or 'size'}({dim})"
                    self.bind(extent, self.emit(parts, ["i64"])[0], name)

    def _is_unbound(self, integer: Any) -> bool:
        return integer.node._expr.is_Symbol and integer.node._expr not in self._values

    def bind(self, integer: Any, value: Value, name: str) -> None:
        expr = integer.node._expr
        if not self._is_unbound(integer):
            self._unchecked.append((expr, value, name))
            return
        self._values[expr], self._names[str(expr)] = value, name
        if value.type == "i64" and self._shapes.var_to_range[expr].lower == 2:
            self._assume(sympy.Ge(expr, 2, evaluate=False))

    def finish(self) -> None:
        """Adds the guards that the trace has relied on."""
        for expr, value, name in self._unchecked:
            same = self._apply("arith.cmpi eq, ", self._lower(expr), value, "i1")
            self._emit_assume(same, f"{name} == {self._spell(expr)}")
        for guard in self._shapes.guards:
            self._assume(guard.expr)

    def fix(self, number: Any) -> Any:
        """The value that Python has computed for `number`. The program then holds for it alone."""
        if not is_a(number, SYMBOLIC):
            return number
        value = get_hint(number)
        for symbol in sorted(number.node.expr.free_symbols, key=str):
            self._shapes.evaluate_expr(sympy.Eq(symbol, self._hints[symbol]))
        return value

    def compute_float(self, op: str, a: Any, b: Any, hint: float) -> Any:
        """Each result is a symbol of its own, since algebra would round in other places."""
        result, value = self.make_number(hint), self._apply(f"arith.{op} ", *self._to_floats(a, b))
        self.bind(result, value, f"a number from {self._name(a, b)}")
        return result

    def assume_of_floats(self, relation: str, a: Any, b: Any, holds: bool) -> None:
        condition = self._apply(
            f"arith.cmpf {_OF_FLOATS[relation]}, ", *self._to_floats(a, b), "i1"
        )
        if not holds:
            condition = self._apply("arith.xori ", condition, self._lower(sympy.true))
        text = f"{self._name(a)} {relation} {self._name(b)}"
        self._emit_assume(condition, text if holds else f"not {text}")

    def _name(self, *numbers: Any) -> str:
        symbolic = [self._spell(n.node._expr) for n in numbers if is_a(n, SYMBOLIC)]
        return symbolic[0].removeprefix("a number from ") if symbolic else str(numbers[0])

    def _to_floats(self, a: Any, b: Any) -> tuple[Value, Value]:
        def convert(number: Any) -> Value:
            if is_a(number, SYMBOLIC):
                return self._to_float(self.value_of(number))
            return self.emit([f"arith.constant {syntax.constant(float(number))}"], ["f64"])[0]

        return convert(a), convert(b)

    def value_of(self, number: Any) -> Value:
        value = self._lower(number.node.expr)
        return self._to_float(value) if isinstance(number, torch.SymFloat) else value

    def _assume(self, condition: sympy.Basic) -> None:
        self._emit_assume(self._lower(condition), self._spell(condition))

    def _emit_assume(self, condition: Value, message: str) -> None:
        self.emit(["husk.assume ", condition, f", {syntax.string(message)}"], [])

    def _spell(self, expr: sympy.Basic) -> str:
        text = f"{expr.lhs} {expr.rel_op} {expr.rhs}" if expr.is_Relational else str(expr)
        return re.sub(r"\w+", lambda word: self._names.get(word[0], word[0]), text)

    def _apply(self, op: str, a: Value, b: Value, result: str | None = None) -> Value:
        return self.emit([op, a, ", ", b, f" : {a.type}"], [result or a.type])[0]

    def _to_float(self, value: Value) -> Value:
        if value.type == "f64":
            return value
        return self.emit(["arith.sitofp ", value, " : i64 to f64"], ["f64"])[0]

    def _lower(self, expr: sympy.Basic) -> Value:
        if expr not in self._values:
            self._values[expr] = self._build(expr) or self._pin(expr)
        return self._values[expr]

    def _build(self, expr: Any) -> Value | None:
        if expr in (sympy.true, sympy.false):
            return self.emit([f"arith.constant {str(expr).lower()}"], ["i1"])[0]
        if expr.is_Integer and abs(expr) < 2**63:
            return self.emit([f"arith.constant {expr} : i64"], ["i64"])[0]
        if expr.is_Float:
            return self.emit([f"arith.constant {syntax.constant(float(expr))}"], ["f64"])[0]
        if expr.is_Atom or any(part.is_Rational and not part.is_Integer for part in expr.args):
            return None

        values = [self._lower(part) for part in expr.args]
        is_float = any(value.type == "f64" for value in values)
        if expr.func in _FOLDS:
            on_integers, on_floats = _FOLDS[expr.func]
            if on_integers and not is_float:
                return functools.reduce(
                    functools.partial(self._apply, f"arith.{on_integers} "), values
                )
            if on_floats:
                floats = map(self._to_float, values)
                return functools.reduce(
                    functools.partial(self._apply, f"arith.{on_floats} "), floats
                )
        if is_float and expr.is_Relational and all(part.is_Atom for part in expr.args):
            if expr.rel_op == "==" and any(part.is_zero for part in expr.args):
                raise UnsupportedError("a float is fixed at zero, whose sign no guard can tell")
            a, b = map(self._to_float, values)
            return self._apply(f"arith.cmpf {_OF_FLOATS[expr.rel_op]}, ", a, b, "i1")
        if any(value.type != "i64" for value in values):
            if expr.func is sympy.Not:
                return self._apply("arith.xori ", values[0], self._lower(sympy.true))
            return None
        if expr.is_Relational:
            return self._apply(
                f"arith.cmpi {_PREDICATES[expr.rel_op]}, ", values[0], values[1], "i1"
            )
        if expr.func in (functions.Mod, functions.PythonMod, sympy.Mod):
            quotient = self._apply("arith.floordivsi ", values[0], values[1])
            return self._apply(
                "arith.subi ", values[0], self._apply("arith.muli ", quotient, values[1])
            )
        if expr.func in (sympy.Pow, functions.PowByNatural) and expr.args[1] in range(1, 9):
            return functools.reduce(
                functools.partial(self._apply, "arith.muli "), [values[0]] * int(expr.args[1])
            )
        return self._to_float(values[0]) if expr.func is functions.ToFloat else None

    def _pin(self, expr: Any) -> Value:
        """For what has no op: the program holds only for the sizes that it was traced with."""
        for symbol in sorted(expr.free_symbols, key=str):
            self._assume(sympy.Eq(symbol, self._hints[symbol], evaluate=False))
        value = self._build(expr.xreplace({s: sympy.sympify(n) for s, n in self._hints.items()}))
        if not value:
            raise UnsupportedError(f"the size {expr} can't be computed")
        return value


def get_hint(number: Any) -> Any:
    """The value that Python has computed for `number`."""
    plain = dict(zip(SYMBOLIC, (int, float, bool), strict=True)).get(type(number))
    return plain(number.node.hint) if plain else number


def _is_one(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) and size == 1
