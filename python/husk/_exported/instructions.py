"""Calls the operators of a desugared function from Python, where torch.export can see them."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base import dtypes, internals, schema
from husk._base.schema import ConstantKind, Operation
from husk._trace.schemas import Invocation
from husk._trace.syntax import ENUMS
from husk._trace.tensors import find_tensors
from husk.errors import UnsupportedError

_UNPACK = "husk::unpack_int4"
_OPERATIONS: dict[Operation, Callable[..., Any]] = {
    **dict.fromkeys((Operation.ADD_INTS, Operation.ADD_FLOATS), operator.add),
    **dict.fromkeys((Operation.SUBTRACT_INTS, Operation.SUBTRACT_FLOATS), operator.sub),
    **dict.fromkeys((Operation.MULTIPLY_INTS, Operation.MULTIPLY_FLOATS), operator.mul),
    Operation.FLOOR_DIVIDE: operator.floordiv,
    Operation.DIVIDE: operator.truediv,
    Operation.MINIMUM: torch.sym_min,
    Operation.MAXIMUM: torch.sym_max,
    Operation.AND: operator.and_,
    Operation.OR: operator.or_,
    Operation.XOR: lambda a, b: (a | b) & torch.sym_not(a & b),
    Operation.EQUAL: operator.eq,
    Operation.UNEQUAL: operator.ne,
    Operation.LESS: operator.lt,
    Operation.AT_MOST: operator.le,
    Operation.GREATER: operator.gt,
    Operation.AT_LEAST: operator.ge,
    Operation.TO_FLOAT: torch.sym_float,
    Operation.SELECT: torch.sym_ite,
}


def run(function: schema.Function, arguments: list[Any], checks: bool) -> list[Any]:
    registers = dict(enumerate(arguments))
    for instruction in function.prologue + function.body:
        operands = [registers[number] for number in instruction.operands]
        results = _execute(instruction, operands, checks)
        registers.update(zip(instruction.results, results, strict=True))
    return [registers[number] for number in function.results]


def take_unpacked(function: schema.Function) -> set[int]:
    """Only this machine's PyTorch knows its layout of int4 weights. So the arguments that the
    function unpacks from that must be given through `unpack_int4`."""
    found = {
        own.operands[0]
        for own in function.body
        if isinstance(own.action, schema.Call) and own.action.schema == _UNPACK
    }
    if any(position >= function.arguments for position in found):
        raise UnsupportedError("a weight in the CPU's own int4 layout must be a constant")
    return found


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """Two codes to a byte, in their order."""
    codes = torch.ops.husk.unpack_int4(packed)
    return codes[:, ::2] | codes[:, 1::2] << 4  # type: ignore[no-any-return]


def _execute(instruction: schema.Instruction, operands: list[Any], checks: bool) -> list[Any]:
    match instruction.action:
        case schema.Call() as call if call.schema == _UNPACK:
            pairs = operands[0].int()  # ONNX's exporter mistypes a shift of bytes.
            return [torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).to(torch.uint8)]
        case schema.Call() as call:
            return _call(call, iter(operands))
        case schema.Extent(dim=dim, is_stride=is_stride):
            return [operands[0].stride(dim) if is_stride else operands[0].size(dim)]
        case schema.Assume(value=schema.Constant() as value, message=message):
            torch.ops.aten._assert_async.msg(operands[0] == _decode(value, iter(())), message)
            return []
        case schema.Assume():
            if checks:
                internals.check(operands[0])
            return []
        case schema.Literal(value=value):
            return [_decode(value, iter(()))]
        case schema.Arithmetic(operation=operation) if operation in _OPERATIONS:
            return [_OPERATIONS[operation](*operands)]
    raise UnsupportedError(f"an exported program can't hold {instruction.action}")


def _call(call: schema.Call, operands: Iterator[Any]) -> list[Any]:
    name, _, overload = call.schema.partition(".")
    if call.is_raw:
        raise UnsupportedError(f"a handler's {name} ignores a conj or neg bit, which ATen's can't")
    namespace, _, name = name.partition("::")
    function = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    args, kwargs = [], {}
    for parameter, encoded in zip(
        internals.get_schema(function).arguments, call.arguments, strict=False
    ):
        value = _restore(_decode(encoded, operands), str(parameter.real_type))
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    new = Invocation.bind(function, tuple(args), kwargs).new_results(function(*args, **kwargs))
    # A fake op may give a workspace that the real one leaves undefined, or the other way round.
    results: list[Any] = []
    for position, value in new.items():
        if position not in call.absent:
            results += [None] if value is None else find_tensors(value)
    return results


def _decode(constant: schema.Constant, operands: Iterator[Any]) -> Any:
    match constant.kind:
        case ConstantKind.OPERAND:
            return next(operands)
        case ConstantKind.LIST:
            return [_decode(element, operands) for element in constant.elements]
        case ConstantKind.TRUTH:
            return bool(constant.integer)
        case ConstantKind.INTEGER:
            return constant.integer
        case ConstantKind.REAL:
            return constant.reals[0]
        case ConstantKind.COMPLEX:
            return complex(*constant.reals)
        case ConstantKind.TEXT | ConstantKind.DEVICE:
            return constant.text
        case ConstantKind.ELEMENT_TYPE:
            return dtypes.TO_TORCH[constant.dtype]
    return None


def _restore(value: Any, declared: str) -> Any:
    """The dispatcher's numbers and strings as Python's own objects."""
    if type(value) is str and "Device" in declared:
        return torch.device(value)
    for word, cls in (("Layout", torch.layout), ("MemoryFormat", torch.memory_format)):
        if type(value) is int and word in declared:
            return next(
                own for own, number in ENUMS.items() if type(own) is cls and number == value
            )
    return value
