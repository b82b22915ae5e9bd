"""`husk.export`, `husk.save` and `husk.explain`."""

import copy
import dataclasses
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from husk._base.internals import DisableTorchFunction, pytree
from husk._base.native import native
from husk._driver.compiler import STAGES
from husk._driver.gpus import apply_target
from husk._driver.options import Options
from husk._exported.module import export_variants
from husk._files.saving import EntryPoint, write_programs
from husk._files.supply import Supply
from husk._files.variants import Examples, Variant
from husk._frontend.exports import Export
from husk._frontend.jit import unwrap
from husk._frontend.survey import survey
from husk.errors import HuskError, UnsupportedError
from husk.report import Report


class Program:
    """A model compiled for inference. Make one with `husk.export`.

    It computes with the model's own tensors, and traces again if the model's attributes change.
    """

    def __init__(self, source: Export) -> None:
        self._source = source
        self._example = source.compiled.specialize([*source.arguments, source.model])

    def __deepcopy__(self, memo: dict[int, Any]) -> "Program":
        """It traces again, since guards know objects by their identity."""
        program = memo[id(self)] = object.__new__(Program)
        with torch.no_grad():
            model, arguments = copy.deepcopy((self._source.model, self._source.arguments), memo)
            Program.__init__(
                program, dataclasses.replace(self._source, model=model, arguments=arguments)
            )
        return program

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._flatten(args, kwargs)
        if _needs_gradient(arguments):
            raise HuskError(
                "an argument requires a gradient, and an exported program computes none; call it "
                'under torch.no_grad(), or use torch.compile(backend="husk")'
            )
        with torch.no_grad():
            return self._source.compiled([*arguments, self._source.model])

    def _simulate(
        self, driver: native.Driver, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if self._example.target == "cpu":
            raise HuskError("only a program that was exported for a CUDA target can be simulated")
        arguments = self._flatten(args, kwargs)
        with torch.set_grad_enabled(_needs_gradient(arguments)):
            return self._source.compiled.simulate([*arguments, self._source.model], driver)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        arguments = self._source.signature.flatten(args, kwargs)
        self._source.signature.check(arguments)
        return arguments

    def mlir(self, stage: str) -> str:
        """The program for the example, as text that `husk-opt` parses.

        `stage` is "traced", "desugared", "fused" or "kernels".
        """
        if stage not in STAGES:
            raise HuskError(
                f"unknown stage {stage!r}; the stages are {', '.join(map(repr, STAGES))}"
            )
        return self._example.emit(stage)

    def assembly(self) -> dict[str, str]:
        """The assembly, or the PTX, of each generated kernel, by name."""
        return dict(json.loads(self._example.emit("assembly")))

    def report(self) -> Report:
        """What `husk.explain` gives."""
        return self._example.report()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file that `husk.load` and `husk-run` run without the model."""
        save({"main": self}, path)

    def to_exported_program(self) -> torch.export.ExportedProgram:
        """The same computation as ATen ops on plain tensors, for ONNX, TorchScript or AOTInductor.

        An argument or a result of a subclass becomes its one tensor, or a dictionary of several.
        """
        with torch.no_grad():
            examples, variants = self._trace_apart()
            return export_variants(variants, examples, self._source.signature)

    def _trace_apart(self) -> tuple[Examples, Iterator[Variant]]:
        return self._source.trace_apart(self._example.reads_values)


def _needs_gradient(arguments: Any) -> bool:
    with DisableTorchFunction():
        return torch.is_grad_enabled() and pytree.tree_any_only(
            torch.Tensor, lambda tensor: tensor.requires_grad, arguments
        )


def export(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str = "cpu",
    *,
    options: Mapping[str, Any] | None = None,
) -> Program:
    """Compiles `model(*args, **kwargs)` for inference, and leaves the model as it was.

    `dynamic_shapes` is spelled as for `torch.export.export`, and `options` as for the backend.
    With a `target` such as "cuda:sm_90", tensors on the CPU stand for those on that GPU.
    Raises `UnsupportedError` for a model that Husk can't compile.
    """
    parsed = apply_target(target, Options.parse(options))
    if not isinstance(args, (tuple, list)):
        raise HuskError(f"args must be a tuple of arguments, not a {type(args).__name__}")
    with torch.no_grad():
        return Program(Export.of(model, tuple(args), dict(kwargs or {}), dynamic_shapes, parsed))


def save(
    programs: Mapping[str, Program],
    path: str | os.PathLike[str],
    *,
    attachments: Mapping[str, bytes] | None = None,
) -> None:
    """Writes several programs to one file, as entry points that share their weights and state.

    The tensors that any of them writes to are the state, which starts as it is now. `attachments`
    travel with the file, as a tokenizer might.
    """
    if not isinstance(programs, Mapping) or not programs:
        raise HuskError("save takes a dictionary from the names of entry points to programs")
    for name, program in programs.items():
        if not isinstance(name, str) or not name or not isinstance(program, Program):
            raise HuskError(f"the entry point {name!r} needs a name, and what husk.export gives")
    with torch.no_grad():
        traced = {name: program._trace_apart() for name, program in programs.items()}
        entries = {
            name: EntryPoint(own, list(variants)) for name, (own, variants) in traced.items()
        }
        write_programs(entries, Path(path), attachments or {}, Supply())


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Says which products with quantized weights in `model(*args, **kwargs)` get a fused kernel.

    The answer is for inference, unless an argument requires a gradient. A model that can't be
    compiled whole is run, to find the calls that are compiled on their own.
    """
    with torch.set_grad_enabled(_needs_gradient((args, kwargs))):
        return _explain(unwrap(model), args, kwargs)


def _explain(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], has_regions: bool = True
) -> Report:
    try:
        return Program(Export.of(model, args, kwargs, None, Options())).report()
    except UnsupportedError as error:
        report = Report([], [], fallback=str(error))
    if not has_regions:
        return report
    found = survey(model, args, kwargs)
    report.unfused.extend(found.products.values())
    for call in found.calls.values():
        name, is_module = call.name, isinstance(call.function, torch.nn.Module)
        own = _explain(call.function, call.args, call.kwargs, has_regions=is_module)
        for products, more in ((report.fused, own.fused), (report.unfused, own.unfused)):
            products += (
                dataclasses.replace(p, name=f"{name}.{p.name}" if is_module else name) for p in more
            )
        regions = [f"{name}.{inner}" for inner in own.regions] if own.fallback else [name]
        report = dataclasses.replace(
            report,
            packed_bytes=report.packed_bytes + own.packed_bytes,
            model_bytes=report.model_bytes + own.model_bytes,
            regions=report.regions + regions,
            library_ops=report.library_ops + own.library_ops,
        )
    return report
