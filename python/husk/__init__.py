"""Husk: an MLIR compiler for PyTorch tensor subclasses."""

import importlib
from typing import TYPE_CHECKING, Any

from husk.errors import (
    CompileError,
    DeviceError,
    FileError,
    HuskError,
    HuskWarning,
    UnsupportedError,
)

if TYPE_CHECKING:
    from husk import testing as testing
    from husk._jit import jit
    from husk._weights import freeze, refresh
    from husk.checks import Finding, check
    from husk.loaded import LoadedProgram, load
    from husk.program import Program, explain, export, save
    from husk.report import Product, Report
    from husk.state import load_state, save_state

__all__ = [
    "CompileError",
    "DeviceError",
    "FileError",
    "Finding",
    "HuskError",
    "HuskWarning",
    "LoadedProgram",
    "Product",
    "Program",
    "Report",
    "UnsupportedError",
    "check",
    "explain",
    "export",
    "freeze",
    "jit",
    "load",
    "load_state",
    "refresh",
    "save",
    "save_state",
]
# These need torch, which the command-line tools should not wait for.
_LAZY = {
    "_jit": ("jit",),
    "_weights": ("freeze", "refresh"),
    "checks": ("Finding", "check"),
    "loaded": ("LoadedProgram", "load"),
    "program": ("Program", "explain", "export", "save"),
    "report": ("Product", "Report"),
    "state": ("load_state", "save_state"),
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("husk.testing")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"husk.{module}"), name)
    raise AttributeError(f"module 'husk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
