"""What each rank of test_distributed.py runs."""

import datetime
import os
import signal
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torchao.quantization import Float8WeightOnlyConfig

import formats
import husk
from support import assert_close, from_config, retraces

TIMEOUT = 60
rank, size = int(sys.argv[2]), int(sys.argv[3])
timeout = datetime.timedelta(seconds=TIMEOUT)
dist.init_process_group("gloo", f"file://{sys.argv[1]}", timeout, size, rank)
mesh = init_device_mesh("cpu", (size,))
warnings.simplefilter("error", husk.HuskWarning)
torch.set_grad_enabled(False)
torch.manual_seed(0)

dense = torch.randn(512, 256), torch.randn(256, 512)
up, down = (formats.FORMATS["gptq_int4"](w.chunk(size, dim)[rank]) for dim, w in enumerate(dense))
whole = [formats.FORMATS["gptq_int4"](weight) for weight in dense]


def local(x):
    collectives.all_reduce(x, "max", mesh)  # Its result is not used, but the others wait for it.
    total = collectives.all_reduce(F.linear(F.linear(x, up).relu(), down), "sum", mesh)
    return collectives.all_gather_single(total + rank, 0, mesh)[: x.shape[0]] * 1


float8 = [from_config(Float8WeightOnlyConfig())(weight) for weight in dense]
share = slice(rank * 512 // size, (rank + 1) * 512 // size)
first = DTensor.from_local(float8[0][share, :], mesh, [Shard(0)])
second = DTensor.from_local(float8[1][:, share], mesh, [Shard(1)])


def distributed(x):
    x = DTensor.from_local(x, mesh, [Replicate()])
    return F.linear(F.linear(x, first).relu(), second).full_tensor() * 1


for function, (a, b) in ((local, whole), (distributed, float8)):
    if rank == 0:
        assert len(husk.explain(function, torch.ones(3, 256)).fused) == 2  # It sends nothing.
    for fast in (husk.jit(function), torch.compile(function, backend="husk")):
        for step, rows in enumerate((3, 3, 3, 5, 5)):
            x = torch.randn(rows, 256)
            # One rank is a step behind, so that it traces while the other replays.
            with retraces() as messages:
                actual = function(x) if (rank, step) == (1, 0) else fast(x)
            assert_close(actual, F.linear(F.linear(x, a).relu(), b))
            assert not (messages and step in (2, 4)), messages

with torch.enable_grad():
    for function in (local, distributed):
        for fast in (husk.jit(function), torch.compile(function, backend="husk")):
            for step in range(2):
                x = torch.randn(3, 256, requires_grad=True)
                mixed = function if (rank, step) == (1, 0) else fast
                both = (torch.autograd.grad(f(x).square().sum(), x)[0] for f in (mixed, function))
                assert_close(*both)

fast = husk.jit(lambda x: collectives.all_reduce(x, "sum", mesh) * 1)
for _ in range(2):
    assert fast(torch.ones(2)).tolist() == [size, size]
dist.barrier()
if rank == 1:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(1)
start = time.monotonic()
with pytest.raises(RuntimeError):
    fast(torch.ones(2))
assert time.monotonic() - start < TIMEOUT
os._exit(0)
