"""Calls the operators of a desugared function from Python, where torch.export can see them."""

import operator
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._trace.schemas import Invocation
from husk._trace.syntax import DTYPES_BY_NAME, ENUMS
from husk._trace.tensors import find_tensors
from husk.errors import UnsupportedError

_UNPACK = "husk::unpack_int4"
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("addi", "addf"), operator.add),
    **dict.fromkeys(("muli", "mulf"), operator.mul),
    "subi": operator.sub,
    "floordivsi": operator.floordiv,
    "divf": operator.truediv,
    "minsi": torch.sym_min,
    "maxsi": torch.sym_max,
    "andi": operator.and_,
    "ori": operator.or_,
    "xori": lambda a, b: (a | b) & torch.sym_not(a & b),
    "sitofp": torch.sym_float,
}


def run(function: dict[str, Any], arguments: list[Any], checks: bool) -> list[Any]:
    registers = dict(enumerate(arguments))
    for instruction in function["prologue"] + function["body"]:
        if instruction["op"] == "husk.assume" and not checks:
            continue
        results = _execute(instruction, [registers[number] for number in instruction["in"]])
        registers.update(zip(instruction["out"], results, strict=True))
    return [registers[number] for number in function["results"]]


def take_unpacked(function: dict[str, Any]) -> set[int]:
    """Only this machine's PyTorch knows its layout of int4 weights. So the arguments that the
    function unpacks from that must be given through `unpack_int4`."""
    found = [own["in"][0] for own in function["body"] if own.get("schema") == _UNPACK]
    if any(position >= function["arguments"] for position in found):
        raise UnsupportedError("a weight in the CPU's own int4 layout must be a constant")
    return set(found)


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """Two codes to a byte, in their order."""
    codes = torch.ops.husk.unpack_int4(packed)
    return codes[:, ::2] | codes[:, 1::2] << 4  # type: ignore[no-any-return]


def _execute(instruction: dict[str, Any], operands: list[Any]) -> list[Any]:
    match instruction["op"]:
        case "husk.op" if instruction["schema"] == _UNPACK:
            pairs = operands[0].int()  # ONNX's exporter mistypes a shift of bytes.
            return [torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).to(torch.uint8)]
        case "husk.op":
            return _call(instruction, iter(operands))
        case "husk.extent":
            measure = operands[0].stride if instruction["stride"] else operands[0].size
            return [measure(instruction["dim"])]
        case "husk.assume":
            torch._check(operands[0])
            return []
        case "husk.assume_value":
            holds = operands[0] == _decode(instruction["value"], iter(()))
            torch.ops.aten._assert_async.msg(holds, instruction["message"])
            return []
        case "arith.constant":
            return [_decode(instruction["value"], iter(()))]
        case "arith.cmpi":
            return [getattr(operator, instruction["predicate"].removeprefix("s"))(*operands)]
    return [_ARITHMETIC[instruction["op"].removeprefix("arith.")](*operands)]


def _call(instruction: dict[str, Any], operands: Iterator[Any]) -> list[Any]:
    name, _, overload = instruction["schema"].partition(".")
    if instruction.get("raw"):
        raise UnsupportedError(f"a handler's {name} ignores a conj or neg bit, which ATen's can't")
    namespace, _, name = name.partition("::")
    function = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    args, kwargs = [], {}
    for parameter, encoded in zip(
        function._schema.arguments, instruction["arguments"], strict=False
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
        if position not in instruction.get("absent", ()):
            results += [None] if value is None else find_tensors(value)
    return results


def _decode(encoded: Any, operands: Iterator[Any]) -> Any:
    match encoded:
        case list():
            return [_decode(element, operands) for element in encoded]
        case {"operand": _}:
            return next(operands)
        case {"dtype": name}:
            return DTYPES_BY_NAME[name]
        case {"float": bits}:
            return struct.unpack("d", struct.pack("q", bits))[0]
        case {"complex": parts}:
            return complex(*struct.unpack("2d", struct.pack("2q", *parts)))
    return encoded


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
