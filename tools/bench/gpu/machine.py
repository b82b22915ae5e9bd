"""Times calls on a GPU, or only runs them in the simulator."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import husk

Call = Callable[[Tensor], Tensor]
#: Calls go round copies of a weight that fill the cache this many times.
_CACHE_FILLS = 3
#: The least number of calls in a graph, so that starting it costs little.
_MIN_CALLS = 16


@dataclasses.dataclass(frozen=True)
class Machine:
    simulates: bool

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.simulates else "cuda")

    @property
    def name(self) -> str:
        return "the simulator" if self.simulates else torch.cuda.get_device_name()

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*((9, 0) if self.simulates else torch.cuda.get_device_capability()))

    @property
    def multiprocessors(self) -> int:
        return 2 if self.simulates else torch.cuda.get_device_properties().multi_processor_count

    def used(self) -> contextlib.AbstractContextManager[None]:
        return husk.testing.simulated_gpu() if self.simulates else contextlib.nullcontext()

    def synchronize(self) -> None:
        if not self.simulates:
            torch.cuda.synchronize()

    def count_copies(self, size: float) -> int:
        """How many weights of `size` bytes keep the cache cold."""
        if self.simulates:
            return 1
        return math.ceil(
            _CACHE_FILLS * int(torch.cuda.get_device_properties().L2_cache_size) / size
        )

    def time(self, calls: Sequence[Call], x: Tensor, replays: int = 15) -> float | None:
        """The median microseconds of a call, in a CUDA graph that has them one after the other."""
        if self.simulates:
            calls[0](x)
            return None
        graph, rounds = torch.cuda.CUDAGraph(), math.ceil(_MIN_CALLS / len(calls))
        stream, pool, _ = _get_capturing_place()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            expected = [call(x) for call in calls][-1]
            graph.capture_begin(pool)
            for call in list(calls) * rounds:
                result = call(x)
            graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 3)]
            for event in events:
                graph.replay()
                event.record()
        torch.cuda.synchronize()
        if not (result - expected).norm() <= 1e-2 * expected.norm():
            raise RuntimeError("a graph gives another result than the call that it has captured")
        times = map(torch.cuda.Event.elapsed_time, events[2:], events[3:])
        return float(statistics.median(times)) * 1e3 / (rounds * len(calls))


@functools.cache
def _get_capturing_place() -> tuple[torch.cuda.Stream, Any, torch.cuda.CUDAGraph]:
    """A stream, and a pool of memory for all graphs, with a graph that keeps it alive."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=(stream := torch.cuda.Stream())):
        torch.zeros(1, device="cuda")
    return stream, graph.pool(), graph
