"""Every layout's kernels, for every processor, compute what the layout means and stay in bounds.

The weights here are packed from the description in PackedLayout.h, and not by the runtime.
"""

import dataclasses
import functools
import platform
import re
import subprocess

import pytest
import torch
import torch.nn.functional as F

import husk
from husk._driver.options import Options
from husk._driver.tools import find_tool
from husk._frontend.exports import Export
from machine import Machine, build_launcher, rewrite_for_avx2, to_bytes
from support import ANY_ROWS, BOUNDS, PROCESSORS, error_in_norm, host_has

OUTPUTS, INPUTS = 37, 301
BACKWARD = "--tangents=0"
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
TYPES = {"i8": torch.int8, "ui8": torch.uint8, "bf16": BF16, "f16": F16, "f32": F32}


@dataclasses.dataclass
class Layout:
    bits: int
    group: int
    base: int = 0
    spacing: int = 1
    coding: str = "integer"
    scale: str = "f32"
    zero: str = ""
    offset: str = ""
    order: bool = False
    factors: bool = False

    def __str__(self):
        fields = {**dataclasses.asdict(self), "coding": f'"{self.coding}"'}
        text = ", ".join(f"{name} = {value}" for name, value in fields.items() if value != "")
        return f"#husk.layout<{text.lower()}>"

    def find_places(self):
        row, column = torch.arange(16)[:, None], torch.arange(8)
        if self.coding in ("e4m3", "e5m2"):
            return column * 16 + row
        if self.coding == "integer" and self.bits <= 4:
            return column // 4 * 64 + row * 4 + column % 4
        return column // 4 * 64 + row // 4 * 16 + column % 4 // 2 * 8 + row % 4 * 2 + column % 2

    def pack_codes(self, codes):
        """From panels, 16 rows, groups and columns to panels, groups and bytes."""
        most = 32 if self.bits <= 4 else 64
        blocks = -(-codes.shape[-1] // most)
        width = 8 * -(-self.group // (8 * blocks)) if self.group else most
        steps = F.pad(codes, (0, blocks * width - codes.shape[-1])).unflatten(-1, (-1, 8))
        steps = steps.permute(0, 2, 3, 1, 4).flatten(-2)[
            ..., self.find_places().flatten().argsort()
        ]
        slices = []
        for bits in (8, 4, 2, 1):
            if self.bits & bits:
                parts = (steps % 2**bits).unflatten(-1, (-1, 16 * bits))
                slices.append((parts << torch.arange(0, 8, bits)[:, None]).sum(-2))
                steps = steps >> bits
        return torch.cat(slices, -1).flatten(2).byte()

    def make_weight(self):
        """Random packed bytes, and the matrix that they stand for."""
        group, panels = self.group or INPUTS, -(-OUTPUTS // 16)
        shape = panels, 16, -(-INPUTS // group)
        codes, header = torch.randint(2**self.bits, (*shape, group)), b""
        if "table" in self.coding:
            table = torch.rand(max(16, 2**self.bits)) * 2 - 1
            values, header = table[codes], to_bytes(table)
        elif self.coding == "integer":
            values = codes * self.spacing + self.base
        else:
            codes &= 0xBF if self.coding == "e5m2" else 0xFE
            dtype = torch.float8_e5m2 if self.coding == "e5m2" else torch.float8_e4m3fn
            values = codes.byte().view(dtype).float() / (256 if self.coding == "e4m3" else 1)

        planes = {
            "scale": (torch.rand(shape) + 0.5) / 2**self.bits,
            "zero": torch.rand(shape) * 2 ** (self.bits - 1),
            "offset": torch.randn(shape),
        }
        planes = {n: p.to(TYPES[getattr(self, n)]) for n, p in planes.items() if getattr(self, n)}
        wide = {name: plane.double()[..., None] for name, plane in planes.items()}
        dense = (values - wide.get("zero", 0)) * wide["scale"] + wide.get("offset", 0)
        # About the sum of the squares in a block.
        most = dense.square().amax((1, 2, 3)) * 16 * min(group, 64) / 3
        energies = most[:, None].expand(-1, 16).bfloat16().contiguous().view(torch.uint8)
        dense = dense.reshape(panels * 16, -1)[:OUTPUTS, :INPUTS]

        order, factors = torch.randperm(INPUTS).int(), torch.rand(INPUTS) + 0.5
        for vector, is_present in ((order, self.order), (factors, self.factors)):
            header += to_bytes(F.pad(vector, (0, -INPUTS % 16))) * is_present
        header += bytes(INPUTS + -INPUTS % 64)  # No strength is known.
        dense = dense * factors if self.factors else dense
        dense = dense[:, order.argsort()] if self.order else dense
        parts = [
            plane.transpose(1, 2).flatten().view(torch.uint8).view(panels, shape[2], -1)
            for plane in planes.values()
        ]
        groups = torch.cat([*parts, self.pack_codes(codes)], -1)
        energies = F.pad(energies, (0, 32 * (groups.shape[-1] % 64 == 0)))
        data = header + to_bytes(torch.cat([groups.flatten(1), energies], 1))
        return torch.frombuffer(bytearray(data), dtype=torch.uint8), dense


#: With the type of the activations, and the precision.
CASES = {
    "int1": (Layout(1, 64, base=-1, spacing=2, scale="f16"), F16, "default"),
    "int3": (Layout(3, 20, zero="ui8", offset="bf16"), F32, "default"),
    "int4": (Layout(4, 32, base=-8, scale="bf16"), BF16, "default"),
    "int4_fast": (Layout(4, 128, zero="i8"), BF16, "fast"),
    "int4_permuted": (Layout(4, 16, zero="f32", order=True, factors=True), F32, "default"),
    "int6_exact": (Layout(6, 0, base=-32, order=True), F16, "exact"),
    "int7": (Layout(7, 100, zero="i8"), F32, "default"),
    "int8": (Layout(8, 0, base=-128), F32, "default"),
    "table2": (Layout(2, 0, coding="table", offset="f16"), F16, "default"),
    "table4": (Layout(4, 64, coding="table"), F32, "default"),
    "table5": (Layout(5, 32, coding="exact_table"), F32, "default"),
    "e4m3": (Layout(8, 32, coding="e4m3", scale="bf16"), F32, "default"),
    "e5m2": (Layout(8, 0, coding="e5m2"), BF16, "default"),
}
FOREIGN = ["aarch64:neoverse-n1", "aarch64:cortex-a53"]
#: The processors that differ from a neighbour in few instructions get few cases.
BRIEF = {"aarch64:cortex-a53", "nehalem", "alderlake", "skylake-avx512"}
COMBINATIONS = [
    (cpu, case)
    for cpu in (*PROCESSORS, *FOREIGN)
    for case in (("int4", "table4") if cpu in BRIEF else CASES)
]


@functools.cache
def trace(dtype):
    """A product with a bias, and a lookup."""

    def model(x, indices, bias, codes):
        weight = codes.to(dtype)
        return F.linear(x, weight, bias), F.embedding(indices, weight)

    example = (
        torch.zeros(2, INPUTS, dtype=dtype),
        torch.zeros(2, dtype=torch.int64),
        torch.zeros(OUTPUTS, dtype=dtype),
        torch.zeros(OUTPUTS, INPUTS, dtype=torch.int8),
    )
    rows = {0: torch.export.Dim.AUTO}
    return husk.export(model, example, dynamic_shapes=(rows, rows, None, None)).mlir("traced")


@functools.cache
def trace_gradient(dtype):
    """A product, its backward pass, and the layout of that."""
    x = torch.zeros(2, INPUTS, dtype=dtype, requires_grad=True)
    codes = torch.zeros(OUTPUTS, INPUTS, dtype=torch.int8)
    with torch.enable_grad():
        arguments = (x, codes), {}, (*ANY_ROWS, None), Options()
        return husk.Program(Export.of(lambda x, c: F.linear(x, c.to(dtype)), *arguments)).mlir(
            "traced"
        )


def run_compiler(text, *flags):
    return subprocess.check_output([find_tool("husk-compile"), *flags], input=text.encode())


def compile_for(cpu, case, *flags):
    layout, dtype, precision = CASES[case]
    traced = (trace_gradient if BACKWARD in flags else trace)(dtype)
    text = re.sub(r"#husk\.layout<.*?>", str(layout), traced)
    return run_compiler(text, f"--cpu={cpu}", f"--precision={precision}", *flags)


def compile_for_host(cpu, case, *flags):
    """Where this machine lacks the instructions of `cpu`, others stand in for them."""
    if cpu in FOREIGN or host_has(*PROCESSORS[cpu]):
        return compile_for(cpu, case, *flags)
    if not host_has(*PROCESSORS["haswell"]):
        pytest.skip(f"this machine can't run code for {cpu}")
    kernels = compile_for(cpu, case, *flags, "--emit=kernels").decode()
    return run_compiler(rewrite_for_avx2(kernels), "--cpu=haswell")


@pytest.fixture(scope="module")
def launcher_for(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launchers")
    return functools.cache(lambda architecture: build_launcher(architecture, folder))


@pytest.mark.parametrize(("cpu", "case"), COMBINATIONS)
def test_between_guard_pages(cpu, case, launcher_for):
    launcher = launcher_for("aarch64" if cpu in FOREIGN else platform.machine())
    layout, dtype, _ = CASES[case]
    machine, expected = Machine(compile_for_host(cpu, case)), []
    packed, dense = layout.make_weight()
    bias = torch.randn(OUTPUTS).to(dtype)
    for rows in (0, 1, 3, 16, 37, 70):
        for at_end in (False, True):
            x, indices = torch.randn(rows, INPUTS), torch.randint(-OUTPUTS, OUTPUTS, (rows,))
            if at_end:
                # Outliers take the second pass, and wilder ones the floats.
                x[::2, 100:200:32] *= 1000
                x[1::7, :200] *= 1e-12
            x = x.to(dtype)
            machine.call(rows, packed, (x, bias, indices), at_end)
            expected += [x.double() @ dense.T + bias, dense[indices]]
    for actual, exact in zip(machine.run(launcher), expected, strict=True):
        assert actual.shape == exact.shape
        assert not len(exact) or error_in_norm(actual, exact) <= BOUNDS[dtype] * (
            1 + ("fast" in case)
        )


@pytest.mark.parametrize(("cpu", "case"), COMBINATIONS)
def test_transposed_between_guard_pages(cpu, case, launcher_for):
    layout, dtype, _ = CASES[case]
    machine, expected = Machine(compile_for_host(cpu, case, BACKWARD)), []
    packed, dense = layout.make_weight()
    for number, rows in enumerate((1, 1, 13, 13, 400)):
        tangent = torch.randn(rows, OUTPUTS).to(dtype)
        machine.call(rows, packed, [tangent], at_end=number % 2 == 0)
        expected.append(tangent.double() @ dense)
    launcher = launcher_for("aarch64" if cpu in FOREIGN else platform.machine())
    for actual, exact in zip(machine.run(launcher), expected, strict=True):
        assert error_in_norm(actual, exact) <= BOUNDS[dtype]


def test_the_guard_pages_catch_a_read_past_the_end(launcher_for):
    machine = Machine(compile_for("native", "int8"))
    packed, _ = CASES["int8"][0].make_weight()
    short = torch.zeros(INPUTS - 1)
    machine.call(1, packed, (short, torch.zeros(OUTPUTS), torch.tensor([0])), at_end=True)
    with pytest.raises(subprocess.CalledProcessError, match="SIGSEGV"):
        machine.run(launcher_for(platform.machine()))


@pytest.mark.parametrize(
    ("cpu", "case", "instruction"),
    [
        ("x86_64:haswell", "int4", r"vpmaddubsw.*ymm"),
        ("x86_64:haswell", "table4", r"vpshufb.*ymm"),
        ("x86_64:alderlake", "int8", r"vpdpwssd.*ymm"),
        ("x86_64:skylake-avx512", "table2", r"vpshufb.*zmm"),
        ("x86_64:cascadelake", "int3", r"vpdpbusd.*zmm"),
        ("x86_64:cascadelake", "e4m3", r"vcvtph2ps.*zmm"),
        ("aarch64:neoverse-n1", "int4", r"sdot\W+v\d+\.4s"),
        ("aarch64:cortex-a53", "int8", r"fmla\W+v\d+\.4s"),
    ],
)
def test_instructions(cpu, case, instruction):
    listing = compile_for(cpu, case, "--emit=assembly").decode()
    assert re.search(instruction, listing.replace("\\t", " ").replace("\\n", "\n"))


@pytest.mark.parametrize("cpu", ["x86_64:alderlake", "x86_64:cascadelake"])
def test_dot_products_are_not_split(cpu):
    assert b"vpmaddwd" not in compile_for(cpu, "int8", "--emit=assembly")
