"""Captures a run in a CUDA graph, and leaves PyTorch as it was if that fails."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from husk._base import internals
from husk._base.native import native

#: In older releases of torch, the allocator of pinned memory goes on pointing to these.
_invalidated: list[torch.cuda.CUDAGraph] = []


def record(executable: native.Executable, inputs: list[Any]) -> tuple[Callable[[], None], Any]:
    """Gives a function that replays the run, and the results that this overwrites."""
    device = next((x.device for x in inputs if isinstance(x, torch.Tensor)), None)
    # `torch.cuda.graph` would leave the thread on its stream if ending the capture failed.
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            results = executable.record(inputs)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # It would hide the cause.
                _end(graph, pool)
            raise
        _end(graph, pool)
    return graph.replay, results


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _invalidated.append(graph)
        # Older releases now give no memory back, and refuse to draw random numbers.
        with contextlib.suppress(RuntimeError):
            internals.abandon_cuda_pool(pool)
        sound = torch.cuda.CUDAGraph()
        sound.capture_begin(capture_error_mode="thread_local")
        internals.launch_idle_kernel()  # An empty graph gets a warning.
        sound.capture_end()
        raise
