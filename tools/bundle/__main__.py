"""Writes a folder that checks and times the CUDA kernels on a machine with a GPU."""

import argparse
import gzip
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import husk
from husk import _ambient

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCES = ["include/husk/Runtime", "include/husk/Simulator", "include/husk/Support"]
SOURCES += ["lib/Runtime", "lib/Simulator"]
#: Of a large weight, the bundle has this many elements, which the script repeats.
SAMPLE = 1 << 16
#: One in each tier of kernels, for each type.
ROWS = (1, 3, 5, 16, 24, 64, 200)

Case = dict[str, Any]


def compile_case(model: nn.Module, x: Tensor, architectures: tuple[int, ...]) -> Case:
    """Programs for one row and for any number, and their inputs. `x` is `None` among those."""
    case: Case = {"programs": {}, "inputs": {}}
    for kind, example, shapes in (("one", x[:1], None), ("any", x, ({0: torch.export.Dim.AUTO},))):
        for architecture in architectures:
            program = husk.export(model, (example,), None, shapes, f"cuda:sm_{architecture}")
            (product,) = program.report().fused
            entry = program._example
            text = entry.emit("program").encode()
            case["programs"][kind, architecture] = _compress(text)
        objects = entry.match(_ambient.current(), [example, model])
        assert objects
        inputs = entry.find_inputs(objects)
        case["inputs"][kind] = [
            None if t is example else t.detach().as_subclass(Tensor) for t in inputs
        ]
    schemas = {op["schema"] for op in _walk(json.loads(text.splitlines()[1])) if "schema" in op}
    case["is_portable"] = all(re.fullmatch(r"aten::(?!.*for_cpu).*", name) for name in schemas)
    return case | {"format": product.format, "bits": product.bits}


def _compress(text: bytes) -> Tensor:
    return torch.frombuffer(bytearray(gzip.compress(text)), dtype=torch.uint8)


def _walk(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, (dict, list)):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _walk(child)


def make_check(model: nn.Module, x: Tensor, expected: Tensor, bound: float) -> Case:
    facts = {"x": x, "expected": expected.float(), "bound": bound, "rows": ROWS}
    return compile_case(model, x, (80,)) | facts


def make_gradient_check(model: Any, bound: float) -> Case:
    """The backward program of a product. It takes the weight's parts, and then a gradient."""
    x = torch.zeros(2, model.in_features, dtype=model.dtype, requires_grad=True)
    program = husk.export(model, (x,), None, ({0: torch.export.Dim.AUTO},), "cuda:sm_80")
    with torch.enable_grad():
        result = husk.testing.simulate(program, x)
        inputs = [*(part for part, _ in result.grad_fn.held.values()), None]
        result.sum().backward()
    (backward,) = result.grad_fn.gradients.backwards.values()
    text = _compress(backward.emit("program").encode())
    tangent = torch.randn(max(ROWS), result.size(1), dtype=model.dtype)
    return {
        "programs": {("one", 80): text, ("any", 80): text},
        "inputs": {"one": inputs, "any": inputs},
        "x": tangent,
        "expected": tangent.float() @ model.dequantize().float(),
        "bound": bound,
        "rows": ROWS,
        "is_portable": True,
    }


def make_timing(model: nn.Module, size: int) -> Case:
    case = compile_case(model, torch.zeros(2, size, dtype=torch.bfloat16), (80, 90))
    inputs = case["inputs"]["any"]
    samples = [t if t is None else (tuple(t.shape), t.flatten()[:SAMPLE].clone()) for t in inputs]
    return case | {"inputs": samples, "size": size}


def list_cases(size: int) -> dict[str, Callable[[], Case]]:
    """The formats are those of the tests."""
    sys.path.append(str(ROOT / "test" / "python"))
    cuda, libraries, support = map(__import__, ("cuda_formats", "libraries", "support"))

    def library(name: str) -> Case:
        quantize, dtype, _ = libraries.LIBRARIES[name]
        model, x = libraries.quantized(quantize, dtype), torch.randn(max(ROWS), 256, dtype=dtype)
        # A GPU may round a quantized activation the other way.
        bound = 1e-2 if "dynamic" in name else support.BOUNDS[dtype]
        return make_check(model, x, model(x), bound)

    def layout(name: str, is_lookup: bool) -> Case:
        model = cuda.Coded((37, 701), *cuda.LAYOUTS[name])
        x = torch.randint(37, (5,)) if is_lookup else torch.randn(max(ROWS), 701, dtype=model.dtype)
        expected = model(x) if is_lookup else model.exact(x)
        return make_check(model, x, expected, support.BOUNDS[model.dtype])

    def transposed(name: str) -> Case:
        model = cuda.Coded((165, 301), *cuda.LAYOUTS[name])
        return make_gradient_check(model, support.BOUNDS[model.dtype])

    def tiles() -> Case:
        layer, dense = cuda.tile_packed(43, 1100, 128)
        x = torch.randn(max(ROWS), 1100, dtype=cuda.BF16)
        return make_check(layer, x, x.double() @ dense.T + layer.bias, support.BOUNDS[x.dtype])

    def time_tiles() -> Case:
        weight = cuda.tile_packed(size, size, 128)[0].weight
        return make_timing(Opaque(weight.qdata, weight.scale_and_zero), size)

    def time_coded(levels: Any, group: int) -> Case:
        model = cuda.Coded((size, size), cuda.BF16, levels, group, (cuda.BF16, None, None))
        model.bias = None
        return make_timing(model, size)

    return {
        **{f"check-{name}": partial(library, name) for name in libraries.LIBRARIES},
        **{f"check-{name}": partial(layout, name, False) for name in cuda.LAYOUTS},
        **{f"check-rows_{name}": partial(layout, name, True) for name in cuda.LAYOUTS},
        **{f"check-transposed_{name}": partial(transposed, name) for name in cuda.LAYOUTS},
        "check-tile_packed": tiles,
        "time-tile_packed": time_tiles,
        "time-int4": lambda: time_coded(range(-8, 8), 128),
        "time-int8": lambda: time_coded(range(-128, 128), 0),
        "time-table4": lambda: time_coded(cuda.FP4, 64),
    }


class Opaque(nn.Module):
    """PyTorch's int4 product alone, without torchao's padding around it."""

    def __init__(self, codes: Tensor, planes: Tensor) -> None:
        super().__init__()
        self.codes, self.planes = codes, planes

    def forward(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x, self.codes, 128, self.planes)


def copy_sources(folder: Path) -> None:
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name)
    for path in (
        HERE / "CMakeLists.txt",
        HERE / "Operators.cpp",
        HERE / "run.py",
        ROOT / "LICENSE",
    ):
        shutil.copy(path, folder)
    # The machine with the GPU need not have this library, which is all headers.
    cache = (ROOT / ".build" / "dev" / "CMakeCache.txt").read_text()
    package = Path(cache.partition("nlohmann_json_DIR:PATH=")[2].partition("\n")[0])
    places = (parent / "include" / "nlohmann" for parent in package.parents)
    shutil.copytree(next(filter(Path.is_dir, places)), folder / "third_party/include/nlohmann")
    shutil.copy(ROOT / "third_party" / "Torch.cmake", folder / "third_party")


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/dev gpu-bundle", description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / ".build" / "gpu-bundle")
    parser.add_argument(
        "--only", type=re.compile, default="", help="a pattern for the cases' names"
    )
    parser.add_argument("--size", type=int, default=8192, help="N and K of the timed weights")
    arguments = parser.parse_args()
    folder: Path = arguments.folder.resolve()
    if folder.exists() and not (folder / "Operators.cpp").exists() and not _is_empty_folder(folder):
        parser.error(f"{folder} exists, and is no bundle")
    if arguments.size < 1024 or arguments.size % 1024:
        parser.error("the size must be a multiple of 1024")
    cases = {n: make for n, make in list_cases(arguments.size).items() if arguments.only.search(n)}
    if not cases:
        parser.error(f"no case is called like {arguments.only.pattern!r}")

    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, torch.no_grad():
        draft = Path(scratch, "bundle")
        copy_sources(draft)
        (draft / "cases").mkdir()
        for name, make in cases.items():
            torch.manual_seed(0)
            if (case := make()).pop("is_portable"):
                torch.save(case, draft / "cases" / f"{name}.pt")
                print(name, flush=True)
        if folder.exists():
            folder.rename(Path(scratch, "old"))
        draft.rename(folder)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"Wrote {size / 1e6:.1f} MB. On a machine with a GPU, run:\n  python3 {folder}/run.py")


def _is_empty_folder(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


if __name__ == "__main__":
    main()
