from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

TORCH_VERSION: str
LITERAL: int
ANY: int
ABSENT: int

class NotApplicable(Exception): ...
class RolledBack(Exception): ...

class LayoutsChanged(Exception):
    """Its one argument maps each product's index to its layout and its obstacle."""

class SimulatedDriver:
    def __init__(self, seed: int, /) -> None: ...
    def records(self) -> list[tuple[str, list[int], list[tuple[Any, ...]]]]: ...

class Executable:
    def __init__(self, program: bytes) -> None: ...
    def run(self, arguments: list[Any], driver: SimulatedDriver | None = None) -> list[Any]: ...
    def prepare(self, arguments: list[Any]) -> list[Tensor]: ...
    def packed_bytes(self) -> int: ...

class TensorCheck:
    def __init__(
        self,
        example: Tensor,
        free_sizes: Sequence[int],
        free_strides: Sequence[int],
        checks_offset: bool,
        /,
    ) -> None: ...

class NodeKind:
    OBJECT: NodeKind
    CLASS: NodeKind
    NAMESPACE: NodeKind
    INTEGER: NodeKind

#: For each: its key, its literal, and the number of its node or LITERAL, ANY or ABSENT.
_Entries = Sequence[tuple[object, object, int]]
#: The last three are its attributes, its items and its slots.
_Node = tuple[NodeKind, type, TensorCheck | None, _Entries, _Entries, _Entries]

class Guard:
    def __init__(self, nodes: Sequence[_Node], wanted: Sequence[int], /) -> None: ...
    def match(self, arguments: list[Any]) -> list[Any] | None: ...
    def explain(self, arguments: list[Any]) -> tuple[int, str] | None: ...

class CallWatcher:
    def __init__(self, callback: Callable[[FrameType], bool], /) -> None: ...
    def stop(self) -> None: ...

class Fault(Exception): ...

def run_ptx(
    ptx: str,
    kernel: str,
    grid: list[int],
    block: list[int],
    shared_bytes: int,
    arguments: list[tuple[int, int] | int | float],
    seed: int,
    /,
) -> list[tuple[Any, ...]]: ...
def has_custom_layout(tensor: Tensor) -> bool: ...
def has_data(tensor: Tensor) -> bool: ...
def locate(arguments: list[Any], /) -> tuple[bytes, list[int]]: ...
def note_write(tensor: Tensor, /) -> None: ...
def invalidate_packed_weights() -> None: ...
