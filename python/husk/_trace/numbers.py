"""Makes a symbolic number behave as Python's own does, or else fixes it."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base.objects import SYMBOLIC, is_a
from husk._trace.patches import TRACE_LOCK, patched
from husk._trace.places import is_called_for_user
from husk._trace.symbols import Symbols, get_hint

_Function = Callable[..., Any]


def _with_reflections(**functions: _Function) -> dict[str, _Function]:
    def reflect(function: _Function) -> _Function:
        return lambda a, b: function(b, a)

    return {f"__{name}__": function for name, function in functions.items()} | {
        f"__r{name}__": reflect(function) for name, function in functions.items()
    }


# PyTorch simplifies these with rules that do not hold for negative numbers, or for rounded ones.
_INEXACT: dict[str, _Function] = {
    **_with_reflections(floordiv=operator.floordiv, mod=operator.mod, divmod=divmod, pow=pow),
    "__round__": round,
}
_OF_INTEGERS: dict[str, _Function] = _with_reflections(
    truediv=operator.truediv,
    lshift=operator.lshift,
    rshift=operator.rshift,
    xor=operator.xor,
    **{"and": operator.and_, "or": operator.or_},
) | {"__invert__": operator.invert}
_OF_FLOATS: dict[str, _Function] = {
    **{f"__{f.__name__}__": f for f in (int, float, bool, math.trunc, math.floor, math.ceil)},
    **{f"__{name}__": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
#: The op of the dialect `arith`, or the relation.
_STEPS = {"add": "addf", "sub": "subf", "mul": "mulf", "truediv": "divf"}
_STEPS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_REALS = {bool, int, float, torch.SymInt, torch.SymFloat}
_FUNCTIONS = {torch.SymInt: _INEXACT | _OF_INTEGERS, torch.SymFloat: _INEXACT | _OF_FLOATS}


def _stays_symbolic(name: str, number: Any, *others: Any) -> bool:
    """A comparison here adds a guard."""
    if name in ("__truediv__", "__rtruediv__"):
        return bool(get_hint(others[0] if name == "__truediv__" else number))
    if len(others) != 1 or not all(type(n) in (int, torch.SymInt) for n in (number, *others)):
        return False
    if name == "__pow__":
        return type(others[0]) is int and 0 < others[0] <= 2
    if name in ("__floordiv__", "__mod__"):
        return bool(others[0] > 0)
    return name in ("__rfloordiv__", "__rmod__") and bool(number > 0)


def _make_exact(symbols: Symbols, cls: type, name: str, function: _Function) -> _Function:
    original = getattr(cls, name, None)

    def method(*operands: Any) -> Any:
        is_own = TRACE_LOCK.is_mine and is_called_for_user()
        are_numbers = all(is_a(operand, (int, float, *SYMBOLIC)) for operand in operands)
        if is_own and are_numbers and not _stays_symbolic(name, *operands):
            return function(*map(symbols.fix, operands))
        return original(*operands) if original else NotImplemented

    return method


def _compute_floats(symbols: Symbols, name: str, previous: _Function) -> _Function:
    """Arithmetic in which a float takes part runs in the program, step by step as it does here."""
    step = name.strip("_").removeprefix("r")
    function, spelled = getattr(operator, step), _STEPS[step]

    def method(*operands: Any) -> Any:
        a, b = operands[::-1] if name.startswith("__r") else operands
        kinds = {type(a), type(b)}
        if not (TRACE_LOCK.is_mine and torch.SymFloat in kinds) or any(
            issubclass(k, torch.Tensor) for k in kinds
        ):
            return previous(*operands)
        if not kinds <= _REALS:  # Such as NumPy's scalars, which have an arithmetic of their own.
            return function(symbols.fix(a), symbols.fix(b))
        hints = get_hint(a), get_hint(b)
        if step == "truediv" and not hints[1]:  # The program may catch what this raises.
            symbols.assume_of_floats("==", b, 0, holds=True)
        result = function(*hints)
        if any(type(n) is int and abs(n) > 2**53 for n in hints) or not math.isfinite(result):
            return function(symbols.fix(a), symbols.fix(b))
        if type(result) is float:
            return symbols.compute_float(spelled, a, b, result)
        symbols.assume_of_floats(spelled, a, b, result)
        return result

    return method


def _follow_floats(symbols: Symbols, cls: type, members: dict[str, Any]) -> None:
    reflected = (f"r{step}" for step, spelled in _STEPS.items() if spelled.isalpha())
    for name in (f"__{step}__" for step in (*_STEPS, *reflected)):
        members[name] = _compute_floats(symbols, name, members.get(name) or getattr(cls, name))
    if cls is torch.SymFloat:
        members["__neg__"] = lambda number: -0.0 - number
        members["__abs__"] = lambda number: number + 0.0 if number >= 0 else -number
        members["__array_ufunc__"] = None  # NumPy's scalars then leave an operator to these.
        members["__bool__"] = lambda number: number != 0


def _disguise(symbolic: Any, plain: type) -> dict[str, _Function]:
    """Lets `isinstance` and `str` treat it as the real one."""
    show = symbolic.__repr__

    def getattribute(number: Any, name: str) -> Any:
        if name == "__class__" and TRACE_LOCK.is_mine and is_called_for_user():
            return plain
        return object.__getattribute__(number, name)

    def represent(number: Any) -> Any:
        return repr(plain(number)) if TRACE_LOCK.is_mine and is_called_for_user() else show(number)

    return {"__getattribute__": getattribute, "__repr__": represent}


@contextlib.contextmanager
def disguised(symbols: Symbols) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for cls, plain in zip(SYMBOLIC, (int, float, bool), strict=True):
            functions = _FUNCTIONS.get(cls, {}).items()
            members = {name: _make_exact(symbols, cls, name, own) for name, own in functions}
            if symbols.has_floats and cls is not torch.SymBool:
                _follow_floats(symbols, cls, members)
            stack.enter_context(patched(cls, members | _disguise(cls, plain)))
        yield
