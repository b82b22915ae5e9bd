"""The simulator agrees with kernels that Triton has compiled, and so not merely with Husk."""

import re

import pytest
import torch

from husk.testing import run_ptx

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def product(a, b, c, out, K: tl.constexpr, chains: tl.constexpr, transposed: tl.constexpr):
    rows, columns, depth = tl.arange(0, 64), tl.arange(0, 128), tl.arange(0, 64)
    sums = tl.zeros((64, 128), tl.float32)
    for first in range(0, K, 64):
        left = tl.load(a + rows[:, None] * K + (first + depth)[None, :])
        if chains:  # This one stays in registers, as Husk's weights do.
            left = tl.dot(left, tl.load(c + depth[None, :] * 64 + depth[:, None])).to(left.dtype)
        if transposed:
            right = tl.load(b + (first + depth)[:, None] + columns[None, :] * K)
        else:
            right = tl.load(b + (first + depth)[:, None] * 128 + columns[None, :])
        sums = tl.dot(left, right, sums)
    tl.store(out + rows[:, None] * 128 + columns[None, :], sums)


@triton.jit
def add_in_last_block(parts, counter, out, blocks: tl.constexpr):
    own = tl.arange(0, 128)
    tl.store(parts + tl.program_id(0) * 128 + own, own * (tl.program_id(0) + 1))
    tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem="acq_rel") == blocks - 1:
        total = tl.zeros((128,), tl.int32)
        for block in range(blocks):
            total += tl.load(parts + block * 128 + own)
        tl.store(out + own, total)


def launch(kernel, capability, grid, *tensors, **constants):
    types = {
        torch.float16: "*fp16",
        torch.bfloat16: "*bf16",
        torch.float32: "*fp32",
        torch.int32: "*i32",
    }
    kinds = [types[tensor.dtype] for tensor in tensors] + ["constexpr"] * len(constants)
    aligned = {(number,): [["tt.divisibility", 16]] for number in range(len(tensors))}
    source = triton.compiler.ASTSource(
        kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants, aligned
    )
    compiled = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32))
    ptx = compiled.asm["ptx"]
    scratch = [0] * (len(set(re.findall(r"_param_\d+", ptx))) - len(tensors))
    run_ptx(ptx, compiled.name, grid, 128, compiled.metadata.shared, *tensors, *scratch)
    return ptx


@pytest.fixture(autouse=True)
def settings(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "chains", "transposed"),
    [(torch.float16, False, False), (torch.bfloat16, False, True), (torch.float16, True, True)],
)
def test_products(capability, dtype, chains, transposed):
    """Small integers make every sum exact."""
    a, b, c = (torch.randint(-2, 3, shape).to(dtype) for shape in ((64, 256), (256, 128), (64, 64)))
    out, stored = torch.empty(64, 128), b.T.contiguous() if transposed else b
    ptx = launch(
        product, capability, 1, a, stored, c, out, K=256, chains=chains, transposed=transposed
    )
    left = (a.float().view(64, 4, 64) @ c.float().T).flatten(1) if chains else a.float()
    assert torch.equal(out, left @ b.float())
    assert ("wgmma" in ptx) == (capability == 90)
    assert bool(re.search(r"wgmma.*\}, \{", ptx)) == (capability == 90 and chains)


@pytest.mark.parametrize("capability", [80, 90])
def test_a_counter_between_blocks(capability):
    parts, counter, out = (torch.zeros(size, dtype=torch.int32) for size in (5 * 128, 1, 128))
    launch(add_in_last_block, capability, 5, parts, counter, out, blocks=5)
    assert out.tolist() == [15 * number for number in range(128)]
