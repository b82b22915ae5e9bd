"""Writes the Python classes for include/husk/Schema."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from environment import ROOT

TARGET = ROOT / "python/husk/_base/schema.py"
_HEAD = '''"""The tables of include/husk/Schema, as `native.decode` gives them.

`tools/dev update-generated` writes this file.
"""

from __future__ import annotations

import dataclasses
import enum
'''
_SCALARS = {"integer": "int = 0", "number": "float = 0.0", "boolean": "bool = False"}
_SCALARS |= {"string": 'str = ""'}


def _shorten(name: str) -> str:
    return name.rpartition("husk_schema_")[2]


def _spell_member(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()


def _spell_field(field: dict[str, Any], is_required: bool, types: dict[str, Any]) -> str:
    """Its annotation and its default."""
    if "anyOf" in field:
        return " | ".join(_shorten(member["$ref"]) for member in field["anyOf"])
    if name := _shorten(field.get("$ref", "")):
        if members := types[name].get("enum"):
            return f"{name} = {name}.{_spell_member(members[0])}"
        return name if is_required else f"{name} | None = None"
    if field["type"] != "array":
        return _SCALARS[field["type"]]
    if field["items"].get("maximum") == 255:
        return 'bytes = b""'
    return f"tuple[{_spell_field(field['items'], True, types).partition(' ')[0]}, ...] = ()"


def generate() -> str:
    with tempfile.TemporaryDirectory() as folder:
        root = ROOT / "include/husk/Schema/Husk.fbs"
        subprocess.run(["flatc", "--jsonschema", "-o", folder, root], check=True)
        definitions = json.loads(Path(folder, "Husk.schema.json").read_text())["definitions"]
    types = {_shorten(name): own for name, own in definitions.items()}
    lines = [_HEAD]
    for name, own in types.items():
        if "enum" not in own:
            lines += ["@dataclasses.dataclass(frozen=True, kw_only=True)", f"class {name}:"]
            fields = own["properties"]
            lines += [
                f"    {key}: {_spell_field(field, key in own.get('required', ()), types)}"
                for key, field in fields.items()
                if "anyOf" not in fields.get(key.removesuffix("_type"), ()) or "anyOf" in field
            ] or ["    pass"]
        elif own["enum"][0] != "NONE":  # Otherwise it is the tag of a union.
            lines.append(f"class {name}(enum.IntEnum):")
            lines += (f"    {_spell_member(member)} = {n}" for n, member in enumerate(own["enum"]))
    formatter = ["ruff", "format", "--stdin-filename", str(TARGET)]
    return subprocess.check_output(formatter, input="\n".join(lines), text=True)
