"""The programs compiled from one trace: one for each set of layouts that its weights have had."""

import copy
import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self, TypeVar

from husk._compiler import compile_module
from husk._gpus import apply_devices
from husk._layouts import describe_layout
from husk._native import native
from husk._options import Options
from husk._trace import Trace, syntax
from husk.errors import HuskError
from husk.report import Product, Report

#: For each quantized product, its entry in the module's `husk.layouts`.
Layouts = tuple[str, ...]
Result = TypeVar("Result")


@dataclasses.dataclass
class _Build:
    """A program with the kernels for one set of layouts."""

    layouts: Layouts
    boundary: dict[str, Any]
    executable: native.Executable


class Builds:
    """Compiles in two steps. The first program has no kernels and only measures the weights; the
    second has a kernel for each layout that the first found. Weights that change their layout
    later repeat the second step."""

    def __init__(self, trace: Trace, options: Options, source_line: str) -> None:
        self._text, self._source_line = trace.text, source_line
        self._options, self._gpu_refusal = apply_devices(
            trace.gpus, dataclasses.replace(options, optimizes=trace.has_data)
        )
        self._specialized, self._has_data = trace.specialized, trace.has_data
        self._weight_names = {name: facts.weight for name, facts in trace.facts.items()}
        self._start()

    def _start(self) -> None:
        self._build = self._compile(())
        self._builds: dict[Layouts, _Build] = {}
        #: All builds take and return the same.
        self.boundary = self._build.boundary
        products = self.boundary["products"]
        self._weights = [self._weight_names[product["source"][1]] for product in products]
        #: Why the GPU gets no kernels, if it has any use for them.
        self.refusal = self._gpu_refusal if products else None
        reason = self._gpu_refusal if self._has_data else "fake tensors have no values to pack"
        if products and reason:
            self._build = self._compile((syntax.string(reason),) * len(products))

    def make_backward(self, tangents: tuple[int, ...]) -> Self:
        """The programs of the backward pass, for gradients of the outputs `tangents`."""
        backward = copy.copy(self)
        backward._options = dataclasses.replace(self._options, tangents=tangents)
        backward._start()
        return backward

    @property
    def uses_gpu(self) -> bool:
        return bool(self._options.gpu) and self._has_data

    @property
    def target(self) -> str:
        return f"cuda:{self._options.gpu}" if self._options.gpu else "cpu"

    def call(
        self, method: Callable[[native.Executable, list[Any]], Result], inputs: list[Any]
    ) -> Result:
        """Calls `method` on the program that suits the weights among `inputs`."""
        build = self._build
        # An unfused weight needs no kernel, so this ends unless another thread keeps writing.
        for _ in range(8):
            try:
                result = method(build.executable, inputs)
            except native.LayoutsChanged as changed:
                build = self._build = self._rebuild(build, changed.args[0])
            else:
                self._builds.pop((), None)  # The one that only measures has done its job.
                return result
        raise HuskError(f"{self._source_line}: the weights keep changing while they are packed")

    def _rebuild(self, old: _Build, measurements: dict[int, tuple[str, str]]) -> _Build:
        entries = list(old.layouts or ["unit"] * len(old.boundary["products"]))
        for index, (layout, obstacle) in measurements.items():
            entries[index] = layout or f"#husk.obstacle<{syntax.string(obstacle)}>"
        layouts = tuple(entries)
        if layouts not in self._builds:
            self._builds[layouts] = self._compile(layouts)
        # The packed weights go with the last program that has used them.
        self._builds.setdefault(old.layouts, old)
        return self._builds[layouts]

    def _compile(self, layouts: Layouts) -> _Build:
        program = compile_module(self._module(layouts), "program", self._options, self._source_line)
        boundary = json.loads(program[: program.index(b"\n")])
        return _Build(layouts, boundary, native.Executable(program))

    def freeze(self, unfixed: set[int], reason: str) -> tuple[bytes, dict[str, Any], list[Product]]:
        """The program that takes the weights as they have been packed, its boundary and its
        products. Those that read one of the sources `unfixed` stay unfused, for `reason`."""
        layouts = tuple(
            syntax.string(reason) if unfixed.intersection(product.get("arguments", ())) else layout
            for product, layout in zip(self.boundary["products"], self._build.layouts, strict=False)
        )
        options = dataclasses.replace(self._options, freezes=True)
        program = compile_module(self._module(layouts), "program", options, self._source_line)
        end = program.index(b"\n")
        boundary = json.loads(program[:end])
        entries = [
            frozen if "reason" in frozen else live
            for frozen, live in zip(
                boundary["products"], self._build.boundary["products"], strict=True
            )
        ]
        return program[end:], boundary, self._list_products(entries)

    def desugar(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The boundary and the instructions of the program with nothing fused."""
        program = compile_module(
            self._module(()), "program", Options(fuses=False), self._source_line
        )
        boundary, instructions, _ = program.split(b"\n", 2)
        return json.loads(boundary), json.loads(instructions)["main"]

    def _list_products(self, entries: list[dict[str, Any]]) -> list[Product]:
        layouts = self._build.layouts or ("",) * len(entries)
        return list(map(_make_product, self._weights, entries, layouts))

    def _module(self, layouts: Layouts) -> str:
        entries = ",".join(f"\n    {entry}" for entry in layouts)
        attributes = f" attributes {{husk.layouts = [{entries}]}}" if layouts else ""
        return f"module{attributes} {{\n{self._text}\n}}\n"

    def emit(self, stage: str) -> str:
        """The traced module, or what `husk-compile --emit` makes of it."""
        # Fake weights can't be measured, but what has been recognized can be shown.
        module = self._module(self._build.layouts if self._has_data else ())
        if stage == "traced":
            return module
        return compile_module(module, stage, self._options, self._source_line).decode()

    def report(self) -> Report:
        build = self._build
        products = self._list_products(build.boundary["products"])
        return Report(
            [product for product in products if product.kernel],
            [product for product in products if not product.kernel],
            build.executable.packed_bytes(),
            specialized=self._specialized,
        )


def _make_product(name: str, entry: dict[str, Any], layout: str) -> Product:
    """`entry` is what the compiler reports, and `layout` the attribute that it was given."""
    rows, columns = entry["shape"]
    product = Product(name, (rows, columns), entry["line"], entry["kind"])
    if "kernel" in entry:
        described, bits = describe_layout(layout, columns)
        return dataclasses.replace(product, format=described, bits=bits, kernel=entry["kernel"])
    if "reason" not in entry:
        return dataclasses.replace(product, reason="the program has not been called yet")
    problem, _, advice = entry["reason"].partition("; ")
    reason = f"{problem}, at {entry['op']} ({entry['op_line']})" + f"; {advice}" * bool(advice)
    return dataclasses.replace(product, reason=reason, op=entry["op"], op_source=entry["op_line"])
