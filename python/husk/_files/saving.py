"""Writes programs to a .husk file."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from husk._files.contents import Contents, identify_storage
from husk._files.effects import find_effects
from husk._files.encoding import Encoder, Result, make_plain
from husk._files.variants import Examples, Variant
from husk._native import native
from husk._signature import Range
from husk._trace import syntax
from husk.errors import HuskWarning, UnsupportedError
from husk.report import Product

_UNFIXED = "the weight is an input or is written to, and a saved program packs its weights once"


@dataclasses.dataclass
class EntryPoint:
    examples: Examples
    variants: list[Variant]
    #: If each call appends tokens to the state: how many that has room for.
    context: int | None = None
    #: The inputs that are zeros if a call leaves them out.
    optional: tuple[str, ...] = ()


def write_programs(
    entries: Mapping[str, EntryPoint], path: Path, attachments: Mapping[str, bytes]
) -> None:
    variants = [variant for entry in entries.values() for variant in entry.variants]
    if len(targets := {variant.builds.target for variant in variants}) > 1:
        raise UnsupportedError(f"one file has one target, not {' and '.join(sorted(targets))}")
    changing = {identify_storage(tensor) for v in variants for tensor in _list_changed(v)}
    contents = Contents(changing)
    described = [
        {
            "name": name,
            "inputs": [
                spec | ({"optional": True} if spec["name"] in entry.optional else {})
                for spec in _describe_inputs(entry.examples)
            ],
            "parameters": list(zip(entry.examples.labels, entry.examples.trees, strict=True)),
            "variants": [
                _Writer(variant, contents, changing).write() for variant in entry.variants
            ],
        }
        | ({"context": entry.context} if entry.context else {})
        for name, entry in entries.items()
    ]
    for entry in described:
        _merge_variants(entry, contents)
    for name, data in attachments.items():
        contents.attach(name, data)
    manifest = {"target": targets.pop(), "entries": described, "zeros": contents.take_zeros()}
    manifest |= {"state": contents.state, "packed": contents.packed}
    native.ProgramFile.write(path, json.dumps(manifest), contents.tensors)


def _list_changed(variant: Variant) -> list[torch.Tensor]:
    sources = variant.get_sources()
    written = [sources[position] for position in variant.builds.boundary["capture"]["written"]]
    effects = find_effects(variant.builds.boundary, variant.trace, [*variant.inputs.values()])
    return written + [old for old, _ in effects.updates]


def _describe_inputs(examples: Examples) -> list[dict[str, Any]]:
    def describe(size: int | Range) -> Any:
        if isinstance(size, int):
            return size
        limit = {"max": int(size.high)} if size.high < 2**62 else {}
        return {"name": size.label, "min": int(size.low), **limit}

    return [
        {"name": name, "dtype": syntax.dtype(tensor.dtype), "shape": [*map(describe, sizes)]}
        | {
            bit: True
            for bit, is_set in (("conj", tensor.is_conj()), ("neg", tensor.is_neg()))
            if is_set
        }
        for (name, tensor), sizes in zip(
            examples.tensors.items(), examples.sizes.values(), strict=True
        )
    ]


def _merge_variants(entry: dict[str, Any], contents: Contents) -> None:
    """Moves what is the same for all sizes up to the entry point."""

    def unify(general: Any, own: Any, outputs: dict[str, Any]) -> None:
        if type(general) is dict and "number" in general and type(own) in (bool, int, float):
            # With its sizes fixed, this variant has a constant in the place of a result.
            constant = torch.tensor(own, dtype=torch.float64 if type(own) is float else None)
            outputs[general["number"]] = {"stored": contents.add(constant, "constant")}
        elif type(general) is type(own) is dict and "size" in own and "items" in general:
            unify(general["items"], own["size"], outputs)
        elif type(general) is type(own) is dict and general.keys() == own.keys():
            for key in general:
                unify(general[key], own[key], outputs)
        elif type(general) is type(own) is list and len(general) == len(own):
            for pair in zip(general, own, strict=True):
                unify(pair[0], pair[1], outputs)
        elif general != own:
            raise UnsupportedError(
                f"what {entry['name']!r} returns is nested differently for different sizes; "
                "narrow dynamic_shapes, or save an entry point for each"
            )

    for variant in list(entry["variants"]):
        general = entry.setdefault("returns", variant["returns"])
        try:
            unify(general, variant["returns"], variant["outputs"])
        except UnsupportedError:
            if not any(0 in shape for shape in variant["shapes"]):
                raise
            # Few callers need empty inputs, so only those calls are refused.
            entry["variants"].remove(variant)
            del contents.tensors[variant["code"]]
        for field in ("returns", "output_types", "products"):
            entry.setdefault(field, variant.pop(field))


class _Writer:
    """Describes one variant, and adds what it needs to `contents`."""

    def __init__(self, variant: Variant, contents: Contents, changing: set[int]) -> None:
        self._variant, self._contents, self._trace = variant, contents, variant.trace
        self._positions = {id(tensor): at for at, tensor in enumerate(variant.inputs.values())}
        self._paths = variant.list_paths()
        self._unfixed = changing | set(map(identify_storage, variant.inputs.values()))

    def write(self) -> dict[str, Any]:
        variant, builds = self._variant, self._variant.builds
        packed, sources = variant.pack(variant.inputs), variant.get_sources()
        unfixed = {
            at for at, source in enumerate(sources) if identify_storage(source) in self._unfixed
        }
        for guard in builds.boundary["value_guards"]:
            if guard["random"] or unfixed.intersection(guard["arguments"]):
                message = f"husk: the saved program will refuse a call unless {guard['message']}"
                warnings.warn(message, HuskWarning, stacklevel=2)
        code, boundary, products = builds.freeze(unfixed, _UNFIXED)
        if lost := [product for product in products if _UNFIXED in (product.reason or "")]:
            message = f"husk: {lost[0].source}: {lost[0].name} runs unfused, since {_UNFIXED}"
            warnings.warn(message, HuskWarning, stacklevel=2)

        arguments = []
        for kind, name in boundary["sources"]:
            if kind == "packed":
                source = {"stored": self._contents.add_packed(packed[name], products[name].name)}
            else:
                source = self._locate(self._trace.objects[name])
            arguments.append(source)
        effects, encoder = (
            find_effects(boundary, self._trace, [*variant.inputs.values()]),
            Encoder(),
        )
        returns = encoder.encode(effects.returned, "output")
        written = (arguments[position] for position in boundary["capture"]["written"])
        types = boundary["result_types"]
        return {
            "code": self._contents.add_code(code),
            "shapes": variant.shapes,
            "conditions": self._describe_conditions(),
            "arguments": arguments,
            "written": [source["input"] for source in written if "input" in source],
            "outputs": {name: self._locate(value) for name, value in encoder.tensors.items()},
            "updates": [[self._locate(old), self._locate(new)] for old, new in effects.updates],
            "returns": returns,
            "output_types": {
                name: types[value.index] if type(value) is Result else None
                for name, value in encoder.tensors.items()
            },
            "products": list(map(_describe_product, products)),
        }

    def _describe_conditions(self) -> dict[str, Any]:
        trace, inputs = self._trace, list(map(id, self._variant.inputs.values()))
        device = "cuda" if trace.gpus else "cpu"
        is_cast = torch.is_autocast_enabled(device)
        strided = {id(trace.objects[name]) for name in trace.uses_strides}
        return {
            "autocast": syntax.dtype(torch.get_autocast_dtype(device)) if is_cast else None,
            "contiguous": [
                n for n, own in enumerate(inputs) if own in strided or trace.uses_offsets
            ],
            "offsets": trace.uses_offsets,
            "identities": list(map(inputs.index, inputs)) if trace.compares_identities else [],
        }

    def _locate(self, value: Any) -> dict[str, Any]:
        if type(value) is Result:
            return {"result": value.index}
        if id(value) in self._positions:
            return {"input": self._positions[id(value)]}
        path = self._paths.get(id(value), "")
        if self._trace.uses_offsets and make_plain(value).storage_offset():
            raise UnsupportedError(f"the program uses the storage offset of {path}; clone it first")
        return {"stored": self._contents.add(value, path)}


def _describe_product(product: Product) -> dict[str, Any]:
    """Without the folders of this machine."""
    fields = dataclasses.asdict(product)
    for place in filter(None, (product.source, product.op_source)):
        for name in ("source", "op_source", "reason"):
            fields[name] = fields[name] and fields[name].replace(place, os.path.basename(place))
    return fields
