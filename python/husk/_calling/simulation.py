"""Lets the CPU and the simulator stand in for a GPU."""

import contextlib
from collections.abc import Iterator

from husk._base.native import native
from husk._driver.gpus import apply_target
from husk._driver.options import Options
from husk.errors import HuskError

#: The innermost comes last. They hold for all threads, as a GPU would.
_targets: list[str] = []


@contextlib.contextmanager
def simulated_gpu(target: str = "cuda:sm_90") -> Iterator[None]:
    """Meanwhile tensors on the CPU stand for those on a GPU of that architecture.

    What `husk.jit`, the backend and `husk.export` make gets CUDA kernels, and every program for a
    GPU runs as under `simulate`.
    """
    if not apply_target(target, Options()).gpu:
        raise HuskError(f"the simulator takes a target such as 'cuda:sm_90', not {target!r}")
    _targets.append(target)
    try:
        yield
    finally:
        _targets.pop()


def is_simulating() -> bool:
    return bool(_targets)


def apply_simulation(options: Options) -> Options:
    return apply_target(_targets[-1], options) if _targets and not options.gpu else options


def make_driver() -> native.Driver | None:
    """None for NVIDIA's."""
    if not _targets:
        return None
    from husk._simulator import SimulatedDriver

    return SimulatedDriver(0)
