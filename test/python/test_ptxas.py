"""NVIDIA's assembler takes every kind of kernel, for every architecture, and spills nothing."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import husk
from cuda_formats import BF16, FP4, LAYOUTS, Coded
from husk._driver.options import Options
from husk._driver.tools import find_tool
from husk._frontend.exports import Export
from support import ANY_ROWS

PTXAS = Path(sys.executable).with_name("ptxas")
ARCHITECTURES = ("sm_80", "sm_89", "sm_90", "sm_120")
NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
#: It takes a split of K, and an input that has to be prepared.
SHAPE = 40, 1001


def assemble(architecture, ptx):
    (architecture,) = re.findall(rf"^\.target ({architecture}a?)$", ptx, re.MULTILINE)
    command = [PTXAS, "--verbose", f"-arch={architecture}", "-o", "/dev/null", "-"]
    return subprocess.run(command, input=ptx, capture_output=True, text=True, check=False)


def assert_no_spills(model, args, kinds, architectures=ARCHITECTURES):
    jobs = []
    for architecture in architectures:
        shapes = ANY_ROWS * len(args)
        kernels = husk.export(model, args, None, shapes, f"cuda:{architecture}").assembly()
        assert {re.match("[a-z]+", name)[0] for name in kernels} == kinds
        jobs += [(architecture, ptx) for ptx in kernels.values()]
    with ThreadPoolExecutor() as pool:
        for done in pool.map(assemble, *zip(*jobs, strict=True)):
            assert done.returncode == 0, done.stderr
            # It may also say that it has made wgmma wait.
            assert NO_SPILLS in done.stderr and "Performance Loss" not in done.stderr


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(name):
    model = Coded(SHAPE, *LAYOUTS[name])
    args = torch.zeros(2, SHAPE[1], dtype=model.dtype), torch.zeros(2, dtype=torch.int64)
    kinds = {"prepare", "multiply", "decode", "rows"}
    # ptxas is slow, so most layouts take turns with the architectures.
    takes_all = "int4m8" in name or os.environ.get("HUSK_ALL_ARCHITECTURES")
    turn = ARCHITECTURES[list(LAYOUTS).index(name) % len(ARCHITECTURES)]
    chosen = ARCHITECTURES if takes_all else [turn]
    assert_no_spills(lambda x, indices: (model(x), model(indices)), args, kinds, chosen)


@pytest.mark.parametrize("name", list(LAYOUTS)[::2])
def test_transposed_products(name):
    model, architecture = Coded(SHAPE, *LAYOUTS[name]), ARCHITECTURES[len(name) % 4]
    x = torch.zeros(2, SHAPE[1], dtype=model.dtype, requires_grad=True)
    with torch.enable_grad():
        traced = husk.Program(Export.of(model, (x,), {}, None, Options())).mlir("traced")
    flags = ["--emit=assembly", "--move-to-gpu", f"--gpu={architecture}", "--tangents=0"]
    kernels = subprocess.check_output([find_tool("husk-compile"), *flags], input=traced.encode())
    done = assemble(architecture, json.loads(kernels)[f"transposed_{name}"])
    assert done.returncode == 0 and NO_SPILLS in done.stderr, done.stderr


def test_integer_products():
    codes = torch.randint(-128, 128, SHAPE, dtype=torch.int8)
    args = (torch.zeros(2, SHAPE[1], dtype=torch.int8),)
    kinds = {"prepare", "gather", "multiply", "decode"}
    assert_no_spills(lambda x: torch._int_mm(x, codes.T), args, kinds)


@pytest.mark.parametrize("levels", [range(-8, 8), FP4])
@pytest.mark.parametrize("rows", [1, 16, 64])
def test_all_blocks_of_a_split_product_fit_on_the_gpu_at_once(rows, levels):
    model = Coded((1152, 16384), BF16, levels, 64, (BF16, None, None))
    program = husk.export(model, (torch.zeros(rows, 16384, dtype=BF16),), target="cuda:sm_90")
    name, text = program.report().fused[0].kernel, program.mlir("kernels")
    log = assemble("sm_90", program.assembly()[name]).stderr
    registers = -(-int(re.search(r"Used (\d+) registers", log)[1]) // 8) * 8
    grid = re.search(rf"@{name}\(.*\) grid\(%\w+, %c(\d+)\w+, %c(\d+)", text)
    blocks = -(-rows // int(re.match(r"multiply(\d+)", name)[1])) * int(grid[1]) * int(grid[2])
    assert 132 <= blocks <= 132 * (65536 // (128 * registers))
