"""A packed copy is made once, stays current, and costs little memory."""

import copy
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import husk
from support import Affine, assert_accurate, linear, quantized_linear


def swap(layer, other):
    torch.utils.swap_tensors(layer.weight, other.weight)


CHANGES = {
    "load_state_dict": lambda layer, other: layer.load_state_dict(other.state_dict()),
    "assign": lambda layer, other: layer.load_state_dict(other.state_dict(), assign=True),
    "copy_": lambda layer, other: layer.weight.qdata.copy_(other.weight.qdata),
    "data": lambda layer, other: layer.weight.scale.data.mul_(3),
    "view": lambda layer, other: layer.weight.qdata[5].zero_(),
    "set_data": lambda layer, other: setattr(layer.weight.scale, "data", other.weight.scale),
    "rebind": lambda layer, other: setattr(layer.weight, "qdata", other.weight.qdata),
    "swap_tensors": swap,
    "new_numpy_view": lambda layer, other: layer.weight.scale.numpy().fill(0.5),
}


@pytest.mark.parametrize("front_end", ["export", "backend"])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_show_in_the_next_call(change, front_end):
    if (change, front_end) == ("swap_tensors", "backend"):
        pytest.skip("Dynamo holds weak references, which swap_tensors refuses")
    layer, x = quantized_linear(), torch.randn(2, 256)
    is_export = front_end == "export"
    fast = husk.export(layer, (x,)) if is_export else torch.compile(layer, backend="husk")
    before = fast(x)
    CHANGES[change](layer, quantized_linear())
    assert not torch.equal(fast(x), before)
    assert_accurate(fast(x), layer, x)


def test_refresh_after_a_write_that_pytorch_does_not_see():
    layer, x = quantized_linear(), torch.randn(2, 256)
    array = layer.weight.scale.numpy()
    program = husk.export(layer, (x,))
    array *= 2
    husk.refresh(layer)
    assert_accurate(program(x), layer, x)


def test_values_that_need_another_layout():
    layer, x = linear(Affine.random((32, 64), -8, 7)), torch.randn(2, 64)
    program = husk.export(layer, (x,))
    for limit, bits in [(100, [8]), (1000, [17]), (2, [2])]:
        layer.weight.codes.random_(-limit, limit)
        assert_accurate(program(x), layer, x)
        assert [int(product.bits) for product in program.report().fused] == bits


@pytest.mark.parametrize("change", ["data", "rebind"])
def test_a_restless_weight_is_left_unpacked_until_it_rests(change):
    layer, x = quantized_linear(), torch.randn(2, 256)
    program, sizes = husk.export(layer, (x,)), []
    for _ in range(10):
        CHANGES[change](layer, quantized_linear())
        gc.collect()
        assert_accurate(program(x), layer, x)
        sizes.append(program.report().packed_bytes)
    assert all(sizes[:3]) and not any(sizes[3:])
    assert "changes from call to call" in program.report().fused[0].reason
    for _ in range(2):
        assert_accurate(program(x), layer, x)
    assert program.report().packed_bytes and not program.report().fused[0].reason


def test_a_weight_that_is_touched_but_the_same_stays_packed():
    layer, x = quantized_linear(), torch.randn(2, 256)
    program = husk.export(layer, (x,))
    for _ in range(10):
        layer.weight.scale.mul_(1)
        assert_accurate(program(x), layer, x)
        assert program.report().fused


def test_one_program_serves_the_weights_of_many_layers():
    layers, x = [quantized_linear() for _ in range(10)], torch.randn(2, 256)
    program = husk.export(lambda x, layer: layer(x), (x, layers[0]))
    for layer in layers:
        assert_accurate(program(x, layer), layer, x)
        assert program.report().fused


def test_watched_tensors_behave_as_before():
    layer, x = quantized_linear(), torch.randn(2, 256)
    program, scale = husk.export(layer, (x,)), layer.weight.scale
    original, address = copy.deepcopy(scale), scale.const_data_ptr()
    assert scale.data_ptr() == address

    program(x)
    lazy = torch._lazy_clone(scale)
    scale.mul_(2)
    assert torch.equal(lazy, original)
    assert_accurate(program(x), layer, x)

    scale.resize_(4 * scale.numel())
    assert torch.equal(scale[: original.numel()], 2 * original.flatten())


def test_memory_mapped_weights(tmp_path):
    layer, x = quantized_linear(), torch.randn(2, 256)
    torch.save(layer.state_dict(), tmp_path / "weights.pt")
    layer.load_state_dict(torch.load(tmp_path / "weights.pt", mmap=True), assign=True)
    program = husk.export(layer, (x,))
    layer.weight.scale.data.mul_(2)
    assert_accurate(program(x), layer, x)


@pytest.mark.parametrize("name", ["torchao_int4", "torchao_int8", "gptq_int4", "int8_function"])
def test_no_dense_weight_after_the_first_call(name):
    layer, x = quantized_linear(name, 1024, 1024), torch.randn(1, 1024)
    fast = torch.compile(layer, backend="husk")
    fast(x)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        fast(x)
    allocated = sum(max(event.cpu_memory_usage, 0) for event in profiler.events())
    assert 0 < allocated < 32 * 1024


MEASURE_MEMORY = """
import ctypes, re, torch, support

def read(field):
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def measure(function):
    before = read("VmRSS")
    open("/proc/self/clear_refs", "w").write("5")
    function(torch.randn(1, 4096))
    print(read("VmRSS") - before, read("VmHWM") - before)

torch.set_grad_enabled(False)
# Whatever is imported or set up on first use is not the model's cost.
torch.compile(support.quantized_linear(), backend="husk")(torch.randn(1, 256))
layers = [support.quantized_linear(outputs=4096, inputs=4096) for _ in range(6)]
model = torch.nn.Sequential(*layers)
measure(model)
measure(torch.compile(model, backend="husk"))
"""


def test_memory_of_the_first_call():
    command = [sys.executable, "-c", MEASURE_MEMORY]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    _, eager_peak, kept, peak = map(int, output.split())
    packed = 6 * 4096 * 4096 * (1 / 2 + 4 / 32)
    assert kept <= 1.2 * packed
    assert peak <= eager_peak + 1.2 * packed


MEASURE_TRACE = """
import re, torch, husk

def read():
    return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])

def function(x):
    for _ in range(20):
        x = x + 1
    return x

x = torch.ones(2**22 - 1)  # Any larger, and the trace is a sketch, which computes nothing.
husk.export(torch.nn.Identity(), (x,))
before = read()
*holes, last = [x.clone() for _ in range(32)]
del holes
print(read() - before)
husk.export(function, (x,))
print(read() - before)
"""


def test_a_long_trace_gives_freed_memory_back():
    # With these, glibc keeps freed tensors in its heap, as it does when that is fragmented.
    limits = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    output = subprocess.check_output([sys.executable, "-c", MEASURE_TRACE], env=os.environ | limits)
    held, after = map(int, output.split())
    assert held > 400e6
    assert after < held / 2
