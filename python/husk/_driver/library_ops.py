"""Lists the operators that a program leaves to libtorch."""

import functools
from collections.abc import Iterable, Iterator, Mapping

import torch

from husk._base import schema
from husk._base.native import native


def list_library_ops(executable: bytes) -> list[str]:
    """In their order, without views and without what is computed only once."""
    code = native.decode(schema.Executable, executable)
    return list(_walk(code.main.body, {function.name: function for function in code.functions}))


def _walk(
    instructions: Iterable[schema.Instruction], functions: Mapping[str, schema.Function]
) -> Iterator[str]:
    for instruction in instructions:
        match instruction.action:
            case schema.Call(schema=name, is_constant=False) if not _is_view(name):
                yield name
            case schema.CheckedCall(callees=callees):  # The first is for the fewest rows.
                yield from _walk(functions[callees[0]].body, functions)
            case schema.Branch(if_true=first, if_false=second):
                yield from _walk(first.instructions + second.instructions, functions)
            case schema.Loop(body=body):
                yield from _walk(body.instructions, functions)


@functools.cache
def _is_view(operator: str) -> bool:
    if not operator.startswith("aten::"):
        return False
    name, _, overload = operator.removeprefix("aten::").partition(".")
    function = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
    return name == "_unsafe_view" or bool(function and function.is_view)
