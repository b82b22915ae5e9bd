"""Runs PTX on the CPU, to check CUDA kernels without a GPU."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch

from husk import _simulator
from husk._base.native import native
from husk._calling.simulation import simulated_gpu
from husk.errors import DeviceError, HuskError
from husk.loaded import LoadedEntry, Session
from husk.program import Program

__all__ = [
    "Counts",
    "Launch",
    "Profile",
    "SimulationError",
    "profile",
    "run_ptx",
    "simulate",
    "simulated_gpu",
]

Runnable = Program | Session | LoadedEntry


class SimulationError(HuskError):
    """The kernel is at fault, or its text has something that the simulator does not know."""


class Counts(NamedTuple):
    """What one instruction of the text did, summed over all threads."""

    line: int
    #: With its modifiers, such as "ld.global.v4.b32".
    opcode: str
    executed: int
    global_bytes_read: int
    global_bytes_written: int
    #: The extra passes that its accesses to shared memory would take.
    bank_conflicts: int


@dataclasses.dataclass(frozen=True)
class Profile:
    """What a launch did."""

    counts: list[Counts] = dataclasses.field(repr=False)
    instructions: int
    global_bytes_read: int
    global_bytes_written: int
    bank_conflicts: int

    @classmethod
    def _sum(cls, rows: list[tuple[Any, ...]], *rest: Any) -> Self:
        totals = (sum(row[column] for row in rows) for column in range(2, len(Counts._fields)))
        return cls(list(map(Counts._make, rows)), *totals, *rest)


@dataclasses.dataclass(frozen=True)
class Launch(Profile):
    """What one of a program's launches did."""

    #: Its name in `Program.assembly()`.
    kernel: str
    grid: tuple[int, ...]


def simulate(program: Runnable, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a program that was exported for a CUDA target, with CPU tensors.

    Its PTX runs in the simulator, and its other ops through PyTorch on the CPU. If an argument
    requires a gradient, the backward pass runs in the same way.
    """
    return profile(program, *args, **kwargs)[0]


def profile(program: Runnable, /, *args: Any, **kwargs: Any) -> tuple[Any, list[Launch]]:
    """What `simulate` gives, and the launches that it took."""
    if isinstance(program, Session):
        program = program._first
    if not isinstance(program, (Program, LoadedEntry)):
        raise HuskError(
            f"simulate takes what husk.export or husk.load gives, not a {type(program).__name__}"
        )
    driver = _simulator.SimulatedDriver(0)
    try:
        result = program._simulate(driver, args, kwargs)
    except DeviceError as fault:
        raise SimulationError(str(fault)) from None
    return result, [Launch._sum(rows, name, tuple(grid)) for name, grid, rows in driver.records()]


def run_ptx(
    ptx: str,
    kernel: str,
    grid: int | Sequence[int],
    block: int | Sequence[int],
    shared_bytes: int,
    *args: torch.Tensor | int | float,
    seed: int = 0,
) -> Profile:
    """Launches `kernel`. A CPU tensor among `args` is passed as a pointer, and written in place.

    `seed` decides the order in which blocks and threads run.
    """
    if not isinstance(shared_bytes, int) or not 0 <= shared_bytes < 2**32:
        raise SimulationError(f"shared_bytes must be a number of bytes, not {shared_bytes!r}")
    sizes = _to_sizes("grid", grid), _to_sizes("block", block)
    arguments = [_to_argument(position, value) for position, value in enumerate(args)]
    try:
        rows = _simulator.run_ptx(ptx, kernel, *sizes, shared_bytes, arguments, seed % 2**64)
    except _simulator.Fault as fault:
        raise SimulationError(str(fault)) from None
    return Profile._sum(rows)


def _to_sizes(name: str, given: int | Sequence[int]) -> list[int]:
    sizes = list(given) if isinstance(given, Sequence) else [given]
    if not 1 <= len(sizes) <= 3 or not all(isinstance(n, int) and 0 < n < 2**32 for n in sizes):
        raise SimulationError(f"{name} must be one to three positive integers, not {given!r}")
    return sizes + [1] * (3 - len(sizes))


def _to_argument(position: int, value: object) -> tuple[int, int] | int | float:
    if isinstance(value, float):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return value - 2**64 * (value >= 2**63)
    if isinstance(value, torch.Tensor) and value.is_cpu and value.is_contiguous():
        if not value.numel():
            return 0, 0
        if native.has_data(value):
            return value.data_ptr(), value.nbytes
    raise SimulationError(
        f"argument {position} must be a contiguous CPU tensor, a float or an integer of 64 bits"
    )
