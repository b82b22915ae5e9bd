from typing import Any

from husk._C import Driver

class Fault(Exception): ...

class SimulatedDriver(Driver):
    def __init__(self, seed: int, /) -> None: ...
    def records(self) -> list[tuple[str, list[int], list[tuple[Any, ...]]]]: ...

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
