"""Husk: an MLIR compiler for PyTorch tensor subclasses."""

import importlib
from typing import Any

from husk.errors import (
    CompileError,
    DeviceError,
    FileError,
    HuskError,
    HuskWarning,
    UnsupportedError,
)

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
    "Session",
    "UnsupportedError",
    "check",
    "explain",
    "export",
    "freeze",
    "from_pretrained",
    "jit",
    "load",
    "load_state",
    "refresh",
    "save",
    "save_state",
]
# These need torch, which the command-line tools should not wait for. __init__.pyi has them too.
_LAZY = {
    "_checkpoints.loading": ("from_pretrained",),
    "_frontend.jit": ("jit",),
    "_frontend.weights": ("freeze", "refresh"),
    "checks": ("Finding", "check"),
    "loaded": ("LoadedProgram", "Session", "load"),
    "program": ("Program", "explain", "export", "save"),
    "report": ("Product", "Report"),
    "state": ("load_state", "save_state"),
}


def __getattr__(name: str) -> Any:
    if name in ("formats", "testing"):
        return importlib.import_module(f"husk.{name}")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"husk.{module}"), name)
    raise AttributeError(f"module 'husk' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
