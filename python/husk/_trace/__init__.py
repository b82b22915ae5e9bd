"""The tracer: lets CPython run a function once, and writes down what it does as MLIR."""

from husk._trace.dynamic import Dynamic, FreeDims
from husk._trace.policy import Policy
from husk._trace.records import Target, Trace
from husk._trace.snapshot import Snapshot
from husk._trace.trace import rehearse, trace

__all__ = ["Dynamic", "FreeDims", "Policy", "Snapshot", "Target", "Trace", "rehearse", "trace"]
