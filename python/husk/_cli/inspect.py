"""`husk inspect`."""

import argparse
import collections
import json
from typing import Any

import torch

from husk._cli import print_result
from husk._files.contents import ATTACHMENT, CODE, to_bytes
from husk._native import native
from husk._trace.syntax import DTYPES_BY_NAME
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
    manifest, tensors = json.loads(file.manifest), file.tensors
    codes = [
        json.loads(to_bytes(tensor).split(b"\n", 2)[1])
        for name, tensor in tensors.items()
        if name.startswith(CODE)
    ]
    roles = dict.fromkeys(manifest["packed"], "packed weights")
    roles |= dict.fromkeys(manifest["state"], "state")
    sizes: dict[str, int] = collections.Counter()
    for name, tensor in tensors.items():
        role = "code" if name.startswith(CODE) else "attachments" * name.startswith(ATTACHMENT)
        sizes[role or roles.get(name, "other parameters")] += tensor.nbytes
    products = {json.dumps(p): p for entry in manifest["entries"] for p in entry["products"]}
    return {
        "version": file.version,
        "target": manifest["target"],
        "cpu_features": sorted({feature for code in codes for feature in code["features"]}),
        "entries": list(map(_describe_entry, manifest["entries"])),
        "products": list(products.values()),
        "kernels": sorted({name for c in codes for name in (*c["kernels"], *c["gpu_kernels"])}),
        "state": manifest["state"],
        "zeroed_state_bytes": sum(
            torch.Size(zeros["shape"]).numel() * DTYPES_BY_NAME[zeros["dtype"]].itemsize
            for zeros in manifest["zeros"].values()
        ),
        "bytes": sizes,
    }


def _describe_entry(entry: dict[str, Any]) -> dict[str, Any]:
    def describe(name: str, spec: dict[str, Any] | None) -> dict[str, Any]:
        if not spec:
            return {"name": name}
        dtype = str(DTYPES_BY_NAME[spec["dtype"]]).removeprefix("torch.")
        return {"name": name, "dtype": dtype, "shape": spec["shape"]}

    outputs = entry["output_types"].items()
    return {
        "name": entry["name"],
        "inputs": [describe(spec["name"], spec) for spec in entry["inputs"]],
        "outputs": [
            describe(n, spec) for n, spec in outputs if not spec or spec["device"] != "meta"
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
        lines.append(f"  {entry['name']}({inputs}) -> {outputs}")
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
