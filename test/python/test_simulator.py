"""The PTX simulator, on kernels that nvcc and MLIR have compiled."""

import functools
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from husk.testing import SimulationError, run_ptx

NVCC = Path(sys.executable).with_name("nvcc")


@functools.cache
def compile_cuda(name):
    source = Path(__file__).parent / "cuda" / f"{name}.cu"
    return subprocess.check_output(
        [NVCC, "--ptx", "-arch=sm_80", source, "-o", "/dev/stdout"], text=True
    )


def launch(kernel, grid, block, *args, shared=0, seed=0):
    ptx = compile_cuda("product" if kernel == "product" else "scalar")
    return run_ptx(ptx, kernel, grid, block, shared, *args, seed=seed)


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def test_integers():
    def expected(a, b):
        ua, ub, shift = a % 2**32, b % 2**32, b % 32
        quotient, both = int(a / (b | 1)), (ub << 32 | ua).to_bytes(8, "little")
        return [
            *(quotient, a - quotient * (b | 1), ua // (ub | 1), a * b, a * b >> 32, ua * ub >> 32),
            *(a >> shift, ua >> shift, min(a, b), max(ua, ub), ua.bit_count()),
            *(32 - (ua >> shift).bit_length(), signed(a >> 8, 8), signed(a >> 20, 5)),
            ua & 0x0F0F0F0F | ub & 0xF0F0F0F0,
            int.from_bytes([both[0], both[5], both[2], both[7]], "little"),
            (ub << 32 | ua) >> 12 & 0xFFFFFFFF,
        ]

    x, y = torch.randint(-(2**31), 2**31, (2, 96), dtype=torch.int32)
    y[:48] >>= 20
    out = torch.empty(17, 96, dtype=torch.int64)
    launch("integers", 2, 48, x, y, out)
    assert out.T.tolist() == list(map(expected, x.tolist(), y.tolist()))


def test_floats():
    edges = [
        0.0,
        -0.0,
        torch.inf,
        -torch.inf,
        torch.nan,
        65519.9,
        65520,
        2**-25,
        1.5 * 2**-24,
        2.5,
        1e-40,
    ]
    x = torch.randn(512) * torch.logspace(-9, 6, 512)
    x[: len(edges)] = torch.tensor(edges)
    scale, out = torch.tensor(0.3), torch.empty(14, 512)
    launch("floats", 4, 128, x, float(scale), out)

    half, brain = x.half(), x.bfloat16().double()
    inward = torch.where(
        half.float().abs() > x.abs(), half.view(torch.int16) - 1, half.view(torch.int16)
    )
    expected = [half, brain, scale.bfloat16().expand(512), half * scale.half().expand(512)]
    expected += [(brain * brain + brain).bfloat16(), inward.view(torch.half), x * scale]
    expected += [x / scale.expand(512), torch.fmax(x, scale), x.floor()]
    expected += [x.round().nan_to_num(0).clamp(-(2**31), 2**31), ~(x < scale), x.double().sqrt()]
    expected = torch.stack([row.float() for row in expected])
    torch.testing.assert_close(out[:-1], expected, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(out[-1], x.exp(), rtol=1e-6, atol=1e-38, equal_nan=True)


def test_every_memory_space():
    x, out = torch.randint(0, 1000, (32,), dtype=torch.int32), torch.empty(32, dtype=torch.int32)
    launch("spaces", 1, 32, x, out, shared=128)
    shared = (x + torch.tensor([0, 1, 4, -9])[x & 3])[x & 15]
    assert (
        out.tolist() == torch.where(torch.arange(32) % 2 == 1, shared.flip(0), x.flip(0)).tolist()
    )
    with pytest.raises(SimulationError, match="out of bounds: 4 bytes at 124 in shared memory"):
        launch("spaces", 1, 32, x, out, shared=124)


def test_shuffles_and_votes():
    x, out = torch.arange(32, dtype=torch.int32), torch.empty(6, 32, dtype=torch.int32)
    launch("lanes", 1, 32, x, out)
    up, down = torch.where(x % 8 < 3, x, x - 3), torch.where(x % 8 > 4, x, x + 3)
    assert torch.equal(out[:4], torch.stack([up, down, x ^ 5, x // 16 * 16 + 2]))
    assert out[4:].tolist() == [[signed(0xAAAAAAAA, 32)] * 32, [1] * 32]


def test_atomics():
    x, out = torch.randint(0, 256, (1000,), dtype=torch.uint8), torch.zeros(16, dtype=torch.int32)
    launch("histogram", (1, 3), (16, 4), x, 1000, out)
    assert out.tolist() == torch.bincount(x % 16).tolist()


@pytest.mark.parametrize(("pitch", "conflicts"), [(32, 32 * 31), (33, 0)])
def test_counts(pitch, conflicts):
    x, out = torch.randn(32, 32), torch.empty(32, 32)
    profile = launch("transpose", 1, (32, 32), x, pitch, out)
    assert torch.equal(out, x.T)
    assert profile.bank_conflicts == conflicts
    assert profile.global_bytes_read == profile.global_bytes_written == x.nbytes
    assert profile.instructions == 1024 * len(profile.counts)


def multiply(faults, seed=0):
    a, b = (torch.randint(-8, 9, (rows, 200)).half() for rows in (16, 32))
    out = torch.empty(16, 32)
    profile = launch("product", 1, 128, a, b, 200, faults, out, seed=seed)
    assert profile.global_bytes_read == a.nbytes + b.nbytes
    return torch.equal(out, a.float() @ b.float().T), profile.bank_conflicts > 0


def test_a_pipelined_product_and_its_swizzle():
    assert [multiply(faults) for faults in (0, 8, 16)] == [
        (True, False),
        (True, True),
        (False, True),
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("faults", "message"), [(1, "missing wait"), (2, "race|missing wait"), (4, "race")]
)
def test_missing_synchronization(faults, message, seed):
    with pytest.raises(
        SimulationError, match=rf"line \d+ \(.*\), block .*, thread \d+: ({message})"
    ):
        multiply(faults, seed)


@pytest.mark.parametrize(
    ("offset", "message"),
    [(4, "misaligned"), (16, "16 bytes at 512 in the nearest buffer"), (-16, "16 bytes at -16")],
)
def test_bad_addresses(offset, message):
    memory = torch.zeros(4, 512, dtype=torch.uint8)
    with pytest.raises(SimulationError, match=message):
        launch("copy", 1, 32, memory[1], offset, memory[3])


@pytest.mark.parametrize(
    ("mode", "message"), [(0, "lanes of its warp"), (1, "waits at the barrier"), (2, "no end")]
)
def test_kernels_that_never_end(mode, message):
    with pytest.raises(SimulationError, match=message):
        launch("diverge", 1, 64, mode, torch.zeros(1, dtype=torch.int32))


CONTRACTION = """
#shared = #gpu.address_space<workgroup>
gpu.module @kernels {{
  memref.global "private" @a : memref<16x{k}x{inner}, #shared> {{alignment = 16}}
  memref.global "private" @b : memref<{b}x{inner}, #shared> {{alignment = 16}}
  gpu.func @product(%a: memref<16x{k}x{inner}>, %b: memref<{b}x{inner}>,
                    %c: memref<16x8x{outer}>) kernel {{
    %0 = arith.constant 0 : index
    %1 = arith.constant 1 : index
    %lane = gpu.thread_id x
    %first = arith.cmpi eq, %lane, %0 : index
    %sa = memref.get_global @a : memref<16x{k}x{inner}, #shared>
    %sb = memref.get_global @b : memref<{b}x{inner}, #shared>
    scf.if %first {{
      linalg.copy ins(%a : memref<16x{k}x{inner}>) outs(%sa : memref<16x{k}x{inner}, #shared>)
      linalg.copy ins(%b : memref<{b}x{inner}>) outs(%sb : memref<{b}x{inner}, #shared>)
    }}
    gpu.barrier
    %p = ub.poison : {inner}
    %q = ub.poison : {outer}
    %x = vector.transfer_read %sa[%0, %0], %p {{in_bounds = [true, true]}}
        : memref<16x{k}x{inner}, #shared>, vector<16x{k}x{inner}>
    %y = vector.transfer_read %sb[%0, %0], %p
        {{in_bounds = [true, true], permutation_map = affine_map<(i, j) -> ({order})>}}
        : memref<{b}x{inner}, #shared>, vector<8x{k}x{inner}>
    %z = vector.transfer_read %c[%0, %0], %q {{in_bounds = [true, true]}}
        : memref<16x8x{outer}>, vector<16x8x{outer}>
    %sum = vector.contract {{
        indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                         affine_map<(m, n, k) -> (m, n)>],
        iterator_types = ["parallel", "parallel", "reduction"]}}
        %x, %y, %z : vector<16x{k}x{inner}>, vector<8x{k}x{inner}> into vector<16x8x{outer}>
    vector.transfer_write %sum, %c[%0, %0] {{in_bounds = [true, true]}}
        : vector<16x8x{outer}>, memref<16x8x{outer}>
    gpu.return
  }}
}}
"""


@pytest.mark.parametrize(
    ("inner", "outer", "k", "is_transposed"),
    [
        ("f16", "f32", 16, False),
        ("f16", "f16", 16, True),
        ("i8", "i32", 32, False),
    ],
)
def test_fragment_layouts_are_mlirs(inner, outer, k, is_transposed):
    """MLIR spreads a matrix product over a warp by its own tables."""
    shape, order = (f"{k}x8", "j, i") if is_transposed else (f"8x{k}", "i, j")
    module = CONTRACTION.format(inner=inner, outer=outer, k=k, b=shape, order=order)
    tools = Path(__file__).parents[2] / ".build/dev/CMakeCache.txt"
    folder = Path(re.search(r"^LLVM_DIR:\w+=(.*)", tools.read_text(), re.MULTILINE)[1]).parents[2]
    passes = ["--convert-vector-to-gpu=use-nvgpu", "--canonicalize", "--convert-linalg-to-loops"]
    target = "cubin-format=isa cubin-chip=sm_80 cubin-features=+ptx80"
    passes += [f"--gpu-lower-to-nvvm-pipeline={target} kernel-bare-ptr-calling-convention"]
    command = [shutil.which("mlir-opt", path=folder / "bin"), *passes]
    text = re.search(
        r'assembly = "(.*?)"', subprocess.check_output(command, input=module, text=True)
    )[1]
    ptx = re.sub(r"\\(\w\w)", lambda escape: chr(int(escape[1], 16)), text)
    assert "ldmatrix" in ptx
    assert "mma.sync" in ptx

    dtypes = {"f16": torch.half, "f32": torch.float, "i8": torch.int8, "i32": torch.int32}
    a, b, c = (torch.randint(-5, 6, size) for size in [(16, k), (8, k), (16, 8)])
    out, stored = c.to(dtypes[outer]), b.T.contiguous() if is_transposed else b
    run_ptx(ptx, "product", 1, 32, 0, a.to(dtypes[inner]), stored.to(dtypes[inner]), out)
    assert torch.equal(out.long(), a @ b.T + c)


TINY = ".entry k(.param .u32 n) {{\n.reg .b32 %r<2>;\n{}\n}}"


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        ("brkpt;", (1, 1, 0, 1), r"line 3 \(brkpt.*does not know this instr"),
        ("add.cc.u32 %r0, %r0, 1;", (1, 1, 0, 1), "does not know the modifier .cc"),
        ("mov.b32 %r2, 1;", (1, 1, 0, 1), "'%r2' is not declared"),
        ("ret", (1, 1, 0, 1), "line 4: "),
        ("", (1, 1, 0), "takes 1 arguments, but got 0"),
        ("", (1, 1, 0, 2**32), "does not fit the parameter n"),
        ("", (1, 1, 0, torch.ones(1)), "is a .u32, and no pointer"),
        ("", (1, 1, 0, "one"), "argument 0 must be"),
        ("", (0, 1, 0, 1), "grid must be one to three positive integers"),
        ("", (1, 2048, 0, 1), "from 1 to 1024 threads"),
        ("", (1, 1, 2**20, 1), "bytes of shared memory"),
    ],
)
def test_bad_input(body, arguments, message):
    with pytest.raises(SimulationError, match=message):
        run_ptx(TINY.format(body), "k", *arguments)


def test_damaged_text_is_an_error_and_no_crash():
    words, chooser = re.split(r"(\W)", compile_cuda("product")), random.Random(0)
    a, b, out, errors = torch.ones(16, 8).half(), torch.ones(32, 8).half(), torch.empty(16, 32), 0
    for _ in range(150):
        damaged = list(words)
        for _ in range(4):
            damaged[chooser.randrange(len(words))] = chooser.choice(words)
        try:
            run_ptx("".join(damaged), "product", 1, 128, 0, a, b, 8, 0, out)
        except SimulationError:
            errors += 1
    assert errors > 75
