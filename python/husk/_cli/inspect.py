"""`husk inspect`."""

import argparse
import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from husk._base import schema
from husk._base.dtypes import TO_TORCH
from husk._base.native import native
from husk._cli import print_result
from husk._files.contents import ATTACHMENT, CODE, to_bytes
from husk._files.manifest import list_products, read_manifest
from husk._files.saving import UNLIMITED
from husk.errors import FileError


def run(arguments: argparse.Namespace) -> int:
    file = native.ProgramFile(arguments.file, True)
    if arguments.verify and (damaged := file.find_damage()):
        raise FileError(f"{arguments.file} is damaged: the checksum fails for {', '.join(damaged)}")
    fields = _describe(file) | {"verified": arguments.verify}
    fields["bytes"]["file"] = arguments.file.stat().st_size
    print_result(arguments, fields, "\n".join(_spell(fields)))
    return 0


def _describe(file: native.ProgramFile) -> dict[str, Any]:
    manifest, tensors = read_manifest(file), file.tensors
    codes = [
        native.decode(schema.Executable, to_bytes(tensor))
        for name, tensor in tensors.items()
        if name.startswith(CODE)
    ]
    roles = dict.fromkeys(manifest.packed, "packed weights")
    roles |= dict.fromkeys(manifest.state, "state")
    sizes: dict[str, int] = collections.Counter()
    for name, tensor in tensors.items():
        role = "code" if name.startswith(CODE) else "attachments" * name.startswith(ATTACHMENT)
        sizes[role or roles.get(name, "other parameters")] += tensor.nbytes
    kernels = {kernel.name for code in codes for kernel in code.kernels}
    return {
        "version": file.version,
        "target": manifest.target,
        "cpu_features": sorted({feature for code in codes for feature in code.features}),
        "entries": list(map(_describe_entry, manifest.entries)),
        "products": list(map(dataclasses.asdict, list_products(manifest))),
        "kernels": sorted(kernels | {kernel.name for code in codes for kernel in code.gpu_kernels}),
        "state": manifest.state,
        "zeroed_state_bytes": sum(
            math.prod(own.type.shape) * TO_TORCH[own.type.dtype].itemsize for own in manifest.zeros
        ),
        "bytes": sizes,
    }


def _describe_entry(entry: schema.Entry) -> dict[str, Any]:
    def describe(name: str, dtype: schema.DType, shape: Iterable[Any]) -> dict[str, Any]:
        spelled = str(TO_TORCH[dtype]).removeprefix("torch.")
        return {"name": name, "dtype": spelled, "shape": list(shape)}

    def describe_size(size: schema.Dimension) -> Any:
        limit = {"max": size.most} if size.most != UNLIMITED else {}
        return {"name": size.name, "min": size.least, **limit} if size.name else size.least

    return {
        "name": entry.name,
        "inputs": [describe(i.name, i.dtype, map(describe_size, i.shape)) for i in entry.inputs],
        "outputs": [
            describe(own.name, own.type.dtype, own.type.shape) if own.type else {"name": own.name}
            for own in entry.outputs
            if not own.type or own.type.device != "meta"
        ],
    }


def _spell_tensor(tensor: dict[str, Any]) -> str:
    def spell(size: Any) -> str:
        if isinstance(size, int):
            return str(size) if size >= 0 else "?"
        return f"{size['name']}={size['min']}..{size.get('max', '')}"

    if "dtype" not in tensor:
        return str(tensor["name"])
    return f"{tensor['name']}: {tensor['dtype']}[{', '.join(map(spell, tensor['shape']))}]"


def _spell(fields: dict[str, Any]) -> list[str]:
    needs = f", with {' '.join(fields['cpu_features'])}" if fields["cpu_features"] else ""
    lines = [
        f"Format version {fields['version']}, for {fields['target']}{needs}",
        "",
        "Entry points",
    ]
    for entry in fields["entries"]:
        inputs, outputs = (", ".join(map(_spell_tensor, entry[k])) for k in ("inputs", "outputs"))
        lines.append(f"  {entry['name']}({inputs}) -> {outputs or 'nothing'}")
    if fields["state"]:
        zeroed = fields["zeroed_state_bytes"] / 1e6
        lines.append(f"  State: {len(fields['state'])} tensors; {zeroed:.1f} MB start as zeros")

    formats = collections.Counter(
        f"{p['kind']}: {p['format']}, {p['bits']:.3g} bits a weight ({p['kernel']})"
        if p["kernel"]
        else f"{p['kind']} unfused: {p['reason']}"
        for p in fields["products"]
    )
    lines += ["", "Formats", *(f"  {count:4} x {text}" for text, count in formats.most_common())]
    lines += ["", "Kernels", *(f"  {name}" for name in fields["kernels"])]
    lines += ["", "Sizes", *(f"  {n / 1e6:9.2f} MB {role}" for role, n in fields["bytes"].items())]
    return lines + ["", "All checksums hold."] * fields["verified"]
