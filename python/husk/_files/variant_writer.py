"""Describes one trace for the manifest of a .husk file."""

import dataclasses
import os
import warnings
from typing import Any

import torch

from husk._base import dtypes, obstacles, schema
from husk._base.schema import SourceKind
from husk._driver.builds import Uses
from husk._driver.products import describe_product
from husk._files.contents import Contents, identify_storage
from husk._files.effects import find_effects
from husk._files.encoding import Encoder, Result, make_plain
from husk._files.supply import Copies
from husk._files.variants import Variant
from husk.errors import HuskWarning, UnsupportedError


@dataclasses.dataclass
class Written:
    #: It lacks the name of its `code`.
    variant: schema.Variant
    code: bytes
    #: An entry point takes these from its first variant.
    returns: Any
    outputs: tuple[schema.Output, ...]
    report: tuple[schema.ReportRow, ...]


class VariantWriter:
    """It adds the tensors that the variant needs to `contents`."""

    def __init__(self, variant: Variant, contents: Contents, changing: set[int]) -> None:
        self._variant, self._contents, self._trace = variant, contents, variant.trace
        self._positions = {id(tensor): at for at, tensor in enumerate(variant.inputs.values())}
        self._paths = variant.list_paths()
        self._unfixed = changing | set(map(identify_storage, variant.inputs.values()))

    def write(self, packed: Copies) -> Written:
        variant = self._variant
        program, uses = self._freeze()
        boundary, arguments = program.boundary, []
        for source in boundary.sources:
            if source.kind is schema.ReferenceKind.PACKED:
                stored = self._contents.add_packed(packed[source.number], uses[source.number][0])
                arguments.append(schema.Source(kind=SourceKind.STORED, stored=stored))
            else:
                arguments.append(self._locate(self._trace.objects[source.name]))
        effects = find_effects(boundary, self._trace, [*variant.inputs.values()])
        encoder = Encoder()
        returns = encoder.encode(effects.returned, "output")
        written = (arguments[position] for position in boundary.written)
        described = schema.Variant(
            shapes=tuple(schema.Shape(sizes=tuple(sizes)) for sizes in variant.shapes),
            conditions=self._describe_conditions(),
            arguments=tuple(arguments),
            written=tuple(own.position for own in written if own.kind is SourceKind.INPUT),
            outputs=tuple(map(self._assign, encoder.tensors, encoder.tensors.values())),
            updates=tuple(self._assign(self._locate(a).stored, b) for a, b in effects.updates),
            suits_graph=boundary.suits_graph and not effects.updates,
        )
        outputs = tuple(
            schema.Output(
                name=n, type=boundary.results[v.index].type if type(v) is Result else None
            )
            for n, v in encoder.tensors.items()
        )
        report = tuple(_describe_row(name, use) for name, use in uses)
        return Written(described, program.executable, returns, outputs, report)

    def _freeze(self) -> tuple[schema.Compiled, Uses]:
        builds, sources = self._variant.builds, self._variant.get_sources()
        unfixed = {at for at, own in enumerate(sources) if identify_storage(own) in self._unfixed}
        for guard in builds.boundary.value_guards:
            if guard.is_random or unfixed.intersection(guard.arguments):
                message = f"husk: the saved program will refuse a call unless {guard.message}"
                warnings.warn(message, HuskWarning, stacklevel=2)
        program, uses = builds.freeze(unfixed)
        for name, use in uses:
            if use.obstacle and use.obstacle.cause is schema.Cause.NOT_FIXED and not use.kernel:
                reason = obstacles.explain(use.obstacle).problem
                message = f"husk: {use.line}: {name} runs unfused, since {reason}"
                warnings.warn(message, HuskWarning, stacklevel=2)
                break
        return program, uses

    def _describe_conditions(self) -> schema.Conditions:
        trace, inputs = self._trace, list(map(id, self._variant.inputs.values()))
        device, autocast = "cuda" if trace.gpus else "cpu", schema.DType.ABSENT
        if torch.is_autocast_enabled(device):
            autocast = dtypes.from_torch(torch.get_autocast_dtype(device))
        strided = {id(trace.objects[name]) for name in trace.uses_strides}
        return schema.Conditions(
            autocast=autocast,
            contiguous=tuple(
                n for n, own in enumerate(inputs) if own in strided or trace.uses_offsets
            ),
            uses_offsets=trace.uses_offsets,
            identities=tuple(map(inputs.index, inputs)) if trace.compares_identities else (),
        )

    def _assign(self, name: str, value: Any) -> schema.Assignment:
        return schema.Assignment(name=name, source=self._locate(value))

    def _locate(self, value: Any) -> schema.Source:
        if type(value) is Result:
            return schema.Source(kind=SourceKind.RESULT, position=value.index)
        if id(value) in self._positions:
            return schema.Source(kind=SourceKind.INPUT, position=self._positions[id(value)])
        path = self._paths.get(id(value), "")
        if self._trace.uses_offsets and make_plain(value).storage_offset():
            raise UnsupportedError(f"the program uses the storage offset of {path}; clone it first")
        return schema.Source(kind=SourceKind.STORED, stored=self._contents.add(value, path))


def _describe_row(name: str, use: schema.WeightUse) -> schema.ReportRow:
    """Without the folders of this machine."""
    line, op_line = os.path.basename(use.line), os.path.basename(use.op_line)
    product = describe_product(name, dataclasses.replace(use, line=line, op_line=op_line))
    fields = {key: value for key, value in vars(product).items() if value and key != "shape"}
    return schema.ReportRow(rows=use.rows, columns=use.columns, **fields)
