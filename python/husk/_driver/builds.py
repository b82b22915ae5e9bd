"""The programs compiled from one trace: one for each set of layouts that its weights have had."""

import copy
import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch

from husk._base import obstacles, schema
from husk._base.native import native
from husk._base.schema import Boundary, Cause, Measurement, Obstacle, WeightUse
from husk._driver.compiler import Measured, compile_module, compile_program
from husk._driver.gpus import apply_devices
from husk._driver.library_ops import list_library_ops
from husk._driver.options import Options
from husk._driver.products import describe_product
from husk._trace import Trace
from husk.errors import HuskError
from husk.report import Report

#: Each with the name of its weight.
Uses = list[tuple[str, WeightUse]]
Result = TypeVar("Result")


@dataclasses.dataclass
class _Build:
    """A program with the kernels for one set of layouts."""

    measured: Measured
    program: schema.Compiled
    executable: native.Executable

    @classmethod
    def of(cls, measured: Measured, program: schema.Compiled) -> Self:
        program = dataclasses.replace(program, boundary=_drop_guards(program.boundary))
        return cls(measured, program, native.Executable(program.executable))


class Builds:
    """Compiles in two steps. The first program has no kernels and only measures the weights; the
    second has a kernel for each layout that the first found. Weights that change their layout
    later repeat the second step."""

    def __init__(self, trace: Trace, options: Options, source_line: str) -> None:
        self._compressed = zlib.compress(f"module {{\n{trace.text}\n}}\n".encode(), 1)
        self._source_line = source_line
        self._options, self._gpu_refusal = apply_devices(
            trace.gpus, dataclasses.replace(options, optimizes=trace.has_data)
        )
        self._specialized, self._has_data = trace.specialized, trace.has_data
        self._model_bytes = trace.model_bytes
        self._weight_names = {
            name: facts.weight for name, facts in trace.facts.items() if facts.weight
        }
        self._start()

    def _start(self) -> None:
        program = compile_program(self._text, (), self._options, self._source_line)
        self._build = _Build.of((), program)
        self._builds: dict[Measured, _Build] = {}
        self._packed: Measured = ()
        #: All builds take and return the same. Only this has guards, until they are forgotten.
        self.boundary = program.boundary
        uses = self.boundary.weights
        self._weights = [self._weight_names.get(use.source, "") for use in uses]
        #: Why the GPU gets no kernels, if it has any use for them.
        self.refusal = None
        if uses and self._gpu_refusal:
            self.refusal = obstacles.explain(self._gpu_refusal).problem
        obstacle = self._gpu_refusal if self._has_data else Obstacle(cause=Cause.NO_VALUES)
        if uses and obstacle:
            refused = (Measurement(index=index, obstacle=obstacle) for index in range(len(uses)))
            self._build = self._compile(tuple(refused))

    def make_backward(self, tangents: tuple[int, ...]) -> Self:
        """The programs of the backward pass, for gradients of the outputs `tangents`."""
        backward = copy.copy(self)
        backward._options = dataclasses.replace(self._options, tangents=tangents)
        backward._start()
        backward.forget_guards()
        return backward

    def forget_guards(self) -> None:
        self.boundary = _drop_guards(self.boundary)

    @property
    def _text(self) -> str:
        return zlib.decompress(self._compressed).decode()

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
                found = native.decode(schema.Measurements, changed.args[0])
                build = self._build = self._rebuild(build, found.weights)
            else:
                self._builds.pop((), None)  # The one that only measures has done its job.
                return result
        raise HuskError(f"{self._source_line}: the weights keep changing while they are packed")

    def list_sites(self) -> set[int]:
        """The indices of the weights that `pack` takes."""
        return self._build.executable.list_sites()

    def pack(self, inputs: list[Any], sites: set[int]) -> dict[int, torch.Tensor]:
        """Packs some weights for `freeze`, and reads no others. Raises `NotApplicable` if the
        program does not take the sizes of `inputs`."""
        found, copies = self._build.executable.pack(inputs, sites)
        self._packed += native.decode(schema.Measurements, found).weights
        return copies

    def _rebuild(self, old: _Build, found: Measured) -> _Build:
        measured = _merge(old.measured, found)
        # The packed weights go with the last program that has used them.
        self._builds.setdefault(old.measured, old)
        if measured not in self._builds:
            self._builds[measured] = self._compile(measured)
        return self._builds[measured]

    def _compile(self, measured: Measured) -> _Build:
        program = compile_program(self._text, measured, self._options, self._source_line)
        return _Build.of(measured, program)

    def freeze(self, unfixed: set[int]) -> tuple[schema.Compiled, Uses]:
        """The program that takes the weights as they have been packed. Products that read one of
        the sources `unfixed` stay unfused."""
        self._build = self._rebuild(self._build, self._packed)
        lost = tuple(
            Measurement(index=index, obstacle=Obstacle(cause=Cause.NOT_FIXED))
            for index, use in enumerate(self.boundary.weights)
            if unfixed.intersection(use.arguments)
        )
        options = dataclasses.replace(self._options, freezes=True)
        measured = _merge(self._build.measured, lost)
        program = compile_program(self._text, measured, options, self._source_line)
        # It has no pack ops left to tell of the layouts.
        pairs = zip(self.list_uses(), program.boundary.weights, strict=True)
        return program, [(name, own if own.obstacle else live) for (name, live), own in pairs]

    def desugar(self) -> tuple[Boundary, schema.Function]:
        """The program with nothing fused."""
        program = compile_program(self._text, (), Options(fuses=False), self._source_line)
        return program.boundary, native.decode(schema.Executable, program.executable).main

    def emit(self, stage: str) -> str:
        """What `husk-compile --emit` makes of the trace."""
        # Fake weights can't be measured, but what has been recognized can be shown.
        measured = self._build.measured if self._has_data else ()
        output = compile_module(self._text, measured, stage, self._options, self._source_line)
        return output.decode()

    def list_uses(self) -> Uses:
        return list(zip(self._weights, self._build.program.boundary.weights, strict=True))

    def report(self) -> Report:
        products = [describe_product(name, use) for name, use in self.list_uses()]
        return Report(
            [product for product in products if product.kernel],
            [product for product in products if not product.kernel],
            self._build.executable.packed_bytes(),
            specialized=self._specialized,
            model_bytes=self._model_bytes,
            library_ops=list_library_ops(self._build.program.executable),
        )


def _drop_guards(boundary: Boundary) -> Boundary:
    """They are most of a large model's boundary."""
    return dataclasses.replace(boundary, guards=(), entries=())


def _merge(old: Measured, new: Measured) -> Measured:
    latest = {measurement.index: measurement for measurement in old + new}
    return tuple(latest[index] for index in sorted(latest))
