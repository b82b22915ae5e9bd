"""One compiled trace, with the guard that says when it applies."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from husk._base import settings
from husk._base.internals import DisableTorchDispatch, DisableTorchFunction
from husk._base.native import native
from husk._calling.epilogue import Epilogue
from husk._calling.gradients import Gradients, Run
from husk._calling.graphs import Graphs, are_graphs_wanted
from husk._calling.guards import build_guard, read_guards
from husk._calling.simulation import make_driver
from husk._driver.builds import Builds
from husk._driver.options import Options
from husk._trace import Trace
from husk._trace.facts import Facts
from husk._trace.tensors import has_dispatch


class Guarded:
    """The calls that look like the traced one."""

    def __init__(
        self, trace: Trace, ambient: settings.Ambient, checks: dict[str, Facts], wanted: list[str]
    ) -> None:
        self._ambient, self._captured, self._probes = ambient, trace.captured, trace.probes
        self._property_guards = [
            (own, trace.facts[own.symbol].path) for own in trace.property_guards
        ]
        self._guard, names = build_guard(
            checks, wanted + [own.symbol for own in trace.property_guards]
        )
        self._paths = [trace.facts[name].path or "the model" for name in names]

    def match(self, ambient: settings.Ambient, arguments: list[Any]) -> list[Any] | None:
        """The wanted objects, if the call is one of them."""
        if ambient != self._ambient or (self._probes and not all(p.holds() for p in self._probes)):
            return None
        objects = self._guard.match(arguments + self._captured)
        return None if objects is None or self._find_changed_property(objects) else objects

    def _find_changed_property(self, objects: list[Any]) -> str | None:
        """Takes the tensors of the property guards off the end of `objects`."""
        for guard, path in reversed(self._property_guards):
            if not guard.holds(objects.pop()):
                return f"{path} changed in its {guard.name}"
        return None

    def mismatch(self, ambient: settings.Ambient, arguments: list[Any]) -> str | None:
        """Why it is not."""
        for name, then, now in zip(ambient._fields, self._ambient, ambient, strict=True):
            if then != now:
                return f"PyTorch's {name} setting changed"
        if failure := self._guard.explain(arguments + self._captured):
            return f"{self._paths[failure[0]]} changed in {failure[1]}"
        if probe := next((probe for probe in self._probes if not probe.holds()), None):
            return f"{probe.path} changed in its contents"
        objects = self._guard.match(arguments + self._captured)
        return None if objects is None else self._find_changed_property(objects)


class Fallback(Guarded):
    """Calls that are known not to compile."""

    def __init__(self, trace: Trace, ambient: settings.Ambient) -> None:
        super().__init__(trace, ambient, trace.facts, [])


class Specialization(Guarded):
    def __init__(
        self,
        trace: Trace,
        ambient: settings.Ambient,
        options: Options,
        source_line: str,
        warn: Callable[[str], None],
    ) -> None:
        builds = self._builds = Builds(trace, options, source_line)
        self.refusal, self.target = builds.refusal, builds.target
        self.reads_values = bool(builds.boundary.value_guards)
        self._run: Run = native.Executable.run
        if builds.uses_gpu and (
            options.captures or (builds.boundary.suits_graph and are_graphs_wanted())
        ):
            self._run = Graphs(
                builds.boundary.capture_obstacle,
                lambda reason: warn(f"{source_line}: it runs without a CUDA graph, since {reason}"),
                options.captures,
            ).run
        self.emit, self.report, self.list_uses = builds.emit, builds.report, builds.list_uses
        self._epilogue = Epilogue(builds.boundary, trace)
        self._sources = [source.name for source in builds.boundary.sources]
        #: The sources whose own storage the program uses, past their `__torch_dispatch__`.
        self._direct = [
            position
            for position, name in enumerate(self._sources)
            if has_dispatch(trace.facts[name].cls) and native.has_data(trace.objects[name])
        ]
        self.undifferentiated = trace.undifferentiated
        self._gradients, trained = None, []
        if traced := trace.differentiation:
            self._gradients, trained = Gradients(builds, traced, source_line, warn), traced.inputs
        checks = read_guards(builds.boundary, trace)
        builds.forget_guards()
        super().__init__(trace, ambient, checks, self._sources + self._epilogue.objects + trained)

    def run(self, objects: list[Any], driver: native.Driver | None = None) -> Any:
        """Takes what `match` gave. Raises `NotApplicable` if a guard on sizes or values fails."""
        if self._builds.uses_gpu:
            driver = driver or make_driver()
        run = functools.partial(native.Executable.run, driver=driver) if driver else self._run
        inputs, end = self.find_inputs(objects), len(self._sources) + len(self._epilogue.objects)
        if self._gradients:
            results = self._gradients.call(run, inputs, objects[end:])
        else:
            results = self._builds.call(run, inputs)
        return self._epilogue.run(results, objects[len(self._sources) : end])

    def find_inputs(self, objects: list[Any]) -> list[Any]:
        """What the program takes, from what `match` gave."""
        return self._make_plain(objects[: len(self._sources)])

    def prepare(self, trace: Trace) -> None:
        """Packs the weights that `trace` saw and compiles their kernels. This runs nothing."""
        inputs = [trace.objects[name] for name in self._sources]
        self._builds.call(native.Executable.prepare, self._make_plain(inputs))

    def _make_plain(self, inputs: list[Any]) -> list[Any]:
        for position in self._direct:
            with DisableTorchFunction(), DisableTorchDispatch():
                inputs[position] = torch.ops.aten.alias.default(inputs[position])
        return inputs
