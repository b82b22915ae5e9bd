"""Traces a program for each kind of size that its signature allows."""

import contextlib
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from husk._base.internals import exporting, pytree
from husk._base.native import native
from husk._base.objects import copy_bits
from husk._calling.signature import Range, Signature
from husk._driver.builds import Builds
from husk._files.classes import Classes
from husk._files.decoding import Decoder
from husk._files.encoding import Encoder, make_plain
from husk._trace import Trace
from husk.errors import HuskError, HuskWarning, UnsupportedError

#: The most combinations of sizes that are tried, and the most elements of one input in them.
_MAX_CORNERS, _MAX_ELEMENTS = 1024, 1 << 24
#: A size that nothing is likely to treat apart, and the pieces that the runtime cuts a prompt into.
_GENERAL, _PIECES = 3, (8, 16, 32, 64, 128, 256, 512)
CompileFor = Callable[[list[Any]], tuple[Trace, Builds]]


@dataclasses.dataclass
class Variant:
    trace: Trace
    builds: Builds
    #: What it was traced with, by name; those with data of their own.
    inputs: dict[str, torch.Tensor]
    #: For each input, its sizes, with -1 for any.
    shapes: list[list[int]]

    def get_sources(self) -> list[Any]:
        return [self.trace.objects[source.name] for source in self.builds.boundary.sources]

    def list_paths(self) -> dict[int, str]:
        """How the user would name each traced object, by its `id`."""
        return {id(v): self.trace.facts[name].path for name, v in self.trace.objects.items()}

    def list_arguments(self, inputs: dict[str, torch.Tensor] | None = None) -> list[torch.Tensor]:
        """What its program takes, with `inputs` in the place of its own."""
        replaced = {id(self.inputs[name]): tensor for name, tensor in (inputs or {}).items()}
        return [make_plain(replaced.get(id(source), source)) for source in self.get_sources()]

    def accepts(self, inputs: dict[str, torch.Tensor]) -> bool:
        for tensor, shape in zip(inputs.values(), self.shapes, strict=True):
            sizes = make_plain(tensor).shape
            if any(expected not in (size, -1) for size, expected in zip(sizes, shape, strict=True)):
                return False
        try:
            self.builds.pack(self.list_arguments(inputs), set())
        except native.NotApplicable:
            return False
        return True


class Examples:
    """Copies of a program's example, with contiguous tensors of other sizes."""

    def __init__(self, signature: Signature, arguments: list[Any]) -> None:
        encoder = Encoder(is_signature=True)
        self.labels = signature.labels
        self.trees = list(map(encoder.encode, arguments, signature.labels))
        self.classes = encoder.classes
        self.tensors = {name: make_plain(tensor) for name, tensor in encoder.tensors.items()}
        #: For each input, the first that is the same tensor.
        first: dict[int, str] = {}
        self.twins = {name: first.setdefault(id(t), name) for name, t in encoder.tensors.items()}
        #: For each input, its sizes.
        self.sizes: dict[str, list[int | Range]] = {
            name: list(tensor.shape) for name, tensor in self.tensors.items()
        }
        names = iter(encoder.tensors.items())
        for leaf, sizes in zip(pytree.tree_leaves(arguments), signature.list_sizes(), strict=True):
            if any(leaf is tensor for tensor in encoder.tensors.values()):
                self.sizes[next(name for name, tensor in names if tensor is leaf)] = sizes
            elif any(isinstance(size, Range) for size in sizes):
                raise UnsupportedError(
                    f"the sizes of a {type(leaf).__name__} can't vary in a saved program; "
                    "pass its inner tensors instead"
                )

    def list_corners(self) -> Iterator[dict[str, int]]:
        """Sizes by their labels. PyTorch treats 1 apart, and code often a limit."""
        choices: dict[str, list[int]] = {}
        for name, sizes in self.sizes.items():
            for actual, size in zip(self.tensors[name].shape, sizes, strict=True):
                if isinstance(size, Range):
                    fits = size.high * self.tensors[name].numel() <= _MAX_ELEMENTS * actual
                    general = actual if actual > 1 else max(size.low, _GENERAL)
                    wanted = [general, 1, 2, size.low, *[size.high] * fits]
                    allowed = (int(n) for n in wanted if max(size.low, 1) <= n <= size.high)
                    choices.setdefault(size.label, list(dict.fromkeys(allowed)))
        corners = itertools.product(*choices.values())
        return (dict(zip(choices, c, strict=True)) for c in itertools.islice(corners, _MAX_CORNERS))

    def vary(self, corner: dict[str, int], factor: int) -> list[dict[str, int]]:
        """`corner`, with each size in turn times `factor`, where its range has that."""
        ranges = {s.label: s for own in self.sizes.values() for s in own if isinstance(s, Range)}
        return [
            corner | {label: factor * corner[label]}
            for label, size in ranges.items()
            if size.low <= factor * corner[label] < size.high
        ]

    def resize(self, corner: dict[str, int]) -> dict[str, torch.Tensor] | None:
        resized = {}
        for name, tensor in self.tensors.items():
            shape = [corner[s.label] if isinstance(s, Range) else s for s in self.sizes[name]]
            if torch.Size(shape).numel() > max(_MAX_ELEMENTS, 9 * tensor.numel()):
                return None
            for dim, (size, actual) in enumerate(zip(shape, tensor.shape, strict=True)):
                if size != actual and tensor.numel():
                    tensor = tensor.index_select(
                        dim, torch.arange(size, device=tensor.device) % actual
                    )
            resized[name] = copy_bits(tensor.new_zeros(shape), self.tensors[name])
            if tensor.numel() and all(shape):
                resized[name].copy_(tensor)
        return resized

    def describe(self, arguments: list[Any]) -> tuple[dict[str, torch.Tensor], list[list[int]]]:
        """The `inputs` and the `shapes` of the variant for what `build` gave."""
        encoder = Encoder(is_signature=True)
        for argument, label in zip(arguments, self.labels, strict=True):
            encoder.encode(argument, label)
        pairs = (
            zip(make_plain(t).shape, self.sizes[n], strict=True) for n, t in encoder.tensors.items()
        )
        return encoder.tensors, [
            [-1 if isinstance(size, Range) and actual > 1 else actual for actual, size in own]
            for own in pairs
        ]

    def build(self, tensors: dict[str, torch.Tensor]) -> list[Any]:
        device = next((tensor.device for tensor in tensors.values()), torch.device("cpu"))
        return list(
            map(
                Decoder(tensors, Classes(self.classes.values()), device).decode,
                self.trees,
                self.labels,
            )
        )


class _Compiler:
    """A saved program can't trace again when a value that Python has read changes. Libraries have
    paths that read none, which they take while PyTorch says that it is exporting."""

    def __init__(self, compile_for: CompileFor, reads_values: bool) -> None:
        self._compile_for, self._is_exporting = compile_for, reads_values

    def compile(self, arguments: list[Any]) -> tuple[Trace, Builds]:
        is_exporting = self._is_exporting or torch.compiler.is_exporting()
        with exporting() if is_exporting else contextlib.nullcontext():
            trace, builds = self._compile_for(arguments)
        if is_exporting or not (builds.boundary.value_guards or trace.specialized):
            return trace, builds
        self._is_exporting = True
        return self.compile(arguments)


def find_variants(
    examples: Examples, compile_for: CompileFor, reads_values: bool
) -> Iterator[Variant]:
    """The first is the one for general sizes, and for inputs that are all different tensors."""
    compiler, can_tell = _Compiler(compile_for, reads_values), False
    for variant in _cover_sizes(examples, compiler, {}):
        can_tell |= variant.trace.compares_identities
        yield variant
    twins = {
        n: own for n, own in examples.twins.items() if examples.sizes[n] == examples.sizes[own]
    }
    if can_tell and any(name != own for name, own in twins.items()):
        yield from _cover_sizes(examples, compiler, twins)


def find_pieces(
    examples: Examples, compile_for: CompileFor, rows: int, longest: int
) -> Iterator[Variant]:
    """For an entry point that appends up to `longest` tokens to up to `rows` sequences. The runtime
    cuts what no variant takes, so code that loops over tokens or chunks needs only a few traces."""
    compiler = _Compiler(compile_for, reads_values=True)
    variants: list[Variant] = []
    labels = [getattr(size, "label", "") for size in next(iter(examples.sizes.values()))]

    def add(*sizes: int) -> bool:
        tensors = examples.resize(dict(zip(labels, sizes, strict=True)))
        if tensors is None or any(variant.accepts(tensors) for variant in variants):
            return False
        if rows > 1:
            *_, numbers = tensors.values()
            torch.arange(len(numbers), out=numbers)
        arguments = examples.build(tensors)
        trace, builds = compiler.compile(arguments)
        _check(trace)
        inputs, shapes = examples.describe(arguments)
        fixed = [list(tensor.shape) for tensor in tensors.values()]
        variants.append(Variant(trace, builds, inputs, fixed if trace.specialized else shapes))
        return True

    if rows > 1:  # The first gives the sizes of the outputs.
        add(min(_GENERAL, rows), 1)
    add(1, min(_GENERAL, longest))
    add(1, 1)
    add(rows, 1)
    any(add(1, length) for length in _PIECES if length <= longest)
    return iter(variants)


def _check(trace: Trace) -> None:
    if trace.readings.has_open_sizes:
        raise UnsupportedError("in a saved program, no size can depend on the data")
    if not trace.has_data:
        raise UnsupportedError("a program with fake tensors has no weights to save")


def _cover_sizes(
    examples: Examples, compiler: _Compiler, twins: dict[str, str]
) -> Iterator[Variant]:
    corners = list(examples.list_corners())
    variants: list[Variant] = []
    refusals: list[Exception] = []
    doubled, empty = examples.vary(corners[0], 2), examples.vary(corners[0], 0)
    for corner in [*corners, *doubled, *empty]:
        tensors = examples.resize(corner)
        if tensors is None or any(variant.accepts(tensors) for variant in variants):
            continue
        arguments = examples.build({name: tensors[twins.get(name, name)] for name in tensors})
        try:
            trace, builds = compiler.compile(arguments)
            if trace.specialized:
                raise UnsupportedError(f"the program's sizes can't vary, since {trace.specialized}")
        except Exception as error:
            if isinstance(error, (HuskError, HuskWarning)) and corner not in empty:
                raise
            refusals.append(error)  # The model itself does not take these sizes.
            continue
        _check(trace)
        if corner in doubled and corner not in corners:
            message = f"husk: the model needs a trace of its own for {corner}, and so perhaps for "
            message += "other sizes, which the saved program will refuse"
            warnings.warn(message, HuskWarning, stacklevel=2)
        variants.append(Variant(trace, builds, *examples.describe(arguments)))
        yield variants[-1]
    if not variants:
        message = f"the model raises {refusals[0]!r} on a copy of its example"
        raise UnsupportedError(message) from refusals[0]
