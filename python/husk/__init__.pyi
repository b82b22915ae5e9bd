from husk import formats as formats
from husk import testing as testing
from husk._checkpoints.loading import from_pretrained
from husk._frontend.jit import jit
from husk._frontend.weights import freeze, refresh
from husk.checks import Finding, check
from husk.errors import (
    CompileError,
    DeviceError,
    FileError,
    HuskError,
    HuskWarning,
    UnsupportedError,
)
from husk.loaded import LoadedProgram, Session, load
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
