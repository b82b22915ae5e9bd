"""Gives autograd one node for a compiled call, whose backward pass is a program too."""

import graphlib
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from husk._base import internals
from husk._base.internals import DisableTorchFunction
from husk._base.native import native
from husk._base.schema import ReferenceKind
from husk._driver.builds import Builds
from husk._driver.products import describe_product
from husk._trace.backward import Differentiation
from husk._trace.snapshot import FakeTensor
from husk._trace.tensors import has_dispatch
from husk.errors import HuskError

#: Runs a program on its arguments.
Run = Callable[[native.Executable, list[Any]], list[Any]]


class Gradients:
    def __init__(
        self, builds: Builds, traced: Differentiation, source_line: str, warn: Callable[[str], None]
    ) -> None:
        self._builds, self._traced, self._source_line = builds, traced, source_line
        self._warn = warn
        layout = builds.boundary.backward
        assert layout
        #: These are positions among the results of the forward program.
        self._outputs, self._saved = layout.outputs, layout.saved
        self._state = frozenset(layout.state)
        #: For each set of outputs that have got a gradient together.
        self.backwards: dict[tuple[int, ...], Builds] = {}
        self._gated = _order_related(traced)

    def call(self, run: Run, arguments: list[Any], inputs: Sequence[torch.Tensor]) -> list[Any]:
        """Runs the forward program. Its results then have a history that leads to `inputs`."""
        results: list[Any] = []
        outputs = list(_Program.apply(self, run, arguments, results, *inputs))
        for number in self._gated:
            output = self._traced.outputs[number]
            sources = [outputs[source] for source in output.sources]
            outputs[number] = _Gate.apply(self, output.is_shared, outputs[number], *sources)
        for position, output in zip(self._outputs, outputs, strict=True):
            results[position] = output
        return results

    def forward(self, ctx: Any, run: Run, arguments: list[Any], results: list[Any]) -> Any:
        results += self._builds.call(run, arguments)
        saved = [results[position] for position in self._saved]
        ctx.run, ctx.held = run, {}
        for number, (position, value) in enumerate(zip(self._saved, saved, strict=True)):
            # A hook that moved a frozen weight would have it packed again at every step.
            is_frozen = position in self._state and not getattr(value, "requires_grad", False)
            if is_frozen or not isinstance(value, torch.Tensor) or value.is_inference():
                ctx.held[number], saved[number] = (value, _get_version(value)), None
        ctx.save_for_backward(*saved)
        outputs = [results[position] for position in self._outputs]
        ctx.outputs = [(output.size(), output.dtype, output.device) for output in outputs]
        return tuple(
            _release(output, traced.is_shared)
            for output, traced in zip(outputs, self._traced.outputs, strict=True)
        )

    def backward(self, ctx: Any, arguments: list[Any], tangents: Sequence[Any]) -> list[Any]:
        present = tuple(number for number, tangent in enumerate(tangents) if tangent is not None)
        if torch.is_grad_enabled():
            self.refuse("a compiled backward pass can't be differentiated, as create_graph asks")
        for number, (value, version) in ctx.held.items():
            if _get_version(value) != version:
                self.refuse("a weight or a buffer has been written to since the forward pass")
            arguments[number] = value
        if not internals.task_keeps_graph():
            ctx.held = {}
        for tangent, (size, dtype, device) in zip(tangents, ctx.outputs, strict=True):
            if tangent is None:
                tangent = torch.zeros((), dtype=dtype, device=device).expand(size)
            arguments.append(self._make_plain(tangent))

        builds = self.backwards.get(present) or self._builds.make_backward(present)
        try:
            results = builds.call(ctx.run, arguments)
        except native.RolledBack as error:
            raise RuntimeError(str(error)) from None
        if present not in self.backwards:
            self.backwards[present] = builds
            self._warn_of_unfused(builds)
        return [
            results[own.number] if own.kind is ReferenceKind.RESULT else None
            for own in builds.boundary.returns
        ]

    def _make_plain(self, tangent: Any) -> torch.Tensor:
        if hasattr(tangent, "trigger_wait"):  # The result of a functional collective.
            tangent = tangent.trigger_wait()
        if tangent.layout != torch.strided:
            return tangent.to_dense()  # type: ignore[no-any-return]
        is_plain = not has_dispatch(type(tangent)) and (
            native.has_data(tangent) or not tangent.numel()
        )
        if not (is_plain or type(tangent) is FakeTensor):
            self.refuse("the gradient of a result is batched, or has a __torch_dispatch__")
        return tangent  # type: ignore[no-any-return]

    def _warn_of_unfused(self, backward: Builds) -> None:
        fused = {name for name, use in self._builds.list_uses() if use.kernel}
        unfused = ((name, use) for name, use in backward.list_uses() if not use.kernel)
        if slow := [describe_product(name, use) for name, use in unfused if name in fused]:
            self._warn(
                f"{slow[0].source}: {len(slow)} of the products with quantized weights run unfused "
                f"in the backward pass: for {slow[0].name}, {slow[0].reason}"
            )

    def refuse(self, reason: str) -> NoReturn:
        raise HuskError(
            f"{self._source_line}: {reason}; compile with options={{'gradients': 'eager'}}, which "
            "leaves the backward pass to PyTorch"
        )


class _Program(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, *arguments: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        with DisableTorchFunction():
            return gradients.forward(ctx, *arguments[:3])

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if all(tangent is None for tangent in tangents):
            return (None,) * len(ctx.needs_input_grad)
        saved = list(ctx.saved_tensors)  # For a checkpoint, this runs the user's code.
        with DisableTorchFunction():
            return None, None, None, None, *ctx.gradients.backward(ctx, saved, tangents)


class _Gate(torch.autograd.Function):
    """Where one result is computed from another, the gradient between them stays in the program.
    This node stands for the later one, and raises if anyone waits for that gradient."""

    @staticmethod
    def forward(
        ctx: Any, gradients: Gradients, is_shared: bool, output: torch.Tensor, *sources: Any
    ) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.sources = gradients, list(map(native.GradientEdge, sources))
        return _release(output, is_shared)

    @staticmethod
    def backward(ctx: Any, tangent: torch.Tensor | None) -> Any:
        if any(source.is_watched() for source in ctx.sources):
            ctx.gradients.refuse(
                "a hook, retain_grad or torch.autograd.grad asks for the gradient of one result "
                "with respect to another, which a compiled backward pass does not hand out"
            )
        return None, None, tangent, *[None] * len(ctx.sources)


def _release(output: torch.Tensor, is_shared: bool) -> torch.Tensor:
    """Autograd forbids a write to a view that a Function returns. That is needed only where
    something else shows the same memory."""
    return output if is_shared else output.detach()


def _get_version(value: Any) -> int | None:
    return (
        internals.get_version(value)
        if isinstance(value, torch.Tensor) and not value.is_inference()
        else None
    )


def _order_related(traced: Differentiation) -> list[int]:
    """The outputs that have sources or are one, each after its sources."""
    graph = {
        number: output.sources for number, output in enumerate(traced.outputs) if output.sources
    }
    return list(graphlib.TopologicalSorter(graph).static_order())
