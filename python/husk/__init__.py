"""Husk: an MLIR compiler for PyTorch tensor subclasses."""

import importlib
from typing import TYPE_CHECKING, Any

from husk.errors import CompileError, DeviceError, HuskError, HuskWarning, UnsupportedError

if TYPE_CHECKING:
    from husk import testing as testing
    from husk._jit import jit
    from husk.program import Program, explain, export, refresh
    from husk.report import Product, Report

__all__ = [
    "CompileError",
    "DeviceError",
    "HuskError",
    "HuskWarning",
    "Product",
    "Program",
    "Report",
    "UnsupportedError",
    "explain",
    "export",
    "jit",
    "refresh",
]


def __getattr__(name: str) -> Any:
    # The rest needs torch, which the command-line tools should not wait for.
    if name == "testing":
        return importlib.import_module("husk.testing")
    if name not in __all__:
        raise AttributeError(f"module 'husk' has no attribute {name!r}")
    module = {"jit": "_jit", "Product": "report", "Report": "report"}.get(name, "program")
    return getattr(importlib.import_module(f"husk.{module}"), name)


def __dir__() -> list[str]:
    return list(__all__)
