"""Finds the attributes that the handlers of a class may read."""

import types
from typing import Any

from husk._base.libraries import is_users
from husk._trace.tensors import PROTOCOLS


def find_read_names(cls: type) -> set[str]:
    """The names in the handlers' code, and in all code and tables that they lead to."""
    names: set[str] = set()
    seen: dict[int, Any] = {}
    waiting = _find_members(cls, PROTOCOLS)
    while waiting:
        if id(member := waiting.pop()) in seen:
            continue
        seen[id(member)] = member
        if isinstance(member, dict):
            waiting += member.values()
        elif isinstance(member, (classmethod, staticmethod, types.MethodType)):
            waiting.append(member.__func__)
        elif isinstance(member, property):
            waiting.append(member.fget)
        elif isinstance(member, types.FunctionType) and is_users(member.__code__.co_filename):
            own = _list_names(member.__code__)
            names |= own
            waiting += _find_members(cls, own)
            waiting += [member.__globals__.get(name) for name in own]
            waiting += [cell.cell_contents for cell in member.__closure__ or () if cell != _EMPTY]
    return names


_EMPTY = types.CellType()


def _find_members(cls: type, names: Any) -> list[Any]:
    return [vars(base)[name] for base in cls.__mro__ for name in names if name in vars(base)]


def _list_names(code: types.CodeType) -> set[str]:
    names = {*code.co_names, *(text for text in code.co_consts if isinstance(text, str))}
    return names.union(*(_list_names(c) for c in code.co_consts if isinstance(c, types.CodeType)))
