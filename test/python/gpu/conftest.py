import contextlib
import os

import pytest
import torch

import husk
from device import IS_REAL, TARGET

_is_broken = False


@pytest.fixture(autouse=True)
def gpu():
    global _is_broken
    with contextlib.nullcontext() if IS_REAL else husk.testing.simulated_gpu(TARGET):
        yield
    if IS_REAL:
        _is_broken = True
        torch.ones(1, device="cuda").normal_().item()
        _is_broken = False


def pytest_collection_modifyitems(items):
    """Time on a GPU may be short, so the most telling tests come first."""
    if IS_REAL:
        items.sort(
            key=lambda item: (not item.get_closest_marker("short"), "products" in item.nodeid)
        )


def pytest_runtest_logfinish():
    """After an illegal access, every CUDA call of a process fails. So this worker ends once it has
    reported the test that is to blame, and pytest-xdist starts another."""
    if _is_broken and "PYTEST_XDIST_WORKER" in os.environ:
        os._exit(1)
