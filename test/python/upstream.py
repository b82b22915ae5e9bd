"""Runs a program through `--convert-husk-to-linalg`, and then through stock MLIR alone."""

import os
import re
import subprocess
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

import formats
import husk
import support
from husk._files.encoding import make_plain

LLVM = Path(os.environ.get("HUSK_LLVM_DIR", "/usr/lib/llvm-22"))
#: As docs/mlir.md has them.
TO_LLVM = [
    "--one-shot-bufferize=bufferize-function-boundaries",
    "--convert-linalg-to-loops",
    "--expand-strided-metadata",
    "--lower-affine",
    "--arith-expand",
    "--convert-scf-to-cf",
    "--convert-math-to-llvm",
    "--convert-math-to-libm",
    "--convert-vector-to-llvm",
    "--convert-to-llvm",
    "--reconcile-unrealized-casts",
]
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def trace(function, arguments, stage, **options):
    """Its IR at `stage`, and each tensor that it could take, by name."""
    program = husk.export(function, arguments, **options)
    program.report()  # It measures the weights.
    traced, builds = program._source.compiled.build([*arguments, function])
    return builds.emit(stage), traced.objects


def _spell(name, tensor, declared):
    tensor = make_plain(tensor).contiguous()
    element = declared.removeprefix("tensor<").removesuffix(">").rpartition("x")[2]
    own = f"tensor<{''.join(f'{size}x' for size in tensor.shape)}{element}>"
    values = f'"0x{tensor.flatten().view(torch.uint8).numpy().tobytes().hex()}"'
    if tensor.dtype == torch.bool:
        values = str(tensor.tolist()).lower()
    yield f"%{name}_own = arith.constant dense<{values}> : {own}"
    yield f"%{name} = tensor.cast %{name}_own : {own} to {declared}"


def _print(number, declared):
    """A line with the bits of each element."""
    *sizes, element = declared.removeprefix("tensor<").removesuffix(">").split("x")
    bits, at = f"i{element.lstrip('bfi')}", [f"%i{dim}" for dim in range(len(sizes))]
    for dim, index in enumerate(at):
        yield f"%d{number}_{dim} = arith.constant {dim} : index"
        yield f"%n{number}_{dim} = tensor.dim %r{number}, %d{number}_{dim} : {declared}"
        yield f"scf.for {index} = %zero to %n{number}_{dim} step %one {{"
    yield f"%e{number} = tensor.extract %r{number}[{', '.join(at)}] : {declared}"
    yield f"%b{number} = arith.bitcast %e{number} : {element} to {bits}"
    yield f"vector.print %b{number} : {bits}" + "}" * len(sizes)
    yield 'vector.print str "end\\n"'


def add_driver(linalg, tensors):
    """`linalg`, with a function `drive` that calls it on `tensors` and prints the results."""
    given, results = re.search(r"func.func @main\((.*)\) -> (.*) \{", linalg).groups()
    arguments = re.findall(r'(tensor<.*?>) \{husk.name = "(.*?)"', given)
    results = re.findall(r"tensor<.*?>", results)
    lines = ["%zero = arith.constant 0 : index", "%one = arith.constant 1 : index"]
    for number, (declared, name) in enumerate(arguments):
        lines += _spell(f"a{number}", tensors[name], declared)
    lines.append(
        f"{', '.join(f'%r{n}' for n in range(len(results)))} = func.call @main("
        f"{', '.join(f'%a{n}' for n in range(len(arguments)))}) : "
        f"({', '.join(declared for declared, _ in arguments)}) -> ({', '.join(results)})"
    )
    for number, declared in enumerate(results):
        lines += _print(number, declared)
    body = "\n".join(["func.func @drive() {", *lines, "return", "}", "}"])
    return linalg.rstrip().removesuffix("}") + body


def compare(printed, expected):
    """`expected` has a tensor for each result."""
    for text, wanted in zip(printed.split("end\n")[:-1], expected, strict=True):
        bits = torch.tensor([int(word) for word in text.split()], dtype=torch.int64)
        actual = bits.to(_BITS[wanted.element_size()]).view(wanted.dtype).view(wanted.shape)
        if wanted.is_floating_point():
            support.assert_close(actual, wanted)
        else:
            assert torch.equal(actual, wanted)


def run(text, tensors):
    converted = support.husk_opt(text, "--convert-husk-to-linalg")
    assert converted.returncode == 0, converted.stderr
    text = add_driver(converted.stdout, tensors)
    libraries = f"--shared-libs={LLVM}/lib/libmlir_c_runner_utils.so"
    for tool, *flags in (
        ["mlir-opt", *TO_LLVM],
        ["mlir-runner", "-e", "drive", "--entry-point-result=void", libraries],
    ):
        done = subprocess.run(
            [LLVM / "bin" / tool, *flags], input=text, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout[-200:] + done.stderr[:2000]
        text = done.stdout
    return text


def check(function, *arguments, stage="desugared", **options):
    expected = tree_leaves(function(*arguments))
    compare(run(*trace(function, arguments, stage, **options)), expected)


def make_block():
    """A quantized layer of a Llama, and an input."""
    model = support.tiny_llama(layers=1).model
    x, positions = torch.randn(1, 5, 64), torch.arange(5)[None]
    rotation = model.rotary_emb(x, positions)
    return lambda x: tree_leaves(model.layers[0](x, position_embeddings=rotation))[0], x


def make_formats():
    layers = [support.quantized_linear(name) for name in formats.FORMATS]
    return lambda x: [layer(x) for layer in layers], torch.randn(3, 256)


if __name__ == "__main__":  # For test/Conversion/linalg-numbers.mlir.
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    for name, make in (("A Llama block", make_block), ("Five formats", make_formats)):
        function, x = make()
        for stage in ("desugared", "fused"):
            check(function, x, stage=stage)
            print(f"{name}, {stage}: eager's numbers")
