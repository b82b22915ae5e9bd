"""Writes programs to a .husk file."""

import dataclasses
import enum
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from husk._base import dtypes, schema
from husk._base.native import native
from husk._calling.signature import Range
from husk._files.contents import Contents, identify_storage
from husk._files.effects import find_effects
from husk._files.supply import Supply
from husk._files.variant_writer import VariantWriter, Written
from husk._files.variants import Examples, Variant
from husk.errors import UnsupportedError

#: The most of a dimension that has no limit.
UNLIMITED = 2**63 - 1


class Role(enum.Enum):
    """What an entry point does to the tokens in the state."""

    PLAIN = enum.auto()
    APPENDS = enum.auto()
    RESTARTS = enum.auto()


@dataclasses.dataclass
class Tokens:
    """State that holds sequences of tokens."""

    context: int = 0
    sequences: int = 1
    #: Their lengths, if lowering one is all that it takes to forget the last tokens.
    lengths: torch.Tensor | None = None
    #: The tensors with sequences in their first dimension, and tokens in their third.
    histories: tuple[torch.Tensor, ...] = ()


@dataclasses.dataclass
class EntryPoint:
    examples: Examples
    variants: list[Variant]
    #: The inputs that are zeros if a call leaves them out.
    optional: tuple[str, ...] = ()
    role: Role = Role.PLAIN


def write_programs(
    entries: Mapping[str, EntryPoint],
    path: Path,
    attachments: Mapping[str, bytes],
    supply: Supply,
    tokens: Tokens | None = None,
) -> None:
    tokens = tokens or Tokens()
    variants = [variant for entry in entries.values() for variant in entry.variants]
    if len(targets := {variant.builds.target for variant in variants}) > 1:
        raise UnsupportedError(f"one file has one target, not {' and '.join(sorted(targets))}")
    changing = {identify_storage(tensor) for v in variants for tensor in _list_changed(v)}
    contents, packed = Contents(changing), iter(supply.pack(variants))
    described = tuple(
        _describe_entry(
            name,
            entry,
            [VariantWriter(v, contents, changing).write(next(packed)) for v in entry.variants],
            contents,
            tokens.context,
        )
        for name, entry in entries.items()
    )
    for name, data in attachments.items():
        contents.attach(name, data)
    contents.tensors = supply.complete(contents.tensors)
    manifest = schema.Manifest(
        target=targets.pop(),
        entries=described,
        zeros=contents.take_zeros(),
        state=tuple(contents.state),
        packed=tuple(contents.packed),
        sequences=tokens.sequences,
        lengths="" if tokens.lengths is None else contents.add(tokens.lengths, "lengths"),
        histories=tuple(
            contents.add(own, "history")
            for own in tokens.histories
            if identify_storage(own) in changing
        ),
    )
    native.ProgramFile.write(path, native.encode(manifest), contents.tensors)


def _list_changed(variant: Variant) -> list[torch.Tensor]:
    sources = variant.get_sources()
    written = [sources[position] for position in variant.builds.boundary.written]
    effects = find_effects(variant.builds.boundary, variant.trace, [*variant.inputs.values()])
    return written + [old for old, _ in effects.updates]


def _describe_entry(
    name: str, entry: EntryPoint, written: list[Written], contents: Contents, context: int
) -> schema.Entry:
    general, variants = written[0], []
    for own in written:
        try:
            numbers = dict(_find_fixed_numbers(general.returns, own.returns, name))
        except UnsupportedError:
            # Few callers need empty inputs, so only those calls are refused.
            if any(0 in shape.sizes for shape in own.variant.shapes):
                continue
            raise
        outputs = own.variant.outputs + tuple(_store_number(*n, contents) for n in numbers.items())
        code = contents.add_code(own.code)
        variants.append(dataclasses.replace(own.variant, code=code, outputs=outputs))
    examples = entry.examples
    return schema.Entry(
        name=name,
        inputs=tuple(_describe_input(entry, label) for label in examples.tensors),
        context=context * (entry.role is Role.APPENDS),
        restarts=entry.role is Role.RESTARTS,
        parameters=tuple(
            schema.Parameter(name=label, tree=json.dumps(tree))
            for label, tree in zip(examples.labels, examples.trees, strict=True)
        ),
        returns=json.dumps(general.returns),
        outputs=general.outputs,
        report=general.report,
        variants=tuple(variants),
    )


def _describe_input(entry: EntryPoint, name: str) -> schema.Input:
    def describe(size: int | Range) -> schema.Dimension:
        if isinstance(size, int):
            return schema.Dimension(least=size, most=size)
        most = int(size.high) if size.high < 2**62 else UNLIMITED
        return schema.Dimension(name=size.label, least=int(size.low), most=most)

    tensor = entry.examples.tensors[name]
    return schema.Input(
        name=name,
        dtype=dtypes.from_torch(tensor.dtype),
        shape=tuple(map(describe, entry.examples.sizes[name])),
        is_conj=tensor.is_conj(),
        is_neg=tensor.is_neg(),
        is_optional=name in entry.optional,
    )


def _find_fixed_numbers(general: Any, own: Any, entry: str) -> Iterator[tuple[str, Any]]:
    """With its sizes fixed, a variant may return a constant in the place of an output."""
    if type(general) is dict and "number" in general and type(own) in (bool, int, float):
        yield general["number"], own
    elif type(general) is type(own) is dict and "size" in own and "items" in general:
        yield from _find_fixed_numbers(general["items"], own["size"], entry)
    elif type(general) is type(own) is dict and general.keys() == own.keys():
        for key in general:
            yield from _find_fixed_numbers(general[key], own[key], entry)
    elif type(general) is type(own) is list and len(general) == len(own):
        for first, second in zip(general, own, strict=True):
            yield from _find_fixed_numbers(first, second, entry)
    elif general != own:
        raise UnsupportedError(
            f"what {entry!r} returns is nested differently for different sizes; "
            "narrow dynamic_shapes, or save an entry point for each"
        )


def _store_number(name: str, number: Any, contents: Contents) -> schema.Assignment:
    constant = torch.tensor(number, dtype=torch.float64 if type(number) is float else None)
    source = schema.Source(kind=schema.SourceKind.STORED, stored=contents.add(constant, "constant"))
    return schema.Assignment(name=name, source=source)
