"""Traces a TorchScript function through the Python that it was made from."""

import contextlib
import types
from typing import Any

import torch

from husk._base import internals
from husk._trace.bytecode import find_names
from husk._trace.patches import TRACE_LOCK, patched

_CALL = torch.jit.ScriptFunction.__call__


def find_source(script: object) -> types.FunctionType | None:
    """Only if it computes the same. TorchScript has fixed the globals that it has read, and tells
    code that asks that it is scripted."""
    source = (
        internals.get_script_source(script) if type(script) is torch.jit.ScriptFunction else None
    )
    if type(source) is not types.FunctionType or source.__closure__:
        return None
    names = find_names(source.__code__)
    held = (source.__globals__[name] for name in names.globals if name in source.__globals__)
    is_plain = all(
        isinstance(own, types.ModuleType) and own.__name__.startswith("torch") for own in held
    )
    return source if is_plain and "is_scripting" not in names.attributes else None


def calling_sources() -> contextlib.AbstractContextManager[None]:
    def call(script: Any, /, *args: Any, **kwargs: Any) -> Any:
        source = find_source(script) if TRACE_LOCK.is_mine else None
        return source(*args, **kwargs) if source else _CALL(script, *args, **kwargs)

    return patched(torch.jit.ScriptFunction, {"__call__": call})
