"""Whole programs for CUDA: models, opaque operators, the check on first use, and errors."""

import ctypes.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import husk
from cuda_formats import BF16, F16, Coded, edited_ptx, rowwise, tile_packed
from husk._base.schema import Cause, Obstacle
from husk._driver.gpus import apply_devices
from husk._driver.options import Options
from husk.testing import profile, simulate
from support import ANY_ROWS, BOUNDS, assert_close, error_in_norm, quantized_linear, tiny_llama

TARGET = "cuda:sm_90"


@pytest.fixture
def mslk():
    """A stand-in for the library of that name, which has kernels for GPUs alone."""
    with torch.library._scoped_library("mslk", "FRAGMENT") as library:
        library.define(
            "bf16i4bf16_rowwise(Tensor x, Tensor w, Tensor scale, Tensor zero) -> Tensor"
        )
        library.impl("bf16i4bf16_rowwise", lambda x, w, *_: x.new_empty(x.shape[0], len(w)), "Meta")
        yield library


@pytest.mark.parametrize("dtype", BOUNDS)
def test_a_llama_matches_eager(dtype):
    model = tiny_llama(dtype=dtype)

    def predict(tokens):
        return model(tokens, use_cache=False).logits

    shapes = ({1: torch.export.Dim.AUTO},)
    program = husk.export(predict, (torch.randint(200, (1, 4)),), None, shapes, TARGET)
    report = program.report()
    assert (len(report.fused), report.unfused) == (15, [])
    text = program.mlir("kernels")
    assert "husk::attend_in_groups" in text
    assert "for_cpu" not in text
    for length in (1, 7, 40):
        tokens = torch.randint(200, (1, length))
        logits, launches = profile(program, tokens)
        assert sum(launch.kernel.startswith(("multiply", "decode")) for launch in launches) == (
            15 if length > 16 else 9
        )
        # Both sides round after every op.
        assert error_in_norm(logits, predict(tokens)) <= 2 * BOUNDS[dtype]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tile_packed(43, 1100, 128),
        lambda: tile_packed(16, 256, 32, words=1),
        lambda: rowwise(43, 384, 128),
        lambda: rowwise(8, 64, 32),
    ],
)
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_formats_that_only_a_gpu_runs(make, is_dynamic, mslk):
    layer, dense = make()
    example = torch.zeros(5, layer.in_features, dtype=BF16)
    program = husk.export(layer, (example,), None, ANY_ROWS if is_dynamic else None, TARGET)
    (product,) = program.report().fused
    assert product.format.startswith("int4, bf16 scale and bf16 offset per group")
    # The check on a GPU compares with the operator itself.
    assert "_weight_int4pack_mm" in (text := program.mlir("kernels")) or "mslk::" in text
    for rows in (1, 5, 16, 64, 200) if is_dynamic else [5]:
        x = torch.randn(rows, layer.in_features, dtype=BF16)
        assert (
            error_in_norm(simulate(program, x), x.double() @ dense.T + layer.bias) <= BOUNDS[BF16]
        )


def test_an_operator_with_another_layout_runs_unfused(mslk):
    def high_nibble_first(x, data, scale, offset):
        codes = torch.stack([data >> 4, data << 4 >> 4], -1).view(len(data), len(scale), -1)
        return F.linear(x, (codes * scale.T[..., None] + offset.T[..., None]).flatten(1))

    mslk.impl("bf16i4bf16_rowwise", high_nibble_first, "CPU")
    (layer, _), x = rowwise(16, 128, 32), torch.zeros(3, 128, dtype=BF16)
    program = husk.export(layer, (x,), target=TARGET)
    # Even an input of zeros shows it.
    with pytest.warns(husk.HuskWarning, match=r"16 x 128 weight .* differs .* running it unfused"):
        simulate(program, x)
    result, launches = profile(program, x.normal_())
    assert torch.equal(result, layer(x))
    assert launches == []


def test_each_kernel_is_checked_once_and_leaves_no_trace(mslk):
    (layer, dense), calls = rowwise(16, 128, 32), []
    mslk.impl(
        "bf16i4bf16_rowwise", lambda x, *_: calls.append(len(x)) or x @ dense.to(BF16).T, "CPU"
    )
    inputs = [torch.randn(rows, 128, dtype=BF16) for rows in (2, 3, 20, 9, 21, 2)]
    program = husk.export(layer, (inputs[0],), dynamic_shapes=ANY_ROWS, target=TARGET)
    calls.clear()
    state = torch.get_rng_state()
    for x in inputs:
        simulate(program, x)
    assert calls == [8, 20, 9]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_wrong_kernel_spoils_no_other():
    model = Coded((32, 128), F16, range(16), 32, (F16, None, None))
    with edited_ptx(r"shr\.u32(\s+%\w+, %\w+), 12;", r"shr.u32\1, 11;"):
        program = husk.export(model, (torch.ones(2, 128).half(),), None, ANY_ROWS, TARGET)
    x = torch.randn(600, 128).half()
    with pytest.warns(husk.HuskWarning, match="differs"):
        assert_close(simulate(program, x[:4]), model(x[:4]))
    assert [launch.kernel[:6] for launch in profile(program, x)[1]] == ["decode"]


def test_a_changed_weight_is_packed_again_and_the_cpu_keeps_its_own_copy():
    layer, x = quantized_linear("gptq_int4", dtype=F16), torch.randn(3, 256).half()
    program, on_cpu = husk.export(layer, (x,), target=TARGET), husk.export(layer, (x,))
    for _ in range(2):
        assert_close(simulate(program, x), layer(x))
        assert_close(on_cpu(x), layer(x))
        for part in layer.weight.fields:
            getattr(layer.weight, part).copy_(getattr(layer.weight, part).flip(0))


def test_state_and_factories():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.total = quantized_linear(dtype=F16), torch.zeros(64)

        def forward(self, x):
            self.total += self.layer(x).sum(0) * torch.arange(64)
            return self.total.clone()

    model, x = Model(), torch.randn(3, 256).half()
    program = husk.export(model, (x,), target=TARGET)
    assert '"cpu"' not in program.mlir("kernels").partition("func.func @main")[2]
    once = simulate(program, x)
    assert_close(once.half(), (model.layer(x).sum(0) * torch.arange(64)).half())
    assert torch.equal(simulate(program, x), 2 * once)


def test_the_device_of_the_inputs_chooses_the_kernels():
    def forward(x, codes, scale):
        return F.linear(x, codes.to(x.dtype) * scale)

    with FakeTensorMode():
        x, scale = torch.empty(3, 128, device="cuda:0"), torch.empty(32, 1, device="cuda:0")
        codes = torch.empty(32, 128, dtype=torch.int8, device="cuda:0")
        assert husk.jit(forward)(x, codes, scale).device == torch.device("cuda:0")
        program = husk.export(forward, (x, codes, scale))
    assert '!husk.packed<32, 128, device "cuda:0">' in program.mlir("fused")
    assert "fake tensors have no values" in program.report().unfused[0].reason


OLD = Obstacle(cause=Cause.OLD_GPU, detail="cuda:1 is sm_75")


@pytest.mark.parametrize(
    ("capabilities", "gpu", "refusal"),
    [
        ([(9, 0)], "sm_90", None),
        ([(12, 0), (8, 6)], "sm_86", None),
        ([(9, 0), (7, 5)], "", OLD),
    ],
)
def test_the_oldest_gpu_decides(capabilities, gpu, refusal):
    gpus = [torch.device("cuda", index) for index in range(len(capabilities))]
    with (
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch.object(torch.cuda, "get_device_capability", lambda d: capabilities[d.index]),
    ):
        expected = Options(gpu=gpu, optimizes=not refusal)
        assert apply_devices(gpus, Options()) == (expected, refusal)


def test_an_old_gpu_gets_eager_results_and_a_warning():
    layer, x = quantized_linear(), torch.randn(3, 256)
    refuse = mock.patch("husk._driver.builds.apply_devices", lambda _, options: (options, OLD))
    with (
        refuse,
        pytest.warns(husk.HuskWarning, match="run unfused, since .* sm_80 or later, and cuda:1 is"),
    ):
        assert torch.equal(husk.jit(layer)(x), layer(x))


def test_errors():
    layer, x = quantized_linear(), torch.randn(3, 256)
    for target, message in [
        ("cuda:sm_75", "need sm_80 or later, not sm_75"),
        ("cuda:0", "unknown target 'cuda:0'"),
        ("cuda:sm_90 --help", "unknown target"),
    ]:
        with pytest.raises(husk.HuskError, match=message):
            husk.export(layer, (x,), target=target)
    with pytest.raises(husk.HuskError, match="exported for a CUDA target"):
        simulate(husk.export(layer, (x,)), x)
    with pytest.raises(husk.HuskError, match="not a Linear"):
        simulate(layer, x)

    program = husk.export(layer, (x,), target=TARGET)
    has_driver = ctypes.util.find_library("cuda") and torch.cuda.is_available()
    with pytest.raises(husk.DeviceError, match="to one GPU" if has_driver else "CUDA"):
        program(x)


def test_an_architecture_that_llvm_lacks_gets_the_one_before():
    layer, x = quantized_linear(), torch.randn(1, 256)
    (ptx,) = husk.export(layer, (x,), target="cuda:sm_99").assembly().values()
    assert ".target sm_90" in ptx


def test_the_cpu_never_loads_cuda():
    script = """
import torch, husk
codes = torch.ones(64, 64, dtype=torch.int8)
assert husk.jit(lambda x: x @ codes.float())(torch.ones(1, 64)).sum() == 4096
assert not torch.cuda.is_initialized()
"""
    # The loader would report the attempt.
    done = subprocess.run(
        [sys.executable, "-c", script],
        env={**os.environ, "LD_DEBUG": "files"},
        capture_output=True,
        text=True,
        check=True,
    )
    loads = [line for line in done.stderr.splitlines() if "husk/_C" in line]
    assert loads
    assert not any("libcuda" in line for line in loads)
