"""IR that no tracer wrote: the manual's, and programs with branches and loops."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import husk
import upstream
from husk._driver import builds
from husk._driver.compiler import compile_module
from husk._driver.tools import find_tool
from support import assert_close, husk_opt
from test_docs import ROOT, examples

BUILD = ROOT / ".build/dev"
(AMPLIFIER,), (LAYER,) = examples("docs/tools.md", "mlir"), examples("docs/mlir.md", "mlir")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shell(commands):
    path = f"{Path(sys.executable).parent}:{upstream.LLVM}/bin:{os.environ['PATH']}"
    subprocess.run(["sh", "-ec", commands], env=os.environ | {"PATH": path}, check=True)


def compile_file(text):
    command = [find_tool("husk-compile"), "-o", "own.husk"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=False)


def load(text):
    done = compile_file(text)
    assert done.returncode == 0, done.stderr
    return husk.load("own.husk")


def make_inputs():
    codes = torch.randint(-128, 128, (64, 32), dtype=torch.int8)
    return {"x": torch.randn(2, 64), "codes": codes, "scale": torch.rand(32) / 500}


def test_the_manuals_branch_desugars():
    assert 'husk.writeback @amplifier {"signal"' in husk_opt(AMPLIFIER, "--husk-desugar").stdout
    misspelt = AMPLIFIER.replace('%1 = husk.getattr %a "output"', '%1 = husk.getattr %a "outpt"')
    error = husk_opt(misspelt, "--husk-desugar").stderr
    assert "'Amplifier' object has no attribute 'outpt'" in error


@pytest.mark.parametrize("again", [False, True])
def test_the_manuals_branch_runs(again):
    Path("amplifier.mlir").write_text(AMPLIFIER)
    signal = torch.randn(4)
    inputs = {"signal": signal, "again": torch.tensor(again)}
    safetensors.torch.save_file(inputs, "inputs.safetensors")
    shell("\n".join(re.findall(r"^    (husk-.*)", (ROOT / "docs/tools.md").read_text(), re.M)))
    outputs = safetensors.torch.load_file("outputs.safetensors")
    assert torch.equal(outputs["amplifier.signal"], signal * (2 if again else 1))
    assert torch.equal(outputs["output"], signal * (4 if again else 2))


def test_the_tutorial():
    Path("layer.mlir").write_text(LAYER)
    inputs = make_inputs()
    safetensors.torch.save_file(inputs, "inputs.safetensors")
    commands = "\n".join(examples("docs/mlir.md", "sh"))
    shell(commands)
    expected = F.gelu(inputs["x"] @ (inputs["codes"] * inputs["scale"]))
    assert_close(safetensors.torch.load_file("outputs.safetensors")["output"], expected)
    assert "husk.dequant_matmul" in Path("fused.mlir").read_text()
    assert "llvm.func @main" in Path("llvm.mlir").read_text()
    assert [word for word in commands.split() if word in upstream.TO_LLVM] == upstream.TO_LLVM


@pytest.mark.parametrize("levels", [[-1, 0, 1], [-90, -3, 0, 7, 100], range(0, 64, 4)])
def test_a_refusal_has_the_layout_to_use(levels):
    inputs = make_inputs()
    inputs["codes"] = torch.tensor(levels, dtype=torch.int8)[torch.randint(len(levels), (64, 32))]
    with pytest.raises(husk.HuskError, match="other layouts than its weights have") as raised:
        load(LAYER)(**inputs)
    layout = str(raised.value).rpartition(": ")[2]
    result = load(re.sub(r"#husk.layout<.*?>", layout, LAYER))(**inputs)
    assert_close(result, F.gelu(inputs["x"] @ (inputs["codes"] * inputs["scale"])))


@pytest.mark.skipif(not BUILD.is_dir(), reason="needs the compiler's libraries")
def test_a_pass_from_outside_the_tree(tmp_path):
    Path("layer.mlir").write_text(LAYER)
    shell(f"""cmake --install {BUILD} --prefix installed
        cmake -S {ROOT}/docs/examples/own-pass -B own -DCMAKE_PREFIX_PATH={tmp_path}/installed
        cmake --build own
        own/own-opt layer.mlir --husk-desugar --approximate-gelu -o quick.mlir""")
    text = Path("quick.mlir").read_text()
    assert '"tanh"' in text
    inputs = make_inputs()
    result = load(text)(**inputs)
    assert_close(
        result, F.gelu(inputs["x"] @ (inputs["codes"] * inputs["scale"]), approximate="tanh")
    )


LOOP = """
!t = !husk.tensor<?xf32>
func.func @main(%x: !t, %start: index, %end: index, %step: index) -> (!t, !t) {
  %two = arith.constant 2 : index
  %a, %b = scf.for %i = %start to %end step %step iter_args(%p = %x, %q = %x) -> (!t, !t) {
    %is_late = arith.cmpi sge, %i, %two : index
    %sum = husk.op "aten::add.Tensor"(%p, %q) : (!t, !t) -> !t
    scf.if %is_late {
      husk.op "aten::mul_.Tensor"(%sum, 3) writes [0] : (!t) -> ()
    }
    scf.yield %q, %sum : !t, !t
  }
  return %a, %b : !t, !t
}"""


def test_a_loop_that_swaps_and_writes():
    program, x = load(LOOP), torch.randn(5)
    for limits in [(0, 0, 1), (0, 1, 1), (0, 5, 1), (-3, 6, 4), (4, 1, 1)]:
        a = b = x
        for i in range(*limits):
            a, b = b, (a + b) * (3 if i >= 2 else 1)
        outputs = program(x, *map(torch.tensor, limits))
        assert torch.equal(outputs["output.0"], a) and torch.equal(outputs["output.1"], b)
    with pytest.raises(husk.HuskError, match="step"):
        program(x, *map(torch.tensor, (0, 5, 0)))


@pytest.mark.parametrize("takes", [False, True])
def test_a_product_in_a_branch(takes):
    text = LAYER.replace("@main(", "@main(%takes: i1, ").replace(
        "    %y = husk.dispatch",
        """%y = scf.if %takes -> !y {
          %own = husk.dispatch __torch_dispatch__ "aten.mm.default"(%x, %w) : (!x, !weight) -> !y
          scf.yield %own : !y
        } else {
          %own = husk.op "aten::new_ones"(%x, [2, 32]) : (!x) -> !y
          scf.yield %own : !y
        }
        //""",
    )
    inputs = make_inputs()
    y = inputs["x"] @ (inputs["codes"] * inputs["scale"]) if takes else torch.ones(2, 32)
    assert_close(load(text)(takes=torch.tensor(takes), **inputs), F.gelu(y))


def test_a_file_needs_layouts():
    done = compile_file(re.sub(r"attributes \{husk.layouts.*\]\}", "", LAYER))
    assert "a file needs a #husk.layout" in done.stderr and not Path("own.husk").exists()


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = {"gain": 2}

    def forward(self, x):
        return x * self.settings["gain"]


@pytest.mark.parametrize(
    ("edit", "gain"),
    [
        (lambda text: text, 3),
        (
            lambda text: re.sub(r" *husk.guard @settings .*\n", "", text).replace(
                "@settings", "unit"
            ),
            2,
        ),
        (lambda text: text.replace('= #husk.literal<"2">', "= unit"), 2),
    ],
    ids=["kept", "deleted", "loosened"],
)
def test_what_is_checked_is_what_the_guards_say(edit, gain, monkeypatch):
    original = builds.compile_program

    def compile_program(text, measurements, *rest):
        desugared = compile_module(text, measurements, "desugared", *rest).decode()
        return original(edit(desugared), (), *rest)

    monkeypatch.setattr(builds, "compile_program", compile_program)
    model, x = Gain(), torch.ones(2)
    fast = husk.jit(model)
    assert fast(x).tolist() == [2, 2]
    model.settings["gain"] = 3
    assert fast(x).tolist() == [gain, gain]
