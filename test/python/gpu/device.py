"""Where the tests of this folder run: on the GPU if there is one, and else in the simulator."""

import os

import pytest
import torch

import husk
from support import ANY_ROWS

IS_REAL = torch.cuda.is_available() and not os.environ.get("HUSK_SIMULATE")
DEVICE = torch.device("cuda" if IS_REAL else "cpu")
TARGET = "cuda:sm_{}{}".format(*(torch.cuda.get_device_capability() if IS_REAL else (9, 0)))

needs_gpu = pytest.mark.skipif(not IS_REAL, reason="the simulator has no streams or graphs")


def make(factory, *args, **kwargs):
    """The default device is set only meanwhile, since it would hide a tensor on the wrong one."""
    with DEVICE:
        return factory(*args, **kwargs)


def randn(*sizes, **kwargs):
    return torch.randn(*sizes, device=DEVICE, **kwargs)


def randint(*args, **kwargs):
    return torch.randint(*args, device=DEVICE, **kwargs)


def export(model, inputs, dtype):
    """A fused product, for any number of rows."""
    example = torch.zeros(2, inputs, dtype=dtype, device=DEVICE)
    program = husk.export(model, (example,), dynamic_shapes=ANY_ROWS)
    assert len(program.report().fused) == 1, program.report()
    assert 'device "cuda' in program.mlir("fused")
    return program
